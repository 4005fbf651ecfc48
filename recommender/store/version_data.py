"""The data of a version that all of its components share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from embeddings.tensorfile import chunks
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.log.event_log import EventLog
from recommender.log.histories import Histories, SplitPart
from recommender.log.window_counts import WindowCounts
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.item_times import ItemTimes, read_item_time
from recommender.store.live_log import Fields
from recommender.store.side_tables import SideJoiner, SideTable, load_sides
from recommender.tasks import HERE, Tasks


@dataclass(frozen=True)
class ItemChanges:
    """Which items the live log has touched, and which may be listed."""

    revision: int
    """Incremented with each batch of changes."""
    revised_at: np.ndarray
    """int32 [items]: the revision of each item's last change, or 0."""
    hidden: np.ndarray
    unlisted: np.ndarray
    """This and `hidden` are sorted positions. An unlisted item is one that the item table lacks."""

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
        """The sorted positions of the hidden and unlisted items, which no list may contain."""
        return np.union1d(self.hidden, self.unlisted) if len(self.unlisted) else self.hidden

    @cached_property
    def shown(self) -> np.ndarray:
        """The sorted positions of the items that are not `withheld`."""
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
    """This and `catalogue` are None unless the job names a `user` and an `item`."""
    tasks: Tasks = field(default=HERE, kw_only=True)
    last_part: int = field(default=SplitPart.TEST, kw_only=True)
    """The last `SplitPart` to read. A replay sends the events of later parts as live events."""

    @staticmethod
    def open(folder: Path, schema: Schema) -> VersionData:
        sides = load_sides(folder, schema)
        if not schema.has_catalogue:
            return VersionData(schema, sides, None, None)
        catalogue = Catalogue.load(folder / layout.CATALOGUE)
        return VersionData(schema, sides, catalogue, Histories(folder / layout.HISTORIES))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the fields, and none of the cached values that are derived from them."""
        return partial(type(self), last_part=self.last_part), tuple(
            getattr(self, each.name) for each in fields(self) if not each.kw_only
        )

    @cached_property
    def log(self) -> EventLog:
        """The event log. It needs a model with a catalogue."""
        assert self.histories is not None and self.catalogue is not None
        return EventLog(
            self.schema.events,
            self.histories,
            self.catalogue,
            last=self.last_part,
            tasks=self.tasks,
        )

    @cached_property
    def window_counts(self) -> WindowCounts:
        return WindowCounts(self.schema, self.log, self.item_values)

    def item_values(self, name: str, item_keys: np.ndarray) -> np.ndarray:
        """Return the key of each item's value of an `id` feature."""
        assert self.catalogue is not None
        positions, index = np.unique(self.catalogue.find(item_keys), return_inverse=True)
        return self.joiner([name])(self.catalogue.frame(positions)).role_keys(name)[index]

    @cached_property
    def join(self) -> SideJoiner:
        return self.joiner(self.schema.feature_columns)

    def joiner(self, wanted: Collection[str], describes_items: bool = False) -> SideJoiner:
        return SideJoiner(self.schema, self.sides, wanted, describes_items, self.catalogue)

    @property
    def item_column_names(self) -> list[str]:
        """The item columns that a request can filter on."""
        return self.stored_item_columns

    @property
    def stored_item_columns(self) -> list[str]:
        """The columns of the catalogue and of the item side tables, with the item id first."""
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

    @property
    def item_times(self) -> ItemTimes:
        return self._stored_item_times

    @cached_property
    def _stored_item_times(self) -> ItemTimes:
        assert self.catalogue is not None
        return ItemTimes.always_available(self.appearance_times(np.arange(len(self.catalogue))))

    def appearance_times(self, positions: np.ndarray) -> np.ndarray:
        """Return the `item_time` of these items, or NaN."""
        assert self.catalogue is not None
        if not (self.schema.item_time and len(positions)):
            return np.broadcast_to(np.nan, len(positions))
        join = self.joiner([self.schema.item_time], describes_items=True)
        return read_item_time(self.schema, join(self.catalogue.frame(positions)))

    def user_frame(self, user_keys: np.ndarray) -> Frame:
        """Return the feature columns from the user side tables, for users known only by key."""
        frame = Frame(len(user_keys), {})
        for side, table in zip(self.schema.sides, self.sides, strict=True):
            if side.key == self.schema.user:
                rows = table.find(user_keys)
                for name in self.join.wanted.intersection(side.joined):
                    frame.set(name, table.column(name, rows))
        return frame

    def live_item_fields(self, keys: np.ndarray) -> list[Fields | None]:
        return [None] * len(keys)

    def is_forgotten(self, user_keys: np.ndarray) -> np.ndarray:
        return np.zeros(len(user_keys), bool)

    def is_in_side_table(self, user_key: np.ndarray) -> bool:
        """Return whether a side table has a row for this user. `user_key` has shape [1]."""
        for side, table in zip(self.schema.sides, self.sides, strict=True):
            if side.key == self.schema.user and table.find(user_key)[0] >= 0:
                return True
        return False

    def require_positives(self, field: str) -> None:
        if not self.schema.has_positives:
            message = "this version did not store which rows were positive. Train the model again."
            raise InputError(message, field)

    def encode(self, frame: Frame) -> EncodedRows:
        """Encode all features. Every `encode` method first fills the frame from the side tables."""
        return encode(self.schema, self.schema.features, self.join(frame))

    def encode_context(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.context_features, self.join(frame))

    def encode_items(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.item_features, self.join(frame))

    def encode_catalogue(self) -> EncodedRows:
        """Encode the item features of every item. Row i is the item at position i."""
        assert self.catalogue is not None
        blocks = []
        for rows in chunks(len(self.catalogue), 64):
            frame = self.catalogue.frame(np.arange(rows.start, rows.stop))
            blocks.append(self.encode_items(frame).filled_out())
        return EncodedRows.concat(blocks)
