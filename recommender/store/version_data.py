"""The part of a version that belongs to no component."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from embeddings.tensorfile import chunks
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.histories import Histories, SplitPart, UserHistories
from recommender.store.live_log import Fields
from recommender.store.recent_events import HistoryRows, RecentEvents, recent_entries, stored_events
from recommender.store.side_tables import SideJoiner, SideTable, load_sides


@dataclass(frozen=True)
class ItemChanges:
    """Which items the live log has touched, and which may be listed."""

    revision: int
    """It rises with each batch of changes."""
    revised_at: np.ndarray
    """int32 [items]: the revision of each one's last change, or 0."""
    hidden: np.ndarray
    unlisted: np.ndarray
    """These two are sorted positions. An unlisted item is one that the item table lacks."""

    def after(
        self, positions: np.ndarray, is_hidden: np.ndarray, is_unlisted: np.ndarray, item_count: int
    ) -> ItemChanges:
        def with_flags(members: np.ndarray, flags: np.ndarray) -> np.ndarray:
            is_member = np.zeros(item_count, bool)
            is_member[members] = True
            is_member[positions] = flags
            return np.flatnonzero(is_member)

        revised_at = np.pad(self.revised_at, (0, item_count - len(self.revised_at)))
        revised_at[positions] = self.revision + 1
        hidden = with_flags(self.hidden, is_hidden)
        unlisted = with_flags(self.unlisted, is_unlisted)
        return ItemChanges(self.revision + 1, revised_at, hidden, unlisted)

    @cached_property
    def withheld(self) -> np.ndarray:
        """The sorted positions that are in no list."""
        return np.union1d(self.hidden, self.unlisted) if len(self.unlisted) else self.hidden

    @cached_property
    def shown(self) -> np.ndarray:
        """The sorted positions of all other items."""
        return np.delete(np.arange(len(self.revised_at)), self.withheld)


@dataclass(frozen=True)
class VersionData:
    """The schema, side tables, catalogue and histories, which all components share.

    `LiveData` overrides the methods whose answers the live log can change.
    """

    schema: Schema
    sides: list[SideTable]
    catalogue: Catalogue | None
    histories: Histories | None
    """These two exist when the job names a `user` and an `item`."""

    @staticmethod
    def open(folder: Path, schema: Schema) -> VersionData:
        sides = load_sides(folder, schema)
        if not schema.has_catalogue:
            return VersionData(schema, sides, None, None)
        catalogue = Catalogue.load(folder / layout.CATALOGUE)
        return VersionData(schema, sides, catalogue, Histories(folder / layout.HISTORIES))

    @cached_property
    def join(self) -> SideJoiner:
        return self.joiner(self.schema.feature_columns)

    def joiner(self, wanted: Collection[str], describes_items: bool = False) -> SideJoiner:
        return SideJoiner(self.schema, self.sides, wanted, describes_items, self.catalogue)

    @property
    def item_column_names(self) -> list[str]:
        """All that a request can filter on."""
        return self.stored_item_columns

    @property
    def stored_item_columns(self) -> list[str]:
        """Of the catalogue and the item's side tables, the item's id first."""
        assert self.catalogue is not None
        sides = [self.schema.sides[number] for number in self.schema.item_sides]
        names = [*self.catalogue.columns, *(name for side in sides for name in side.columns)]
        return list(dict.fromkeys(names))

    @property
    def item_changes(self) -> ItemChanges:
        return self._no_changes

    @cached_property
    def _no_changes(self) -> ItemChanges:
        assert self.catalogue is not None
        revised_at = np.zeros(len(self.catalogue), np.int32)
        return ItemChanges(0, revised_at, np.empty(0, np.int64), self.catalogue.unlisted)

    def live_item_fields(self, keys: np.ndarray) -> list[Fields | None]:
        return [None] * len(keys)

    def is_forgotten(self, user_keys: np.ndarray) -> np.ndarray:
        return np.zeros(len(user_keys), bool)

    def is_in_side_table(self, user_key: np.ndarray) -> bool:
        """`user_key` is [1]."""
        for side, table in zip(self.schema.sides, self.sides, strict=True):
            if side.key == self.schema.user and table.find(user_key)[0] >= 0:
                return True
        return False

    def histories_of(self, user_keys: np.ndarray) -> UserHistories:
        assert self.histories is not None
        entries = self.histories.entries(self.histories.find(user_keys))
        return UserHistories(
            self.histories.items_of(entries),
            self.histories.events(entries),
            self.histories.types_of(entries.ids),
            self.histories.is_positive(entries.ids),
        )

    def recent_events(
        self,
        user_keys: np.ndarray,
        before: np.ndarray,
        length: int,
        last: SplitPart,
        as_live: bool = False,
    ) -> RecentEvents:
        """See `recent_entries`."""
        assert self.histories is not None and self.catalogue is not None
        users = np.where(self.is_forgotten(user_keys), -1, self.histories.find(user_keys))
        entries = recent_entries(self.histories, users, before, length, last)
        return stored_events(self.histories, self.catalogue.keys, entries, as_live)

    def with_events_before(
        self,
        rows: EncodedRows,
        user_keys: np.ndarray,
        times: np.ndarray,
        length: int,
        last: SplitPart,
        just_had: np.ndarray | None = None,
        as_live: bool = False,
    ) -> HistoryRows:
        """A row whose time is NaN is happening now, after all that is known of its user.

        `just_had` has item keys, oldest first, which every row's user has had since. With
        `as_live`, stored entries stand in for live events, as an evaluation needs.
        """
        if (user_keys == user_keys[0]).all() and len(np.unique(times)) == 1:
            user_keys = user_keys[:1]
            times = times[:1]
        is_now = np.isnan(times)
        events = self.recent_events(
            user_keys, np.where(is_now, np.inf, times), length, last, as_live
        )
        if just_had is not None and len(just_had):
            newest = np.tile(just_had[::-1][:length], (len(times), 1))
            signs = np.ones(newest.shape, np.int8)
            added = RecentEvents(newest, signs, np.full(newest.shape, np.inf), signs == 0)
            events = added.after(events, by_time=False)
        ages = None
        if self.schema.events.has_clock:
            ages = np.nan_to_num(times)[:, None] - events.times
            from_now = is_now[:, None] & np.isfinite(events.times)
            ages[from_now] = self.ages(events.times[from_now])
        elif self.schema.events.marks_stored_events:
            ages = events.nominal_ages
        # A history is up to date if it has a live event, or if the row is within the stored log.
        is_current = as_live | ((events.signs != 0) & ~events.is_stored).any(axis=1)
        if self.schema.events.has_clock and self.histories is not None:
            is_current |= (times <= self.histories.newest()) & (last == SplitPart.TEST)
        flags = np.broadcast_to(is_current[:, None, None], (*events.signs.shape, 1))
        return HistoryRows.of(rows, events.items, np.append(events.signals(ages), flags, axis=2))

    def ages(self, times: np.ndarray) -> np.ndarray:
        """In seconds, as of the newest event. For a log with a clock."""
        assert self.histories is not None
        return self.histories.ages(times)

    @property
    def newest_time(self) -> float:
        """Of any event, for a log with a clock."""
        assert self.histories is not None
        return self.histories.newest()

    def live_counts_after(self, time: float) -> np.ndarray:
        """[items]: what live events add to the votes after a time. It is the caller's to change."""
        return np.zeros(len(self.catalogue or ()))

    @property
    def knows_positives(self) -> bool:
        """Format 1 stored a binary model's histories without the labels."""
        assert self.histories is not None
        return self.schema.task != "binary" or self.histories.weights is not None

    def require_positives(self, field: str) -> None:
        if not self.knows_positives:
            message = "this version has not kept which rows were positive. Train the model again."
            raise InputError(message, field)

    @cached_property
    def longest_history(self) -> int:
        assert self.histories is not None
        return int(np.diff(self.histories.offsets).max(initial=0))

    def encode(self, frame: Frame) -> EncodedRows:
        """All features. This and the next two first fill the frame from the side tables."""
        return encode(self.schema, self.schema.features, self.join(frame))

    def encode_context(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.context_features, self.join(frame))

    def encode_items(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.item_features, self.join(frame))

    def encode_catalogue(self) -> EncodedRows:
        """The item features of every item: row i is the item at position i."""
        assert self.catalogue is not None
        blocks = []
        for rows in chunks(len(self.catalogue), 64):
            frame = self.catalogue.frame(np.arange(rows.start, rows.stop))
            blocks.append(self.encode_items(frame).filled_out())
        return EncodedRows.concat(blocks)
