"""The version that a warm start begins with."""

from functools import cached_property
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.features.schema import Feature, Schema, SideInfo
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.manifest import Manifest
from recommender.store.side_tables import SideTable


class ParentVersion:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.schema = self.manifest.model

    def check(self, spec: JobSpec) -> None:
        """Refuse a job whose weights or optimizer state would have another shape or meaning."""
        new, old = Schema.of(spec), self.schema

        def shape(feature: Feature) -> tuple[object, ...]:
            return feature.type, feature.dim, feature.table

        same = {
            "task": new.task == old.task,
            "user": new.user == old.user,
            "item": new.item == old.item,
            "model.type": new.network == old.network,
            "model.dim": new.dim == old.dim,
            "model.layers": new.layers == old.layers,
            "features": {f.name: shape(f) for f in new.features}
            == {f.name: shape(f) for f in old.features},
            "train.optimizer": spec.train.optimizer
            == JobSpec.model_validate(self.manifest.job).train.optimizer,
        }
        for key in (key for key, holds in same.items() if not holds):
            raise InputError(
                f"differs from version {self.manifest.result.version}, which `warm_start` names. "
                "Make them equal, or train without `warm_start`.",
                key,
            )
        if old.task == "retrieval" and old.by_name[str(old.user)].of_item:
            raise InputError(
                f"version {self.manifest.result.version} took a side table's column for the user, "
                "so its towers cannot be trained on. Train without `warm_start`.",
                "train.warm_start",
            )

    def inherit(self, schema: Schema) -> Schema:
        """Keep the order of the features and the statistics that the network has learnt with."""
        features = [
            schema.by_name[old.name].but(
                of_item=old.of_item and old.name != schema.user,
                mean=old.mean,
                deviation=old.deviation,
            )
            for old in self.schema.features
        ]
        label = self.schema.model_dump(include={"label_mean", "label_deviation"})
        return schema.but(features=features, **label)

    def side(self, info: SideInfo) -> SideTable | None:
        for number, old in enumerate(self.schema.sides):
            if old.key == info.key and set(old.columns) & set(info.columns):
                return SideTable.load(self.folder / layout.side(number))
        return None

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue.load(self.folder / layout.CATALOGUE)
