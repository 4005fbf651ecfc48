"""Encoded rows as the files that workers read, with keys turned into row numbers."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from embeddings.keys import KeyIndex
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from training.prepare.vocabulary import Vocabulary

_SHARD_BYTES = 16 << 20


class RowFinder:
    def __init__(self, schema: Schema, vocabulary: Vocabulary) -> None:
        self._tables = {slot.name: slot.table for slot in schema.slots}
        self._indexes = {table: KeyIndex(vocabulary.keys(table)) for table in schema.table_dims}

    def __call__(self, rows: EncodedRows) -> EncodedRows:
        bags = {}
        for name, own in rows.bags.items():
            found = self._indexes[self._tables[name]].find(own.ids)
            bags[name] = own.with_ids(np.maximum(found, 0).astype(np.int32))
        return EncodedRows(rows.size, bags, rows.arrays)


def write_shards(
    folder: Path, pieces: Iterable[EncodedRows], batch_size: int, width: int
) -> list[int]:
    """Every shard but the last holds whole batches. Returns their sizes.

    The size follows from `width`, the number of inputs, alone: the order of training depends on it.
    """
    folder.mkdir()
    size = batch_size * max(1, _SHARD_BYTES // (8 * (width + 2)) // batch_size)
    sizes: list[int] = []
    waiting: list[EncodedRows] = []

    def save(rows: EncodedRows) -> None:
        rows.save(shard_path(folder, len(sizes)))
        sizes.append(rows.size)

    for piece in pieces:
        waiting.append(piece.without("order"))
        if sum(rows.size for rows in waiting) >= size:
            rows = EncodedRows.concat(waiting)
            whole = rows.size // size * size
            for start in range(0, whole, size):
                save(rows.slice(start, start + size))
            waiting = [rows.slice(whole, rows.size)]
    if any(rows.size for rows in waiting):
        save(EncodedRows.concat(waiting))
    return sizes


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.safetensors"
