from dataclasses import replace

import pytest
import torch

from embeddings.tables import STATES, Hardware, Table
from embeddings.train.collection import module_plan
from embeddings.train.optimizers import fused_parameters
from embeddings.train.placement import DoesNotFitError, place
from embeddings.train.planner import meta_collection, plan, table_config

GB = 10**9
HUGE, SMALL = Table("huge", 100_000_000, 128), Table("small", 100, 16)
GPUS, CPUS = Hardware(2, "cuda", 200 * GB, 16 * GB), Hardware(2, "cpu", 8 * GB)


def cards(*numbers):
    return [torch.device("cuda", number) for number in numbers]


def planned(tables, hardware):
    return plan(tables, "rowwise_adagrad", hardware, 2048)


@pytest.mark.parametrize(
    ("hardware", "kernel"), [(GPUS, "fused_uvm_caching"), (CPUS, "fused_mapped")]
)
def test_a_table_that_does_not_fit_is_cached(hardware, kernel):
    huge, small = planned([HUGE, SMALL], hardware)
    assert (huge.sharding, huge.kernel, huge.placement) == ("row_wise", kernel, "cached")
    assert [shard.rows for shard in huge.shards] == [50_000_000] * 2
    assert (small.sharding, small.kernel, small.placement) == ("table_wise", "fused", "memory")


def test_with_room_nothing_is_cached_and_auto_never_cuts_columns():
    tables = [Table(f"t{n}", 10**n, 64) for n in range(2, 8)]
    plans = planned(tables, replace(GPUS, gpu_bytes=80 * GB))
    assert {table_plan.kernel for table_plan in plans} == {"fused"}
    assert {table_plan.sharding for table_plan in plans} == {"table_wise", "row_wise"}


@pytest.mark.parametrize(
    ("table", "hardware", "remedy"),
    [
        (replace(HUGE, placement="memory"), CPUS, "tables.placement: auto"),
        (replace(HUGE, sharding="data_parallel"), GPUS, "sharding: row_wise"),
        (replace(HUGE, cache_fraction=0.9), GPUS, "tables.cache_fraction: 0.5"),
        (HUGE, replace(GPUS, memory_bytes=8 * GB), "train.device: cpu"),
    ],
)
def test_a_refusal_names_the_setting_that_helps(table, hardware, remedy):
    with pytest.raises(DoesNotFitError, match=remedy):
        planned([table], hardware)


def test_torchrec_is_given_the_uvm_kernel_with_its_fraction_and_prefetch():
    (table_plan,) = planned([replace(HUGE, cache_fraction=0.1)], GPUS)
    module = meta_collection([table_config("t0", HUGE, HUGE.rows, ["s0"])])
    given = module_plan({"t0": table_plan}, module, cards(0, 1))["t0"]
    assert (given.compute_kernel, given.sharding_type) == ("fused_uvm_caching", "row_wise")
    assert (given.cache_params.load_factor, given.cache_params.prefetch_pipeline) == (0.1, True)


@pytest.mark.parametrize("optimizer", STATES)
def test_each_optimizer_has_a_fused_kernel(optimizer):
    parameters = fused_parameters(optimizer, uvm_cache=True)
    assert parameters["optimizer"].name.lower().removeprefix("exact_") == optimizer
    assert parameters["prefetch_pipeline"] and parameters["gather_uvm_cache_stats"]


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
@pytest.mark.parametrize("numbers", [(0, 1, 0), (2, 3, 1)], ids=["uneven hosts", "cards in use"])
def test_each_shard_is_placed_on_its_ranks_real_card(sharding, numbers):
    tables = {f"t{n}": Table(f"t{n}", 1000, 48, sharding) for n in range(3)}
    hardware = replace(GPUS, workers=3, workers_per_host=1)
    plans = dict(zip(tables, planned(list(tables.values()), hardware), strict=True))
    configs = [table_config(name, table, table.rows, [name]) for name, table in tables.items()]
    module = meta_collection(configs)
    placements = {
        str(shard.placement)
        for given in module_plan(plans, module, cards(*numbers)).values()
        for shard in given.sharding_spec.shards
    }
    assert placements == {f"rank:{rank}/cuda:{card}" for rank, card in enumerate(numbers)}


def test_a_cached_table_counts_what_every_row_keeps_on_the_card():
    """At dim 16 and a fraction of 0.02: 8 bytes a row, and 64 + 20 for each cache slot."""
    table = Table("t", GB, 16, placement="cached", cache_fraction=0.02)

    def fits(table, gpu_bytes):
        return place([table], "rowwise_adagrad", Hardware(1, "cuda", 200 * GB, int(gpu_bytes)))

    assert fits(table, 9.7 * GB)
    with pytest.raises(DoesNotFitError, match="need 9.68 GB.*cache_fraction: 0.01`"):
        fits(table, 9.6 * GB)
    assert fits(replace(table, cache_fraction=0.01), 9.6 * GB)
    with pytest.raises(DoesNotFitError, match="Even the smallest cache.*more GPUs"):
        fits(table, 7 * GB)
