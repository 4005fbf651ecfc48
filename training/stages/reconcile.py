"""Merges the files, the live log and a warm start's inherited histories, counting each event once.

The files are authoritative. A recorded live event that duplicates a row of the files is dropped,
even if a filter drops that row. An inherited event is dropped if the files cover its period but do
not contain it.
"""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, keys_of, mix
from recommender.config.job import JobSpec
from recommender.data.rows import no_numbers
from recommender.data.values import parse_duration
from recommender.errors import quoted
from recommender.features.schema import Schema
from recommender.log.coded_array import Column
from recommender.log.histories import SplitPart, last_of_each
from recommender.log.identity import EventKeys, find_events, latest_until
from recommender.tasks import Tasks
from training.database import database
from training.ingest.chunk_encoder import CLOCK_SLACK
from training.ingest.log import IngestedLog, LogRows, Origin
from training.ingest.partitions import Partitions, as_rows, as_table, write_table
from training.ingest.recorded_events import has_event_types
from training.ingest.sign_ins import VisitorAccounts
from training.parent import ParentVersion
from training.stages.histories import PAST_HELD_OUT
from training.stages.ingest import Ingested

_REPEATED_EVENT = "a recorded event repeats another"
# Coverage is decided for buckets of about this many parent events, so that one cancelled order does
# not end a covered period.
_BUCKET_ENTRIES = 50
_COVERED_SHARE = 0.5
# When an export changes its time zone, its timestamps shift by a multiple of 30 minutes, and by at
# most 14 hours.
_SHIFT_STEP = 1800
_LONGEST_SHIFT = 14 * 3600
# A shift is detected among this many events on each side in time, because two zones may differ only
# in summer.
_NEIGHBOURS = 25

_HOURS = """
    WITH files AS (SELECT time, {type} AS type FROM log WHERE origin = 0),
    ours AS (
        SELECT floor(time / 3600) AS hour, min(time) AS first, max(time) AS last,
            count(*) FILTER (time <= (SELECT max(time) FROM past)) AS rows,
            min(time) FILTER (time IN (SELECT time FROM past)) AS first_shared
        FROM files GROUP BY hour
    ), theirs AS (
        SELECT floor(time / 3600) AS hour, count(*) AS entries FROM past
        WHERE {type} IN (SELECT DISTINCT type FROM files) GROUP BY hour
    ), hours AS (
        SELECT *, sum(coalesce(entries, 0)) OVER (ORDER BY hour) - coalesce(entries, 0) AS before
        FROM ours FULL JOIN theirs USING (hour)
    )
    SELECT coalesce(sum(rows), 0) >= $share * sum(entries),
        coalesce(min(first_shared), min(first)), max(last)
    FROM hours GROUP BY before // $bucket HAVING sum(entries) > 0 ORDER BY min(hour)
"""


@dataclass(frozen=True)
class Coverage:
    """The periods and event types for which the files are authoritative.

    In a covered period, the files have at least half as many rows as the parent has events. The
    period begins at a timestamp that both have, if there is one. So one old row in a daily export
    does not make the export cover all the time since then, and a missing day is not covered.
    """

    bounds: np.ndarray
    """The first and last timestamp of each period, in one ascending array."""
    types: np.ndarray | None

    def has(self, past: LogRows) -> np.ndarray:
        assert past.time is not None
        is_inside = self.bounds.searchsorted(past.time, "right") % 2 == 1
        is_inside |= np.isin(past.time, self.bounds)
        if self.types is not None and past.type is not None:
            is_inside &= np.isin(past.type, self.types)
        return np.asarray(is_inside)


def reconcile(tasks: Tasks, data: Ingested, work: Path) -> Ingested:
    """Return the log without duplicate and expired rows, and with the parent's surviving events."""
    spec, parent, schema, totals = data.spec, data.parent, data.family.schema, data.totals
    has_past = parent is not None and schema.has_catalogue
    if not (has_past or spec.data.events or spec.event_id or spec.data.window):
        return data

    count = data.log.partitions.count
    log = replace(data.log, partitions=Partitions(work / "reconciled", count))
    past = Partitions(work / "past", count)
    start = totals.newest - parse_duration(spec.data.window) if spec.data.window else -np.inf
    placeholders = keys_of(sorted(totals.placeholders))
    job = _Reconciler(
        spec, schema, data.log, log, past, parent, placeholders, data.accounts, start, work
    )
    coverage = None
    if job.has_parents_times and schema.events.has_clock:
        coverage = tasks.run("coverage", job.coverage)
    dropped = sum(tasks.map("reconcile", partial(job.partition, coverage), log.numbers), Counter())

    shutil.rmtree(data.log.partitions.folder)
    repeated_events = dropped.pop(_REPEATED_EVENT, 0)
    totals.dropped += dropped
    return replace(data, log=log, past=past if has_past else None, repeated_events=repeated_events)


@dataclass(frozen=True)
class _Reconciler:
    """The inputs of the reconcile tasks. Each task writes one partition of `log` and of `past`."""

    spec: JobSpec
    schema: Schema
    ingested: IngestedLog
    log: IngestedLog
    past: Partitions
    parent: ParentVersion | None
    placeholders: np.ndarray
    """The keys of placeholder user ids, which the parent may have treated as real users."""
    accounts: VisitorAccounts
    window_start: float
    scratch: Path

    def partition(self, coverage: Coverage | None, number: int) -> Counter[str]:
        table = self.ingested.partitions.read(number)
        rows = as_rows(table, LogRows, [])
        is_kept = np.ones(rows.size, bool)
        dropped: Counter[str] = Counter()
        for reason, is_dropped in self._repeated_or_old(rows):
            dropped[reason] = int((is_dropped & is_kept & (rows.origin != Origin.FILTERED)).sum())
            is_kept &= ~is_dropped
        if self.parent and self.schema.has_catalogue:
            past = self._surviving(
                self._inherited(number), rows.take(np.flatnonzero(is_kept)), coverage
            )
            write_table(as_table(past), self.past.file(number))
        write_table(
            table.filter(is_kept & (rows.origin != Origin.FILTERED)),
            self.log.partitions.file(number),
        )
        return dropped

    def _repeated_or_old(self, rows: LogRows) -> Iterator[tuple[str, np.ndarray]]:
        keys = rows.event_keys
        recorded = np.flatnonzero(rows.origin >= Origin.RECORDED)
        filed = np.flatnonzero(rows.origin < Origin.RECORDED)
        if len(recorded) and self.spec.has_time_or_order:
            is_repeat = rows.origin >= Origin.RECORDED
            events = keys.take(recorded)
            # A view and the click on it may be sent together, and then differ only in their label.
            hashes = events._replace(ids=None).hashes()
            if rows.label is not None:
                hashes += mix(rows.label[recorded, 0].astype(np.float64))
            is_repeat[recorded[np.unique(hashes, return_index=True)[1]]] = False
            if self.spec.time:
                is_stamped = rows.origin[recorded] == Origin.STAMPED
                timezone = self.schema.events.timezone
                is_repeat[recorded] |= (
                    find_events(events, keys.take(filed), timezone, is_stamped) >= 0
                )
            yield _REPEATED_EVENT, is_repeat
        if rows.event_id is not None:  # the last row with an id wins, as in a change log
            named = filed[rows.event_id[filed] != MISSING_KEY]
            is_repeat = np.zeros(rows.size, bool)
            is_repeat[named] = True
            is_repeat[named[last_of_each(keys.take(named)._replace(times=None).hashes())]] = False
            yield f"a later row has the same {quoted(self.spec.event_id)}", is_repeat
        if rows.time is not None:
            yield "the time is before data.window", rows.time < self.window_start

    @property
    def has_parents_times(self) -> bool:
        if self.parent is None or not self.schema.has_catalogue:
            return False
        before, today = self.parent.schema.events, self.schema.events
        is_alike = (before.has_clock, before.keeps_repeats) == (
            today.has_clock,
            today.keeps_repeats,
        )
        return is_alike and self.parent.histories.times is not None

    @property
    def _parents_types(self) -> Column | None:
        assert self.parent is not None
        is_alike = bool(self.spec.event) == bool(self.parent.schema.events.weights)
        return self.parent.histories.types if is_alike else None

    def coverage(self) -> Coverage:
        assert self.parent is not None and self.parent.histories.times is not None
        past = {"time": self.parent.histories.times[:]}
        if self._parents_types is not None and has_event_types(self.spec):
            past["type"] = self._parents_types[:]
        has_types = "type" in past
        with database(self.scratch, log=self.ingested.partitions.files(), past=past) as db:
            query = _HOURS.format(type="type" if has_types else "0")
            buckets = db.execute(
                query, {"share": _COVERED_SHARE, "bucket": _BUCKET_ENTRIES}
            ).fetchall()
            types = None
            if has_types:
                types = db.execute("SELECT DISTINCT type FROM log WHERE origin = 0").fetchnumpy()[
                    "type"
                ]
        periods = [list(run) for is_covered, run in groupby(buckets, itemgetter(0)) if is_covered]
        return Coverage(np.array([(run[0][1], run[-1][2]) for run in periods]).ravel(), types)

    def _inherited(self, number: int) -> LogRows:
        """Return the parent's history entries for this partition's users, oldest first per user."""
        parent = self.parent
        assert parent is not None
        histories = parent.histories
        # If a visitor has signed in since, their events move to the account's partition.
        joining = self._visitors_of_partition(number)
        users = np.union1d(self.past.span_of(histories.users, number), joining)
        keys = histories.users[users]
        bags = histories.entries(users)
        entries, owners = bags.ids, keys[bags.owners]
        if len(self.accounts.keys):
            has_times = self.schema.events.has_clock and self.has_parents_times
            times = histories.times[entries] if has_times and histories.times is not None else None
            accounts = self.accounts.find(owners, times)
            owners = np.where(accounts >= 0, self.accounts.keys[accounts], owners)
        is_gone = parent.forgotten.had_rows(owners, None) | np.isin(owners, self.placeholders)
        is_kept = ~is_gone & (self.past.numbers_of(owners) == number)
        entries, owners = entries[is_kept], owners[is_kept]

        def of(values: Column | None) -> np.ndarray | None:
            return None if values is None else values[entries]

        was_learnt = histories.parts[entries] <= parent.last_learnt_part
        contexts = dict.fromkeys(
            self.schema.events.context_columns, Bags(np.full(len(entries), MISSING_KEY))
        )
        for place, name in enumerate(parent.schema.events.context_columns):
            if name in contexts and histories.context_keys is not None:
                contexts[name] = Bags(histories.context_keys[entries, place])
        return LogRows(
            len(entries),
            contexts,
            no_numbers(len(entries)),
            user=owners,
            item=parent.catalogue.keys[histories.items[entries]],
            place=np.arange(-len(entries), 0),
            origin=np.zeros(len(entries), np.uint8),
            part=np.where(was_learnt, SplitPart.PAST, PAST_HELD_OUT).astype(np.uint8),
            time=of(histories.times) if self.has_parents_times else None,
            weight=of(histories.weights),
            type=of(self._parents_types),
            basket=of(histories.baskets),
            event_id=of(histories.event_ids),
            position=of(histories.positions),
            label=None if histories.labels is None else histories.labels[entries][:, None],
        )

    def _visitors_of_partition(self, number: int) -> np.ndarray:
        """Return the parent's user indices of the visitors whose accounts are in this partition."""
        assert self.parent is not None
        visitors = self.accounts.visitors[self.past.numbers_of(self.accounts.keys) == number]
        users = self.parent.histories.find(visitors)
        return np.asarray(users[users >= 0])

    def _surviving(self, past: LogRows, rows: LogRows, coverage: Coverage | None) -> LogRows:
        """Return the parent's events that are still valid.

        An event that matches one of `rows` takes that row's timestamp and type.
        """
        events = self.schema.events
        is_gone = np.zeros(past.size, bool)
        if past.time is not None and events.has_clock:  # an older version may have future events
            is_gone = (past.time < self.window_start) | (past.time > time.time() + CLOCK_SLACK)
        if not (events.keeps_repeats and rows.size):
            return past.take(np.flatnonzero(~is_gone))

        # If several rows match an event, prefer the earliest that no filter has dropped.
        assert rows.time is not None
        is_filtered = rows.origin == Origin.FILTERED
        rows = rows.take(np.lexsort((rows.part, rows.time, is_filtered)))
        match = find_events(past.event_keys, rows.event_keys, events.timezone)
        if coverage is not None:
            is_covered = coverage.has(past)
            if len(coverage.bounds):
                match = _with_shifted(match, past, rows, is_covered)
            is_gone |= np.where(match < 0, is_covered, rows.origin[match] == Origin.FILTERED)

        def adopted(own: np.ndarray | None, todays: np.ndarray, absent: float) -> np.ndarray:
            return np.where(match >= 0, todays[match], absent if own is None else own)

        assert rows.time is not None
        past = replace(past, time=adopted(past.time, rows.time, np.nan))
        if rows.type is not None:
            past = replace(past, type=adopted(past.type, rows.type, MISSING_KEY))
        return past.take(np.flatnonzero(~is_gone))


def _with_shifted(
    match: np.ndarray, past: LogRows, rows: LogRows, is_covered: np.ndarray
) -> np.ndarray:
    """Return `match` with added matches between events and rows that differ by a time zone shift.

    An unmatched parent event gets such a match only if most covered events near it in time are
    unmatched too. Otherwise there was no shift, and the row is a separate, repeated interaction.
    """
    assert past.time is not None and rows.time is not None

    def with_phase(some: LogRows, index: np.ndarray) -> EventKeys:
        assert some.time is not None
        phases = np.rint(some.time[index] % _SHIFT_STEP).astype(np.int64)
        types = (
            0 if past.type is None or rows.type is None or some.type is None else some.type[index]
        )
        return EventKeys(some.user[index], some.item[index], some.time[index], phases + types)

    covered = np.flatnonzero(is_covered)
    covered = covered[np.argsort(past.time[covered], kind="stable")]
    votes = np.append(0, np.cumsum(np.where(match[covered] < 0, 1, -1)))
    entries = np.flatnonzero(match < 0)
    places = past.time[covered].searchsorted(past.time[entries])
    first, last = np.clip([places - _NEIGHBOURS, places + _NEIGHBOURS], 0, len(covered))
    entries = entries[votes[last] > votes[first]]
    free = np.setdiff1d(np.flatnonzero(rows.origin < Origin.RECORDED), match)
    if len(entries) and len(free):
        times = past.time[entries]
        latest = latest_until(
            with_phase(past, entries), with_phase(rows, free), times + _LONGEST_SHIFT
        )
        is_near = (latest >= 0) & (rows.time[free[latest]] >= times - _LONGEST_SHIFT)
        match[entries[is_near]] = free[latest[is_near]]
    return match
