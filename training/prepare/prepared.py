"""The folder that preparation leaves for the workers."""

from pathlib import Path

from pydantic import BaseModel

from recommender.features.schema import Schema
from recommender.store.result import RowCounts

SUMMARY = "prepared.json"  # written last
KEPT = "kept"  # files that go into the version as they are
ITEMS, ITEM_COUNTS, ITEM_PARTS = "items.safetensors", "count", "part"
PAIR_WEIGHTS, SOURCES = "weights.float32", "sources.safetensors"


class Prepared(BaseModel):
    model: Schema
    rows: RowCounts
    rows_ever: int
    """Training rows, with those of the versions that a warm start descends from."""
    table_rows: dict[str, int]
    ids_per_example: dict[str, float]
    examples_a_batch: int
    shards: dict[str, list[int]]
    weight_mean: float
    notes: list[str]

    @property
    def table_shapes(self) -> dict[str, tuple[int, int]]:
        return {
            table: (self.table_rows[table], dim) for table, dim in self.model.table_dims.items()
        }

    @classmethod
    def read(cls, folder: Path) -> "Prepared":
        return cls.model_validate_json((folder / SUMMARY).read_bytes())
