"""The settings of gradient descent, with the defaults filled in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from recommender.config.job import JobSpec

_STEPS_AN_EPOCH = 100
_LEAST_BATCH_BITS = 5


@dataclass(frozen=True)
class Hyperparameters:
    """Training settings. Each family's defaults were tuned on the benchmarks' validation rows."""

    batch_size: int
    lr: float
    dense_lr: float
    lr_decay: float
    dropout: float
    l2: float
    epsilon: float
    """Adagrad's epsilon. It keeps a rare id's first update smaller than a common id's."""
    initial_scale: float = 0.01
    """The standard deviation of a new row."""
    rare_id_dropout: float = 0.9
    """In training, an id reads the fallback row with a probability of this / the id's count."""
    steady_epochs: int = 0
    """The number of epochs before a plateau can cut the learning rates."""

    def for_rows(self, rows: int, ample_rows: float) -> Hyperparameters:
        """Return the settings scaled to the number of training rows.

        Batches shrink to give about 100 steps per epoch. Below `ample_rows`, `l2` and the exponent
        of `lr_decay` are multiplied by sqrt(rows / ample_rows).
        """
        batch_bits = int(math.log2(max(1, rows / _STEPS_AN_EPOCH)) + 0.5)
        share = min(1, rows / ample_rows) ** 0.5
        return replace(
            self,
            batch_size=min(self.batch_size, 1 << max(_LEAST_BATCH_BITS, batch_bits)),
            lr_decay=self.lr_decay**share,
            l2=self.l2 * share,
        )

    def with_settings_of(self, spec: JobSpec) -> Hyperparameters:
        """Adapt these defaults to the job's optimizer and warm start, then apply its settings."""
        train = spec.train
        chosen = self
        if spec.model.dropout is not None:
            chosen = replace(chosen, dropout=spec.model.dropout)
        if train.optimizer not in ("adagrad", "rowwise_adagrad"):
            # Gradients are means over the batch, so SGD needs a large rate and Adam a small one.
            lr = 2.0 if "sgd" in train.optimizer else 5e-3
            chosen = replace(chosen, lr=lr, epsilon=1e-5)
        if train.warm_start:
            # Start near the parent's final rates. At full rates, the new data would undo what the
            # parent has learnt.
            chosen = replace(
                chosen, lr=chosen.lr / 10, dense_lr=chosen.dense_lr / 10, steady_epochs=0
            )
        keys = {"batch_size", "lr", "dense_lr", "lr_decay", "l2"}
        chosen = replace(chosen, **train.model_dump(include=keys, exclude_none=True))
        # The default is for the gradient of a summed loss, and ours is a mean.
        return replace(chosen, epsilon=chosen.epsilon / chosen.batch_size)
