"""A version's data with the live log applied up to some point."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embeddings.keys import is_among
from recommender.data.frame import Column, Frame
from recommender.inference.live.fields import LiveFields, LiveJoiner
from recommender.inference.live.sign_ins import Accounts
from recommender.log.clock import LogClock
from recommender.log.event_log import EventLog
from recommender.log.live_events import LiveEvents
from recommender.log.window_counts import WindowCounts
from recommender.store.item_times import ItemTimes
from recommender.store.live_log import Fields
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import ItemChanges, VersionData


@dataclass(frozen=True)
class LiveData(VersionData):
    """One state of the live data. `catalogue` includes added items.

    `histories` and `sides` are unchanged from the stored version.
    """

    item_fields: LiveFields
    user_fields: LiveFields
    changes: ItemChanges
    times: ItemTimes
    events: LiveEvents
    clock: LogClock | None
    forgotten: np.ndarray
    """The sorted keys of the users whose stored data, if this version has any, must not be used."""
    accounts: Accounts
    withdrawn: WindowCounts
    count_revision: int
    """The value of `WindowCounts.revision`. That class also describes `withdrawn`."""

    @cached_property
    def window_counts(self) -> WindowCounts:
        return WindowCounts(
            self.schema, self.log, self.item_values, self.count_revision, self.withdrawn
        )

    @cached_property
    def log(self) -> EventLog:
        assert self.histories is not None and self.catalogue is not None
        return EventLog(
            self.schema.events,
            self.histories,
            self.catalogue,
            self.events,
            self.clock,
            self.forgotten,
            self.last_part,
        )

    @property
    def item_changes(self) -> ItemChanges:
        return self.changes

    @property
    def item_times(self) -> ItemTimes:
        return self.times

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

    def user_frame(self, user_keys: np.ndarray) -> Frame:
        frame = super().user_frame(user_keys)
        records = self.user_fields.of_keys(user_keys) if self.user_fields.by_key else []
        for name in self.join.wanted & set().union(*filter(None, records)):
            pairs = zip(records, frame.texts(name), strict=True)
            frame.set(name, Column([(live or {}).get(name, stored) for live, stored in pairs]))
        return frame

    def live_item_fields(self, keys: np.ndarray) -> list[Fields | None]:
        return self.item_fields.of_keys(keys)

    def is_forgotten(self, user_keys: np.ndarray) -> np.ndarray:
        return is_among(user_keys, self.forgotten)

    def is_in_side_table(self, user_key: np.ndarray) -> bool:
        (fields,) = self.user_fields.of_keys(user_key)
        if fields and any(fields.get(name) for name in self.user_fields.known):
            return True
        return not self.is_forgotten(user_key)[0] and super().is_in_side_table(user_key)
