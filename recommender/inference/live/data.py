"""A version's data as it stands after some of the live log."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import is_among
from recommender.inference.live.clock import LogClock
from recommender.inference.live.events import EventArrays, LiveEvents
from recommender.inference.live.fields import LiveFields, LiveJoiner
from recommender.store.histories import SEEN_ONLY, Events, SplitPart, UserHistories, last_of_each
from recommender.store.identities import identities
from recommender.store.live_log import Fields
from recommender.store.recent_events import RecentEvents, bisect_each, newest_places
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import ItemChanges, VersionData


@dataclass(frozen=True)
class LiveData(VersionData):
    """`catalogue` has the added items too. `histories` and `sides` are as they are stored."""

    item_fields: LiveFields
    user_fields: LiveFields
    changes: ItemChanges
    events: LiveEvents
    clock: LogClock | None
    forgotten: np.ndarray
    """The rising keys of the users whom this version has, or may have, and must not serve."""

    @property
    def item_changes(self) -> ItemChanges:
        return self.changes

    @property
    def item_column_names(self) -> list[str]:
        return self.item_fields.columns

    def joiner(self, wanted: Collection[str], describes_items: bool = False) -> SideJoiner:
        return LiveJoiner(
            self.schema,
            self.sides,
            wanted,
            describes_items,
            self.catalogue,
            self.item_fields,
            self.user_fields,
        )

    def live_item_fields(self, keys: np.ndarray) -> list[Fields | None]:
        return self.item_fields.of_keys(keys)

    def is_forgotten(self, user_keys: np.ndarray) -> np.ndarray:
        return is_among(user_keys, self.forgotten)

    def is_in_side_table(self, user_key: np.ndarray) -> bool:
        (fields,) = self.user_fields.of_keys(user_key)
        if fields and any(fields.get(name) for name in self.user_fields.known):
            return True
        return not self.is_forgotten(user_key)[0] and super().is_in_side_table(user_key)

    @property
    def newest_time(self) -> float:
        assert self.clock is not None
        return self.clock.newest

    def ages(self, times: np.ndarray) -> np.ndarray:
        assert self.clock is not None
        return self.clock.ages(times)

    def live_counts_after(self, time: float) -> np.ndarray:
        assert self.catalogue is not None
        counts = np.zeros(len(self.catalogue))
        for run in self.events.runs:
            keys, sums = run.sums_after(time)
            positions = self.catalogue.find(keys)
            counts[positions[positions >= 0]] += sums[positions >= 0]
        return counts

    def recent_events(
        self,
        user_keys: np.ndarray,
        before: np.ndarray,
        length: int,
        last: SplitPart,
        as_live: bool = False,
    ) -> RecentEvents:
        """Without a clock, every live event comes after the stored ones, and before the row."""
        stored = super().recent_events(user_keys, before, length, last, as_live)
        users, user_of_row = np.unique(user_keys, return_inverse=True)
        owners, live = self.events.of_users(users)
        if not len(live):
            return stored
        # As in training, a view and its click at the same moment are one positive event.
        moments = identities(live.users, live.items, live.times)
        is_positive = live.strengths != SEEN_ONLY
        order = np.lexsort((live.times, owners))
        order = order[(is_positive | ~np.isin(moments, moments[is_positive]))[order]]
        live = live.take(order)
        offsets = offsets_of(np.bincount(owners[order], minlength=len(users)))
        starts = offsets[user_of_row]
        stops = offsets[user_of_row + 1]
        if self.clock:
            stops = bisect_each(starts, stops, live.times.take, before)
        places = newest_places(starts, stops, length)
        shown = live.take(places[places >= 0])
        events = RecentEvents.gathered(
            places >= 0, shown.items, shown.strengths != SEEN_ONLY, shown.times
        )
        return events.after(stored, by_time=self.clock is not None)

    def histories_of(self, user_keys: np.ndarray) -> UserHistories:
        histories = self.histories
        assert histories is not None
        users = np.where(self.is_forgotten(user_keys), -1, histories.find(user_keys))
        entries = histories.entries(users)
        owners = entries.owners
        items = histories.items[entries.ids].astype(np.int64)
        strengths = histories.entry_strengths(entries.ids)
        times = np.full(len(items), -np.inf)  # without a clock, they come before any live event
        if self.clock and histories.times is not None:
            times = histories.times[entries.ids]

        types = histories.types_of(entries.ids)
        live_owners, live = self.events.of_users(user_keys)
        if len(live):
            owners, items, strengths, times, types = self._merged(
                (owners, items, strengths, times, types), live_owners, live
            )

        seen = Bags(items, offsets_of(np.bincount(owners, minlength=len(users))))
        is_positive = strengths != SEEN_ONLY
        is_unweighted = histories.weights is None and (strengths[is_positive] == 1).all()
        weights = None if is_unweighted else strengths
        liked = Bags(items, seen.offsets, weights)
        if not is_positive.all():
            liked = liked.where(is_positive)
        ages = self.clock.ages(times[is_positive]) if self.clock else None
        return UserHistories(seen, Events(liked, ages), types, is_positive)

    def _merged(
        self, stored: tuple[np.ndarray, ...], live_owners: np.ndarray, live: EventArrays
    ) -> list[np.ndarray]:
        """Return the columns of both, by owner and time. Ties keep the log's order."""
        assert self.catalogue is not None
        added = (
            live_owners,
            self.catalogue.find(live.items),
            live.strengths,
            live.times,
            live.types,
        )
        columns = [np.concatenate(pair) for pair in zip(stored, added, strict=True)]
        owners, items, strengths, times, _ = columns
        order = np.lexsort((times, owners))
        order = order[items[order] >= 0]
        if not self.schema.events.keeps_repeats:
            # One entry for each item: its strongest event. A refund after that stays too.
            pairs = (owners << 32 | items)[order]
            ranks = np.argsort(-strengths[order], kind="stable")
            _, firsts = np.unique(pairs[ranks], return_index=True)
            lasts = last_of_each(pairs)
            order = order[np.union1d(ranks[firsts], lasts[strengths[order[lasts]] == SEEN_ONLY])]
        return [column[order] for column in columns]
