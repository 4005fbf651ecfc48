"""A short trial, which decides how long the network of a blend trains.

On many logs the other sources leave the network nothing to add. A network goes on training if at
the end of the trial it still learns fast, or is far ahead of popularity and still learns. Any other
stops there, and the blend is fitted with it. If even that network clearly improves the blend, its
training is taken up again. If not, the blend leaves it out.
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
# Growth is that of the validation metric over the second half of the trial, and lead is the metric
# over that of popularity. A network goes on if it has reached either pair of these ratios.
_GROWTHS_AND_LEADS = ((1.25, 1.25), (1.05, 3.0))


def trial_steps(spec: JobSpec, summary: PreparedSummary, steps_an_epoch: int) -> int | None:
    """Return the length of the job's trial, or None if it has none.

    That is half an epoch, and at least 150 steps. Where an epoch is short, it is two epochs.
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
    """Return after how many steps in all the trial next looks at the validation rows."""
    looks = (steps // 2, steps) if steps else ()
    # A run that was stopped on the very step of a look has yet to take it.
    earliest = max(state.total_steps, state.last_look + 1)
    return next((look for look in looks if look >= earliest), None)


def judge(state: CheckpointState, steps: int, answers: Answers) -> None:
    """Take note of the validation metric, and end the run if the trial is over and has failed."""
    state.last_look = state.total_steps
    rankings = [each for each in answers if isinstance(each, ValidationRankings)]
    quality = _quality(rankings)
    if not quality:  # a network that finds nothing yet has not had its chance
        return
    if state.total_steps == steps // 2:
        state.halfway_quality = quality
    elif state.total_steps == steps:
        # Near the level of popularity, the metric jumps with the places of a few best sellers.
        popularity = _quality([replace(each, top=each.popular) for each in rankings])
        if not any(
            quality >= max(growth * (state.halfway_quality or 0), lead * popularity)
            for growth, lead in _GROWTHS_AND_LEADS
        ):
            state.ended_by = state.ended_by or "trial"


def _quality(rankings: Sequence[ValidationRankings]) -> float:
    evaluation = evaluate_validation([], rankings) if rankings else None
    return (evaluation and evaluation.quality) or 0.0
