"""The stages of a job, in order. Each skips what an earlier attempt has finished."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from embeddings.train.placement import DoesNotFitError, place
from recommender.config.job import Export, JobSpec
from recommender.errors import InputError
from recommender.store.manifest import Manifest
from training.executors.on_ray.executor import Cluster
from training.fit.run import TrainingRun, open_checkpoint
from training.machine import Machine
from training.memory import room_for_tables
from training.prepare.inputs import open_inputs
from training.prepare.parent import ParentVersion
from training.prepare.prepared import SUMMARY, Prepared
from training.prepare.stages import prepare
from training.progress import enter_stage
from training.read.paths import DataRoot
from training.settings import tables_of

_MOST_THREADS = 8


class StoppedError(Exception):
    """The job was asked to stop, and has left a checkpoint."""


def train(
    spec: JobSpec,
    root: DataRoot,
    folder: Path,
    out: Path,
    parent: Path | None,
    earlier_versions: Sequence[Path],
    embedded: bool,
) -> Manifest:
    """Works in `folder`, and writes a version's files to `out`."""
    with Cluster(folder, embedded) as cluster:
        hardware = cluster.hardware(spec)
        if hardware.note:
            print(hardware.note)
        run = TrainingRun(spec, folder, hardware, _threads(hardware.workers, embedded), parent)
        prepared = prepare_once(run, root, cluster, earlier_versions)
        if latest := run.latest():
            open_checkpoint(latest, prepared.table_shapes)  # refused before workers start
        if not run.state().finished:
            enter_stage(folder, "launching")
            cluster.connect()
            from training.executors.on_ray.launch import (
                launch,  # Ray may be imported only once it is set up
            )

            launch(run, embedded, cluster.nodes_with_unusable_gpus)
    if not run.state().finished:
        raise StoppedError
    return export_run(run, prepared, out)


def prepare_once(
    run: TrainingRun, root: DataRoot, cluster: Cluster, earlier_versions: Sequence[Path]
) -> Prepared:
    spec = run.spec
    if not (run.prepared / SUMMARY).exists():
        enter_stage(run.folder, "preparing")
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        parent = ParentVersion(run.parent) if run.parent else None
        if parent:
            parent.check(spec)
            parent.manifest.verify(parent.folder, source=True)
        prepare(spec, open_inputs(spec, root), run.prepared, parent, earlier_versions, cluster.scan)
    prepared = Prepared.read(run.prepared)
    tables = tables_of(spec, prepared.model, prepared.table_rows, prepared.ids_per_example)
    try:
        place(tables, spec.train.optimizer, room_for_tables(spec, prepared, run.hardware))
    except DoesNotFitError as error:
        raise InputError(str(error)) from None
    return prepared


def export_run(run: TrainingRun, prepared: Prepared, out: Path) -> Manifest:
    enter_stage(run.folder, "exporting")
    from training.export.exporter import Exporter  # the first need of torch in this process
    from training.export.source import gather_source

    gather_source(run, prepared, out)
    exporter = Exporter(out, prepared.model, scratch_in(run.folder), run.prepared / "train")
    result = exporter.export(run.spec.name, run.spec.export)
    result.parent = int(run.parent.name) if run.parent else None
    return Manifest(job=run.spec.stored(), model=prepared.model, result=result)


def export_again(version: Path, settings: Export, folder: Path, out: Path) -> Manifest:
    """Another compression of a stored version."""
    enter_stage(folder, "exporting")
    from training.export.exporter import Exporter
    from training.export.source import borrow_source

    old = Manifest.read(version)
    old.verify(version, source=True)
    borrow_source(version, out)
    result = Exporter(out, old.model, scratch_in(folder)).export(old.result.name, settings)
    result.parent = old.result.version
    job = old.job | {"export": settings.model_dump(exclude_unset=True)}
    return Manifest(job=job, model=old.model, result=result)


def scratch_in(folder: Path) -> Path:
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir()
    return scratch


def _threads(workers: int, embedded: bool) -> int:
    """In a cluster a worker has one CPU to itself; an embedded job has the machine."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(given))
    return max(1, min(_MOST_THREADS, Machine.here().cpus // workers)) if embedded else 1
