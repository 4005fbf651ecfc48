"""Hash-partitioned Parquet files, which carry rows from one stage to the next.

Each task writes a file into every partition, and a task of the next stage reads one partition. A
partition is a range of hash values. Reading the partitions in order therefore visits the hash
ranges in the same order however many there are, and no result depends on their number.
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

MAX_PARTITIONS = 400  # a task opens two files per partition, and its limit may be 1,024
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
        """Return the indices of the sorted `keys` that belong to partition `number`."""
        start, stop = (
            bisect_left(keys, each, key=lambda key: int(self.numbers_of(key)))
            for each in (number, number + 1)
        )
        return np.arange(start, stop)

    def file(self, number: int, task: int = 0) -> Path:
        return self.folder / str(number) / f"{task:06}{PARTITION_SUFFIX}"

    def files(self, number: int | None = None) -> list[Path]:
        """Return the files of one partition, or by default of all, in the order of their tasks."""
        folder = self.folder if number is None else self.folder / str(number)
        workspace_of(folder).fetch(folder)
        return sorted(folder.rglob(f"*{PARTITION_SUFFIX}"))

    def read(self, number: int, without: str | None = None) -> pa.Table:
        """Return a partition's rows, minus the columns whose names start with `without`."""
        tables = []
        for path in self.files(number) or [self.folder / "empty.parquet"]:
            with pq.ParquetFile(path, pre_buffer=False) as file:
                names = file.schema_arrow.names
                names = [name for name in names if not (without and name.startswith(without))]
                tables.append(file.read(names, use_threads=False))
        return pa.concat_tables(tables)


class PartitionWriter(ExitStack):
    """Writes one task's files. Rows keep their order, and the files appear when the block ends."""

    def __init__(self, partitions: Partitions, task: int) -> None:
        super().__init__()
        self._partitions = partitions
        self._task = task
        self._writers: dict[int, pq.ParquetWriter] = {}
        self._waiting: defaultdict[int, list[pa.Table]] = defaultdict(list)
        self._waiting_bytes = 0
        self.rows = np.zeros(partitions.count, np.int64)
        """int64 [partitions]: the number of rows added to each partition."""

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
    """Write a task's result atomically, as a retry of the task may be writing the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        pq.write_table(table, unfinished, **_QUICKLY)


def as_table(rows: EncodedRows) -> pa.Table:
    """Convert encoded rows to an Arrow table. A matrix becomes one binary column.

    Slot columns are named by position, because slot names come from user input.
    """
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
    # Parquet is much faster for non-nullable fields, which need no definition levels.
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
