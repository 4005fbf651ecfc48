"""What an event of the live log means to one version."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, id_key, keys_of
from recommender.config.job import JobSpec
from recommender.data.event_names import DEFAULT_WEIGHTS, SHOWN, UNDO, default_type, kind_of
from recommender.data.frame import Column, Frame
from recommender.features.conditions import labels
from recommender.features.schema import Schema
from recommender.log.histories import SEEN_ONLY
from recommender.log.identity import LONGEST_DELAY, EventKeys
from recommender.log.live_events import EventArrays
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
        """Return those after a serial that the job can count, and that its files did not hold."""
        serials = np.array(page.serials, np.int64)
        users = keys_of(page.users)
        items = keys_of(page.items)
        times = np.array(page.times, np.float64)
        names = Column.of(pa.array(page.types, pa.string()))
        weights, types = map(names.spread, self._meanings(list(names.values)))
        # An impression and its click may come together.
        hashes = EventKeys(users, items, times, np.where(weights > 0, types, ~types)).hashes()
        strengths = self._strengths(weights)
        events = EventArrays(
            serials, users, items, times, strengths, hashes, types, times, np.zeros_like(strengths)
        )
        senders = Column.of(pa.array(page.users, pa.string()))
        is_nobody = senders.spread(
            np.array(list(map(self._data.schema.is_placeholder, senders.values)))
        )
        return events.take(
            (serials > after) & ~is_nobody & ~np.isnan(weights) & ~self._is_stored(events, page)
        )

    def _meanings(self, names: list[str | None]) -> tuple[np.ndarray, np.ndarray]:
        """Return each type's weight, or NaN if it does not count, and its key in the histories."""
        if self._spec.event:
            by_type = self._spec.event.weights
            return np.array([by_type.get(name or "", np.nan) for name in names]), keys_of(names)

        kinds = list(map(default_type, names))
        is_shown = np.array([kind_of(name) == SHOWN for name in names], bool)
        weights = np.array([DEFAULT_WEIGHTS.get(kind or "", 1.0) for kind in kinds])
        if self._data.schema.task != "binary":
            return np.where(is_shown, np.nan, weights), keys_of(kinds)
        given = main_labels(self._data.schema, names)
        weights = np.where(np.isnan(given), (weights > 0) & ~is_shown, given)
        undoes = np.array([kind == UNDO for kind in kinds], bool) & (weights == 0)
        return weights, np.where(undoes, id_key(UNDO), MISSING_KEY)

    def _strengths(self, weights: np.ndarray) -> np.ndarray:
        """A recorded event has 1 in the job's `weight` column."""
        positive = np.where(weights > 0, weights, 0)
        if self._spec.weight and self._spec.weight.transform and not self._data.schema.has_label:
            positive = np.log1p(positive)
        strengths = np.where(weights > 0, self._histories.strengths(positive), SEEN_ONLY)
        return strengths.astype(np.float32)

    def _is_stored(self, events: EventArrays, page: EventPage) -> np.ndarray:
        """Return bool [events]. A shop's nightly export holds the very orders that it has sent."""
        is_stored = np.zeros(len(events), bool)
        if self._data.schema.events.has_clock:
            keys = EventKeys(events.users, events.items, events.times, events.types, page.ids)
            may_be_stored = events.times < self._histories.newest() + LONGEST_DELAY
            old = np.flatnonzero(may_be_stored | (self._histories.event_ids is not None))
            is_stored[old] = self._data.log.contains(keys.take(old), page.is_stamped[old])
        return is_stored


def main_labels(schema: Schema, types: Sequence[str | None]) -> np.ndarray:
    """Events' types as values of the main label's column. NaN where there is none to be read."""
    frame = Frame(len(types), {schema.label_columns[0]: Column.of(pa.array(types, pa.string()))})
    values = labels(replace(schema, targets=schema.targets[:1]), frame)[:, 0]
    return np.where(np.array([name is None for name in types], bool), np.nan, values)
