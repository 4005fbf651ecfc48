"""What an event of the live log means to one version."""

import numpy as np

from embeddings.keys import MISSING_KEY, keys_of
from recommender.config.job import JobSpec
from recommender.inference.live.events import EventArrays, identities
from recommender.store.histories import SEEN_ONLY
from recommender.store.live_log import EventPage
from recommender.store.version_data import VersionData

_USERS_AT_ONCE = 4096


class PageReader:
    """Weighs events as the version's job weighed its rows, and drops those that it cannot count."""

    def __init__(self, spec: JobSpec, data: VersionData) -> None:
        assert data.histories is not None and data.catalogue is not None
        self._spec = spec
        self._histories = data.histories
        self._item_keys = data.catalogue.keys
        self._has_clock = data.schema.events.has_clock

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
        hashes = identities(users, items, times, types)
        events = EventArrays(serials, users, items, times, self._strengths(weights), hashes)
        return events.take((serials > after) & ~np.isnan(weights) & ~self._is_stored(events))

    def _strengths(self, weights: np.ndarray) -> np.ndarray:
        """A recorded event has 1 in the job's `weight` column."""
        positive = np.where(weights > 0, weights, 0)
        if self._spec.weight and self._spec.weight.transform:
            positive = np.log1p(positive)
        strengths = np.where(weights > 0, self._histories.strengths(positive), SEEN_ONLY)
        return strengths.astype(np.float32)

    def _is_stored(self, events: EventArrays) -> np.ndarray:
        """bool [events]. A shop's nightly export holds the very orders that it has sent."""
        histories = self._histories
        is_stored = np.zeros(len(events), bool)
        if not self._has_clock:
            return is_stored
        assert histories.times is not None
        users = histories.find(np.unique(events.users[events.times <= histories.newest()]))
        for start in range(0, len(users), _USERS_AT_ONCE):
            some_users = users[start : start + _USERS_AT_ONCE]
            entries = histories.entries(some_users)
            types = np.full(len(entries.ids), MISSING_KEY)
            if histories.types is not None:
                types = histories.types[entries.ids]
            stored = identities(
                histories.users[some_users][entries.owners],
                self._item_keys[histories.items[entries.ids]],
                histories.times[entries.ids],
                types,
            )
            is_stored |= np.isin(events.identities, stored)
        return is_stored
