"""The JSON notes in the headers of table files. Their keys are a stored format: rename none."""

from typing import Literal, NotRequired, TypedDict

RemapKind = Literal["hashmap", "perfect"]


class PackedTableNote(TypedDict):
    """One table of a file of compressed tables. `rows` counts the fallback row."""

    name: str
    dim: int
    bits: int
    rows: int
    remap: NotRequired[RemapKind]  # absent in format 1, which always has a hashmap
    shared_by: NotRequired[int | None]  # since format 7


class WeightsPieceNote(TypedDict):
    """One piece of a table in a checkpoint, or in a version's fp32 weights."""

    table: str
    first: int
    stride: int
    rows: int
    column: int
    columns: int


class IndexNote(TypedDict):
    """How a stored FAISS index is searched, and the recall@10 that this gave."""

    probes: int
    shortlist: int
    recall: float


class VectorsNote(TypedDict):
    """A file of quantized vectors. Each index is the tensor of its name."""

    bits: int
    indexes: dict[str, IndexNote]
