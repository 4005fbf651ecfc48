"""What an event of the live log means to one version."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, keys_of
from recommender.config.job import JobSpec
from recommender.data.frame import Column, Frame
from recommender.features.conditions import labels
from recommender.features.schema import Schema
from recommender.inference.live.events import EventArrays
from recommender.store.histories import SEEN_ONLY
from recommender.store.identities import identities, is_in_histories
from recommender.store.live_log import EventPage
from recommender.store.version_data import VersionData


class PageReader:
    """Weighs events as the version's job weighed its rows, and drops those that it cannot count."""

    def __init__(self, spec: JobSpec, data: VersionData) -> None:
        assert data.histories is not None
        self._spec = spec
        self._histories = data.histories
        self._data = data

    def __call__(self, page: EventPage, after: int) -> EventArrays:
        """Those after a serial whose type the job lists, and which its files did not hold too."""
        serials = np.array(page.serials, np.int64)
        users = keys_of(page.users)
        items = keys_of(page.items)
        times = np.array(page.times, np.float64)
        weights = np.ones(len(serials))
        types = np.full(len(serials), MISSING_KEY)
        if self._spec.event:
            by_type = self._spec.event.weights
            weights = np.array([by_type.get(name or "", np.nan) for name in page.types])
            types = keys_of(page.types)
        elif self._data.schema.task == "binary":
            weights = np.nan_to_num(main_labels(self._data.schema, page.types), nan=1)
            types = np.where(weights > 0, types, 0)  # a view and its click may come together
        hashes = identities(users, items, times, types)
        events = EventArrays(serials, users, items, times, self._strengths(weights), hashes)
        return events.take((serials > after) & ~np.isnan(weights) & ~self._is_stored(events, types))

    def _strengths(self, weights: np.ndarray) -> np.ndarray:
        """A recorded event has 1 in the job's `weight` column."""
        positive = np.where(weights > 0, weights, 0)
        if self._spec.weight and self._spec.weight.transform:
            positive = np.log1p(positive)
        strengths = np.where(weights > 0, self._histories.strengths(positive), SEEN_ONLY)
        return strengths.astype(np.float32)

    def _is_stored(self, events: EventArrays, types: np.ndarray) -> np.ndarray:
        """bool [events]. A shop's nightly export holds the very orders that it has sent."""
        is_stored = np.zeros(len(events), bool)
        if self._data.schema.events.has_clock:
            old = np.flatnonzero(events.times <= self._histories.newest())
            is_stored[old] = is_in_histories(
                self._data, events.users[old], events.items[old], events.times[old], types[old]
            )
        return is_stored


def main_labels(schema: Schema, types: Sequence[str | None]) -> np.ndarray:
    """Events' types as values of the main label's column. NaN where there is none to be read."""
    frame = Frame(len(types), {schema.label_columns[0]: Column.of(pa.array(types, pa.string()))})
    values = labels(replace(schema, targets=schema.targets[:1]), frame)[:, 0]
    return np.where(np.array([name is None for name in types], bool), np.nan, values)
