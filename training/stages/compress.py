"""Compresses a version's tables. The quality budget applies to the network alone, not the blend."""

from dataclasses import replace

from recommender.store.record import TrainingRecord
from recommender.store.result import Result
from training.evaluate.calibration import can_calibrate, recentred
from training.evaluate.evaluators import ScorerEvaluator, WithAndWithoutEvents
from training.export.report import CompressionReport
from training.stages.version import UnfinishedVersion


def compress(
    version: UnfinishedVersion, record: TrainingRecord, like: Result | None
) -> CompressionReport | None:
    """Compress the tables and return the report, or None if the model has no network.

    The settings are copied from the result `like`, or else chosen on the validation rows.
    """
    if version.full is None:
        return None
    # These import torch, which a job without a network never needs.
    from training.export.budget import MAX_TRIALS, TRIALS_IN_A_BLEND
    from training.export.compressor import TableCompressor

    trials = TRIALS_IN_A_BLEND if len(version.components) > 1 else MAX_TRIALS
    compressor = TableCompressor(version.full, version.spec, version.scratch, version.tasks, trials)
    if like:
        return compressor.compress_like(like, record)
    validation = version.evaluator("valid")
    if isinstance(validation, ScorerEvaluator) and version.full.family.history_length:
        return compressor.compress(WithAndWithoutEvents(validation), record)
    return compressor.compress(validation, record)


def recentre(version: UnfinishedVersion) -> None:
    """Shift a refitted model's calibration to match the validation rows' positive rate."""
    if version.full is None or not version.data.schema.has_label or version.spec.weight:
        return
    validation = version.evaluator("valid")
    assert isinstance(validation, ScorerEvaluator)
    schema = version.data.schema
    model = version.full.served()
    live_scores = stale_scores = validation.scores(model)
    if any(target.calibration.live for target in schema.targets):
        stale_scores = validation.without_events().scores(model)
    calibrations = []
    for number, target in enumerate(schema.targets):
        calibration = target.calibration
        labels = validation.labels[:, number]
        if target.task == "binary" and can_calibrate(labels):
            live = calibration.live and recentred(calibration.live, live_scores[:, number], labels)
            calibration = replace(
                recentred(calibration, stale_scores[:, number], labels), live=live
            )
        calibrations.append(calibration)
    version.data = version.full.data = replace(version.data, schema=schema.calibrated(calibrations))
