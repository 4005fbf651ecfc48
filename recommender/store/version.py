"""A stored version, as jobs read it. `ServedModel` opens its components."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.log.histories import SplitPart
from recommender.plugins import require_installed
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.checks import FileRows
from recommender.store.formats import FORMAT_VERSION, StoredSchema
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.upgrade import upgrade
from recommender.store.version_data import VersionData

_VALIDATED_SCHEMA = "schema.json"


class StoredVersion:
    """A version's folder. Each of its files is opened when it is first needed."""

    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        """Open a version. Pass `manifest` for an unpublished one, whose folder does not have it."""
        self.folder = folder
        self.manifest = manifest or Manifest.read(folder)
        self.result = self.manifest.result
        require_installed(
            self.result.plugins, f"Version {self.result.version} of {self.result.name}"
        )
        self.schema = self.manifest.data.load()

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def spec(self) -> JobSpec:
        return self.manifest.spec

    @cached_property
    def data(self) -> VersionData:
        return VersionData.open(self.folder, self.schema)

    @cached_property
    def record(self) -> TrainingRecord:
        return TrainingRecord.read(self.folder)

    @property
    def last_learnt_part(self) -> SplitPart:
        return SplitPart.VALID if self.result.split.refit else SplitPart.PAST

    @property
    def files(self) -> FileRows | None:
        """The number and time range of the rows that the job read from files, if recorded."""
        return self.result.checks.files if self.result.checks else None

    @property
    def newest_time(self) -> float | None:
        """The time of the version's newest row or recorded event. None without timestamps."""
        if self.data.histories is not None and self.schema.events.has_clock:
            return self.data.histories.newest()
        return self.files.last_time if self.files else self.result.split.valid_until

    @property
    def validated(self) -> "StoredVersion | None":
        """The model that was not trained on this version's validation rows, or None if not kept.

        A refitted model has been trained on the newest rows, on which the next job validates. So
        the model from before the refit is kept for comparisons. It shares the side tables and the
        histories.
        """
        folder = self.folder / layout.VALIDATED
        if not folder.exists():
            return None if self.result.split.refit else self
        stored = upgrade(json.loads((folder / _VALIDATED_SCHEMA).read_bytes()))
        schema = StoredSchema.model_validate(stored["data"])
        version = StoredVersion(folder, self.manifest.model_copy(update={"data": schema}))
        catalogue = Catalogue.load(folder / layout.CATALOGUE) if self.schema.has_catalogue else None
        version.data = replace(self.data, schema=version.schema, catalogue=catalogue)
        return version


def write_validated_schema(version: Path, schema: StoredSchema) -> None:
    document = {"format_version": FORMAT_VERSION, "data": schema.model_dump(mode="json")}
    (version / layout.VALIDATED / _VALIDATED_SCHEMA).write_text(json.dumps(document))
