"""Finds the features that alone give the label away, on a sample of the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.data.leakage import leaked_variance
from recommender.data.rows import LabelledRows
from recommender.features.encoder import Feature
from recommender.features.schema import Target
from recommender.store.checks import LabelLeak

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 2_000_000


@dataclass
class LeakSample:
    """A bottom-k sample: the rows with the least hashes. Two such samples merge into one."""

    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    values: np.ndarray | None = None
    """float64 [rows, columns]: the labels, then each feature's number or a hash of its ids."""

    def add(self, features: Sequence[Feature], rows: LabelledRows, places: np.ndarray) -> None:
        """`places` are int64 [rows], and differ for all rows of the log."""
        hashes = mix(places)
        size = _sample_size(len(features) + rows.labels.shape[1])
        bound = self.hashes[-1] if len(self.hashes) == size else np.iinfo(np.uint64).max
        candidates = np.flatnonzero(hashes < bound)
        chosen = candidates[np.argsort(hashes[candidates])[:size]]
        if len(chosen):
            self.absorb(LeakSample(hashes[chosen], _summarised(features, rows.take(chosen))))

    def absorb(self, other: "LeakSample") -> None:
        parts = [sample.values for sample in (self, other) if sample.values is not None]
        if not parts:
            return
        hashes = np.concatenate([self.hashes, other.hashes])
        kept = np.argsort(hashes)[: _sample_size(parts[0].shape[1])]
        self.hashes = hashes[kept]
        self.values = np.concatenate(parts)[kept]

    def leaks(self, features: Sequence[Feature], targets: Sequence[Target]) -> list[LabelLeak]:
        if self.values is None:
            return []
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


def _summarised(features: Sequence[Feature], rows: LabelledRows) -> np.ndarray:
    """A feature of many numbers is judged by its first, which also shows whether it is missing."""
    columns = list(rows.labels.T.astype(np.float64))
    first_number = 0
    for feature in features:
        if feature.slots:
            columns.append(_bag_hashes(rows.bags[feature.slots[0].name]))
        else:
            columns.append(rows.numbers[:, first_number])
        first_number += len(feature.statistics)
    return np.stack(columns, axis=1)


def _bag_hashes(bags: Bags) -> np.ndarray:
    """float64 [bags]: whole numbers of 32 bits for one id, whose sums are exact."""
    return np.bincount(bags.owners, mix(bags.ids) >> np.uint64(32), len(bags))
