"""Spends `max_drop`: the fewest bytes that the validation rows show to be within it."""

from collections.abc import Callable

from recommender.store.result import Trial
from training.evaluate.metrics import Evaluation
from training.export.pareto import CompressionPlan

MAX_TRIALS = 8
_LOGLOSS_RISE = 0.005
# Below this much evidence (see `Evaluation.support`), a drop cannot be told from noise.
_LEAST_SUPPORT = {"binary": 1000, "regression": 2000, "retrieval": 1000}


def can_judge(task: str, at_fp32: Evaluation) -> bool:
    return at_fp32.support >= _LEAST_SUPPORT[task]


def default_max_drop(task: str, at_fp32: Evaluation) -> float:
    return {"binary": 0.0005, "regression": 0.001 * (at_fp32.main or 0), "retrieval": 0.001}[task]


def search(
    plans: list[CompressionPlan],
    evaluate: Callable[[CompressionPlan], Evaluation],
    at_fp32: Evaluation,
    max_drop: float,
) -> tuple[CompressionPlan, list[Trial]]:
    """A bisection, so that luck has few chances. The first plan stands if none passes."""
    passing = 0
    failing = len(plans)
    trials: list[Trial] = []
    while failing - passing > 1 and len(trials) < MAX_TRIALS:
        middle = (passing + failing) // 2
        trial = _trial(plans[middle], evaluate(plans[middle]), at_fp32, max_drop)
        trials.append(trial)
        if trial.accepted:
            passing = middle
        else:
            failing = middle
    return plans[passing], trials


def _trial(
    plan: CompressionPlan, evaluation: Evaluation, at_fp32: Evaluation, max_drop: float
) -> Trial:
    drop, standard_error = evaluation.drop_from(at_fp32)
    # AUC is blind to a shift of all scores, so the binary task is held to its log loss too.
    logloss = evaluation.metrics.get("logloss") or 0
    most_logloss = (at_fp32.metrics.get("logloss") or 0) * (1 + _LOGLOSS_RISE)
    return Trial(
        bytes=plan.bytes,
        bits={choice.packing.name: choice.packing.bits for choice in plan.choices},
        kept={choice.packing.name: choice.packing.rows for choice in plan.choices},
        predicted_loss=sum(choice.loss for choice in plan.choices),
        metric=evaluation.main or 0,
        drop=drop,
        standard_error=standard_error,
        accepted=drop + standard_error <= max_drop and logloss <= most_logloss,
    )
