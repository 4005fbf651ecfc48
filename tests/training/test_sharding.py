"""The worker count and the sharding do not change the model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist

from embeddings.bags import Bags
from embeddings.tables import CPU_OPTIMIZERS, STATES
from embeddings.tensorfile import TensorFile
from embeddings.train import sharded
from recommender.data.rows import LabelledRows
from recommender.models.ranking.objective import RankingBatch
from recommender.store import layout
from tests.support import shop
from tests.support.jobs import CPU, arrays, fit, losses, step_losses, with_workers
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer

SHORT = shop.but(shop.CLICKS, train={"epochs": 1, "batch_size": 1024})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharding", "optimizer", "workers"),
    [
        *((sharding, "rowwise_adagrad", 2) for sharding in ("auto", "table_wise", "row_wise")),
        *(("data_parallel", optimizer, 2) for optimizer in CPU_OPTIMIZERS),
        ("column_wise", "sgd", 2),
        ("column_wise", "adagrad", 2),
        ("row_wise", "adagrad", 3),
    ],
)
def test_same_losses_as_one_worker(home, sharding, optimizer, workers):
    job = shop.but(
        shop.CLICKS, train={"optimizer": optimizer, "warmup_steps": 3, "clip_value": 0.01}
    )
    (alone,) = on_ranks(1, losses, home.prepare(job))
    for sharded_losses in on_ranks(
        workers, losses, home.prepare(job | {"tables": {"sharding": sharding}}, workers)
    ):
        np.testing.assert_allclose(sharded_losses, alone, atol=1e-5)


def test_a_single_ranks_short_path_has_the_losses_of_torchrecs_exchange(home, monkeypatch):
    run = home.prepare(shop.CLICKS)
    short = on_ranks(1, losses, run)
    monkeypatch.setattr(sharded, "_needs_no_exchange", lambda *_: False)
    np.testing.assert_allclose(on_ranks(1, losses, run), short, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
@pytest.mark.parametrize("sampled", [False, True])
def test_retrieval_has_the_same_losses_too(here, sharding, sampled):
    log = shop.log().assign(item=lambda log: log.index % 5000 if sampled else log.item)
    log.to_csv(here.data / "log.csv", index=False)
    job = shop.BUYS | {"data": {"train": "log.csv"}, "features": {}, "weight": "wait"}
    run = here.prepare(job | {"tables": {"sharding": sharding}})
    np.testing.assert_allclose(
        on_ranks(2, losses, with_workers(run, 2))[0], on_ranks(1, losses, run)[0], rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adagrad"])
def test_a_mapped_table_has_the_same_losses(home, optimizer):
    job = shop.but(shop.CLICKS, train={"optimizer": optimizer}, model={"dim": 64})
    runs = [
        home.prepare(job | {"tables": {"placement": p, "sharding": "row_wise"}}, 2)
        for p in ("memory", "cached")
    ]
    np.testing.assert_allclose(*(on_ranks(2, losses, run)[0] for run in runs), atol=1e-6)


def mapped_share(run):
    """How many of the tables end inside a mapping of a file in the job's folder."""
    shards = Trainer(run, CPU).tables.shards
    with open("/proc/self/maps") as maps:
        spans = [
            [int(n, 16) for n in line.split()[0].split("-")]
            for line in maps
            if str(run.folder.path / "#") in line or f"{run.folder.path}/tmp" in line
        ]
    return sum(any(a <= shard.parts[0][-1].data_ptr() < b for a, b in spans) for shard in shards)


def test_auto_maps_only_the_table_that_does_not_fit_and_reports_it(home):
    run = home.prepare(SHORT, memory=20_000)
    assert on_ranks(1, mapped_share, run) == [1]
    assert [(t.name, t.kernel) for t in home.finish(run).tables if t.placement == "cached"] == [
        ("user", "fused_mapped")
    ]


def movement(run):
    trainer = Trainer(run, CPU)
    before = [shard.parts[0].clone() for shard in trainer.tables.shards]
    step_losses(trainer, 2)
    moved = [
        bool((shard.parts[0] != initial).any())
        for shard, initial in zip(trainer.tables.shards, before, strict=True)
    ]
    return {
        (type(module).__name__, module.optimizer.name) for module in trainer.tables.fused
    }, moved


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_fused_kernel_moves_the_rows(home, dtype):
    for kernels, moved in on_ranks(
        2, movement, home.prepare(shop.CLICKS | {"tables": {"dtype": dtype}}, 2)
    ):
        assert kernels == {("SplitTableBatchedEmbeddingBagsCodegen", "EXACT_ROWWISE_ADAGRAD")}
        assert moved and all(moved)


def test_a_rate_of_zero_stops_the_fused_tables(home):
    for epochs in (1, 3):
        home.train(
            shop.but(SHORT, data={"split": {"valid": 0}}, train={"lr_decay": 0, "epochs": epochs})
        )
    one, three = home.weights("clicks", 1), home.weights("clicks", 2)
    assert [np.array_equal(one[name], three[name]) for name in one] == [
        name[0] == "0" for name in one
    ]


def one_batch(run, sizes):
    trainer = Trainer(run, CPU)
    whole = LabelledRows.load(run.folder.prepared.shard_file("train", 0)).slice(0, 8)
    start = sum(sizes[: dist.get_rank()])
    stop = start + sizes[dist.get_rank()]
    rows = replace(whole, numbers=np.ones((8, 4), np.float32)).slice(start, stop)
    decay = np.ones((rows.size, len(rows.bags)), np.float32)
    batch = RankingBatch(rows.bags, max(sizes), decay, rows, np.arange(start, stop), None)
    trainer.step(batch, trainer.tables.stage(batch.bags, batch.size))
    return trainer.tables.read(
        whole.bags, 8
    ).numpy(), trainer.network.network.head.weight.detach().numpy()


def test_one_batch_however_it_is_cut(home):
    run = home.prepare(shop.CLICKS | {"tables": {"sharding": "row_wise"}})
    (whole,) = on_ranks(1, one_batch, run, [8])
    for sizes in ([4, 4], [7, 1], [8, 0]):
        for state in on_ranks(2, one_batch, with_workers(run, 2), sizes):
            np.testing.assert_allclose(np.append(*state), np.append(*whole), atol=1e-5)


def mean_and_members(run):
    tables = Trainer(run, CPU).tables
    bags = {slot.name: Bags(np.zeros(4, np.int32)) for slot in tables.slots}
    return tables.read(bags | {"tags": Bags.of([[1, 2, 3], [1], [2], [3]])}, 4)[:, 32:48].numpy()


@pytest.mark.slow
def test_the_mean_of_a_bag_that_spans_shards(home):
    for pooled in on_ranks(
        2, mean_and_members, home.prepare(shop.CLICKS | {"tables": {"sharding": "row_wise"}}, 2)
    ):
        np.testing.assert_allclose(pooled[0], pooled[1:].mean(axis=0), atol=1e-8)
        assert np.abs(pooled).min() > 0


def replicas(run):
    step_losses(trainer := Trainer(run, CPU), 5)
    return [part.numpy() for shard in trainer.tables.shards for part in shard.parts]


@pytest.mark.slow
def test_replicas_stay_equal_though_ranks_are_seeded_apart(home):
    np.testing.assert_equal(
        *on_ranks(
            2, replicas, home.prepare(shop.CLICKS | {"tables": {"sharding": "data_parallel"}}, 2)
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "retrieval"])
@pytest.mark.parametrize("count", [1, 9])
def test_very_few_rows_on_two_workers(here, count, task):
    for name, first in (("log", 0), ("valid", 1)):
        rows = {"user": "a", "item": np.arange(count) + first * 9, "click": np.arange(count) % 2}
        pd.DataFrame(rows).to_csv(here.data / f"{name}.csv", index=False)
    job = shop.but(SHORT if task == "binary" else shop.BUYS, export={"bits": 32})
    result = here.train(
        job
        | {
            "data": {"train": "log.csv", "valid": "valid.csv", "allow": "constant_label"},
            "features": {},
        },
        workers=2,
    )
    assert (result.rows.train, result.rows.valid) == (count, count)
    assert result.training.rows_per_second * result.training.seconds == pytest.approx(
        count * result.training.epochs
    )
    best = [
        point.metric for point in result.training.curve if point.epoch == result.training.best_epoch
    ]
    assert best == [pytest.approx(next(iter(result.metrics["served"]["valid"].values())))]


@pytest.mark.slow
def test_each_worker_holds_and_saves_half_of_a_large_table(here):
    pd.DataFrame({"user": range(70_001), "click": np.arange(70_001) % 2}).to_csv(
        here.data / "log.csv", index=False
    )
    job = SHORT | {
        "data": {"train": "log.csv", "split": {"valid": 0}},
        "item": None,
        "features": {},
    }
    on_ranks(
        2,
        fit,
        run := here.prepare(job | {"model": {"type": "deepfm", "dim": 256, "layers": []}}, 2),
    )
    assert [
        TensorFile(path).notes[0]["rows"]
        for path in sorted(run.folder.latest_checkpoint().glob("tables-*"))
    ] == [35_001] * 2


@pytest.mark.slow
def test_the_same_weights_give_the_same_bundle_from_one_and_two_workers(home):
    job = shop.but(
        SHORT,
        train={"lr": 0, "dense_lr": 0},
        tables={"sharding": "row_wise"},
        export={"bits": 4, "keep": 0.5},
    )
    folders = [home.component("clicks", home.train(job, workers).version) for workers in (1, 2)]
    for name in (layout.TABLES, layout.NETWORK, f"../../{layout.CATALOGUE}"):
        assert (folders[0] / name).read_bytes() == (folders[1] / name).read_bytes()
    assert arrays(folders[0] / layout.WEIGHTS).keys() == arrays(folders[1] / layout.WEIGHTS).keys()


def on_cuda(run):
    torch.cuda.set_device(0)
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    (trainer := Trainer(run, torch.device("cuda", 0))).fit()
    return trainer.state.best_quality, trainer.tables.cache_hit_rate()


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", STATES)
def test_uvm_caching_trains_as_device_memory_does(home, optimizer):
    results = []
    for placement in ("memory", "cached"):
        job = shop.but(shop.CLICKS, train={"optimizer": optimizer}, tables={"placement": placement})
        run = home.prepare(job)
        run = replace(run, hardware=replace(run.hardware, device="cuda", gpu_bytes=1 << 30))
        results += on_ranks(1, on_cuda, run, apart=True)
    assert results[1][0] == pytest.approx(results[0][0], abs=1e-3) and 0 < results[1][1] <= 1
