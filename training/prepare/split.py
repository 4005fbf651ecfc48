"""Decides which rows of the training files are held out."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.keys import mix
from recommender.config.job import Data
from recommender.store.histories import SplitPart


@dataclass(frozen=True)
class SplitRule:
    """Two thresholds on a row's time, or on its hash as a number from 0 to 1."""

    valid_from: float
    test_from: float
    seed: int = 0

    @staticmethod
    def at_random(data: Data) -> "SplitRule":
        valid, test = data.shares
        return SplitRule(1 - valid - test, 1 - test, data.split.seed)

    @staticmethod
    def by_time(data: Data, times: Iterable[np.ndarray], scratch: Path) -> "SplitRule":
        """Exact quantiles, by selection in a mapped file.

        Rows of one moment stay together, so the shares are met as nearly as that allows.
        """
        valid, test = data.shares
        with tempfile.TemporaryFile(dir=scratch) as file:
            count = 0
            for part in times:
                file.write(part.tobytes())
                count += len(part)
            file.flush()
            ranks = [max(1, round(count * (1 - share))) for share in (valid + test, test)]
            thresholds = [np.inf, np.inf]
            if min(ranks) < count:
                mapped = np.memmap(file, np.float64)
                mapped.partition([0, *(rank for rank in ranks if rank < count)])
                after_first = np.nextafter(mapped[0], np.inf)  # the first moment is trained on
                for number, rank in enumerate(ranks):
                    if rank < count:
                        thresholds[number] = float(max(mapped[rank], after_first))
        valid_from, test_from = thresholds
        return SplitRule(valid_from, test_from)

    def parts(self, times: np.ndarray | None, hashes: np.ndarray) -> np.ndarray:
        """uint8 [rows]: each one's `SplitPart`."""
        place = times
        if place is None:
            place = (mix(hashes, self.seed) >> np.uint64(11)) / 2**53
        held_out = np.where(place >= self.test_from, SplitPart.TEST, SplitPart.VALID)
        return np.where(place >= self.valid_from, held_out, SplitPart.TRAIN).astype(np.uint8)
