"""The stored record of how a version was trained. Its exports and warm starts read it."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from embeddings.tables import TablePlan
from recommender.store import layout
from recommender.store.checks import DataChecks
from recommender.store.result import RowCounts, SourceReport, SplitReport, Training


class StoredTable(BaseModel):
    """The table that a stored plan is for."""

    name: str
    rows: int
    dim: int


class StoredShard(BaseModel):
    """One rank's part of a table."""

    rank: int
    rows: int
    columns: int
    bytes: int


class StoredPlan(BaseModel):
    """How a table was sharded."""

    table: StoredTable
    sharding: str
    kernel: str
    shards: list[StoredShard]

    @staticmethod
    def of(plan: TablePlan) -> StoredPlan:
        table = StoredTable(name=plan.table.name, rows=plan.table.rows, dim=plan.table.dim)
        shards = [
            StoredShard(rank=shard.rank, rows=shard.rows, columns=shard.columns, bytes=shard.bytes)
            for shard in plan.shards
        ]
        return StoredPlan(table=table, sharding=plan.sharding, kernel=plan.kernel, shards=shards)

    @property
    def placement(self) -> str:
        return "cached" if self.kernel in ("fused_uvm_caching", "fused_mapped") else "memory"


class WorkerStart(BaseModel):
    """One start of a job's workers. `hosts` has an entry for each rank."""

    plans: list[StoredPlan]
    hosts: list[str]
    device: str
    executor: str = "ray"


class TrainingRecord(BaseModel):
    """The results of preparation and training, which no later export changes."""

    rows: RowCounts
    rows_ever: int
    """The number of training rows, including those of a warm start's ancestors."""
    training: Training
    start: WorkerStart | None
    """The last start of the workers. None for a model that needs no workers."""
    notes: list[str]
    checks: DataChecks | None = None
    split: SplitReport = SplitReport()
    sources: list[SourceReport] = []
    inherited_choices: int | None = None
    """The number of validation rows on which inherited settings were chosen.

    None unless the closed-form components kept the settings of an ancestor version.
    """

    learnt_until: float | None = None
    """The time up to which a warm start's ancestors were trained on the labelled rows."""

    @property
    def rows_behind_choices(self) -> int:
        return self.inherited_choices or self.rows.valid

    @classmethod
    def read(cls, version: Path) -> TrainingRecord:
        return cls.model_validate_json((version / layout.RECORD).read_bytes())

    def write(self, version: Path) -> None:
        path = version / layout.RECORD
        path.unlink(missing_ok=True)  # it may be a link to a stored version's record
        path.write_text(self.model_dump_json())
