"""The rates over a run, and when it ends: warm-up, decay, cuts on a plateau, early stopping."""

import math

from recommender.config.job import Train
from recommender.errors import ShardrecError
from training.evaluate.metrics import Evaluation
from training.fit.checkpoint_files import CheckpointState

# An epoch that gains less than this cuts the rates, and the last such cut ends the run.
_LEAST_GAIN = 2e-4
_CUT_FACTOR = 0.3
_CUTS = 3
_STEADY_SHARE = 0.6  # of `train.epochs`, at most
_SETTLING_STEPS = 300  # on little data, the first epochs may show no gain yet
_LEAST_RELATIVE_GAIN = 0.02  # for a network that is one of a blend's sources
_LONG_LOG = 2_000_000  # rows
_REFIT_SHARE = 0.2  # of `train.max_minutes`


def with_default_epochs(train: Train, rows: int) -> Train:
    """A longer log gets fewer epochs, so that its steps grow as the root of its rows."""
    if "epochs" in train.model_fields_set or rows <= _LONG_LOG:
        return train
    epochs = math.ceil(train.epochs * (_LONG_LOG / rows) ** 0.5)
    return train.model_copy(update={"epochs": epochs})


def most_seconds(train: Train, is_before_refit: bool) -> float:
    """Return the `CheckpointState.elapsed` at which a run ends."""
    return 60 * (train.max_minutes or math.inf) * (1 - _REFIT_SHARE * is_before_refit)


def rate_factor(state: CheckpointState, train: Train, lr_decay: float) -> float:
    """What both learning rates are multiplied by at the next step."""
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
    """Updates the cuts, the best quality and `finished`. Returns whether this epoch is the best.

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
        if has_trial and not steady_epochs:  # the blend passes on only a part of any gain
            least_gain = max(least_gain, _LEAST_RELATIVE_GAIN * best)
        if has_settled and quality < best + least_gain:
            state.cuts += 1
    if is_best:
        state.best_quality = quality
        state.best_epoch = state.epoch
    state.finished = state.cuts >= _CUTS or state.epoch >= train.epochs or bool(state.ended_by)
    return is_best


def refit_start(best: CheckpointState, last: CheckpointState, lr_decay: float) -> CheckpointState:
    """A refit is one more epoch from the best one, over the training and validation rows.

    It runs at the best epoch's rates, and cuts them if they never were: it ends the descent.
    After a trial it is half as long as the trial was.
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
