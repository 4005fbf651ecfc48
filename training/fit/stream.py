"""Streams a worker's share of each global batch, loading the next shard in the background."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recommender.data.rows import RowsType
from recommender.models.neural.objective import WorkerRows


@dataclass(frozen=True)
class _ShardVisit:
    """The steps of an epoch that read one shard."""

    number: int
    first_step: int
    """The step of the epoch at which this shard starts."""
    skipped_steps: int
    steps: int


class ShardStream:
    """Shuffles the shards, and the rows within each. Every worker computes the same order.

    A shard is divided into lanes of consecutive rows, one lane per index in the global batch. Each
    epoch shuffles the rows within every lane. A rank owns consecutive batch indices, so it reads
    only one contiguous range of the shard.
    """

    def __init__(
        self, paths: list[Path], sizes: list[int], batch_size: int, rank: int, workers: int
    ) -> None:
        self._paths = paths
        self._sizes = sizes
        self._batch_size = batch_size
        self._share = math.ceil(batch_size / workers)
        first = rank * self._share
        self._places_in_batch = np.arange(first, min(first + self._share, batch_size))
        self.steps = sum(math.ceil(size / batch_size) for size in sizes)

    def batches(
        self,
        rows_type: type[RowsType],
        shuffle_seed: list[int] | None = None,
        skip: int = 0,
        prepare: Callable[[WorkerRows[RowsType]], WorkerRows[RowsType]] | None = None,
    ) -> Iterator[WorkerRows[RowsType]]:
        """Yield this worker's share of each batch of an epoch, after the first `skip` batches.

        `prepare` is called in a background thread, once per shard, with all of this worker's rows.
        """

        def load(visit: _ShardVisit) -> Iterator[WorkerRows[RowsType]]:
            share, batch_sizes = self._load(rows_type, visit, shuffle_seed)
            return _cut(prepare(share) if prepare else share, batch_sizes)

        visits = self._visits(shuffle_seed, skip)
        if not visits:
            return
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(load, visits[0])
            for next_visit in visits[1:]:
                batches = loading.result()
                loading = pool.submit(load, next_visit)
                yield from batches
            yield from loading.result()

    def _visits(self, shuffle_seed: list[int] | None, skip: int) -> list[_ShardVisit]:
        order = np.arange(len(self._sizes))
        if shuffle_seed:
            np.random.default_rng(shuffle_seed).shuffle(order)
        visits = []
        step = 0
        for number in order.tolist():
            steps = math.ceil(self._sizes[number] / self._batch_size)
            if step + steps > skip:
                visits.append(_ShardVisit(number, step, max(0, skip - step), steps))
            step += steps
        return visits

    def _load(
        self, rows_type: type[RowsType], visit: _ShardVisit, shuffle_seed: list[int] | None
    ) -> tuple[WorkerRows[RowsType], list[int]]:
        """Return this worker's rows of one shard, and the number of them in each step."""
        size = self._sizes[visit.number]
        steps = np.arange(visit.skipped_steps, visit.steps)
        places = steps[:, None] * self._batch_size + self._places_in_batch  # [steps, share]
        exists = places < size
        index = places = places[exists]
        random = np.random.default_rng([*(shuffle_seed or ()), visit.number])
        if shuffle_seed and len(self._sizes) == 1:  # a single shard needs a full shuffle
            index = random.permutation(size)[places]
        elif shuffle_seed:
            lanes = self._places_in_batch
            whole_steps, longer_lanes = divmod(size, self._batch_size)
            noise = random.random((visit.steps, self._batch_size))
            noise[whole_steps:, longer_lanes:] = np.inf  # the last batch is partial
            starts = lanes * whole_steps + np.minimum(lanes, longer_lanes)
            index = (starts + noise[:, lanes].argsort(axis=0))[steps][exists]
        rows = rows_type.load(self._paths[visit.number]).take(index)
        places_in_epoch = places + visit.first_step * self._batch_size
        no_rarity = np.empty((rows.size, 0), np.float32)
        share = WorkerRows(rows, places_in_epoch, no_rarity, self._share)
        return share, exists.sum(axis=1).tolist()


def _cut(share: WorkerRows[RowsType], sizes: list[int]) -> Iterator[WorkerRows[RowsType]]:
    start = 0
    for size in sizes:
        yield share.slice(start, start + size)
        start += size
