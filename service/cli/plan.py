"""`shardrec plan`."""

import json
import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from embeddings.placement import DoesNotFitError, size_text
from embeddings.tables import Hardware
from recommender.errors import InputError
from recommender.jobfile import read_job
from recommender.spec import JobSpec
from service.cli.show import table
from service.home import home_folder
from service.registry import Registry
from training.machine import Machine, hardware_for
from training.prepare.inputs import open_inputs
from training.prepare.parent import Parent
from training.prepare.stages import prepare
from training.read.paths import Root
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
    machine = replace(here, gpus=gpus, gpu_bytes=int(gpu_memory * 1e9))
    return hardware_for(spec.model_copy(update={"train": train}), [machine])


def show_plan(job: Path, gpus: int | None, gpu_memory: float | None, as_json: bool) -> None:
    spec, parent = read_job(job), None
    hardware, inputs = (
        _hardware(spec, gpus, gpu_memory),
        open_inputs(spec, Root(job.resolve().parent)),
    )
    registry = Registry(home_folder())
    if start := spec.train.warm_start:
        parent = Parent(registry.folder(spec.name, None if start == "live" else start))
        parent.check(spec)
    with tempfile.TemporaryDirectory(prefix="shardrec-plan-") as scratch:
        earlier = registry.live_then_newest(spec.name)
        prepared = prepare(spec, inputs, Path(scratch) / "prepared", parent, earlier)
    logging.disable(logging.WARNING)  # TorchRec's remarks on hardware that is not here
    from embeddings.planner import plan

    tables = tables_of(spec, prepared.model, prepared.table_rows, prepared.ids_per_example)
    try:
        plans = plan(
            tables, spec.train.optimizer, hardware, Recipe.of(spec, prepared.rows_ever).batch_size
        )
    except DoesNotFitError as error:
        raise InputError(str(error)) from None
    if as_json:
        listed = [
            {"name": p.table.name, "rows": p.table.rows, "dim": p.table.dim, "sharding": p.sharding}
            | {"kernel": p.kernel, "placement": p.placement, "shards": list(map(asdict, p.shards))}
            for p in plans
        ]
        print(
            json.dumps(
                {"workers": hardware.workers, "device": hardware.device, "tables": listed}, indent=2
            )
        )
        return
    room = hardware.gpu_bytes or hardware.memory_bytes
    print(
        f"{hardware.workers} workers on {hardware.device}, each with {size_text(room)} for tables\n"
    )
    ranks = range(hardware.workers)
    loads = [[sum(s.bytes for s in p.shards if s.rank == rank) for rank in ranks] for p in plans]
    rows = [
        (
            p.table.name,
            f"{p.table.rows:,}",
            p.table.dim,
            p.sharding,
            p.kernel,
            *map(size_text, load),
        )
        for p, load in zip(plans, loads, strict=True)
    ]
    totals = [size_text(sum(load[rank] for load in loads)) for rank in ranks]
    header = ("TABLE", "ROWS", "DIM", "SHARDING", "KERNEL", *(f"WORKER {rank}" for rank in ranks))
    table([header, *rows, ("total", "", "", "", "", *totals)])
    print(
        "\nSizes include optimizer state. Of a cached table, only a part is in the worker's memory."
    )
