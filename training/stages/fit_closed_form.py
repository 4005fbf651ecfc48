"""Fits the closed-form components in order: for `auto`, the linear model and the blend."""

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
    """Fit each closed-form component, and return the record with their time and source reports.

    With `choices_from`, they keep that version's settings instead of tuning on validation rows.
    `on_trial` names a network that has stopped after its short trial.
    """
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
    if log:
        version.job.enter_stage("exporting")
    return record.model_copy(update={"training": training, "sources": sources})


def parents_choices(
    parent: Path | None, prepared: PreparedData, record: TrainingRecord
) -> Path | None:
    """Return the parent if its blend settings should be kept, and note that in the record.

    Rows that the parent trained on are never held out, so a nightly job validates on only one day's
    rows. A ranker fitted to so few is far worse than the parent's. So a compatible parent's ranker
    is kept if it was fitted on more validation rows than this job has. There is no tolerance,
    because it would compound from night to night.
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
