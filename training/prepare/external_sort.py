"""Sorts more rows than memory holds: sorted runs on disk, merged a range of hashes at a time."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from recommender.data.rows import EncodedRows

RUN_BYTES = 16 << 20


class RunWriter:
    """Takes rows with an int64 `order` that is spread evenly, as a hash is."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._name = folder, name
        self._waiting: list[EncodedRows] = []
        self._bytes = self._written = 0

    def add(self, rows: EncodedRows) -> None:
        if rows.size:
            self._waiting.append(rows)
            self._bytes += rows.bytes
        if self._bytes >= RUN_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            rows = EncodedRows.concat(self._waiting)
            self._waiting, self._bytes = [], 0
            path = self._folder / f"{self._name}-{self._written:06}.safetensors"
            rows.take(np.argsort(rows["order"])).save(path)
            self._written += 1


def merged(folder: Path) -> Iterator[EncodedRows]:
    """All rows by rising `order`. Rows of equal order come in one piece."""
    return (rows for (rows,) in merged_together(folder) if rows)


def merged_together(*folders: Path) -> Iterator[list[EncodedRows | None]]:
    """Each folder's rows for one range of `order` after another."""
    paths = [sorted(folder.glob("*.safetensors")) for folder in folders]
    pieces = 1 + sum(path.stat().st_size for path in chain(*paths)) // RUN_BYTES
    bounds = np.array([(piece << 64) // pieces - (1 << 63) for piece in range(1, pieces)], np.int64)
    cuts = {}
    for path in chain(*paths):
        order = EncodedRows.load(path)["order"]
        cuts[path] = [0, *order.searchsorted(bounds), len(order)]
    for piece in range(pieces):
        yield [_gather({path: cuts[path][piece : piece + 2] for path in own}) for own in paths]


def _gather(spans: dict[Path, list[int]]) -> EncodedRows | None:
    # Each run is copied and closed in turn: there may be more of them than open files.
    parts = [
        EncodedRows.concat([EncodedRows.load(p).slice(a, b)])
        for p, (a, b) in spans.items()
        if a < b
    ]
    if not parts:
        return None
    rows = EncodedRows.concat(parts)
    parts.clear()
    return rows.take(np.argsort(rows["order"], kind="stable"))
