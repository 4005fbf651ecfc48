"""Builds each user's history from the log's (user, item) pairs, in bounded memory.

It is a sort-based group-by. The scan has left the pairs in runs that are sorted by user, and so
has a warm start's parent. Both are merged one range of users at a time, and for each range:

    1. sort by (user, item, part), and keep the first row of each pair. So a repeated pair belongs
       to the earliest part that has it, and nothing that is trained on is also held out;
    2. sum the weights of each pair's training rows;
    3. sort by (user, part, context), which is the stored order: see `Histories`;
    4. append the result to the arrays of the CSR matrix.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import numpy as np

from embeddings.keys import MISSING_KEY, mix
from embeddings.tensorfile import TensorFile, chunks
from recommender.data.rows import EncodedRows, no_numbers
from recommender.store.catalogue import Catalogue
from recommender.store.histories import Histories, HistoryBlock, SplitPart
from training.prepare.external_sort import RunWriter, SortedRuns, piece_count

# A pair that the parent held out. It sorts after every part, so it becomes history only where
# today's rows do not hold it out too.
_PAST_HELD_OUT = SplitPart.TEST + 1
_STORED_TYPES: dict[str, type[np.generic]] = {
    "users": np.int64,
    "offsets": np.int64,
    "items": np.int32,
    "parts": np.uint8,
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

    @staticmethod
    def bare(users: np.ndarray, items: np.ndarray, parts: np.ndarray) -> "PairRows":
        return PairRows(len(users), {}, no_numbers(len(users)), users, items, parts)


def write_past_pairs(histories: Histories, catalogue: Catalogue, runs: Path) -> None:
    """A parent version's histories, as sorted runs."""
    with RunWriter(runs, "past") as writer:
        for users in chunks(len(histories.users), 128):
            offsets = histories.offsets[users.start : users.stop + 1]
            entries = slice(offsets[0], offsets[-1])
            user_keys = np.repeat(histories.users[users], np.diff(offsets))
            item_keys = catalogue.keys[histories.items[entries]]
            was_known = histories.parts[entries] <= SplitPart.PAST
            parts = np.where(was_known, SplitPart.PAST, _PAST_HELD_OUT).astype(np.uint8)
            writer.add(PairRows.bare(user_keys, item_keys, parts), user_keys)


class HistoryWriter:
    """Writes the histories file, and counts each item's rows on the way."""

    def __init__(self, catalogue: Catalogue, task: str, log1p_weights: bool) -> None:
        self._catalogue = catalogue
        self._task = task
        self._log1p_weights = log1p_weights
        self.train_counts = np.zeros(len(catalogue), np.int64)
        self.popularity = np.zeros(len(catalogue), np.int64)
        """These two are [items], and of today's rows alone."""

    def write(self, todays_runs: Path, past_runs: Path, path: Path) -> Iterator[HistoryBlock]:
        """Yields each block as it is made. The file is whole once all have been taken."""
        with ExitStack() as stack:
            # The sizes are known only at the end, so each array first grows in a file of its own.
            files = {
                name: stack.enter_context(tempfile.TemporaryFile(dir=todays_runs))
                for name in _STORED_TYPES
            }
            _append(files, offsets=np.zeros(1))
            entries = 0
            for todays, past in _same_users(todays_runs, past_runs):
                block = self._merge(todays, past, entries)
                users, lengths = np.unique(block.users, return_counts=True)
                ends = entries + lengths.cumsum()
                _append(files, users=users, offsets=ends, items=block.items, parts=block.parts)
                entries += len(block.items)
                yield block
            _join_files(files, path)

    def _merge(self, todays: PairRows, past: PairRows, first_entry: int) -> HistoryBlock:
        # [rows]: today's, then the parent's.
        users = np.concatenate([todays.user, past.user])
        items = self._catalogue.keys.searchsorted(np.concatenate([todays.item, past.item]))
        parts = np.concatenate([todays.part, past.part])
        contexts = np.concatenate([_context_hashes(todays), np.zeros(past.size, np.uint64)])
        todays_weights = np.ones(todays.size) if todays.weight is None else todays.weight
        weights = np.append(todays_weights, np.zeros(past.size))

        # Steps 1 and 2, from rows to [pairs]. The context breaks ties, so that file order cannot.
        by_pair = np.lexsort((contexts, parts, items, users))
        by_pair = by_pair[users[by_pair] != MISSING_KEY]
        starts_pair = np.ones(len(by_pair), bool)
        starts_pair[1:] = (np.diff(users[by_pair]) != 0) | (np.diff(items[by_pair]) != 0)
        first_rows = by_pair[starts_pair]
        training_weights = np.where(parts[by_pair] == SplitPart.TRAIN, weights[by_pair], 0)
        pair_weights = np.bincount(starts_pair.cumsum() - 1, training_weights, len(first_rows))
        if self._log1p_weights:
            pair_weights = np.log1p(pair_weights)

        # Step 3.
        parts = np.where(parts == _PAST_HELD_OUT, SplitPart.PAST, parts).astype(np.uint8)
        stored_order = np.lexsort((contexts[first_rows], parts[first_rows], users[first_rows]))
        first_rows = first_rows[stored_order]

        if todays.label is not None:  # each labelled row counts
            is_positive = todays.label > 0 if self._task == "binary" else True
            self._count(items[: todays.size], todays.part, is_positive)
        else:  # a repeated interaction counts once
            self._count(items[first_rows], parts[first_rows], True)
        return HistoryBlock(
            first_entry=first_entry,
            users=users[first_rows],
            items=items[first_rows],
            parts=parts[first_rows],
            weights=pair_weights[stored_order],
            contexts=contexts[first_rows],
            log_rows=EncodedRows(todays.size, todays.bags, todays.numbers),
            source_rows=np.where(first_rows < todays.size, first_rows, -1),
        )

    def _count(self, items: np.ndarray, parts: np.ndarray, is_positive: np.ndarray | bool) -> None:
        np.add.at(self.train_counts, items[parts == SplitPart.TRAIN], 1)
        np.add.at(self.popularity, items[is_positive & (parts != SplitPart.PAST)], 1)


def _same_users(todays_runs: Path, past_runs: Path) -> Iterator[tuple[PairRows, PairRows]]:
    """Today's rows and the parent's pairs, for one range of users after another."""
    todays = SortedRuns(todays_runs, PairRows)
    past = SortedRuns(past_runs, PairRows)
    count = piece_count(todays.bytes + past.bytes)
    no_keys = np.empty(0, np.int64)
    nothing = PairRows.bare(no_keys, no_keys, np.empty(0, np.uint8))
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


def _append(files: dict[str, BufferedRandom], **arrays: np.ndarray) -> None:
    for name, values in arrays.items():
        files[name].write(values.astype(_STORED_TYPES[name]).tobytes())


def _join_files(files: dict[str, BufferedRandom], path: Path) -> None:
    shapes = {
        name: (dtype, (files[name].tell() // np.dtype(dtype).itemsize,))
        for name, dtype in _STORED_TYPES.items()
    }
    stored = TensorFile.create(path, shapes)
    for name, file in files.items():
        file.seek(0)
        file.readinto(stored[name].data)
