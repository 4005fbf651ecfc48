"""One of the two versions that a promotion chooses between."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from recommender.inference.served import ServedModel
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.checks import FileRows
from recommender.store.manifest import Manifest
from recommender.store.validated import read_schema
from recommender.store.version_data import VersionData


@dataclass(frozen=True)
class Rival:
    """A version's files. The new one's are not yet published."""

    folder: Path
    manifest: Manifest
    data: VersionData

    @classmethod
    def open(cls, folder: Path, manifest: Manifest) -> Self:
        return cls(folder, manifest, VersionData.open(folder, manifest.data.load()))

    @property
    def files(self) -> FileRows | None:
        """None if its job read no files, or was of a release that did not record them."""
        checks = self.manifest.result.checks
        return checks.files if checks else None

    @property
    def newest_time(self) -> float | None:
        """Of all its rows, recorded events included. None without a clock."""
        if self.data.histories is not None and self.data.schema.events.has_clock:
            return self.data.histories.newest()
        return self.files.last_time if self.files else self.manifest.result.split.valid_until

    def served(self) -> ServedModel:
        return ServedModel.load(self.folder, self.data, self.manifest.components, "cpu")

    @property
    def keeps_validated_model(self) -> bool:
        """Whether `before_refit` can be had. Format 6 kept only the refitted model."""
        return not self.manifest.result.split.refit or (self.folder / layout.VALIDATED).exists()

    def before_refit(self) -> ServedModel:
        """Return the model that has not learnt this version's validation rows."""
        schema = read_schema(self.folder)
        if schema is None:
            return self.served()
        folder = self.folder / layout.VALIDATED
        data = replace(self.data, schema=schema.load())
        if data.catalogue is not None:
            data = replace(data, catalogue=Catalogue.load(folder / layout.CATALOGUE))
        return ServedModel.load(folder, data, self.manifest.components, "cpu")


def is_retraining(new: Rival, live: Rival) -> bool:
    """Return whether the new version is the live one's job again, on data that is no older."""

    def settings(rival: Rival) -> dict[str, Any]:
        # Without the file names, the hardware, and what a nightly job adds to a first one.
        ignored: Any = {
            "data": {"train": True, "events": True, "joins": {"__all__": {"path", "updated"}}},
            "train": {"warm_start", "workers", "device", "checkpoint_seconds"},
            "model": True,
            "promote": True,
            "keep_versions": True,
        }
        stated = rival.manifest.spec.model_dump(exclude=ignored)
        return stated | {"model": [(each.type, each.options) for each in rival.manifest.components]}

    is_older = (new.newest_time or 0) < (live.newest_time or 0)
    return settings(new) == settings(live) and not is_older
