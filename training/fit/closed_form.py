"""Fits a family that needs no workers."""

import time
from pathlib import Path
from typing import Any

from recommender.models.closed_form import ClosedFormFamily, TrainingInteractions
from recommender.store.record import TrainingRecord
from recommender.store.result import Training
from training.job_folder import JobFolder


def fit(family: ClosedFormFamily[Any], folder: JobFolder, out: Path) -> TrainingRecord:
    """Writes the component's files to `out`."""
    folder.enter_stage("training")
    prepared = folder.prepared
    summary = prepared.summary
    interactions = TrainingInteractions(
        prepared.histories(), len(prepared.catalogue()), prepared.history_weights()
    )
    out.mkdir(parents=True)
    started = time.perf_counter()
    family.fit(interactions, out)
    seconds = time.perf_counter() - started

    training = Training(
        workers=1,
        epochs=0,
        restarts=0,
        rows_per_second=summary.rows.train / seconds,
        best_epoch=0,
        seconds=seconds,
        device="cpu",
        executor="process",
        curve=[],
    )
    return TrainingRecord(
        rows=summary.rows,
        rows_ever=summary.rows_ever,
        training=training,
        start=None,
        notes=summary.notes,
    )
