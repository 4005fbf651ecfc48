"""The folder of prepared training data. A stopped job resumes from it, so it is a stored format."""

import os
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from embeddings.tables import Table
from recommender.config.job import JobSpec
from recommender.files import write_atomically
from recommender.log.histories import Histories
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.registry import stored_family
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.checks import DataChecks
from recommender.store.formats import FORMAT_VERSION, StoredComponent, StoredSchema
from recommender.store.result import RowCounts, SplitReport
from training.table_options import table_options


class PreparedSummary(BaseModel):
    """The content of `prepared.json`."""

    format_version: int = FORMAT_VERSION
    data: StoredSchema
    components: list[StoredComponent]
    """The model's components. The shards are for the first, if it has embedding tables."""
    split: SplitReport = SplitReport()
    rows: RowCounts
    rows_ever: int
    """The number of training rows, plus those of all versions that a warm start descends from."""
    weight_mean: float
    notes: list[str]
    checks: DataChecks | None = None
    partitions: int = 1
    """The number of log partitions. It decides whether later stages are worth running on Ray."""
    learnt_until: float | None = None
    """The timestamp up to which a warm start's ancestors have trained on labelled rows."""
    # The remaining fields are set only for a model family with embedding tables.
    table_rows: dict[str, int] = {}
    ids_per_example: dict[str, float] = {}
    examples_a_batch: int = 0
    """Examples per batch. It is below the batch size if one example predicts several log rows."""
    shards: dict[str, list[int]] = {}
    """The number of examples in each shard, for "train" and for "valid"."""


class PreparedData:
    """The paths of the prepared files, and access to their contents."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.kept = path / "kept"
        """The folder of files that go into the version unchanged."""
        self.work = path / "work"
        """The folder of partitions and intermediate files. It is deleted after preparation."""
        self.vocabulary_file = self.kept / layout.VOCABULARY
        self.items_file = path / "items.safetensors"
        self.fixed_weights_file = path / "fixed-weights.safetensors"
        self.parent_rows_file = path / "sources.safetensors"
        """For each table, each row's index in the weights that training starts from, or -1."""
        self.summary_file = path / "prepared.json"

    @cached_property
    def refit(self) -> "PreparedData":
        """The prepared data for a refit, in which the validation rows are training rows too."""
        return PreparedData(self.path / "refit")

    def shard_file(self, part: str, number: int) -> Path:
        return self.path / part / f"{number:06}.safetensors"

    def shard_files(self, part: str, summary: PreparedSummary) -> list[Path]:
        return [self.shard_file(part, number) for number in range(len(summary.shards[part]))]

    def link_files_of(self, other: "PreparedData") -> None:
        """Symlink all of `other`'s files into this folder, except its summary."""
        self.path.mkdir(exist_ok=True)
        for path in other.path.iterdir():
            link = self.path / path.name
            if link != self.summary_file and not link.is_symlink():
                link.symlink_to(os.path.relpath(path, self.path))

    def complete(self, summary: PreparedSummary) -> None:
        """Write the summary. Call this last: the file marks all the others as complete."""
        write_atomically(self.summary_file, summary.model_dump_json())

    def is_complete(self) -> bool:
        return self.summary_file.exists()

    def mark_incomplete(self) -> None:
        self.summary_file.unlink(missing_ok=True)

    @cached_property
    def summary(self) -> PreparedSummary:
        return PreparedSummary.model_validate_json(self.summary_file.read_bytes())

    @cached_property
    def family(self) -> AnyFamily:
        return stored_family(self.summary.components[0], self.summary.data.load())

    @property
    def neural_family(self) -> NeuralFamily:
        assert isinstance(self.family, NeuralFamily)
        return self.family

    def hyperparameters(self, spec: JobSpec) -> Hyperparameters:
        summary = self.summary
        return self.neural_family.hyperparameters(spec, summary.rows_ever, summary.table_rows)

    @property
    def table_shapes(self) -> dict[str, tuple[int, int]]:
        dims = self.family.table_dims
        return {table: (self.summary.table_rows[table], dim) for table, dim in dims.items()}

    def tables(self, spec: JobSpec) -> list[Table]:
        """Return the embedding tables' sizes and options, as the sharding planner takes them."""
        return [
            Table(
                name,
                self.summary.table_rows[name],
                self.family.table_dims[name],
                options.sharding,
                options.placement,
                options.dtype,
                options.cache_fraction or Table.cache_fraction,
                self.summary.ids_per_example[name],
            )
            for name, options in table_options(spec, self.family).items()
        ]

    def catalogue(self) -> Catalogue:
        return Catalogue.load(self.kept / layout.CATALOGUE)

    def histories(self) -> Histories:
        return Histories(self.kept / layout.HISTORIES)
