"""Safetensors files as mapped NumPy arrays.

The safetensors library writes a file from tensors held in memory and copies arrays on reading.
Tables outgrow memory, so these files are laid out first, then filled and read in place.
"""

import json
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_CODES = {
    "float32": "F32",
    "float16": "F16",
    "float64": "F64",
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
}
_TYPES = {code: np.dtype(name) for name, code in _CODES.items()}
_CHUNK_VALUES = 1 << 21
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_DATA_ALIGNMENT = 64
_LARGEST_IN_HUGE_PAGES = 1 << 30  # a file that may not fit in memory is better read page by page
_MAP_NORESERVE = 0x4000  # without it, a private mapping larger than memory is refused

Shapes = Mapping[str, tuple[type[np.generic], tuple[int, ...]]]  # by name: (dtype, shape)


def chunks(rows: int, width: int = 1) -> Iterator[slice]:
    """Yield slices that split `rows` rows of `width` values into chunks of a few megabytes."""
    step = max(1, _CHUNK_VALUES // max(width, 1))
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def scratch_array(folder: Path, dtype: type[np.generic], length: int) -> np.ndarray:
    """Return zeros backed by an unnamed file, so that memory use does not grow with a table."""
    size = length * np.dtype(dtype).itemsize
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size + 1)  # an empty file cannot be mapped
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype, length)


class TensorFile(Mapping[str, np.ndarray]):
    """A memory-mapped safetensors file: its tensors by name.

    `raw` is the bytes of all tensors, and `starts` has each tensor's offset in `raw`. `notes` is
    the JSON value that was stored in the header.
    """

    def __init__(self, path: Path, writable: bool = False) -> None:
        with path.open("r+b" if writable else "rb") as file:
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._map = mmap.mmap(file.fileno(), 0, access=access)
        self._path = path
        self._data_start = _LENGTH_BYTES + int.from_bytes(self._map[:_LENGTH_BYTES], "little")
        header = json.loads(self._map[_LENGTH_BYTES : self._data_start])
        metadata = header.pop("__metadata__", {})
        self.notes: Any = json.loads(metadata.get("notes", "null"))
        self.raw = np.frombuffer(self._map, np.uint8)[self._data_start :]
        self.starts = {name: entry["data_offsets"][0] for name, entry in header.items()}
        self._tensors: dict[str, np.ndarray] = {}
        for name, entry in header.items():
            data = self.raw[slice(*entry["data_offsets"])]
            self._tensors[name] = data.view(_TYPES[entry["dtype"]]).reshape(entry["shape"])

    @classmethod
    def create(cls, path: Path, shapes: Shapes, notes: object = None) -> "TensorFile":
        """Create a writable file in which every tensor is zero."""
        header, _, data_bytes = _layout(shapes, notes)
        with path.open("wb") as file:
            file.write(header)
            # A full disk must raise here: in a write to the mapping it would be a SIGBUS.
            os.posix_fallocate(file.fileno(), 0, len(header) + data_bytes)
        return cls(path, writable=True)

    def private(self, name: str) -> np.ndarray:
        """Return a tensor that is mapped copy-on-write.

        A page is shared with other processes until this one writes to it. After that, changes to
        the file do not reach that page.
        """
        tensor = self[name]
        if not tensor.size:
            return tensor.copy()
        start = self._data_start + self.starts[name]
        lead = start % mmap.ALLOCATIONGRANULARITY  # a mapping must start on a page boundary
        with self._path.open("rb") as file:
            flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
            mapping = mmap.mmap(file.fileno(), lead + tensor.nbytes, flags, offset=start - lead)
        return np.frombuffer(mapping, tensor.dtype, offset=lead).reshape(tensor.shape)

    def use_huge_pages(self) -> None:
        """Ask for 2 MB pages, with which random reads miss the TLB far less often."""
        if len(self._map) <= _LARGEST_IN_HUGE_PAGES:
            with suppress(OSError):  # the kernel may have been built without them
                self._map.madvise(mmap.MADV_HUGEPAGE)

    def flush(self) -> None:
        self._map.flush()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def save_tensors(path: Path, tensors: Mapping[str, np.ndarray], notes: object = None) -> None:
    shapes = {name: (tensor.dtype.type, tensor.shape) for name, tensor in tensors.items()}
    header, order, _ = _layout(shapes, notes)
    with path.open("wb") as file:  # writes are quicker than a mapping's page faults
        file.write(header)
        for name in order:
            file.write(np.ascontiguousarray(tensors[name]).data)


def _layout(shapes: Shapes, notes: object) -> tuple[bytes, list[str], int]:
    """Return a file's header, the order of its tensors, and their size in bytes."""
    header: dict[str, object] = {"__metadata__": {"notes": json.dumps(notes)}}
    dtypes = {name: np.dtype(dtype) for name, (dtype, _) in shapes.items()}
    # The format allows no padding, so the widest types go first to stay aligned.
    order = sorted(shapes, key=lambda name: -dtypes[name].itemsize)
    end = 0
    for name in order:
        shape = [int(size) for size in shapes[name][1]]  # JSON does not take NumPy's integers
        start, end = end, end + dtypes[name].itemsize * math.prod(shape)
        code = _CODES[dtypes[name].name]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(round_up(_LENGTH_BYTES + len(text), _DATA_ALIGNMENT) - _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, order, end
