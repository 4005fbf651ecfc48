"""The model that orders a blend's candidates: a linear part, and one hidden layer beside it.

It is fitted to the validation rows once for each of `FOLDS` folds of the users, each time without
that fold. A validation user is scored by the fit that never saw them, and a request by the mean of
all. So the validation metric is out of fold, and the served model has learnt from every user.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from embeddings.keys import mix

FOLDS = 3
_ROWS_AT_ONCE = 1024  # so that the hidden layer stays in the cache


def folds_of(user_keys: np.ndarray) -> np.ndarray:
    return (mix(user_keys, FOLDS) % np.uint64(FOLDS)).astype(np.int64)


@dataclass(frozen=True)
class Ranker:
    """Every array is float32. S is the number of signals, and H the width of the hidden layer."""

    least: np.ndarray
    most: np.ndarray
    """[S] each: the range of each signal during fitting. Signals are clipped to it."""
    linear: np.ndarray
    """[folds, S]"""
    hidden: np.ndarray
    """[folds, H, S]"""
    hidden_bias: np.ndarray
    output: np.ndarray
    """[folds, H] each."""

    @staticmethod
    def of_priors(priors: np.ndarray) -> Ranker:
        """Return a ranker with the prior weights, for a job with too few validation rows."""
        limit = np.full(len(priors), np.inf, np.float32)
        no_layer = np.zeros((FOLDS, 0), np.float32)
        hidden = np.zeros((FOLDS, 0, len(priors)), np.float32)
        return Ranker(-limit, limit, np.tile(priors, (FOLDS, 1)), hidden, no_layer, no_layer)

    def with_signals(self, is_added: np.ndarray) -> Ranker:
        """Return a ranker with extra signals of weight 0, at the places that `is_added` marks."""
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
        return {f"{name}/{field.name}": getattr(self, field.name) for field in fields(self)}

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray], name: str) -> Ranker:
        return Ranker(*(np.array(tensors[f"{name}/{field.name}"]) for field in fields(Ranker)))

    def scores(self, signals: np.ndarray, folds: np.ndarray | int | None = None) -> np.ndarray:
        """Return the scores, [candidates], of `signals`, [candidates, S].

        `folds` selects the fit that scores each candidate. By default all fits are averaged.
        """
        first_layer, biases, floors, second_layer = self._layers
        least, most = self.least[:, None], self.most[:, None]
        scores = np.empty((FOLDS, len(signals)), np.float32)
        for start in range(0, len(signals), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            hidden = first_layer @ np.minimum(np.maximum(signals[rows].T, least), most)
            hidden += biases
            scores[:, rows] = second_layer @ np.maximum(hidden, floors, out=hidden)
        if folds is None:
            return np.asarray(scores.mean(axis=0))
        return np.asarray(scores[folds, np.arange(len(signals))])

    @cached_property
    def _layers(self) -> tuple[np.ndarray, ...]:
        """The weights of all folds as two layers. A linear part is a hidden unit with no ReLU."""
        width = self.output.shape[1] + 1
        first = np.concatenate([self.hidden, self.linear[:, None]], axis=1)
        biases = np.pad(self.hidden_bias, [(0, 0), (0, 1)])
        floors = np.tile(np.append(np.zeros(width - 1), -np.inf), FOLDS)
        outputs = np.pad(self.output, [(0, 0), (0, 1)], constant_values=1)
        second = np.eye(FOLDS)[:, :, None] * outputs
        layers = (first.reshape(FOLDS * width, -1), biases.reshape(-1, 1), floors[:, None])
        return tuple(each.astype(np.float32) for each in (*layers, second.reshape(FOLDS, -1)))
