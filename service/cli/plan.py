"""`shardrec plan`."""

import json
import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from embeddings.tables import Hardware, TablePlan
from embeddings.train.placement import DoesNotFitError, size_text
from recommender.config.job import JobSpec
from recommender.config.loader import read_job
from recommender.errors import InputError
from service.cli.show import table
from service.home import home_folder
from service.registry.versions import Registry
from training.machine import Machine, hardware_for
from training.memory import StepMemory, room_for_tables, step_memory
from training.prepare.inputs import open_inputs
from training.prepare.parent import ParentVersion
from training.prepare.stages import prepare
from training.read.paths import DataRoot
from training.settings import Recipe, tables_of


def _hardware(spec: JobSpec, gpus: int | None, gpu_memory: float | None) -> Hardware:
    """A plan may be for more workers than are here. Hosts are then taken to be like this one."""
    here = Machine.here()
    if (gpus is None) != (gpu_memory is None):
        raise InputError("Give --gpus and --gpu-memory together.")
    if gpus is None or gpu_memory is None:
        room = here.gpus if here.gpus and spec.train.device != "cpu" else here.cpus
        return hardware_for(spec, [here] * -(-(spec.train.workers or 1) // room))
    train = spec.train.model_copy(update={"workers": gpus, "device": "cuda"})
    machine = replace(here, gpus=gpus, gpu_bytes=int(gpu_memory * 1e9), gpu_problem=None)
    return hardware_for(spec.model_copy(update={"train": train}), [machine])


def show_plan(job: Path, gpus: int | None, gpu_memory: float | None, as_json: bool) -> None:
    spec, parent = read_job(job), None
    hardware, inputs = (
        _hardware(spec, gpus, gpu_memory),
        open_inputs(spec, DataRoot(job.resolve().parent)),
    )
    registry = Registry(home_folder())
    if start := spec.train.warm_start:
        parent = ParentVersion(registry.folder(spec.name, None if start == "live" else start))
        parent.check(spec)
    with tempfile.TemporaryDirectory(prefix="shardrec-plan-") as scratch:
        earlier = registry.live_then_newest(spec.name)
        prepared = prepare(spec, inputs, Path(scratch) / "prepared", parent, earlier)
    logging.disable(logging.WARNING)  # TorchRec's remarks on hardware that is not here
    from embeddings.train.planner import plan

    tables = tables_of(spec, prepared.model, prepared.table_rows, prepared.ids_per_example)
    batch_size = Recipe.of(spec, prepared.rows_ever).batch_size
    try:
        room = room_for_tables(spec, prepared, hardware)
        plans = plan(tables, spec.train.optimizer, room, batch_size)
    except DoesNotFitError as error:
        raise InputError(str(error)) from None
    step = step_memory(spec, prepared, hardware)
    if as_json:
        _print_json(plans, step, room)
    else:
        _print_table(plans, step, room, spec.train.optimizer)


def _print_json(plans: list[TablePlan], step: StepMemory, hardware: Hardware) -> None:
    listed = [
        {"name": p.table.name, "rows": p.table.rows, "dim": p.table.dim, "sharding": p.sharding}
        | {"kernel": p.kernel, "placement": p.placement, "shards": list(map(asdict, p.shards))}
        for p in plans
    ]
    report = {
        "workers": hardware.workers,
        "device": hardware.device,
        "tables": listed,
        "network_bytes": step.network,
        "activation_bytes": step.activations,
    }
    print(json.dumps(report, indent=2))


def _print_table(
    plans: list[TablePlan], step: StepMemory, hardware: Hardware, optimizer: str
) -> None:
    room = size_text(hardware.gpu_bytes or hardware.memory_bytes)
    print(f"{hardware.workers} workers on {hardware.device}, each with {room} for tables\n")
    ranks = range(hardware.workers)
    loads: list[tuple[tuple[object, ...], list[int]]] = []
    for own in plans:
        size = own.table.card_bytes if hardware.device == "cuda" else own.table.shard_bytes
        by_rank = [0] * hardware.workers
        for shard in own.shards:
            by_rank[shard.rank] += size(optimizer, shard.rows, shard.columns)
        title = (own.table.name, f"{own.table.rows:,}", own.table.dim, own.sharding, own.kernel)
        loads.append((title, by_rank))
    blank = ("",) * 4
    loads.append((("network", *blank), [step.network] * hardware.workers))
    loads.append((("activations", *blank), [step.activations] * hardware.workers))
    totals = [sum(by_rank[rank] for _, by_rank in loads) for rank in ranks]
    loads.append((("total", *blank), totals))
    header = ("TABLE", "ROWS", "DIM", "SHARDING", "KERNEL", *(f"WORKER {rank}" for rank in ranks))
    table([header, *((*title, *map(size_text, by_rank)) for title, by_rank in loads)])
    if hardware.device == "cuda":
        print("\nSizes are on the GPU, with optimizer state. A cached table is also on the host.")
    else:
        print("\nSizes include optimizer state. Of a cached table, only a part is in memory.")
    if hardware.note:
        print(hardware.note)
