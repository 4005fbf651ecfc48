"""The settings that are tuned, and how each trial's are derived from the best trial so far.

It is a (1+1) evolution strategy: each trial changes a few settings of the best one, so the
search stays near the defaults until something beats them.
"""

from typing import Any

import numpy as np

from embeddings.tensorfile import round_up
from recommender.config.job import JobSpec
from recommender.config.section import MAX_DIM
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.registry import family_of

Settings = dict[str, Any]
"""Values by job-file key, such as `train.lr`."""

_TRAIN_KEYS = (
    *("epochs", "batch_size", "optimizer", "lr", "dense_lr", "warmup_steps", "lr_decay"),
    *("clip_value", "l2"),
)
_MODEL_KEYS = ("dim", "layers", "dropout", "linear", "blocks", "heads")
_CHANGES_A_TRIAL = (2, 3)
_DROPOUTS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5)
_BATCH_SIZES = (32, 1 << 16)
_WIDEST_LAYER = 1024


def given_settings(spec: JobSpec) -> Settings:
    """Return the tunable settings that the job sets explicitly.

    Other settings stay fixed, because they affect the prepared data or say what is known at
    prediction time.
    """
    stored = spec.stored()
    keys = [f"train.{key}" for key in _TRAIN_KEYS] + [f"model.{key}" for key in _MODEL_KEYS]
    if spec.main_task != "retrieval":  # all ranking model types train on the same rows
        keys.append("model.type")
    # For `auto` on an ordered log, `hard_negatives` selects the network type, so it must stay
    # fixed.
    elif spec.model.type == "two_tower" or not spec.has_time_or_order:
        keys.append("train.hard_negatives")
    given = {}
    for key in keys:
        section, name = key.split(".")
        if name in stored.get(section, {}):
            given[key] = stored[section][name]
    return given


def with_settings(spec: JobSpec, settings: Settings) -> JobSpec:
    """Return the job with `settings` in place of its `given_settings`."""
    stored = spec.stored()
    for key in given_settings(spec):
        section, name = key.split(".")
        del stored[section][name]
    for key, value in settings.items():
        section, name = key.split(".")
        stored.setdefault(section, {})[name] = value
    return JobSpec.model_validate({key: value for key, value in stored.items() if value != {}})


def varied(
    spec: JobSpec, settings: Settings, now: Hyperparameters, random: np.random.Generator
) -> Settings:
    """Return `settings` with 2 or 3 values changed at random.

    `now` has the hyperparameters that the job has under `settings`.
    """
    family = family_of(with_settings(spec, settings))
    assert isinstance(family, NeuralFamily)
    options = family.options

    def scaled(value: float, most: float) -> float:
        """Multiply or divide `value` by a random factor between 1.4 and `most`."""
        factor = np.exp(random.choice([-1, 1]) * random.uniform(np.log(1.4), np.log(most)))
        return float(f"{value * factor:.2g}")

    def doubled_or_halved(value: int, least: int, most: int) -> int:
        return int(np.clip(random.choice([value // 2, value * 2]), least, most))

    dim_step = 4 * getattr(options, "heads", 1)
    least_dim = round_up(max(1, 2 * len(spec.labels)), dim_step)  # linear weights take up to half
    changes: Settings = {
        "train.lr": scaled(now.lr, 4),
        "train.dense_lr": scaled(now.dense_lr, 4),
        "train.l2": scaled(now.l2 or 1, 5),
        "train.lr_decay": min(1.0, scaled(now.lr_decay or 0.5, 1.8)),
        "train.batch_size": doubled_or_halved(now.batch_size, *_BATCH_SIZES),
        "model.dropout": float(random.choice([each for each in _DROPOUTS if each != now.dropout])),
        "model.dim": doubled_or_halved(options.dim, least_dim, MAX_DIM) // dim_step * dim_step,
    }
    if options.layers:
        factor = random.choice([0.5, 2])
        widths = np.clip(np.multiply(options.layers, factor), 1, _WIDEST_LAYER)
        changes["model.layers"] = widths.astype(int).tolist()
    chosen = random.choice(list(changes), random.choice(_CHANGES_A_TRIAL), replace=False)
    return settings | {key: value for key, value in changes.items() if key in chosen}
