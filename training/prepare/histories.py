"""Builds each user's history from the log's rows, in bounded memory.

It is a sort-based group-by. The scan has left the rows in runs that are sorted by user, and so has
a warm start's parent. Both are merged one range of users at a time, and for each range:

    1. group the rows that make one entry: those of one user and item, and where repeats are kept,
       of one time and type too. An entry belongs to the earliest part that has it, so nothing that
       is trained on is also held out;
    2. sum the weights of each entry's rows in that part;
    3. sort by (user, part, context), which is the stored order, and list the entries by time too;
    4. append the result to the arrays of the CSR matrix: see `Histories`.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import numpy as np

from embeddings.keys import MISSING_KEY, KeyIndex, mix
from embeddings.tensorfile import TensorFile, chunks
from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows, no_numbers
from recommender.features.schema import EventSettings, Schema
from recommender.store.catalogue import Catalogue
from recommender.store.histories import SEEN_ONLY, HistoryBlock, SplitPart, last_of_each
from training.prepare.external_sort import RunWriter, SortedRuns, piece_count
from training.prepare.parent import ParentVersion
from training.prepare.recorded_events import has_default_types

# An entry that the parent held out. It sorts after every part, so it becomes history only where
# today's rows do not hold it out too.
_PAST_HELD_OUT = SplitPart.TEST + 1
_STORED_TYPES: dict[str, type[np.generic]] = {
    "users": np.int64,
    "offsets": np.int64,
    "items": np.int32,
    "parts": np.uint8,
    "chronology": np.int64,
    "times": np.float64,
    "weights": np.float32,
    "types": np.int64,
    "baskets": np.int64,
}


@dataclass(frozen=True)
class PairRows(EncodedRows):
    """Rows of the log as (user, item) pairs. An interaction also has its context features."""

    user: np.ndarray
    item: np.ndarray
    """These two are keys."""
    part: np.ndarray
    label: np.ndarray | None = None
    weight: np.ndarray | None = None
    time: np.ndarray | None = None
    place: np.ndarray | None = None
    type: np.ndarray | None = None
    basket: np.ndarray | None = None
    """For the last five, see `EventColumns`."""


def write_past_pairs(
    parent: ParentVersion, spec: JobSpec, today: EventSettings, placeholders: np.ndarray, runs: Path
) -> None:
    """A parent version's histories, as sorted runs, with what today's job can use of them.

    `placeholders` are the keys of ids that the parent may have taken for one person.
    """
    histories = parent.histories
    before = parent.schema.events
    has_same_times = (before.has_clock, before.keeps_repeats) == (
        today.has_clock,
        today.keeps_repeats,
    )
    has_same_types = bool(spec.event) == bool(before.weights)
    with RunWriter(runs, "past") as writer:
        for users in chunks(len(histories.users), 128):
            is_forgotten = parent.forgotten.had_rows(histories.users[users], None)
            is_forgotten |= np.isin(histories.users[users], placeholders)
            bags = histories.entries(np.where(is_forgotten, -1, np.arange(users.start, users.stop)))
            entries = bags.ids
            user_keys = histories.users[users][bags.owners]
            was_learnt = histories.parts[entries] <= parent.last_learnt_part
            pairs = PairRows(
                len(entries),
                {},
                no_numbers(len(entries)),
                user=user_keys,
                item=parent.catalogue.keys[histories.items[entries]],
                part=np.where(was_learnt, SplitPart.PAST, _PAST_HELD_OUT).astype(np.uint8),
                weight=_at(histories.weights, entries),
                time=_at(histories.times, entries) if has_same_times else None,
                place=np.arange(-len(entries), 0),
                type=_at(histories.types, entries) if has_same_types else None,
                basket=_at(histories.baskets, entries),
            )
            writer.add(pairs, user_keys)


def _at(values: np.ndarray | None, entries: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[entries]


class HistoryWriter:
    """Writes the histories file, and counts each item's rows on the way."""

    def __init__(
        self,
        spec: JobSpec,
        schema: Schema,
        catalogue: Catalogue,
        oldest: float,
        parent: ParentVersion | None,
    ) -> None:
        """`oldest` is today's earliest time, which a parent's entries get if they have none."""
        self._spec = spec
        self._schema = schema
        self._catalogue = catalogue
        self._untimed = oldest
        self._is_recorded = spec.data.events or bool(
            parent and parent.histories.has_recorded_events
        )
        self._newest = np.full(len(SplitPart), -np.inf)
        self.train_counts = np.zeros(len(catalogue), np.int64)
        self.popularity = np.zeros(len(catalogue), np.int64)
        """These two are [items], and of today's rows alone."""
        self.past_counts = np.zeros(len(catalogue), np.int64)
        """[items]: the parent's positive entries that today's rows do not repeat."""

        self.people = np.zeros(len(catalogue), np.int64)
        """[items]: the users who have a positive entry. A row without a user counts as one."""
        self.merged_rows = 0
        """Today's rows that repeat another of today's."""
        has_types = spec.event or has_default_types(spec)
        has_weights = spec.weight or has_types or (parent and parent.histories.weights is not None)
        if parent and not parent.schema.events.weights:
            has_types = has_types or parent.histories.types is not None
        is_stored = {
            "chronology": schema.events.is_ordered,
            "times": schema.events.is_ordered,
            "weights": schema.task == "binary" if schema.has_label else has_weights,
            "types": has_types,
            "baskets": spec.basket,
        }
        self._stored = [name for name in _STORED_TYPES if is_stored.get(name, True)]

    def write(self, todays_runs: Path, past_runs: Path, path: Path) -> Iterator[HistoryBlock]:
        """Yields each block as it is made. The file is whole once all have been taken."""
        with ExitStack() as stack:
            # The sizes are known only at the end, so each array first grows in a file of its own.
            files = {
                name: stack.enter_context(tempfile.TemporaryFile(dir=todays_runs))
                for name in self._stored
            }
            files["offsets"].write(np.zeros(1, np.int64).tobytes())
            entries = 0
            for todays, past in _same_users(todays_runs, past_runs):
                block, arrays = self._merge(todays, past, entries)
                for name, file in files.items():
                    file.write(arrays[name].astype(_STORED_TYPES[name]).tobytes())
                entries += len(block.items)
                yield block
            _join_files(files, path, self._time_notes())

    def _merge(
        self, todays: PairRows, past: PairRows, first_entry: int
    ) -> tuple[HistoryBlock, dict[str, np.ndarray]]:
        """The block, and its share of each stored array."""

        def both(name: str, otherwise: float) -> np.ndarray:
            """[rows]: today's, then the parent's."""
            columns = [(getattr(rows, name), rows.size) for rows in (todays, past)]
            filled = [np.full(size, otherwise) if got is None else got for got, size in columns]
            return np.concatenate(filled)

        users = both("user", 0)
        items = self._catalogue.keys.searchsorted(both("item", 0))
        parts = both("part", 0)
        times = both("time", self._untimed)
        places = both("place", 0)
        types = both("type", MISSING_KEY)
        contexts = np.concatenate([_context_hashes(todays), np.zeros(past.size, np.uint64)])
        if self._schema.events.keeps_repeats and past.size and todays.size:
            _adopt_todays_details(todays, past, times, types)

        # Step 1, from rows to [entries]. Without an order the context breaks ties, not the files.
        identity = [users, items]
        tie_breaks = [parts, contexts]
        if self._schema.events.keeps_repeats:
            identity += [times, types]
        if self._schema.events.is_ordered:
            tie_breaks = [parts, times, places]
        by_entry = np.lexsort([*identity, *tie_breaks][::-1])
        by_entry = by_entry[users[by_entry] != MISSING_KEY]
        starts_entry = np.ones(len(by_entry), bool)
        starts_entry[1:] = np.any([np.diff(key[by_entry]) != 0 for key in identity], axis=0)
        first_rows = by_entry[starts_entry]

        # Step 2.
        entry_of_row = starts_entry.cumsum() - 1
        counts = parts[by_entry] == parts[first_rows][entry_of_row]
        if self._schema.has_label and not self._schema.events.keeps_repeats:
            counts[:] = True  # no model reads such histories, and lists need every positive row
        weights = self._summed(both("weight", 1.0)[by_entry][counts], entry_of_row[counts])
        if self._spec.weight and self._spec.weight.transform and not self._schema.has_label:
            is_todays_positive = (first_rows < todays.size) & (weights != SEEN_ONLY)
            weights[is_todays_positive] = np.log1p(weights[is_todays_positive])
        if has_default_types(self._spec) and not self._spec.weight:
            weights = weights.clip(max=1)  # as without events, a repeated row adds no weight
        self.merged_rows += todays.size - len(np.unique(entry_of_row[by_entry < todays.size]))

        # Step 3.
        parts = np.where(parts == _PAST_HELD_OUT, SplitPart.PAST, parts).astype(np.uint8)
        stored_order = np.lexsort((contexts[first_rows], parts[first_rows], users[first_rows]))
        rows = first_rows[stored_order]
        chronology = None
        if self._schema.events.is_ordered:
            chronology = np.lexsort((places[rows], times[rows], users[rows]))
            np.maximum.at(self._newest, parts[rows], times[rows])

        block = HistoryBlock(
            first_entry=first_entry,
            users=users[rows],
            items=items[rows],
            parts=parts[rows],
            weights=weights[stored_order],
            chronology=chronology,
            contexts=contexts[rows],
            log_rows=EncodedRows(todays.size, todays.bags, todays.numbers),
            source_rows=np.where(rows < todays.size, rows, -1),
        )
        self._count(block, items[: todays.size], todays)
        distinct_users, lengths = np.unique(block.users, return_counts=True)
        arrays = {
            "users": distinct_users,
            "offsets": first_entry + lengths.cumsum(),
            "items": block.items,
            "parts": block.parts,
            "times": times[rows],
            "weights": block.weights,
            "types": types[rows],
            "baskets": both("basket", MISSING_KEY)[rows],
        }
        if chronology is not None:
            arrays["chronology"] = first_entry + chronology
        return block, arrays

    @staticmethod
    def _summed(weights: np.ndarray, entry_of_row: np.ndarray) -> np.ndarray:
        """[entries]. An entry is `SEEN_ONLY` when all of its rows are."""
        is_positive = weights != SEEN_ONLY
        sums = np.bincount(entry_of_row, weights * is_positive)
        return np.where(np.bincount(entry_of_row, is_positive) > 0, sums, SEEN_ONLY)

    def _count(self, block: HistoryBlock, todays_items: np.ndarray, todays: PairRows) -> None:
        if todays.label is None:  # the rows that make one entry count once
            is_positive = block.weights != SEEN_ONLY
            items = block.items[is_positive]
            parts = block.parts[is_positive]
            is_popular = parts != SplitPart.PAST
            np.add.at(self.past_counts, items[~is_popular], 1)
        else:  # each labelled row counts
            items = todays_items
            parts = todays.part
            is_popular = (todays.label > 0) | (self._schema.task != "binary")
        np.add.at(self.train_counts, items[parts == SplitPart.TRAIN], 1)
        np.add.at(self.popularity, items[is_popular], 1)

        liked = np.flatnonzero(block.weights != SEEN_ONLY)
        pairs = mix(block.users[liked]) + block.items[liked].astype(np.uint64)
        np.add.at(self.people, block.items[liked[last_of_each(pairs)]], 1)
        if todays.label is not None:
            np.add.at(self.people, items[is_popular & (todays.user == MISSING_KEY)], 1)

    def _time_notes(self) -> dict[str, object] | None:
        if not self._schema.events.has_clock:
            return None
        newest = [time if np.isfinite(time) else None for time in self._newest.tolist()]
        return {"newest": newest, "recorded": self._is_recorded}


def _adopt_todays_details(
    todays: PairRows, past: PairRows, times: np.ndarray, types: np.ndarray
) -> None:
    """Where a parent's entry lacks a time or a type, it is today's first row that agrees with it.

    Else it would stand beside that row, and a held-out event would be in its own history. `times`
    and `types` have today's rows and then the parent's, and are changed in place.
    """
    if past.time is not None and (past.type is not None or todays.type is None):
        return

    def identities(rows: PairRows) -> np.ndarray:
        pairs = mix(mix(rows.user) + rows.item.view(np.uint64))
        if past.time is None or rows.time is None:
            return pairs
        return mix(pairs + rows.time.view(np.uint64))

    by_time = np.lexsort((todays.part, times[: todays.size]))
    distinct, firsts = np.unique(identities(todays)[by_time], return_index=True)
    match = KeyIndex(distinct).find(identities(past))
    matched = np.flatnonzero(match >= 0)
    rows = by_time[firsts[match[matched]]]
    times[todays.size + matched] = times[rows]
    types[todays.size + matched] = types[rows]


def _same_users(todays_runs: Path, past_runs: Path) -> Iterator[tuple[PairRows, PairRows]]:
    """Today's rows and the parent's pairs, for one range of users after another."""
    todays = SortedRuns(todays_runs, PairRows)
    past = SortedRuns(past_runs, PairRows)
    count = piece_count(todays.bytes + past.bytes)
    no_keys = np.empty(0, np.int64)
    nothing = PairRows(0, {}, no_numbers(0), no_keys, no_keys, np.empty(0, np.uint8))
    for todays_rows, past_rows in zip(todays.pieces(count), past.pieces(count), strict=True):
        yield todays_rows or nothing, past_rows or nothing


def _context_hashes(rows: EncodedRows) -> np.ndarray:
    """uint64 [rows]: a sum of the hashes of a row's ids, their weights and its numbers."""
    hashes = np.zeros(rows.size, np.uint64)
    for salt, bags in enumerate(rows.bags.values()):
        weight_bits = bags.weights_or_ones.view(np.uint32).astype(np.uint64)
        np.add.at(hashes, bags.owners, mix(mix(bags.ids, salt) + weight_bits))
    for number, column in enumerate(rows.numbers.T):
        hashes += mix(np.nan_to_num(column, nan=np.inf).astype(np.float64), -number - 1)
    return hashes


def _join_files(files: dict[str, BufferedRandom], path: Path, notes: object) -> None:
    shapes = {
        name: (_STORED_TYPES[name], (file.tell() // np.dtype(_STORED_TYPES[name]).itemsize,))
        for name, file in files.items()
    }
    stored = TensorFile.create(path, shapes, notes)
    for name, file in files.items():
        file.seek(0)
        file.readinto(stored[name].data)
