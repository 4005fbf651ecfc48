"""Fits the components that have no epochs, in order: for `auto`, the linear model and the blend."""

import tempfile
import time
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from recommender.log.histories import SplitPart
from recommender.models.closed_form import ClosedFormFamily, FitInputs
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from training.evaluate.evaluators import ScorerEvaluator
from training.evaluate.replay import validation_replays
from training.prepared import PreparedData
from training.stages.version import UnfinishedVersion


def fit_closed_form(
    version: UnfinishedVersion,
    record: TrainingRecord,
    choices_from: Path | None,
    on_trial: str | None = None,
) -> TrainingRecord:
    """Return the record with their time and sources. They may keep another version's choices."""
    training = record.training
    sources = list(record.sources)
    log = None
    for number, (family, component) in enumerate(
        zip(version.families, version.components, strict=True)
    ):
        if not isinstance(family, ClosedFormFamily):
            continue
        version.job.enter_stage(f"fitting {family.name}")
        started = time.perf_counter()
        log = log or replace(
            version.data.log, stored=version.job.prepared.histories(), last=SplitPart.PAST
        )
        validation = None if choices_from else version.evaluator("valid")
        assert not isinstance(validation, ScorerEvaluator)
        earlier = version.served(count=number)
        inputs = FitInputs(
            version.tasks,
            log,
            version.data,
            earlier=partial(attrgetter("components"), earlier),
            validation=validation,
            replays=partial(validation_replays, version.folder, earlier),
            validated=choices_from and choices_from / component.folder,
            has_same_catalogue=choices_from == version.job.validated_version,
            scratch=Path(tempfile.mkdtemp(dir=version.scratch)),
            export=version.spec.export,
            on_trial=on_trial,
        )
        folder = version.folder / component.folder
        folder.mkdir(parents=True)
        family.fit(inputs, folder)
        seconds = training.seconds + time.perf_counter() - started
        speed = training.rows_per_second if training.epochs else record.rows.train / seconds
        training = training.model_copy(update={"seconds": seconds, "rows_per_second": speed})
        sources += family.source_reports(folder)
        version.job.enter_stage("exporting")
    return record.model_copy(update={"training": training, "sources": sources})


def parents_choices(
    parent: Path | None, prepared: PreparedData, record: TrainingRecord
) -> Path | None:
    """Return the parent if its blend is to be kept, and note that in the record.

    Rows that the parent has learnt are never held out, so a nightly job validates on one day's. A
    ranker that is fitted to so few is far worse than the one it would replace. Any allowance
    would add up, night after night.
    """
    if parent is None:
        return None
    manifest = Manifest.read(parent)
    rows = TrainingRecord.read(parent).rows_behind_choices
    has_same_signals = (
        manifest.components == prepared.summary.components
        and manifest.data.events == prepared.summary.data.events
    )
    if not (manifest.result.sources and has_same_signals and record.rows.valid < rows):
        return None
    record.inherited_choices = rows
    record.notes.append(
        f"The blend and the linear model keep the settings of version {manifest.result.version}, "
        f"which were chosen on {rows:,} validation rows. This job has {record.rows.valid:,}."
    )
    return parent
