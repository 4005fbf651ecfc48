"""The model that orders a blend's candidates: a linear part, and one hidden layer beside it.

It is fitted to the validation rows once for each of `FOLDS` folds of the users, each time without
that fold. A validation user is scored by the fit that never saw them, and a request by the mean of
all. So the validation metric is honest, and the served model has learnt from every user.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from embeddings.keys import mix

FOLDS = 3


def folds_of(user_keys: np.ndarray) -> np.ndarray:
    return (mix(user_keys, FOLDS) % np.uint64(FOLDS)).astype(np.int64)


@dataclass(frozen=True)
class Ranker:
    """Every array is float32. S is the number of signals, and H the width of the hidden layer."""

    least: np.ndarray
    most: np.ndarray
    """[S] each. A signal is held within the range that fitting saw."""
    linear: np.ndarray
    """[folds, S]"""
    hidden: np.ndarray
    """[folds, H, S]"""
    hidden_bias: np.ndarray
    output: np.ndarray
    """[folds, H] each."""

    @staticmethod
    def of_priors(priors: np.ndarray) -> Ranker:
        """Fixed weights, for a job with too few validation rows to learn from."""
        limit = np.full(len(priors), np.inf, np.float32)
        no_layer = np.zeros((FOLDS, 0), np.float32)
        hidden = np.zeros((FOLDS, 0, len(priors)), np.float32)
        return Ranker(-limit, limit, np.tile(priors, (FOLDS, 1)), hidden, no_layer, no_layer)

    def with_signals(self, is_added: np.ndarray) -> Ranker:
        """Return the same scores from more signals. `is_added` marks the new ones among all."""
        places = (~is_added).cumsum()[is_added]
        limits = {"least": -np.inf, "most": np.inf, "linear": 0, "hidden": 0}
        return replace(
            self,
            **{
                name: np.insert(getattr(self, name), places, value, -1)
                for name, value in limits.items()
            },
        )

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        return {f"{name}/{field}": array for field, array in vars(self).items()}

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray], name: str) -> Ranker:
        return Ranker(*(np.array(tensors[f"{name}/{field.name}"]) for field in fields(Ranker)))

    def scores(self, signals: np.ndarray, fold: int | None = None) -> np.ndarray:
        """[candidates], from `signals` [candidates, S]."""
        folds = slice(None) if fold is None else slice(fold, fold + 1)
        signals = np.minimum(np.maximum(signals, self.least), self.most)
        hidden = signals @ self.hidden[folds].reshape(-1, signals.shape[1]).T
        hidden += self.hidden_bias[folds].ravel()
        total = np.maximum(hidden, 0) @ self.output[folds].ravel()
        linear = self.linear[folds]
        return np.asarray((total + signals @ linear.sum(axis=0)) / len(linear))
