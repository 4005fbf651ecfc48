"""The histograms of a ranking version's training rows, against which served rows are compared."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from embeddings.keys import MISSING_KEY
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature
from recommender.features.schema import Schema

_QUANTILES = [*np.linspace(0, 1, 11), 0.99]
_MOST_IDS = 10
_LEAST_SHARE = 0.02  # the share of the rows that an id needs to get its own bin


@dataclass(frozen=True)
class Histogram:
    """A histogram of numbers by quantile, or of the commonest ids. The last bin is for missing."""

    edges: np.ndarray
    """Sorted: each bin's upper edge for numbers, or the keys that have their own bin for ids."""
    counts: np.ndarray
    """[edges + 2], or [edges + 1] if missing ids share the bin of the rare ids."""

    @staticmethod
    def of(values: np.ndarray, hides_rare_ids: bool = False) -> "Histogram":
        if values.dtype.kind == "f":
            known = values[~np.isnan(values)].astype(np.float64)
            # Give each quantile its own narrow bin, to isolate a very common value such as 0.
            cuts = np.quantile(known, _QUANTILES, method="nearest") if len(known) else known
            margins = 1e-5 * abs(cuts) + 1e-9
            edges = np.unique([cuts - margins, cuts + margins])
        else:
            keys, counts = np.unique(values[values != MISSING_KEY], return_counts=True)
            common = np.argsort(-counts)[:_MOST_IDS]
            edges = np.sort(keys[common[counts[common] >= _LEAST_SHARE * len(values)]])
        empty = Histogram(edges, np.zeros(len(edges) + 2 - hides_rare_ids))
        return Histogram(edges, empty.count(values))

    def count(self, values: np.ndarray) -> np.ndarray:
        """Return how many of these values fall in each bin."""
        bins, other = self.edges.searchsorted(values), len(self.edges)
        if values.dtype.kind == "f":
            bins[np.isnan(values)] = other + 1
        else:
            bins[self._keys[bins] != values] = other
            bins[values == MISSING_KEY] = len(self.counts) - 1
        return np.bincount(bins, minlength=len(self.counts)).astype(np.float64)

    @cached_property
    def _keys(self) -> np.ndarray:
        return np.append(self.edges, MISSING_KEY)


@dataclass(frozen=True)
class DriftReference:
    """The content of a version's drift file."""

    features: dict[str, Histogram]
    scores: Histogram
    mean_score: float

    @staticmethod
    def of(
        schema: Schema, rows: EncodedRows, scores: np.ndarray, thinned: Container[str]
    ) -> "DriftReference":
        """Build the histograms from training rows and their scores.

        For the features in `thinned`, `rows` cannot tell an id without a table row from a missing
        one, so rare and missing ids share a bin.
        """
        features = {
            name: Histogram.of(values, name in thinned and values.dtype.kind != "f")
            for name, values in watched_values(schema, rows)
        }
        return DriftReference(features, Histogram.of(scores), float(scores.mean()))

    def save(self, path: Path) -> None:
        tensors = {
            f"{kind}/{number}": getattr(histogram, kind)
            for number, histogram in enumerate([self.scores, *self.features.values()])
            for kind in ("edges", "counts")
        }
        save_tensors(path, tensors, {"features": list(self.features), "mean": self.mean_score})

    @staticmethod
    def load(path: Path) -> "DriftReference":
        file = TensorFile(path)
        names = file.notes["features"]
        scores, *features = (
            Histogram(file[f"edges/{number}"].copy(), file[f"counts/{number}"].copy())
            for number in range(1 + len(names))
        )
        return DriftReference(dict(zip(names, features, strict=True)), scores, file.notes["mean"])


def watched_values(schema: Schema, rows: EncodedRows) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each monitored feature's name, and per row its first number or its first id's key."""
    for feature in filter(_is_watched, schema.features):
        if feature.statistics:
            yield feature.name, rows.numbers[:, schema.number_columns[feature.name].start]
        else:
            name = feature.slots[0].name
            bags = rows.bags[name]
            keys = bags.ids if bags.offsets is None else bags.ids[bags.offsets[:-1]]
            keys = keys[rows.bag_of_row.get(name, slice(None))]
            yield feature.name, np.broadcast_to(keys, rows.size)


def _is_watched(feature: Feature) -> bool:
    """Exclude time features: recent requests share an hour and weekday, which is not drift."""
    return feature.value_kind != "time"
