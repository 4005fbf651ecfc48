"""Finds the smallest compression plan whose drop in the validation metric is within `max_drop`."""

from collections.abc import Callable
from dataclasses import dataclass

from recommender.config.job import JobSpec
from recommender.features.schema import Schema
from recommender.models.closed_form import LEAST_JUDGING_USERS, MAX_NDCG_DROP
from recommender.store.result import Trial
from training.evaluate.metrics import Evaluation
from training.export.pareto import CompressionPlan

MAX_TRIALS = 8
TRIALS_IN_A_BLEND = 4  # where the tables are a small part of the version
_LOGLOSS_RISE = 0.005
# Below this sample size (see `Evaluation.support`), a drop cannot be told from noise.
_LEAST_SUPPORT = {"binary": 1000, "regression": 2000, "retrieval": LEAST_JUDGING_USERS}


@dataclass(frozen=True)
class Budget:
    """The largest drop in a target's main metric that compression may cause."""

    label: str | None
    """The target's name among the job's `labels`."""
    max_drop: float


def unjudged(schema: Schema, at_fp32: Evaluation) -> list[str | None]:
    """Return the targets that have too few validation rows to tell a drop from noise."""
    return [
        name
        for name, task in _tasks(schema).items()
        if at_fp32.of_label(name).support < _LEAST_SUPPORT[task]
    ]


def budgets(spec: JobSpec, schema: Schema, at_fp32: Evaluation) -> list[Budget]:
    """Return a budget for each target. `export.max_drop` applies to the main target."""
    given = [label.max_drop for label in spec.labels.values()] or [None]
    if spec.export.max_drop is not None:
        given[0] = spec.export.max_drop
    chosen = []
    for (name, task), max_drop in zip(_tasks(schema).items(), given, strict=True):
        rmse = at_fp32.of_label(name).main or 0
        default = {"binary": 0.0005, "regression": 0.001 * rmse, "retrieval": MAX_NDCG_DROP}[task]
        chosen.append(Budget(name, default if max_drop is None else max_drop))
    return chosen


def _tasks(schema: Schema) -> dict[str | None, str]:
    return {target.name: target.task for target in schema.targets} or {None: schema.task}


def search(
    plans: list[CompressionPlan],
    evaluate: Callable[[CompressionPlan], Evaluation],
    at_fp32: Evaluation,
    allowed: list[Budget],
    most_trials: int = MAX_TRIALS,
) -> tuple[CompressionPlan, list[Trial]]:
    """Return the smallest plan that bisection finds to be within budget, and the trials made.

    Bisection needs few trials, so a plan has few chances to pass by luck. If none passes, the first
    plan, which is the safest, is returned.
    """
    passing = 0
    failing = len(plans)
    trials: list[Trial] = []
    while failing - passing > 1 and len(trials) < most_trials:
        middle = (passing + failing) // 2
        trial = _trial(plans[middle], evaluate(plans[middle]), at_fp32, allowed)
        trials.append(trial)
        if trial.accepted:
            passing = middle
        else:
            failing = middle
    return plans[passing], trials


def _is_within(budget: Budget, evaluation: Evaluation, at_fp32: Evaluation) -> bool:
    stale, stale_at_fp32 = evaluation.without_events, at_fp32.without_events
    if stale and stale_at_fp32 and not _is_within(budget, stale, stale_at_fp32):
        return False
    evaluation = evaluation.of_label(budget.label)
    at_fp32 = at_fp32.of_label(budget.label)
    drop = at_fp32.against(evaluation)
    # AUC ignores a shift of all scores, so a binary target's log loss may also rise by at most
    # 0.5%.
    logloss = evaluation.metrics.get("logloss") or 0
    most_logloss = (at_fp32.metrics.get("logloss") or 0) * (1 + _LOGLOSS_RISE)
    return drop.gain + drop.standard_error <= budget.max_drop and logloss <= most_logloss


def _trial(
    plan: CompressionPlan, evaluation: Evaluation, at_fp32: Evaluation, allowed: list[Budget]
) -> Trial:
    drop = at_fp32.against(evaluation)
    drops = {
        name: at_fp32.of_label(name).against(own).gain for name, own in evaluation.by_label.items()
    }
    return Trial(
        bytes=plan.bytes,
        bits={choice.packing.name: choice.packing.bits for choice in plan.choices},
        kept={choice.packing.name: choice.packing.rows for choice in plan.choices},
        columns={each.name: each.narrowing.columns for each in plan.packings if each.narrowing},
        predicted_loss=sum(choice.loss for choice in plan.choices),
        metric=evaluation.main or 0,
        drop=drop.gain,
        standard_error=drop.standard_error,
        accepted=all(_is_within(budget, evaluation, at_fp32) for budget in allowed),
        drops=drops,
    )
