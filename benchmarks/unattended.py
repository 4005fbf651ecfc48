"""Unattended operation: nightly jobs, A/B tests that are checked hourly, and a busy machine."""

import shutil
import subprocess
import sys
from dataclasses import replace

import httpx
import numpy as np
import pandas as pd

from benchmarks import next_protocols
from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.protocols import retail_lines
from tests.support import looks, nights


def thirty_nights(bench: Bench) -> Json:
    """Simulate 30 nightly jobs on Online Retail from 1 October 2011, with all products in stock."""
    roles = {"basket": "order_no", "user": "customer", "item": "sku", "time": "ordered_at"}
    orders = next_protocols.retail_log(bench.data).rename(columns=roles).reset_index(drop=True)
    orders = orders.assign(customer=orders.customer.astype(str), quantity=1)
    by_product = retail_lines(bench.data).groupby("StockCode")
    products = by_product.agg(title=("Description", "last")).rename_axis("sku").reset_index()
    products = products.assign(category=products.title.str.split().str[0], stock=5)

    own = replace(bench, work=bench.work / "nights")
    shutil.rmtree(own.work, ignore_errors=True)
    folder = own.work / "data"
    folder.mkdir(parents=True)
    with (
        own.server(SHARDREC, "serve", f"--data-root={folder}") as (url, _),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        records = nights.simulate(http, folder, orders, products, pd.Timestamp("2011-10-01"))
    return nights.summary(records) | {"nights": records}


def hourly_looks(bench: Bench) -> Json:
    """Count the first verdicts of simulated A/B tests, by their two rates and users per arm."""
    cases = [(0.1, 300, 1000), (0.1, 4000, 1000), (0.15, 2000, 200), (0.15, 4000, 200)]
    return {
        f"0.1 and {rate}, {users} users": looks.first_verdicts([0.1, rate], users, runs)
        for rate, users, runs in cases
    }


def value_looks(bench: Bench) -> Json:
    """Count the verdicts on value per user, in simulated A/B tests with a few huge orders."""
    random = np.random.default_rng(1)
    equal = [set(looks.value_verdicts(random, 1.0)) != {"undecided"} for _ in range(500)]
    better = [list(looks.value_verdicts(random, 1.5))[-1] == "higher" for _ in range(100)]
    return {"of 500 equal, called different": sum(equal), "of 100 better, found": sum(better)}


def busy_machine(bench: Bench) -> Json:
    """Time a default job on ml-latest-small, alone and beside two busy-looping processes."""
    ratings = next((bench.data / "ml-latest-small").glob("ratings.csv*"))
    job = {"name": "busy", "task": "retrieval", "data": {"train": ratings}, "promote": "always"}
    job |= {"user": "userId", "item": "movieId", "time": "timestamp"}
    settings = {"default": {}, "one thread": {"OMP_NUM_THREADS": "1"}}

    def seconds() -> dict[str, float]:
        return {name: bench.train(job, **each).stages["end"] for name, each in settings.items()}

    alone = seconds()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        busy = seconds()
    finally:
        for process in others:
            process.kill()
            process.wait()
    return {"alone": alone, "busy": busy, "ratio": busy["default"] / busy["one thread"]}
