"""Loads a stored version's fp32 weights, for the benchmarks that compare with them."""

from pathlib import Path

from recommender.store.manifest import Manifest
from recommender.store.version_data import VersionData
from training.export.full_model import FullModel
from training.export.source import compressible_family
from training.prepared import PreparedData


def full_model(version: Path, scratch: Path) -> FullModel:
    manifest = Manifest.read(version)
    family = compressible_family(manifest)
    data = VersionData.open(version, family.schema)
    folder = version / manifest.components[0].folder
    return FullModel(family, data, folder, scratch, PreparedData(scratch / "unused"))
