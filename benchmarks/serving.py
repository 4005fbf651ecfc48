"""Serving speed: HTTP requests from wrk over loopback, and the embedding lookup kernel alone."""

import json
import random
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

from benchmarks.bench import PEERS, SHARDREC, Bench, Json, spread
from benchmarks.jobs import click_job, zipf
from embeddings.bags import Bags
from embeddings.compress.packing import TablePacking
from embeddings.compress.prune import FullTable
from embeddings.compress.writer import compress
from embeddings.keys import mix
from embeddings.serve.lookup import QuantizedTables
from embeddings.tables import Slot

_SCRIPT = """
local bodies, turn = {}, 0
for line in io.lines([[%s]]) do bodies[#bodies + 1] = line end
request = function()
  turn = turn %% #bodies + 1
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, bodies[turn])
end
done = function(summary, latency)
  local e = summary.errors
  print("result", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1000,
        latency:percentile(99) / 1000,
        e.status + e.timeout + e.connect + e.read + e.write)
end
"""


@dataclass(frozen=True)
class Load:
    """The throughput and latency that wrk measured."""

    requests_a_second: float
    median_ms: float
    p99_ms: float


def measure_load(
    bench: Bench, url: str, bodies: list[Json], connections: int, seconds: int
) -> Load:
    (path := bench.work / "bodies").write_text("".join(f"{json.dumps(b)}\n" for b in bodies))
    (script := bench.work / "load.lua").write_text(_SCRIPT % path)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script), url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    *figures, errors = map(float, re.findall(r"^result\s+(.*)", output, re.M)[0].split())
    if errors:
        raise RuntimeError(f"{errors:.0f} requests to {url} failed.")
    return Load(*figures)


def send_load(bench: Bench, url: str, bodies: list[Json], connections: int) -> float:
    """Return requests per second or, for one connection, the median latency in milliseconds."""
    load = measure_load(bench, url, bodies, connections, 2)
    return load.median_ms if connections == 1 else load.requests_a_second


def serving(bench: Bench) -> Json:
    folder = bench.splits("ml1m-click")[0]
    name = bench.train_once(click_job(folder))["name"]
    log = pd.read_csv(folder / "test.csv", dtype=str).drop(columns=["label", "timestamp"])
    rows, items = log[:1000].to_dict("records"), log[["item", "genres", "year"]].drop_duplicates()
    users = log[["user", "gender", "age", "occupation"]][:20].to_dict("records")
    single = [{"rows": [row]} for row in rows]
    many = [
        {"rows": items.sample(500, random_state=n).to_dict("records"), "context": u}
        for n, u in enumerate(users)
    ]
    named = [
        {
            "user": b["context"]["user"],
            "context": b["context"],
            "candidates": [r["item"] for r in b["rows"]],
            "exclude_seen": False,
        }
        for b in many
    ]
    plain = bench.server(
        bench.peers_python, str(PEERS / "server.py"), str(folder / "train.csv"), ready="/docs"
    )
    with bench.server(SHARDREC, "serve") as (ours, _), plain as (theirs, _):
        urls = {"shardrec": f"{ours}/v1/models/{name}/predict", "plain": f"{theirs}/predict"}
        urls["plain on the loop"] = f"{theirs}/predict-on-loop"
        cases = {("64 connections, requests a second", "echo"): (f"{theirs}/echo", single, 64)}
        for who, url in urls.items():
            cases["64 connections, requests a second", who] = (url, single, 64)
            cases["1 connection, median ms", who] = (url, single, 1)
            cases["500 candidates, median ms", who] = (url, many, 1)
        cases["500 candidates, median ms", "shardrec recommend"] = (
            f"{ours}/v1/models/{name}/recommend",
            named,
            1,
        )
        # In a new order each round, so that no case always follows the same one.
        shuffled = partial(random.Random(0).sample, list(cases), len(cases))
        rounds = [{key: send_load(bench, *cases[key]) for key in shuffled()} for _ in range(11)]
    figures: Json = {}
    for what, who in cases:
        figures.setdefault(what, {})[who] = spread([one_round[what, who] for one_round in rounds])
    return figures


def lookup(bench: Bench) -> Json:
    """Time lookups of 2,048 Zipf-distributed ids in each of 26 tables of 200,000 x 64."""
    generator = np.random.default_rng(0)
    rows = 200_000
    names = [f"t{n}" for n in range(26)]
    keys = mix(np.arange(rows)).view(np.int64)
    modules = [torch.nn.EmbeddingBag(rows, 64, mode="sum").requires_grad_(False) for _ in names]
    tables = [
        FullTable(n, keys, np.ones(rows), m.weight.numpy(), np.eye(64))
        for n, m in zip(names, modules, strict=True)
    ]
    slots = [Slot(name, name, 64) for name in names]
    skewed = zipf(generator, rows, 1 << 21)
    offsets = torch.arange(2048)
    ways: dict[str, Callable[[np.ndarray, np.ndarray], object]] = {
        "fp32": lambda ids, _: torch.cat(
            [m(torch.from_numpy(part), offsets) for m, part in zip(modules, ids, strict=True)], 1
        ),
    }
    figures: Json = {}
    for remap in ("hashmap", "perfect"):
        path = bench.work / f"lookup-{remap}.safetensors"
        started = time.perf_counter()
        compress(path, tables, [TablePacking(name, 64, 4, rows, remap) for name in names], False)
        seconds = time.perf_counter() - started
        served = QuantizedTables.open(path)
        figures[remap] = {
            "seconds to write": seconds,
            "share of the memory": path.stat().st_size / sum(t.weights.nbytes for t in tables),
            "bytes an id in the map": served.packings[0].remap_bytes / (rows - 1),
        }
        path.unlink()
        ways[remap] = lambda _, asked, served=served: served.lookup(slots, list(map(Bags, asked)))
        ways[f"{remap} alone"] = lambda _, asked, served=served: served.remap.rows(
            asked.ravel(), np.arange(27) * 2048
        )
    usual = torch.get_num_threads()
    for threads in (1, usual):  # a server's process has one
        torch.set_num_threads(threads)
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for name in list(ways) * 200:
            asked = keys[ids := generator.choice(skewed, (26, 2048))]
            started = time.perf_counter()
            ways[name](ids, asked)
            seconds[name].append(time.perf_counter() - started)
        figures[f"{threads} threads"] = {
            f"{name} ms": 1000 * float(np.median(times)) for name, times in seconds.items()
        }
    return figures
