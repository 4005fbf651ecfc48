"""Joins, filters and encodes one chunk of the log."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embeddings.keys import MISSING_KEY, canonical_id, keys_of, mix
from recommender.config.filters import alternatives
from recommender.config.job import JobSpec
from recommender.data.event_names import DEFAULT_WEIGHTS, SHOWN, kind_of
from recommender.data.frame import Frame
from recommender.data.values import TimeReader, parse_finite, parse_number, parse_weight, time_zone
from recommender.errors import quoted, suggest
from recommender.features.conditions import label_type_keys, labels, passes
from recommender.features.encoding import encode
from recommender.features.from_job import earliest_timezone
from recommender.features.schema import Schema
from recommender.log.histories import SEEN_ONLY
from recommender.log.identity import EventKeys
from recommender.log.visitors import PREFIX, as_user, fill_in_visitors
from recommender.store.forgotten import ForgottenUsers
from recommender.store.item_times import read_item_time
from recommender.store.side_tables import SideJoiner, SideTable
from training.ingest.inputs import named_columns
from training.ingest.log import LogRows, Origin
from training.ingest.recorded_events import (
    DEFAULT_TYPE,
    EVENT_ID,
    STAMPED,
    has_event_types,
    has_label_types,
)
from training.ingest.sign_ins import NO_ACCOUNTS, PAIRS, VisitorAccounts
from training.read.arrow_column import ArrowColumn, frame_of
from training.read.chunk import BadRow, Chunk

IN_THE_FUTURE = "the time is in the future"
CLOCK_SLACK = 600  # seconds by which a timestamp may be ahead of this machine's time
_LINE_BITS = 40


@dataclass(frozen=True)
class EncodedChunk:
    """All rows of a chunk, encoded. `is_kept` marks those that are neither filtered nor bad."""

    logged: Frame
    joined: Frame
    """The `logged` columns plus those of the side tables."""
    rows: LogRows
    is_kept: np.ndarray
    dropped: Counter[str]
    """The number of filtered rows, by reason. A row counts only under its first reason."""
    placeholders: set[str]
    """The placeholder user ids, such as `guest`, that were treated as missing."""
    bad: list[BadRow]


class ChunkEncoder:
    """Encodes chunks, and classifies each row as kept, filtered out or bad.

    A bad row is one that passes the filters, but has a value that cannot be read.
    """

    def __init__(
        self,
        spec: JobSpec,
        schema: Schema,
        sides: list[SideTable],
        forgotten: ForgottenUsers,
        accounts: VisitorAccounts = NO_ACCOUNTS,
    ) -> None:
        self._accounts = accounts
        self._forgotten = forgotten
        self._spec = spec
        self._schema = schema
        self._join = SideJoiner(schema, sides, named_columns(spec, schema))
        self._logged_item_features = [
            feature
            for feature in schema.item_features
            if not any(
                set(feature.columns) <= set(side.joined) - set(schema.columns)
                for side in schema.sides
            )
        ]

    def __call__(self, chunk: Chunk, piece: int, is_train: bool) -> EncodedChunk:
        """Encode a chunk. `is_train` means that it is from `data.train`, before any split."""
        spec, schema = self._spec, self._schema
        logged = frame_of(chunk.table)
        frame, placeholders = self._joined(logged)
        fill_in_visitors(schema, frame)
        if self._join_accounts(frame):
            frame = self._join(frame)

        is_wanted = np.ones(frame.size, bool)
        dropped = Counter({"it is a row of totals": chunk.totals_rows})

        def drop(is_unwanted: np.ndarray, reason: str) -> None:
            dropped[reason] += int((is_wanted & is_unwanted).sum())
            is_wanted[is_unwanted] = False

        origins = np.full(frame.size, Origin.FILE, np.uint8)
        for number, clause in enumerate(spec.data.filter):
            conditions = alternatives(clause)
            columns = list(dict.fromkeys(each.column for each in conditions))
            # Recorded events skip filters on columns that they lack, and on their default weight.
            is_made_up = chunk.is_recorded and spec.weight and spec.weight.column in columns
            if frame.columns.keys() >= set(columns) and not is_made_up:
                fails = ~reduce(or_, (passes(schema, each, frame) for each in conditions))
                fails[list(frame.problems)] = False  # an unreadable row is bad, not filtered
                if columns != [spec.order_column]:  # a filter on time only selects a period
                    origins[is_wanted & fails] = Origin.FILTERED
                drop(fails, f"{' or '.join(map(quoted, columns))} fails data.filter[{number}]")
        if chunk.is_recorded:
            is_stamped = np.asarray(chunk.table[STAMPED])
            origins = np.where(is_stamped, Origin.STAMPED, Origin.RECORDED).astype(np.uint8)

        users = frame.role_keys(schema.user if schema.has_catalogue else None)
        items = frame.role_keys(schema.item if schema.has_catalogue else None)
        row_labels = None
        if schema.has_label:
            features = encode(schema, schema.features, frame)
            row_labels = labels(schema, frame)
            is_unlabelled = np.isnan(row_labels).all(axis=1)
            is_unlabelled[list(frame.problems)] = False  # such a row is bad, not filtered
            drop(is_unlabelled, "every label is blank")
        else:
            # Training takes the item's features from the catalogue. Here they are only checked,
            # except for those from a side table, which were checked when it was read.
            encode(schema, self._logged_item_features, frame)
            features = encode(schema, schema.context_features, frame)
            for id, is_theirs in placeholders.items():
                reason = f"{quoted(schema.user)} is the placeholder {quoted(id)}"
                drop(is_theirs & (users == MISSING_KEY), reason)
            drop(users == MISSING_KEY, f"{quoted(schema.user)} is missing")
            drop(items == MISSING_KEY, f"{quoted(schema.item)} is missing")

        places = piece << _LINE_BITS | chunk.positions
        weights, types = self._weights_and_types(frame, is_train)
        baskets = None
        if spec.basket:  # a row without a basket id is a basket of its own
            baskets = frame.role_keys(spec.basket)
            baskets = np.where(baskets == MISSING_KEY, mix(places).view(np.int64), baskets)
        event_ids = None
        if spec.event_id and chunk.is_recorded:
            event_ids = np.asarray(chunk.table[EVENT_ID])
        elif spec.event_id:
            event_ids = frame.role_keys(spec.event_id)
        times = self._times(frame, is_train)
        positions = None
        if spec.keeps_positions or schema.position:
            # Files need the column only if the job names it.
            source = frame if spec.position else Frame(frame.size, frame.columns)
            positions = source.numbers(spec.position_column, parse_number).astype(np.float32)
        lists = None
        if schema.list_column in frame.columns:
            lists = frame.role_keys(schema.list_column)
            if chunk.is_recorded:  # an event need not name its list
                is_unnamed = (lists == MISSING_KEY) & self._were_shown(row_labels, frame, positions)
                lists = np.where(
                    is_unnamed, EventKeys(users, users, times).hashes().view(np.int64), lists
                )
        if schema.item_time in schema.item_columns:
            read_item_time(schema, frame)  # so that an unreadable one makes a bad row
        if chunk.is_recorded:  # users cannot fix the live log, so unreadable events are dropped
            is_unreadable = np.isin(np.arange(frame.size), list(frame.problems))
            drop(is_unreadable, "a recorded event lacks a usable value")
            if spec.visitor:  # the live log cannot erase a visitor that only these files link
                ids = ArrowColumn.in_frame(frame, str(schema.user)).array
                is_visitor = np.asarray(pc.starts_with(ids, PREFIX).fill_null(False))
                drop(is_visitor & self._is_forgotten(frame), "the user has been forgotten")
        else:
            drop(self._is_forgotten(frame), "the user has been forgotten")
            if times is not None and spec.order is None:
                drop(times > time.time() + CLOCK_SLACK, IN_THE_FUTURE)

        problems = {row: problem for row, problem in frame.problems.items() if is_wanted[row]}
        is_wanted[list(problems)] = False
        features = features.filled_out()
        rows = LogRows(
            frame.size,
            features.bags,
            features.numbers,
            user=users,
            item=items,
            place=places,
            origin=origins,
            part=np.zeros(frame.size, np.uint8),
            label=row_labels,
            time=times,
            weight=weights,
            type=types,
            basket=baskets,
            event_id=event_ids,
            position=positions,
            list=lists,
        )
        bad = chunk.bad_rows(problems)
        return EncodedChunk(logged, frame, rows, is_wanted, dropped, set(placeholders), bad)

    def _were_shown(
        self, labels: np.ndarray | None, frame: Frame, positions: np.ndarray | None
    ) -> np.ndarray:
        """Return bool [rows]: whether each recorded event was shown in a list.

        If the label is a set of event types, these are the positives, the impressions and the
        events with a position. Otherwise all events are.
        """
        assert labels is not None
        label = self._schema.targets[0].label
        if label.among is None:
            return np.full(frame.size, True)
        is_impression = frame.numbers(label.column, lambda name: kind_of(name) == SHOWN) == 1
        has_position = positions is not None and ~np.isnan(positions)
        return np.asarray((labels > 0).any(axis=1) | is_impression | has_position)

    def sign_ins(self, chunk: Chunk) -> pa.Table:
        """Return the rows that have both a visitor and an account, as `PAIRS`."""
        frame, _ = self._joined(frame_of(chunk.table))
        visitors = ArrowColumn.in_frame(frame, str(self._schema.visitor))
        keys = visitors.spread(keys_of(list(map(as_user, visitors.values))))
        users = ArrowColumn.in_frame(frame, str(self._schema.user))
        times = self._clock_times(frame)
        first = np.full(frame.size, -np.inf) if times is None else np.nan_to_num(times, nan=np.inf)
        columns = [
            keys,
            users.ids.take(users.index),
            self._is_forgotten(frame),
            first,
            np.full(frame.size, np.inf),
        ]
        is_signed = (keys != MISSING_KEY) & (frame.role_keys(self._schema.user) != MISSING_KEY)
        return pa.table(columns, PAIRS).filter(is_signed)

    def _joined(self, logged: Frame) -> tuple[Frame, dict[str, np.ndarray]]:
        """Return the rows joined to their side tables, and a row mask for each placeholder user."""
        frame = Frame(logged.size, dict(logged.columns))
        placeholders = self._blank_placeholders(frame)
        frame = self._join(frame)
        if self._schema.user in self._schema.joined_columns:
            placeholders |= self._blank_placeholders(frame)
        return frame, placeholders

    def _join_accounts(self, frame: Frame) -> bool:
        """Replace visitor ids with their accounts' ids, and return whether any was replaced."""
        if not len(self._accounts.keys):
            return False
        name = str(self._schema.user)
        numbers = self._accounts.find(frame.role_keys(name), self._clock_times(frame))
        accounts = self._accounts.ids.take(pa.array(numbers, mask=numbers < 0))
        users = ArrowColumn.in_frame(frame, name)
        frame.set(name, ArrowColumn(pc.coalesce(accounts, users.ids.take(users.index))))
        return bool((numbers >= 0).any())

    def _clock_times(self, frame: Frame) -> np.ndarray | None:
        """Return each row's timestamp, or None if the job has no timestamps.

        An unreadable time is NaN here. `_times` is what reports it as a bad row.
        """
        events = self._schema.events
        if not (events.has_clock and events.order_column):
            return None
        read = self._schema.time_reader(events.order_column)
        return Frame(frame.size, frame.columns).numbers(events.order_column, read)

    def _blank_placeholders(self, frame: Frame) -> dict[str, np.ndarray]:
        """Blank placeholder user ids such as `guest`, and return a bool [rows] mask for each."""
        name = str(self._schema.user)
        if name not in frame.columns:
            return {}
        column = ArrowColumn.in_frame(frame, name)
        ids = column.ids
        listed = pc.is_in(pc.ascii_lower(ids), pa.array(self._schema.placeholders, pa.string()))
        suspects = pc.or_(listed, pc.invert(pc.string_is_ascii(ids))).fill_null(False)
        rows: dict[str, np.ndarray] = {}
        for place in np.flatnonzero(suspects).tolist():
            id = ids[place].as_py()
            if self._schema.is_placeholder(id):
                rows[id] = rows.get(id, False) | (column.index == place)
        if rows:
            frame.set(name, ArrowColumn(pc.if_else(reduce(or_, rows.values()), None, column.array)))
        return rows

    def _is_forgotten(self, frame: Frame) -> np.ndarray:
        """Return bool [rows]: whether the row's user was erased, and the row may predate that."""
        users = frame.role_keys(self._schema.user)
        is_theirs = self._forgotten.had_rows(users, None)
        column = self._schema.events.order_column
        if not (column and self._schema.events.has_clock and is_theirs.any()):
            return is_theirs
        zone = time_zone(earliest_timezone(self._spec))
        read = TimeReader(self._schema.time_formats.get(column), zone)
        return self._forgotten.had_rows(
            users, Frame(frame.size, frame.columns).numbers(column, read)
        )

    def _weights_and_types(
        self, frame: Frame, is_train: bool
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        spec = self._spec
        weights = np.ones(frame.size)
        # Held-out files need not have the column, and only a refit uses their weights.
        if spec.weight and (is_train or (spec.refits and spec.weight.column in frame.columns)):
            weights = frame.numbers(spec.weight.column, self._weight)
        if not has_event_types(spec):
            types = None
            if has_label_types(spec):
                values = frame.column(spec.label_columns[0])
                types = label_type_keys(self._schema, values.values)[values.positions(frame.size)]
            return weights.astype(np.float32) if spec.weight else None, types
        column = spec.event.column if spec.event else DEFAULT_TYPE
        by_type = frame.numbers(column, self._type_weight)
        weights = np.where(by_type > 0, weights * by_type, SEEN_ONLY)
        return weights.astype(np.float32), frame.role_keys(column)

    def _weight(self, value: object) -> float:
        try:
            parse_number(value)
        except ValueError as error:
            if self._schema.has_label:
                raise
            raise ValueError(f"{error}; give event types a weight with `event.weights`") from None
        return parse_weight(value)

    def _type_weight(self, value: object) -> float:
        event = self._spec.event
        name = canonical_id(value)
        if event is None:
            return DEFAULT_WEIGHTS.get(name or "", 1.0)
        if name is None:
            raise ValueError("is blank, and `event` needs a type")
        if name not in event.weights and name != SHOWN:
            raise ValueError(f"has no weight in `event.weights`. {suggest(name, event.weights)}")
        return event.weights.get(name, 0.0)

    def _times(self, frame: Frame, is_train: bool) -> np.ndarray | None:
        """Return each row's time or `order` value, or None if the job has neither.

        If only the split reads the column, held-out files need not have it, and get NaN.
        """
        column = self._spec.order_column
        if column is None:
            return None
        if not (is_train or self._spec.has_time_or_order):
            return np.full(frame.size, np.nan)
        if self._spec.order:
            return frame.numbers(column, parse_finite)
        times = frame.numbers(column, self._schema.time_reader(column))
        reason = f"the time is missing, and {'`time`' if self._spec.time else 'the split'} needs it"
        for row in np.flatnonzero(np.isnan(times)).tolist():
            frame.problems.setdefault(row, (column, reason))
        return times
