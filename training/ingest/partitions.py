"""Parquet files that are partitioned by a hash, which is how rows get from one stage to the next.

Each task writes a file into every partition, and a task of the next stage reads one partition.
Partitions are ranges of the hash. Taken in order they are therefore sorted in one way, however
many there are, and no result depends on their number.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embeddings.bags import Bags, offsets_of
from recommender.data.rows import EncodedRows, RowsType, no_numbers
from recommender.files import replacing
from training.read.arrow_text import one_array
from training.workspace import PARTITION_SUFFIX, workspace_of

MAX_PARTITIONS = 400  # a task holds two files open for each, and may be allowed only 1,024
_BUFFER_BYTES = 64 << 20
# These files are read once or twice and then deleted. Hashes would not compress anyway.
_QUICKLY = {"compression": "none", "use_dictionary": False, "write_statistics": False}


@dataclass(frozen=True)
class Partitions:
    """A folder with a subfolder for each partition."""

    folder: Path
    count: int

    def numbers_of(self, keys: np.ndarray) -> np.ndarray:
        """Return the partition of each int64 key."""
        return (((keys >> 32) + (1 << 31)) * self.count >> 32).astype(np.uint16)

    def span_of(self, keys: np.ndarray, number: int) -> np.ndarray:
        """Return the places of a partition's keys among sorted ones."""
        start, stop = (
            bisect_left(keys, each, key=lambda key: int(self.numbers_of(key)))
            for each in (number, number + 1)
        )
        return np.arange(start, stop)

    def file(self, number: int, task: int = 0) -> Path:
        return self.folder / str(number) / f"{task:06}{PARTITION_SUFFIX}"

    def files(self, number: int | None = None) -> list[Path]:
        """Return those of one partition or of all, in the order of their writers."""
        folder = self.folder if number is None else self.folder / str(number)
        workspace_of(folder).fetch(folder)
        return sorted(folder.rglob(f"*{PARTITION_SUFFIX}"))

    def read(self, number: int, without: str | None = None) -> pa.Table:
        """Return a partition, less the columns whose names start with `without`."""
        tables = []
        for path in self.files(number) or [self.folder / "empty.parquet"]:
            with pq.ParquetFile(path, pre_buffer=False) as file:
                names = file.schema_arrow.names
                names = [name for name in names if not (without and name.startswith(without))]
                tables.append(file.read(names, use_threads=False))
        return pa.concat_tables(tables)


class PartitionWriter(ExitStack):
    """One task's files. Rows keep their order, and the files appear when the block ends."""

    def __init__(self, partitions: Partitions, task: int) -> None:
        super().__init__()
        self._partitions = partitions
        self._task = task
        self._writers: dict[int, pq.ParquetWriter] = {}
        self._waiting: defaultdict[int, list[pa.Table]] = defaultdict(list)
        self._waiting_bytes = 0
        self.rows = np.zeros(partitions.count, np.int64)
        """How many each partition has been given."""

    def __exit__(self, *exception: Any) -> Any:
        if exception[0] is None:
            self._flush()
        return super().__exit__(*exception)

    def add(self, table: pa.Table, keys: np.ndarray, is_wanted: np.ndarray | None = None) -> None:
        if not (self._writers or self._waiting):
            write_table(table.slice(0, 0), self._partitions.folder / "empty.parquet")
        count = self._partitions.count
        numbers = self._partitions.numbers_of(keys)
        if is_wanted is not None:
            numbers[~is_wanted] = count
        sizes = np.bincount(numbers, minlength=count)[:count]
        if sizes.max() < len(table):
            order = np.argsort(numbers, kind="stable")[: sizes.sum()]
            table = pc.take(table, order, boundscheck=False)
        for number, stop in enumerate(sizes.cumsum()):
            if sizes[number]:
                self._waiting[number].append(table.slice(stop - sizes[number], sizes[number]))
        self.rows += sizes
        self._waiting_bytes += table.get_total_buffer_size()
        if self._waiting_bytes >= _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        for number, tables in self._waiting.items():
            self._writer(number, tables[0].schema).write_table(pa.concat_tables(tables))
        self._waiting.clear()
        self._waiting_bytes = 0

    def _writer(self, number: int, schema: pa.Schema) -> pq.ParquetWriter:
        if number not in self._writers:
            path = self._partitions.file(number, self._task)
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self.enter_context(replacing(path))
            self._writers[number] = self.enter_context(
                pq.ParquetWriter(unfinished, schema, **_QUICKLY)
            )
        return self._writers[number]


def write_table(table: pa.Table, path: Path) -> None:
    """Write a task's result. A second attempt at the task may be doing the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        pq.write_table(table, unfinished, **_QUICKLY)


def as_table(rows: EncodedRows) -> pa.Table:
    """Slots go by their place, because their names are a user's. A matrix is one binary column."""
    columns = {}
    for place, bags in enumerate(rows.bags.values()):
        for name, values in (("ids", bags.ids), ("weights", bags.weights)):
            if values is not None and bags.offsets is not None:
                columns[f"{name}{place}"] = pa.LargeListArray.from_arrays(bags.offsets, values)
            elif values is not None:
                columns[f"{name}{place}"] = pa.array(values)
    for name, array in rows.arrays().items():
        if array.ndim == 1:
            columns[name] = pa.array(array)
        elif array.shape[1]:
            buffers = [None, pa.py_buffer(np.ascontiguousarray(array, np.float32))]
            columns[name] = pa.Array.from_buffers(
                pa.binary(4 * array.shape[1]), len(array), buffers
            )
    # Parquet is much quicker without the levels that say which values are null.
    fields = [pa.field(name, array.type, nullable=False) for name, array in columns.items()]
    return pa.table(columns, pa.schema(fields))


def as_rows(table: pa.Table, rows_type: type[RowsType], slots: Sequence[str]) -> RowsType:
    """Undo `as_table`. `slots` are the names of the bags, in order."""

    def values(name: str) -> Any:
        if name not in table.column_names:
            return None
        array = one_array(table[name])
        if pa.types.is_fixed_size_binary(array.type):
            width = array.type.byte_width // 4
            matrix = np.frombuffer(array.buffers()[1] or b"", np.float32)
            return matrix[array.offset * width :][: len(array) * width].reshape(-1, width)
        return np.asarray(array.flatten() if pa.types.is_large_list(array.type) else array)

    bags = {}
    for place, slot in enumerate(slots):
        ids = table[f"ids{place}"]
        offsets = None
        if pa.types.is_large_list(ids.type):
            offsets = offsets_of(np.asarray(pc.list_value_length(ids)))
        bags[slot] = Bags(values(f"ids{place}"), offsets, values(f"weights{place}"))
    arrays = {name: values(name) for name in rows_type.array_fields()}
    if arrays["numbers"] is None:
        arrays["numbers"] = no_numbers(len(table))
    return rows_type(len(table), bags, **arrays)
