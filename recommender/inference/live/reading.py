"""Converts events of the live log to the keys and weights of one version."""

from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, keys_of
from recommender.config.filters import alternatives, conditions_in
from recommender.config.job import JobSpec
from recommender.data.event_names import DEFAULT_WEIGHTS, FAILED, SHOWN, UNDO, default_type, kind_of
from recommender.data.frame import Column, Frame
from recommender.features.conditions import are_positive_types, label_type_keys, passes
from recommender.log.histories import SEEN_ONLY
from recommender.log.identity import LONGEST_DELAY, EventKeys
from recommender.log.live_events import EventArrays
from recommender.store.live_log import EventPage, context_columns, type_in_job
from recommender.store.version_data import VersionData


class Arrivals(NamedTuple):
    """A batch of events for an `Overlay` to apply."""

    events: EventArrays
    new_items: dict[int, str]
    """The ids, by key, of the items that these events add if the catalogue still lacks them."""


class PageReader:
    """Weights events as the version's job weighted its rows, and drops those that cannot count."""

    def __init__(self, spec: JobSpec, data: VersionData) -> None:
        assert data.histories is not None
        self._spec = spec
        self._histories = data.histories
        self._data = data
        self._adds_items = spec.catalogue == "all" or not any(
            side.key == spec.item for side in data.schema.sides
        )

    def __call__(self, page: EventPage, after: int) -> Arrivals:
        """Return the usable events after the serial `after` that the version does not yet store."""
        serials = np.array(page.serials, np.int64)
        users = keys_of(page.users)
        items = keys_of(page.items)
        times = np.array(page.times, np.float64)
        names = Column.of(pa.array(page.types, pa.string()))
        weights, types = map(names.spread, self._meanings(list(names.values)))
        strengths = self._strengths(weights, page)
        keys = EventKeys(users, items, times, types)
        events = EventArrays.of(
            serials, keys, strengths, self._baskets(page, keys), self._contexts(page)
        )
        senders = Column.of(pa.array(page.users, pa.string()))
        is_nobody = senders.spread(
            np.array(list(map(self._data.schema.is_placeholder, senders.values)))
        )
        is_read = (
            (serials > after) & ~is_nobody & ~np.isnan(weights) & ~self._is_stored(events, page)
        )
        if self._data.schema.counts:
            is_read &= self._passes_filter(page)
        new_items = {}
        if self._adds_items:  # a refund of an unknown item does not add it to the catalogue
            is_new = (self._data.log.items.find(items) < 0) & is_read
            is_new &= (strengths > 0) | self._data.schema.events.are_impressions(
                types, strengths > 0
            )
            new_items = dict(zip(items[is_new].tolist(), compress(page.items, is_new), strict=True))
        return Arrivals(events.take(is_read), new_items)

    def _passes_filter(self, page: EventPage) -> np.ndarray:
        """Return bool [events]: whether each passes the job's `data.filter`, as training rows did.

        Only the clauses on an event's type and context are tested.
        """
        schema, label = self._data.schema, self._data.schema.targets[0].label
        conditions = conditions_in(self._spec.data.filter)
        names = [each.column for each in conditions if each.column in schema.occasion_columns]
        columns = context_columns(page.contexts, names)
        if label.is_test:
            columns[label.column] = pa.array(page.types, pa.string())
        frame = Frame(len(page.serials), {name: Column.of(each) for name, each in columns.items()})
        passing = np.ones(frame.size, bool)
        for clause in map(alternatives, self._spec.data.filter):
            if all(each.column in columns for each in clause):
                passing &= np.any([passes(schema, each, frame) for each in clause], axis=0)
        return passing

    def _meanings(self, names: list[str | None]) -> tuple[np.ndarray, np.ndarray]:
        """Return each type's weight, or NaN if it does not count, and its key in the histories."""
        if self._spec.event:
            by_type = {SHOWN: 0.0} | self._spec.event.weights
            names = [type_in_job(self._spec, name) for name in names]
            return np.array([by_type.get(name or "", np.nan) for name in names]), keys_of(names)
        kinds = list(map(default_type, names))
        weights = np.array([DEFAULT_WEIGHTS.get(kind or "", 1.0) for kind in kinds])
        schema = self._data.schema
        if schema.task != "binary":
            is_failure = np.array([kind_of(name) == FAILED for name in names], bool)
            return np.where(is_failure, np.nan, weights), keys_of(kinds)
        weights = are_positive_types(schema, names).astype(np.float64)
        if schema.counts:
            return weights, label_type_keys(schema, names)
        is_typed = np.array([kind in (UNDO, SHOWN) for kind in kinds], bool) & (weights == 0)
        return weights, np.where(is_typed, keys_of(kinds), MISSING_KEY)

    def _strengths(self, weights: np.ndarray, page: EventPage) -> np.ndarray:
        """Return each event's strength, or `SEEN_ONLY`, given the weight of its type.

        A live event has 1 in the job's `weight` column, unless that is the column of its `value`.
        """
        positive = np.where(weights > 0, weights, 0)
        weight = None if self._data.schema.has_label else self._spec.weight
        if weight and weight.column == self._spec.value_column:
            positive = positive * np.nan_to_num(np.array(page.values, float), nan=1).clip(0)
        if weight and weight.transform:
            positive = np.log1p(positive)
        return np.where(weights > 0, self._histories.strengths(positive), SEEN_ONLY)

    def _baskets(self, page: EventPage, events: EventKeys) -> np.ndarray:
        """Return each event's basket key, or `MISSING_KEY` if the job has no `basket`.

        As in training, an event without a basket gets one of its own.
        """
        if not self._spec.basket:
            return np.full(len(events.users), MISSING_KEY)
        baskets = keys_of(page.baskets)
        return np.where(baskets == MISSING_KEY, events.hashes().view(np.int64), baskets)

    def _contexts(self, page: EventPage) -> np.ndarray:
        schema = self._data.schema
        names = schema.events.context_columns
        keys = np.empty((len(page.serials), len(names)), np.int64)
        for place, (name, values) in enumerate(context_columns(page.contexts, names).items()):
            frame = Frame.of(pa.table({name: values}))
            # A `count` feature may group by a column of the user's side table.
            if schema.has_label and name in schema.joined_columns:
                frame.set(str(schema.user), Column(page.users))
                frame = self._data.joiner([name])(frame)
            keys[:, place] = frame.keys(name)
        return keys

    def _is_stored(self, events: EventArrays, page: EventPage) -> np.ndarray:
        """Return bool [events]: whether each is already in the stored histories.

        A shop's nightly export contains the same orders that it has sent as live events.
        """
        is_stored = np.zeros(len(events), bool)
        if self._data.schema.events.has_clock:
            types = None if self._data.schema.has_label else events.types
            keys = EventKeys(events.users, events.items, events.times, types, page.ids)
            may_be_stored = events.times < self._data.log.now + LONGEST_DELAY
            old = np.flatnonzero(may_be_stored | (self._histories.event_ids is not None))
            is_stored[old] = self._data.log.contains(keys.take(old), page.is_stamped[old])
        return is_stored
