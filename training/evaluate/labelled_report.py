"""Evaluates a served model with labels, against its network, its linear part and the mean label."""

from collections.abc import Mapping

import numpy as np

from recommender.errors import quoted
from recommender.features.schema import Target
from recommender.inference.served import ServedModel
from recommender.store.result import MAIN_METRIC, FeatureImportance
from training.evaluate.calibration import LEAST_OF_A_CLASS, can_calibrate
from training.evaluate.evaluators import ScorerEvaluator
from training.evaluate.importance import MOST_FEATURES, shuffled_evaluations
from training.evaluate.metrics import Evaluation
from training.evaluate.reliability import miscalibration, reliability_curve
from training.evaluate.report import Measurements
from training.evaluate.shown_lists import report_lists

_BASELINES = ("linear", "mean")


def measure_labelled(
    measurements: Measurements,
    part: str,
    evaluator: ScorerEvaluator,
    model: ServedModel,
    parts_alone: Mapping[str, ServedModel],
) -> None:
    """Add the metrics for one held-out part."""
    targets = model.schema.targets
    scores = evaluator.scores(model)
    evaluations = {"served": evaluator.evaluate(scores)}
    if model.reads_events:
        evaluations["without_events"] = evaluator.without_events(counted_too=True)(model)
    evaluations |= {name: evaluator(each) for name, each in parts_alone.items()}
    means = np.broadcast_to([target.mean for target in targets], scores.shape)
    evaluations["mean"] = evaluator.evaluate(means)
    for name, evaluation in evaluations.items():
        measurements.add(name, part, evaluation)

    for number, target in enumerate(targets):
        own = {name: each.of_label(target.name) for name, each in evaluations.items()}
        served = own["served"]
        metric = MAIN_METRIC[target.task]
        if served.reason:
            measurements.notes.append(
                f"The {part} {metric.upper()}{_of(target)} is null: {served.reason}."
            )
        else:
            baselines = {name: own[name] for name in _BASELINES if name in own}
            measurements.compare(part, served, baselines, metric + _of(target), target.name)
        if target.task == "binary":
            _add_reliability(
                measurements, part, target, scores[:, number], evaluator.labels[:, number]
            )
    if model.schema.list_column:
        report = report_lists(
            evaluator.lists,
            evaluator.positions,
            evaluator.labels[:, 0],
            evaluator.users,
            scores[:, 0],
        )
        if report:
            measurements.lists[part] = report
        else:
            measurements.notes.append(f"No list of the {part} rows has labels that differ.")
    if part == "valid":
        _add_importance(measurements, evaluator, model)


def uncalibrated_notes(
    targets: list[Target], validation: ScorerEvaluator | None, is_weighted: bool
) -> list[str]:
    notes = []
    for number, target in enumerate(targets):
        if target.task != "binary":
            continue
        subject = f"The probabilities{_of(target)} are not calibrated"
        if is_weighted:
            notes.append(f"{subject}, because that would undo the job's `weight`.")
        elif validation is None or not can_calibrate(validation.labels[:, number]):
            notes.append(f"{subject}: that takes {LEAST_OF_A_CLASS} validation rows of each class.")
    return notes


def _of(target: Target) -> str:
    return f" of {quoted(target.name)}" if target.name else ""


def _add_reliability(
    measurements: Measurements, part: str, target: Target, scores: np.ndarray, labels: np.ndarray
) -> None:
    is_labelled = ~np.isnan(labels)
    curve = reliability_curve(scores[is_labelled], labels[is_labelled])
    for each in measurements.of_target(target.name):
        each.reliability[part] = curve
    problem = miscalibration(curve)
    if problem:
        measurements.notes.append(
            f"On the {part} rows, the probabilities{_of(target)} are miscalibrated: {problem}."
        )


def _add_importance(
    measurements: Measurements, evaluator: ScorerEvaluator, model: ServedModel
) -> None:
    if len(model.schema.features) > MOST_FEATURES:
        measurements.notes.append(f"Importance is measured for at most {MOST_FEATURES} features.")
        return
    whole, shuffled = shuffled_evaluations(evaluator, model)
    for target in model.schema.targets:
        own = {name: each.of_label(target.name) for name, each in shuffled.items()}
        for each in measurements.of_target(target.name):
            each.importance = _importance(whole.of_label(target.name), own)


def _importance(whole: Evaluation, shuffled: dict[str, Evaluation]) -> list[FeatureImportance]:
    if whole.main is None:
        return []
    importance = []
    for name, evaluation in shuffled.items():
        test = whole.against(evaluation)
        importance.append(
            FeatureImportance(feature=name, drop=test.gain, standard_error=test.standard_error)
        )
    return sorted(importance, key=lambda each: -each.drop)
