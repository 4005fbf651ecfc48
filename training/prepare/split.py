"""Decides which rows of the training files are held out."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.keys import mix
from recommender.config.job import Data
from recommender.data.rows import EncodedRows
from recommender.store.catalogue import SplitPart


@dataclass(frozen=True)
class SplitRule:
    """Rows from `valid_from` on are validation rows, and from `test_from` on test rows."""

    seed: int
    valid_from: float
    test_from: float

    @staticmethod
    def at_random(data: Data) -> "SplitRule":
        valid, test = data.shares
        return SplitRule(data.split.seed, 1 - valid - test, 1 - test)

    @staticmethod
    def by_time(data: Data, times: Iterable[np.ndarray], scratch: Path) -> "SplitRule":
        """Rows of one moment stay together, so the shares are met as nearly as that allows."""
        valid, test = data.shares
        with tempfile.TemporaryFile(dir=scratch) as file:
            count = sum(file.write(part.tobytes()) for part in times) // 8
            file.flush()
            places = [max(1, round(count * (1 - share))) for share in (valid + test, test)]
            inside = [place for place in places if place < count]
            if not inside:
                return SplitRule(0, np.inf, np.inf)
            mapped = np.memmap(file, np.float64)
            mapped.partition([0, *inside])
            after_first = np.nextafter(mapped[0], np.inf)  # the first moment is always trained on
            limits = [max(mapped[p], after_first) if p < count else np.inf for p in places]
        return SplitRule(0, *map(float, limits))

    def parts(self, rows: EncodedRows, fingerprints: np.ndarray) -> np.ndarray:
        if "time" in rows.arrays:
            place = rows["time"]
        else:
            place = (mix(fingerprints, self.seed) >> np.uint64(11)) / 2**53
        held_out = np.where(place >= self.test_from, SplitPart.TEST, SplitPart.VALID)
        return np.where(place >= self.valid_from, held_out, SplitPart.TRAIN).astype(np.uint8)
