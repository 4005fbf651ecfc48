"""`shardrec plan`."""

import json
import logging
import math
import re
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from embeddings.tables import Hardware, TablePlan
from embeddings.train.placement import DoesNotFitError, size_text
from recommender.config.job import JobSpec
from recommender.config.loader import read_job
from recommender.errors import InputError, counted, quoted
from recommender.models.neural.family import NeuralFamily
from recommender.tasks import HERE
from service.cli.show import data_summary, table
from service.home import Home
from service.jobs.live_data import LiveExchange
from service.registry.versions import Registry
from training.executors.in_process import collector_paused
from training.ingest.inputs import open_inputs
from training.ingest.live_snapshot import LiveSnapshot
from training.machine import Machine, hardware_for
from training.memory import MemoryEstimator, StepMemory
from training.parent import ParentVersion
from training.prepared import PreparedData, PreparedSummary
from training.read.paths import DataRoot
from training.read.staging import Staging
from training.stages.prepare import prepare
from training.supposed import MAX_IDS, supposed_summary


@dataclass(frozen=True)
class _JobPlan:
    """A job's memory plan. `hardware` has the memory left for tables after the training step's."""

    tables: list[TablePlan]
    step: StepMemory
    hardware: Hardware


def show_plan(
    job: Path,
    gpus: int | None,
    gpu_memory: float | None,
    rows: int | None,
    ids: list[str],
    as_json: bool,
) -> None:
    if ids and rows is None:
        raise InputError("Give --ids with --rows.")
    spec = read_job(job)
    hardware = _hardware(spec, gpus, gpu_memory)
    registry = Registry(Home.at()).refresh()
    parent = _parent(spec, registry)
    if parent:
        spec = parent.with_its_type(spec)
        parent.check(spec)
    with tempfile.TemporaryDirectory(prefix="shardrec-plan-") as scratch:
        if rows is None:
            prepared = _prepare(spec, DataRoot(job.resolve().parent), parent, Path(scratch))
        else:
            prepared = PreparedData(Path(scratch))
            prepared.complete(supposed_summary(spec, rows, _id_counts(ids)))
        summary = prepared.summary
        job_plan = _JobPlan([], StepMemory(0, 0), hardware)
        if isinstance(prepared.family, NeuralFamily):
            job_plan = _plan(spec, prepared, hardware)
    if as_json:
        _print_json(job_plan, summary)
        return
    if job_plan.tables:
        _print_table(job_plan, spec.train.optimizer)
    else:
        print(f"{prepared.family.type_name} has no tables to plan.")
    print()
    data_summary(summary.rows, summary.checks)
    for note in summary.notes:
        print(note)


def _id_counts(given: list[str]) -> dict[str, int]:
    counts = {}
    for pair in given:
        name, _, count = pair.rpartition("=")
        if not (name and re.fullmatch("[0-9]{1,10}", count) and 0 < int(count) <= MAX_IDS):
            raise InputError(
                f"should be FEATURE=N, with N from 1 to {MAX_IDS:,}, not {quoted(pair)}.", "--ids"
            )
        counts[name] = int(count)
    return counts


def _hardware(spec: JobSpec, gpus: int | None, gpu_memory: float | None) -> Hardware:
    """Return the hardware to plan for. Any extra hosts needed are assumed to match this one."""
    here = Machine.here()
    if (gpus is None) != (gpu_memory is None):
        raise InputError("Give --gpus and --gpu-memory together.")
    if gpus is None or gpu_memory is None:
        room = here.gpus if here.gpus and spec.train.device != "cpu" else here.cpus
        hosts = math.ceil((spec.train.workers or 1) / room)
        return hardware_for(spec, [here] * hosts)
    train = spec.train.model_copy(update={"workers": gpus, "device": "cuda"})
    machine = replace(here, gpus=gpus, gpu_bytes=int(gpu_memory * 1e9), gpu_problem=None)
    return hardware_for(spec.model_copy(update={"train": train}), [machine])


def _parent(spec: JobSpec, registry: Registry) -> ParentVersion | None:
    start = spec.train.warm_start
    if not start or (start == "auto" and registry.live(spec.name) is None):
        return None
    return ParentVersion(registry.files(spec.name, start if isinstance(start, int) else None))


def _prepare(
    spec: JobSpec, root: DataRoot, parent: ParentVersion | None, scratch: Path
) -> PreparedData:
    live = LiveSnapshot(scratch / "live")
    LiveExchange(Home.at()).take_snapshot(spec.name, live, spec.data.events)
    prepared = PreparedData(scratch / "prepared")
    earlier_versions = Registry(Home.at()).refresh().live_then_newest(spec.name)
    # Preparation prints to a job's log, and standard output may have to be JSON.
    with Staging(root, scratch) as staging, redirect_stdout(sys.stderr):
        inputs = open_inputs(spec, staging, live)
        prepare(HERE, spec, inputs, prepared, parent, earlier_versions, summary_only=True)
    return prepared


def _plan(spec: JobSpec, prepared: PreparedData, hardware: Hardware) -> _JobPlan:
    logging.disable(logging.WARNING)  # TorchRec warns about hardware that this machine lacks
    with collector_paused():
        from embeddings.train.planner import plan
    memory = MemoryEstimator(spec, prepared, hardware)
    room = memory.room_for_tables()
    batch_size = prepared.hyperparameters(spec).batch_size
    try:
        tables = plan(prepared.tables(spec), spec.train.optimizer, room, batch_size)
    except DoesNotFitError as error:
        raise InputError(str(error)) from None
    return _JobPlan(tables, memory.step(), room)


def _print_json(job_plan: _JobPlan, summary: PreparedSummary) -> None:
    tables = [
        {
            "name": plan.table.name,
            "rows": plan.table.rows,
            "dim": plan.table.dim,
            "sharding": plan.sharding,
            "kernel": plan.kernel,
            "placement": plan.placement,
            "shards": [asdict(shard) for shard in plan.shards],
        }
        for plan in job_plan.tables
    ]
    report = {
        "workers": job_plan.hardware.workers,
        "device": job_plan.hardware.device,
        "tables": tables,
        "network_bytes": job_plan.step.network,
        "activation_bytes": job_plan.step.activations,
        **summary.model_dump(mode="json", include={"rows", "checks", "notes"}),
    }
    print(json.dumps(report, indent=2))


def _print_table(job_plan: _JobPlan, optimizer: str) -> None:
    hardware = job_plan.hardware
    room = size_text(hardware.gpu_bytes or hardware.memory_bytes)
    each = "each with" if hardware.workers > 1 else "with"
    print(f"{counted(hardware.workers, 'worker')} on {hardware.device}, {each} {room} for tables\n")

    titles: list[tuple[object, ...]] = []
    loads: list[list[int]] = []  # for each line, the bytes on each rank
    for plan in job_plan.tables:
        size = plan.table.card_bytes if hardware.device == "cuda" else plan.table.shard_bytes
        by_rank = [0] * hardware.workers
        for shard in plan.shards:
            by_rank[shard.rank] += size(optimizer, shard.rows, shard.columns)
        rows = f"{plan.table.rows:,}"
        titles.append((plan.table.name, rows, plan.table.dim, plan.sharding, plan.kernel))
        loads.append(by_rank)
    titles += [(name, "", "", "", "") for name in ("network", "activations", "total")]
    loads.append([job_plan.step.network] * hardware.workers)
    loads.append([job_plan.step.activations] * hardware.workers)
    loads.append([sum(on_rank) for on_rank in zip(*loads, strict=True)])

    workers = [f"WORKER {rank}" for rank in range(hardware.workers)]
    lines = [(*title, *map(size_text, load)) for title, load in zip(titles, loads, strict=True)]
    table([("TABLE", "ROWS", "DIM", "SHARDING", "KERNEL", *workers), *lines])
    if hardware.device == "cuda":
        print("\nSizes are on the GPU, with optimizer state. A cached table is also on the host.")
    else:
        print("\nSizes include optimizer state. Only part of a cached table is in memory.")
    if hardware.note:
        print(hardware.note)
