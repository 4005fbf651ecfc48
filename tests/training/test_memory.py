"""The estimate of a step's memory, against measured peaks, and the refusals that follow from it."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recommender.errors import InputError
from tests.support import shop
from tests.support.jobs import CPU, Home, step_losses
from tests.support.processes import command
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer
from training.memory import MemoryEstimator

pytestmark = pytest.mark.slow

GB = 10**9
MANY = {f"f{n}": "id" for n in range(40)}
COMMON = {"data": {"train": "log.csv", "split": {"valid": 0}}, "features": {}}
RANKING, RETRIEVAL = shop.CLICKS | COMMON, shop.BUYS | COMMON
HEAVY = {
    "weights": shop.but(RANKING, model={"layers": [4096] * 3}, train={"batch_size": 32}),
    "layers": shop.but(RANKING, model={"layers": [512] * 4}, train={"batch_size": 32768}),
    "inputs": shop.but(RANKING, features=MANY, train={"batch_size": 16384}),
    "pairs": shop.but(RANKING, features=MANY, model={"type": "dlrm"}, train={"batch_size": 16384}),
    "attention": shop.but(
        RETRIEVAL,
        data={"train": "long.csv"},
        order="place",
        model={"type": "sequence", "dim": 64},
        train={"batch_size": 16384},
    ),
    "logits": shop.but(RETRIEVAL, train={"batch_size": 4096}),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Many items, and users with few rows each."""
    folder, random = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    sizes = {"user": 30_000, "item": 50_000, "click": 2} | dict.fromkeys(MANY, 9)
    columns = {name: random.integers(size, size=66_000) for name, size in sizes.items()}
    pd.DataFrame(columns).to_csv(folder / "log.csv", index=False)
    places = np.arange(66_000)
    long = {"user": places // 300, "item": columns["item"] % 3000, "place": places}
    pd.DataFrame(long).to_csv(folder / "long.csv", index=False)
    return Home(folder / "home", folder)


def peak_of_two_steps(run):
    def status(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    step_losses(Trainer(run, CPU), 2)
    return status("VmHWM") - before


@pytest.mark.parametrize(("name", "workers"), [*((name, 1) for name in HEAVY), ("weights", 2)])
def test_the_estimate_is_near_the_measured_peak(wide, name, workers):
    run = wide.prepare(HEAVY[name], workers)
    estimate = MemoryEstimator(run.spec, run.folder.prepared, run.hardware).step().total
    measured = max(on_ranks(workers, peak_of_two_steps, run, apart=True))
    assert 0.7 < estimate / measured < 1.5


@pytest.mark.parametrize(
    ("job", "keys"),
    [
        (shop.but(RETRIEVAL, train={"batch_size": 16384}), ["batch_size"]),
        (shop.but(RANKING, model={"layers": [8192] * 16}), ["layers"]),
        (
            shop.but(RETRIEVAL, model={"layers": [8192] * 16}, train={"batch_size": 16384}),
            ["layers", "batch_size"],
        ),
    ],
)
def test_a_step_that_does_not_fit_is_refused_with_settings_that_do(wide, job, keys):
    with pytest.raises(InputError, match="for the network and .* for activations") as caught:
        wide.prepare(job, memory=4 * GB)
    advice = re.findall(r"`(\w+)\.(\w+): ([^`]*)`", str(caught.value))
    assert [key for _, key, _ in advice] == keys
    changes = {section: {key: json.loads(value)} for section, key, value in advice}
    assert wide.prepare(shop.but(job, **changes), memory=4 * GB)


def test_plan_counts_the_network_and_activations(home):
    job = home.job_file(shop.but(shop.CLICKS, model={"layers": [8192] * 16}))
    plan = json.loads(command(home, "plan", job, "--gpus=1", "--gpu-memory=80", "--json").stdout)
    assert plan["network_bytes"] > 16 * GB and plan["activation_bytes"] > 0
    refusal = command(home, "plan", job, "--gpus=1", "--gpu-memory=16", status=2).stderr
    assert "Set `model.layers: [4096," in refusal
