"""A worker's share of each global batch. The next shard is made ready while this one trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from recommender.data.rows import EncodedRows
from training.prepare.shards import shard_path

PLACE = "place"  # each row's number in the epoch's order


class Stream:
    def __init__(self, folder: Path, sizes: list[int], batch: int, rank: int, workers: int) -> None:
        self._folder, self._sizes, self._batch = folder, sizes, batch
        self.share = -(-batch // workers)
        """Every worker pads its part of a batch to this size."""
        self._first = rank * self.share
        self.steps = sum(-(-size // batch) for size in sizes)

    def batches(
        self,
        entropy: list[int] | None = None,
        skip: int = 0,
        ready: Callable[[EncodedRows], EncodedRows] = lambda rows: rows,
    ) -> Iterator[EncodedRows]:
        """Shuffled by `entropy`, without the first `skip`. `ready` gets a shard's worth at once."""
        order = np.arange(len(self._sizes))
        if entropy:
            np.random.default_rng(entropy).shuffle(order)
        plan, step = [], 0
        for number in order.tolist():
            steps = -(-self._sizes[number] // self._batch)
            if step + steps > skip:
                plan.append((number, step, max(0, skip - step), steps))
            step += steps

        def load(number: int, step: int, start: int, steps: int) -> tuple[EncodedRows, list[int]]:
            size = self._sizes[number]
            own = np.arange(self._first, min(self._first + self.share, self._batch))
            places = np.arange(start, steps)[:, None] * self._batch + own
            ends = np.cumsum((places < size).sum(axis=1)).tolist()
            places = index = places[places < size]
            if entropy:
                index = np.random.default_rng([*entropy, number]).permutation(size)[places]
            rows = EncodedRows.load(shard_path(self._folder, number)).take(index)
            return ready(rows.adding(**{PLACE: places + step * self._batch})), ends

        with ThreadPoolExecutor(1) as pool:
            coming = [pool.submit(load, *entry) for entry in plan[:1]]
            for later in range(1, len(plan) + 1):
                rows, ends = coming.pop().result()
                coming += [pool.submit(load, *entry) for entry in plan[later : later + 1]]
                for start, stop in zip([0, *ends], ends, strict=False):
                    yield rows.slice(start, stop)
