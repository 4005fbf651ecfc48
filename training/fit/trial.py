"""A short trial run, which decides whether the network in a blend is worth training in full.

On many logs, the network adds nothing to the blend's other sources. It keeps training if, at the
end of the trial, it is still improving fast, or is far ahead of popularity and still improving.
Otherwise it stops, and the blend is fitted with it as it is. If it clearly improves the blend even
so, its training resumes. If not, the blend leaves it out.
"""

from collections.abc import Sequence
from dataclasses import replace

from recommender.config.job import JobSpec
from recommender.models.neural.objective import Answers, ValidationRankings
from training.evaluate.metrics import evaluate_validation
from training.fit.checkpoint_files import CheckpointState
from training.prepared import PreparedSummary

_LEAST_ROWS = 100_000  # with fewer, all epochs together take only seconds
_SHORT_EPOCH = 100  # steps
_LEAST_HALF = 75
# Growth is the validation metric at the end of the trial divided by its value halfway. Lead is the
# metric divided by that of popularity. Training continues if both ratios of either pair are
# reached.
_GROWTHS_AND_LEADS = ((1.25, 1.25), (1.05, 3.0))


def trial_steps(spec: JobSpec, summary: PreparedSummary, steps_an_epoch: int) -> int | None:
    """Return the number of steps in the job's trial, or None if it has no trial.

    That is half an epoch, and at least 150 steps. If an epoch has at most 100 steps, it is two
    epochs.
    """
    is_blended = len(summary.components) > 1
    is_left_to_us = "epochs" not in spec.train.model_fields_set and not spec.train.warm_start
    if not (is_blended and is_left_to_us and summary.shards["valid"]):
        return None
    if summary.rows.train < _LEAST_ROWS:
        return None
    is_short = steps_an_epoch <= _SHORT_EPOCH
    return 2 * (steps_an_epoch if is_short else max(_LEAST_HALF, steps_an_epoch // 4))


def next_look(state: CheckpointState, steps: int | None) -> int | None:
    """Return the `total_steps` at which the trial next validates, or None if it is over."""
    looks = (steps // 2, steps) if steps else ()
    # A run that was stopped exactly at a validation step still has to run that validation.
    earliest = max(state.total_steps, state.last_look + 1)
    return next((look for look in looks if look >= earliest), None)


def judge(state: CheckpointState, steps: int, answers: Answers) -> None:
    """Record the validation metric, and end the run if the trial is over and has failed."""
    state.last_look = state.total_steps
    rankings = [each for each in answers if isinstance(each, ValidationRankings)]
    quality = _quality(rankings)
    if not quality:  # a metric of 0 means that it is too early to judge
        return
    if state.total_steps == steps // 2:
        state.halfway_quality = quality
    elif state.total_steps == steps:
        # Growth alone is not enough: near popularity's level, the metric jumps with the ranks of a
        # few best sellers.
        popularity = _quality([replace(each, top=each.popular) for each in rankings])
        if not any(
            quality >= max(growth * (state.halfway_quality or 0), lead * popularity)
            for growth, lead in _GROWTHS_AND_LEADS
        ):
            state.ended_by = state.ended_by or "trial"


def _quality(rankings: Sequence[ValidationRankings]) -> float:
    evaluation = evaluate_validation([], rankings) if rankings else None
    return (evaluation and evaluation.quality) or 0.0
