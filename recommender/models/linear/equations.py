"""Computes the sums X'X and X'Y that `solver.py` needs, from blocks of users.

The head is the most frequent items. The first stage splits the users among tasks, and sums the
dense products among the head. If there are items outside the head, it also saves X' and Y for each
block. The second stage splits the items into ranges, and finds from those files the largest entries
in their rows of X'Y. No task holds more than a part of the log.
"""

import shutil
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.files import replacing
from recommender.log.event_log import EventLog
from recommender.models.closed_form import FitInputs
from recommender.models.linear.serving import SEQUENCES, SETS
from recommender.models.sparse_rows import product_blocks, rows_of, thinned
from recommender.tasks import MOST_TASKS, in_shares

DENSE_ITEMS = 4096
_LONG_LOG = 2_000_000  # events
_LONGEST_SET = 1000  # latest items read per user; the work is quadratic in this
_DENSE_USERS = 4096
_DENSE_ADVANTAGE = 1000  # a term of a sparse product takes as long as this many dense ones
_LAGS = 16
_LAG_POWER = 0.8
_TERMS_A_TASK = 1 << 25


@dataclass(frozen=True)
class NormalEquations:
    """The sums that a solve needs. They do not depend on `l2`."""

    head: np.ndarray
    """[H]: the positions of the most frequent items, by descending count."""
    head_gram: np.ndarray
    """[H, H]: X'X."""
    head_cross: np.ndarray | None
    """[H, H]: X'Y. None for sets, where it equals X'X."""
    diagonal: np.ndarray
    """[items]: the diagonal of X'X."""
    cross: sparse.csr_array
    """[items, items]: the largest entries in each row of X'Y. Empty if the head has all items."""

    def with_head(self, size: int) -> "NormalEquations":
        """Return the equations of the `size` most frequent items, for a quicker solve.

        If there are items outside the head, return the equations unchanged: `cross` must match the
        head.
        """
        if self.cross.nnz:
            return self
        head_cross = None if self.head_cross is None else self.head_cross[:size, :size]
        gram = self.head_gram[:size, :size]
        return replace(self, head=self.head[:size], head_gram=gram, head_cross=head_cross)


@dataclass(frozen=True)
class SavedEquations:
    """The files in which tasks have left their parts of the sums."""

    head: np.ndarray
    sums: list[Path]
    cross_rows: list[Path]

    def load(self) -> NormalEquations:
        totals: dict[str, np.ndarray] = {}
        for file in map(TensorFile, self.sums):
            totals = {name: totals.get(name, 0) + file[name] for name in file}
        entries, weights = totals["entries"]
        scale = np.float32(entries / weights if entries else 1)  # to a mean weight of 1
        items = len(totals["diagonal"])
        cross = sparse.csr_array((items, items), dtype=np.float32)
        if self.cross_rows:
            cross = sparse.vstack(
                [_matrix(TensorFile(path), "rows") for path in self.cross_rows], "csr"
            )
            cross.data *= scale
        return NormalEquations(
            self.head,
            scale * totals["gram"],
            totals.get("cross"),
            scale * totals["diagonal"],
            cross,
        )


def sum_equations(
    inputs: FitInputs, matrix: str, activity_power: float, neighbours: int
) -> SavedEquations:
    """Sum the normal equations of one matrix in tasks, and return the files that hold them.

    For sets, a user's row has the weight (number of items)^-`activity_power`.
    """
    counts = inputs.log.counts.rows[0]
    head = np.argsort(-counts, kind="stable")[: _head_size(counts)]
    folder = Path(tempfile.mkdtemp(dir=inputs.scratch))
    blocks = folder / "blocks" if np.count_nonzero(counts) > len(head) else None
    if blocks:
        blocks.mkdir()
    shares = in_shares(list(enumerate(inputs.log.user_blocks())), MOST_TASKS)
    add_up = partial(_add_up, inputs.log, matrix, activity_power, head, folder, blocks)
    sums = inputs.tasks.map("gram matrices", add_up, shares)
    cross_rows = []
    if blocks:
        terms = np.cumsum(sum(TensorFile(path)["terms"] for path in sums))
        step = min(_TERMS_A_TASK, 1 + terms[-1] // inputs.tasks.slots)
        cuts = terms.searchsorted(np.arange(step, terms[-1], step))
        ranges = list(pairwise(np.unique([0, *cuts, len(counts)]).tolist()))
        largest_of = partial(_cross_rows, sorted(blocks.glob("[0-9]*")), matrix, neighbours, folder)
        cross_rows = inputs.tasks.map("neighbours", largest_of, ranges)
        shutil.rmtree(blocks)
    return SavedEquations(head, sums, cross_rows)


def _head_size(counts: np.ndarray) -> int:
    """Return how many of the most frequent items are solved exactly.

    The cost is cubic in this size. A log of under 2 million events with over `DENSE_ITEMS` items
    gets half as many, because its rarer items seldom co-occur.
    """
    items = int(np.count_nonzero(counts))
    if items <= DENSE_ITEMS:
        return items
    return DENSE_ITEMS if counts.sum() >= _LONG_LOG else DENSE_ITEMS // 2


def _add_up(
    log: EventLog,
    matrix: str,
    activity_power: float,
    head: np.ndarray,
    folder: Path,
    blocks: Path | None,
    users: Sequence[tuple[int, np.ndarray]],
) -> Path:
    item_count = len(log.items.keys)
    sums: dict[str, np.ndarray] = {
        "gram": np.zeros((len(head), len(head)), np.float32),
        "diagonal": np.zeros(item_count),
        "terms": np.zeros(item_count),  # the additions that each item's row of X'Y takes
        "entries": np.zeros(2),  # the nonzeros of X: their count, and their sum of row weights
    }
    if matrix == SEQUENCES:
        sums["cross"] = np.zeros_like(sums["gram"])
    for number, keys in users:
        bags = log.histories(keys).events.items
        inputs, targets = (_lagged if matrix == SEQUENCES else _sets)(bags, item_count)
        lengths = np.diff(inputs.indptr)
        weights = np.maximum(lengths, 1.0) ** -activity_power
        if activity_power:  # X and Y are then one matrix
            inputs.data *= np.repeat(np.sqrt(weights), lengths)
        in_head = inputs[:, head]
        sums["gram"] += _gram(in_head)
        if matrix == SEQUENCES:
            sums["cross"] += (in_head.T.tocsr() @ targets[:, head]).toarray()
        sums["diagonal"] += np.bincount(inputs.indices, inputs.data**2, item_count)
        sums["entries"] += [lengths.sum(), lengths @ weights]
        if blocks:
            by_item = inputs.T.tocsr()
            sums["terms"] += np.bincount(
                inputs.indices, np.repeat(np.diff(targets.indptr), lengths), item_count
            )
            with replacing(blocks / f"{number:06}") as unfinished:
                _save(unfinished, by_item=by_item, targets=targets)
    path = folder / uuid.uuid4().hex
    save_tensors(path, sums)
    return path


def _cross_rows(
    blocks: list[Path], matrix: str, neighbours: int, folder: Path, items: tuple[int, int]
) -> Path:
    """Save the largest entries of X'Y in the rows of a range of items."""
    lefts, rights = [], []
    for file in map(TensorFile, blocks):
        left = _matrix(file, "by_item", *items)
        used, columns = np.unique(left.indices, return_inverse=True)
        lefts.append(
            sparse.csr_array(
                (left.data, columns.astype(np.int32), left.indptr), (left.shape[0], len(used))
            )
        )
        rights.append(_matrix(file, "targets")[used])
    kept = []
    for start, block in product_blocks(sparse.hstack(lefts, "csr"), sparse.vstack(rights, "csr")):
        if matrix == SETS:  # no item may predict itself
            block.data[items[0] + start + rows_of(block) == block.indices] = 0
        kept.append(thinned(block, neighbours))
    path = folder / uuid.uuid4().hex
    _save(path, rows=sparse.vstack(kept, "csr"))
    return path


def _sets(bags: Bags, item_count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return X and Y, which are one matrix of [users, items]."""
    bags = bags.last(_LONGEST_SET)
    cells = (bags.owners.astype(np.int32), bags.ids.astype(np.int32))
    matrix = sparse.csr_array((bags.weights_or_ones, cells), (len(bags), item_count), np.float32)
    matrix.data = np.log2(1 + matrix.data)  # repeats have been added up
    return matrix, matrix


def _lagged(bags: Bags, item_count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return X and Y, each [events, items]."""
    assert bags.offsets is not None
    items = bags.ids.astype(np.int32)
    events = np.arange(len(items))
    lag_counts = np.minimum(events - bags.offsets[bags.owners], _LAGS)
    earlier = Bags.ranges(events - lag_counts, lag_counts)
    assert earlier.offsets is not None
    lags = earlier.owners - earlier.ids
    strengths = bags.weights_or_ones.astype(np.float32)
    weights = (np.arange(1.0, _LAGS + 1) ** -_LAG_POWER).astype(np.float32)[lags - 1]
    shape = (len(events), item_count)
    arrays = (
        weights * strengths[earlier.ids],
        items[earlier.ids],
        earlier.offsets.astype(np.int32),
    )
    inputs = sparse.csr_array(arrays, shape)
    inputs.sum_duplicates()
    return inputs, sparse.csr_array(
        (strengths, items, np.arange(len(events) + 1, dtype=np.int32)), shape
    )


def _gram(inputs: sparse.csr_array) -> np.ndarray:
    rows, columns = inputs.shape
    if rows * columns**2 >= _DENSE_ADVANTAGE * np.square(np.diff(inputs.indptr), dtype=float).sum():
        return np.asarray((inputs.T.tocsr() @ inputs).toarray())
    gram = np.zeros((columns, columns), np.float32)
    for start in range(0, rows, _DENSE_USERS):
        block = inputs[start : start + _DENSE_USERS].toarray()
        gram += block.T @ block
    return gram


def _save(path: Path, **matrices: sparse.csr_array) -> None:
    tensors = {
        f"{name}/{array}": getattr(matrix, array)
        for name, matrix in matrices.items()
        for array in ("data", "indices", "indptr")
    }
    save_tensors(path, tensors, {name: int(matrix.shape[1]) for name, matrix in matrices.items()})


def _matrix(
    file: TensorFile, name: str, start: int = 0, stop: int | None = None
) -> sparse.csr_array:
    """Return some rows of a saved matrix, without reading the others."""
    offsets = file[f"{name}/indptr"][start : None if stop is None else stop + 1]
    span = slice(offsets[0], offsets[-1])
    arrays = (
        file[f"{name}/data"][span],
        file[f"{name}/indices"][span],
        offsets - offsets[0] if start else offsets,
    )
    return sparse.csr_array(arrays, (len(offsets) - 1, file.notes[name]))
