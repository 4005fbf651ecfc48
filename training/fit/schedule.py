"""The learning-rate schedule (warm-up, decay and cuts on a plateau) and early stopping."""

import math

from recommender.config.job import Train
from recommender.errors import ShardrecError
from training.evaluate.metrics import Evaluation
from training.fit.checkpoint_files import CheckpointState

# If an epoch improves the validation metric by less than this, the learning rates are multiplied by
# _CUT_FACTOR. The run ends after _CUTS such cuts.
_LEAST_GAIN = 2e-4
_CUT_FACTOR = 0.3
_CUTS = 3
# There are no cuts in a family's first `steady_epochs`, up to this share of `train.epochs`.
_STEADY_SHARE = 0.6
_SETTLING_STEPS = 300  # no cuts before this step: on little data, early epochs may show no gain
_LEAST_RELATIVE_GAIN = 0.02  # for a network that is one of a blend's sources
_LONG_LOG = 2_000_000  # rows
_REFIT_SHARE = 0.2  # the share of `train.max_minutes` that is reserved for the refit


def with_default_epochs(train: Train, rows: int) -> Train:
    """Return `train` with fewer default epochs for a log of over 2 million rows.

    The epochs are multiplied by sqrt(2,000,000 / rows), so total steps grow as sqrt(rows).
    """
    if "epochs" in train.model_fields_set or rows <= _LONG_LOG:
        return train
    epochs = math.ceil(train.epochs * (_LONG_LOG / rows) ** 0.5)
    return train.model_copy(update={"epochs": epochs})


def most_seconds(train: Train, is_before_refit: bool) -> float:
    """Return the `CheckpointState.elapsed` at which a run ends."""
    return 60 * (train.max_minutes or math.inf) * (1 - _REFIT_SHARE * is_before_refit)


def rate_factor(state: CheckpointState, train: Train, lr_decay: float) -> float:
    """Return the factor by which both learning rates are multiplied at the next step."""
    if state.refit_rate is not None:
        return state.refit_rate
    warm_up = min(1, (state.total_steps + 1) / (train.warmup_steps or 1))
    return lr_decay**state.epoch * _CUT_FACTOR**state.cuts * warm_up


def judge_epoch(
    state: CheckpointState,
    train: Train,
    evaluation: Evaluation | None,
    metric_scale: float,
    steady_epochs: int,
    has_trial: bool = False,
) -> bool:
    """Update the cuts, best quality and `finished` in `state`. Return whether this epoch is best.

    Without validation rows, the last epoch is the best.
    """
    if state.refit_rate is not None:
        state.finished = True
        return True
    quality = _quality(evaluation) if evaluation else None
    best = state.best_quality
    is_best = True
    if quality is not None and best is not None:
        is_best = quality > best
        has_settled = state.total_steps > _SETTLING_STEPS and state.epoch >= min(
            steady_epochs, train.epochs * _STEADY_SHARE
        )
        least_gain = _LEAST_GAIN * metric_scale
        if has_trial and not steady_epochs:  # only part of a network's gain reaches the blend
            least_gain = max(least_gain, _LEAST_RELATIVE_GAIN * best)
        if has_settled and quality < best + least_gain:
            state.cuts += 1
    if is_best:
        state.best_quality = quality
        state.best_epoch = state.epoch
    state.finished = state.cuts >= _CUTS or state.epoch >= train.epochs or bool(state.ended_by)
    return is_best


def refit_start(best: CheckpointState, last: CheckpointState, lr_decay: float) -> CheckpointState:
    """Return the starting state of a refit: one more epoch, on the training and validation rows.

    It uses the best epoch's learning rates, but with at least one cut, because it is the last
    epoch. If the first fit stopped after its trial, the refit runs half as many steps as that did.
    """
    cuts = min(max(best.cuts, 1), _CUTS - 1)
    rate = lr_decay ** (best.epoch - 1) * _CUT_FACTOR**cuts
    until = last.total_steps * 3 // 2 if last.ended_by == "trial" else None
    changes = {"refit_rate": rate, "refit_until": until, "ended_by": None}
    return last.model_copy(update=changes | {"best": None, "finished": False})


def _quality(evaluation: Evaluation) -> float:
    quality = evaluation.quality
    if quality is None:  # with labels of one class there is no AUC, but still a log loss
        quality = -(evaluation.metrics.get("logloss") or 0)
    if not math.isfinite(quality):
        raise ShardrecError("The model's scores became NaN. Lower `train.lr`.")
    return quality
