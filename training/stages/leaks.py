"""Detects label leakage: single features that predict the label on a sample of training rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.data.leakage import leaked_variance
from recommender.features.encoder import Feature
from recommender.features.schema import Target
from recommender.models.sources import largest
from recommender.store.checks import LabelLeak
from training.ingest.log import LogRows

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 2_000_000


@dataclass(frozen=True)
class LeakSample:
    """A bottom-k sample: the rows with the smallest hashes. Two such samples merge into one."""

    hashes: np.ndarray
    values: np.ndarray
    """float64 [rows, columns]: the labels, then each feature's number or a hash of its ids."""

    @staticmethod
    def of(features: Sequence[Feature], rows: LogRows, among: np.ndarray) -> "LeakSample":
        """Sample from the rows whose indices are in `among`."""
        assert rows.label is not None
        hashes = mix(rows.place[among])
        chosen = largest(~hashes, _sample_size(len(features) + rows.label.shape[1]))
        return LeakSample(hashes[chosen], _summarised(features, rows.take(among[chosen])))

    def __add__(self, other: "LeakSample") -> "LeakSample":
        hashes = np.append(self.hashes, other.hashes)
        kept = np.argsort(hashes)[: _sample_size(self.values.shape[1])]
        return LeakSample(hashes[kept], np.concatenate([self.values, other.values])[kept])

    def leaks(self, features: Sequence[Feature], targets: Sequence[Target]) -> list[LabelLeak]:
        label_columns, columns = np.split(self.values.T, [len(targets)])
        leaks = []
        for target, labels in zip(targets, label_columns, strict=True):
            for feature, values in zip(features, columns, strict=True):
                share = leaked_variance(values, labels, is_ordered=not feature.slots)
                if share is not None:
                    leak = LabelLeak(
                        feature=feature.name, explained=round(share, 3), label=target.name
                    )
                    leaks.append(leak)
        return leaks


def _sample_size(columns: int) -> int:
    return min(_SAMPLE_ROWS, _SAMPLE_CELLS // columns)


def _summarised(features: Sequence[Feature], rows: LogRows) -> np.ndarray:
    """Return float64 [rows, labels + features], with one value per feature.

    A feature with several numbers is represented by its first, which also shows if it is missing.
    """
    assert rows.label is not None
    columns = list(rows.label.T.astype(np.float64))
    first_number = 0
    for feature in features:
        if feature.slots:
            columns.append(_bag_hashes(rows.bags[feature.slots[0].name]))
        else:
            columns.append(rows.numbers[:, first_number])
        first_number += len(feature.statistics)
    return np.stack(columns, axis=1)


def _bag_hashes(bags: Bags) -> np.ndarray:
    """Return float64 [bags]: the sum of each bag's id hashes. 32-bit hashes keep the sums exact."""
    return np.bincount(bags.owners, mix(bags.ids) >> np.uint64(32), len(bags))
