"""Spends `max_drop`: the fewest bytes that the validation rows show to be within it."""

from collections.abc import Callable
from dataclasses import dataclass

from recommender.store.result import Trial
from training.evaluate.metrics import Evaluation
from training.export.pareto import Setting

MAX_TRIALS = 8
_LOGLOSS_RISE = 0.005
# Below this much evidence (see `Evaluation.support`), a drop cannot be told from noise.
_LEAST_SUPPORT = {"binary": 1000, "regression": 2000, "retrieval": 1000}


@dataclass(frozen=True)
class Spent:
    setting: Setting
    trials: list[Trial]


def can_judge(task: str, full: Evaluation | None) -> bool:
    return full is not None and full.support >= _LEAST_SUPPORT[task]


def default_budget(task: str, full: Evaluation) -> float:
    return {"binary": 0.0005, "regression": 0.001 * (full.main or 0), "retrieval": 0.001}[task]


def spend(
    settings: list[Setting], run: Callable[[Setting], Evaluation], full: Evaluation, max_drop: float
) -> Spent:
    """A bisection, so that luck has few chances. The first setting stands if none passes."""
    good, bad, trials = 0, len(settings), list[Trial]()
    while bad - good > 1 and len(trials) < MAX_TRIALS:
        middle = (good + bad) // 2
        trials.append(_trial(settings[middle], run(settings[middle]), full, max_drop))
        good, bad = (middle, bad) if trials[-1].accepted else (good, middle)
    return Spent(settings[good], trials)


def _trial(setting: Setting, verdict: Evaluation, full: Evaluation, max_drop: float) -> Trial:
    drop, error = verdict.drop_from(full)
    before, after = (own.metrics.get("logloss") or 0 for own in (full, verdict))
    return Trial(
        bytes=sum(choice.bytes for choice in setting),
        bits={choice.packing.name: choice.packing.bits for choice in setting},
        kept={choice.packing.name: choice.packing.rows for choice in setting},
        predicted_loss=sum(choice.loss for choice in setting),
        metric=verdict.main or 0,
        drop=drop,
        standard_error=error,
        accepted=drop + error <= max_drop and after <= before * (1 + _LOGLOSS_RISE),
    )
