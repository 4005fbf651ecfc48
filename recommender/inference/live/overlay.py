"""Follows a model's live log onto one of its versions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.keys import is_among
from recommender.inference.live.catalogue import LiveCatalogue
from recommender.inference.live.data import LiveData
from recommender.inference.live.fields import LiveFields, newer_than_tables
from recommender.inference.live.reading import PageReader
from recommender.inference.served import ServedModel
from recommender.log.clock import LiveCounts
from recommender.log.counts import DecayedCounts
from recommender.log.live_events import EventArrays, LiveEvents
from recommender.log.votes import with_withdrawals
from recommender.models.protocols import LiveUpdate, ServedComponent
from recommender.models.registry import stored_family
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import SERIALS_A_SECOND, EventPage, LiveRecord
from recommender.store.manifest import Manifest
from recommender.store.side_tables import SideTable

_KEPT_SHARE = 0.9  # of the most events, once there are too many, so that dropping is seldom
_NO_KEYS = np.empty(0, np.int64)


@dataclass(frozen=True)
class OverlaySize:
    """What an overlay holds."""

    events: int = 0
    items: int = 0
    users: int = 0
    bytes: int = 0
    """Of the events and the fields."""
    full: bool = False
    """Whether older events have had to make room."""


class Overlay:
    """One thread applies the changes, and each time gets a `ServedModel` that it then leaves alone.

    So a request needs no lock, and sees one catalogue from start to end. Only the values of fields
    change under it. After `apply` has raised anything but an error of its pages, start anew.
    """

    def __init__(self, stored: ServedModel, manifest: Manifest, max_events: int) -> None:
        data = stored.data
        schema = data.schema
        assert data.catalogue is not None and data.histories is not None
        self._mark = manifest.live
        self._max_events = max_events
        self._read_events = PageReader(manifest.spec, data)
        self._families = {each.name: stored_family(each, schema) for each in manifest.components}
        self._components = stored.components
        half_lives = [life for part in stored.components.values() for life in part.half_lives]
        self._stored_trend = stored.counted_trend
        if self._stored_trend:
            half_lives += self._stored_trend.half_lives
        self._counts = LiveCounts(data.histories, schema.events.has_clock, half_lives)
        self._is_full = False

        item_fields = LiveFields(schema, str(schema.item), data.item_column_names)
        self._catalogue = LiveCatalogue(data.catalogue, item_fields)
        self._data = LiveData(
            schema,
            data.sides,
            self._catalogue,
            data.histories,
            item_fields=item_fields,
            user_fields=LiveFields(schema, str(schema.user), schema.user_column_names),
            changes=data.item_changes,
            events=LiveEvents(),
            clock=None,
            forgotten=_NO_KEYS,
        )

    @property
    def size(self) -> OverlaySize:
        data = self._data
        return OverlaySize(
            events=len(data.events),
            items=len(data.item_fields.by_key),
            users=len(data.user_fields.by_key),
            bytes=data.events.bytes + data.item_fields.bytes + data.user_fields.bytes,
            full=self._is_full,
        )

    def apply(self, pages: Iterable[EventPage], records: Sequence[LiveRecord]) -> ServedModel:
        """The pages follow those of the last call. A record may be given any number of times."""
        trained_until = self._mark.events_until
        arrived = EventArrays.concat([self._read_events(page, trained_until) for page in pages])
        users = [record for record in records if record.subject == "user"]

        item_count = len(self._catalogue)
        described = self._change_items([record for record in records if record.subject == "item"])
        forgotten = ForgottenUsers.of(users)
        self._change_users(users, forgotten.since(self._mark.read_until).keys)
        self._add_events(arrived, forgotten, new_items=self._catalogue.keys[item_count:])
        return self._served(described)

    def _change_items(self, records: list[LiveRecord]) -> np.ndarray:
        """Returns the rising positions of the items that are new, or whose features differ."""
        if not records:
            return _NO_KEYS
        item_count = len(self._catalogue)
        keys = np.array([record.key for record in records], np.int64)
        new = np.flatnonzero(self._catalogue.find(keys) < 0)
        if len(new) and all(family.takes_new_items for family in self._families.values()):
            ids = [str(records[number].id) for number in new.tolist()]
            self._catalogue = self._catalogue.with_items(keys[new], ids)
        positions = self._catalogue.find(keys)
        is_hidden = np.array([record.hidden for record in records])[positions >= 0]
        is_unlisted = self._are_unlisted(records, positions)[positions >= 0]
        positions = positions[positions >= 0]

        before = self._feature_values(positions)
        self._data.item_fields.update(
            newer_than_tables(records, self._data, str(self._data.schema.item))
        )
        differs = [
            old != new for old, new in zip(before, self._feature_values(positions), strict=True)
        ]
        changes = self._data.changes.after(positions, is_hidden, is_unlisted, len(self._catalogue))
        self._data = replace(self._data, changes=changes)
        return np.sort(positions[np.array(differs, bool) | (positions >= item_count)])

    def _are_unlisted(self, records: list[LiveRecord], positions: np.ndarray) -> np.ndarray:
        """An item that the item table lacks is listed only if its last live write is newer."""
        listed_at = self._data.schema.listed_at
        if listed_at is None:
            return np.zeros(len(records), bool)
        stored = self._catalogue.stored
        is_lacking = (positions >= len(stored)) | is_among(positions, stored.unlisted)
        return np.asarray(is_lacking & [not record.is_newer(listed_at) for record in records])

    def _feature_values(self, positions: np.ndarray) -> list[tuple[object, ...]]:
        frame = self._data.join(self._catalogue.frame(positions))
        features = self._data.schema.item_features
        columns = [frame.texts(name) for feature in features for name in feature.columns]
        return list(zip(*columns, strict=True))

    def _change_users(self, records: list[LiveRecord], forgotten_keys: np.ndarray) -> None:
        """A forgotten user's stored fields are blanked, unless they have been set again since."""
        if not records:
            return
        fields = self._data.user_fields
        forgotten = set(forgotten_keys.tolist())
        blanks = dict.fromkeys(fields.known)
        fields.update(
            [
                replace(each, fields=blanks | each.fields) if each.key in forgotten else each
                for each in newer_than_tables(records, self._data, fields.id_column)
            ]
        )
        keys = np.union1d(self._data.forgotten, forgotten_keys)
        self._data = replace(self._data, forgotten=keys)

    def _add_events(
        self, arrived: EventArrays, forgotten: ForgottenUsers, new_items: np.ndarray
    ) -> None:
        counts = self._counts
        held = self._data.events

        def count(events: EventArrays, sign: int = 1) -> None:
            counts.add(len(self._catalogue), self._catalogue.find(events.items), events, sign)

        if len(new_items):
            count(held.of_items(new_items))
        erased = held.erase(forgotten.keys, forgotten.serials)
        # Some events may have been read just before their user was erased.
        arrived = arrived.take(
            ~forgotten.had_rows(arrived.users, arrived.serials / SERIALS_A_SECOND)
        )
        arrived = with_withdrawals(
            held.unseen(arrived), replace(self._data, catalogue=self._catalogue).log
        )
        events = held.with_events(arrived)

        is_over = len(events) > self._max_events
        if is_over:
            events = events.last(max(1, int(_KEPT_SHARE * self._max_events)))
            self._is_full = True
        if is_over or counts.is_newest_among(erased):
            counts.reset()
            arrived = EventArrays.concat(events.parts)
        elif len(erased):
            counts.advance(erased, -1)
            count(erased, -1)
        counts.advance(arrived)
        count(arrived)
        self._data = replace(self._data, events=events, clock=counts.clock)

    def _served(self, described: np.ndarray) -> ServedModel:
        counts = self._counts.counts
        data = replace(self._data, catalogue=self._catalogue.with_live_counts(counts.rows[0]))
        elapsed = data.clock.elapsed if data.clock else 0.0
        trend = None
        if self._stored_trend:
            stored = self._stored_trend
            trend = (stored.aged(elapsed) + counts.under(stored.half_lives)).rows[1].clip(0)
        update = LiveUpdate(data, described, data.forgotten, counts, elapsed)
        components: dict[str, ServedComponent] = {}
        for name, family in self._families.items():
            components[name] = family.follow(self._components[name], update, dict(components))
        self._components = components
        return ServedModel(data, components, trend)


def without_erased(
    stored: ServedModel, manifest: Manifest, records: Sequence[LiveRecord]
) -> ServedModel:
    """Return a model that has a `user` and no `item`, less the users who have been erased."""
    schema = stored.schema
    forgotten = ForgottenUsers.of(records).since(manifest.live.read_until)
    sides = [
        SideTable(forgotten.removed_from(side.table)) if info.key == schema.user else side
        for info, side in zip(schema.sides, stored.data.sides, strict=True)
    ]
    data = replace(stored.data, sides=sides)
    update = LiveUpdate(data, _NO_KEYS, forgotten.keys, DecayedCounts.zeros([]), 0.0)
    components = {
        each.name: stored_family(each, schema).follow(stored.components[each.name], update, {})
        for each in manifest.components
    }
    return ServedModel(data, components)
