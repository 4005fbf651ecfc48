"""The parent version: the stored version from which a warm start begins."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.features.schema import Schema, SideInfo
from recommender.log.histories import Histories
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import family_of, stored_family
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.forgotten import NOBODY, ForgottenUsers
from recommender.store.side_tables import SideTable
from recommender.store.version import StoredVersion
from recommender.store.vocabulary import Vocabulary


class ParentVersion(StoredVersion):
    """Reads what a warm start inherits from its parent, and checks that the job is compatible."""

    def __init__(self, folder: Path, forgotten: ForgottenUsers = NOBODY) -> None:
        super().__init__(folder)
        self.forgotten = forgotten.since(self.manifest.live.read_until)
        """The erased users, whose data must not be inherited."""
        self._component = self.manifest.components[0]
        self.component_folder = folder / self._component.folder

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the folder and the erased users, so that each task reopens the files."""
        return ParentVersion, (self.folder, self.forgotten)

    def with_its_type(self, spec: JobSpec) -> JobSpec:
        """Return the job with the parent's `model.type` and inherited options as its defaults.

        This keeps a warm start compatible with its parent when shardrec's own defaults change.
        """
        if spec.main_task != self.schema.task:
            return spec
        family = stored_family(self._component, self.schema)
        model = family.options.model_dump(mode="json", include=set(family.inherited_options))
        model["type"] = self.manifest.components[-1].type
        if spec.model.type not in (None, model["type"]):
            return spec
        stored = spec.stored()
        return JobSpec.model_validate(stored | {"model": model | stored.get("model", {})})

    def check(self, spec: JobSpec) -> None:
        """Raise InputError if the job's weights or optimizer state differ in shape or meaning."""
        old = _fixed_settings(self.spec, stored_family(self._component, self.schema))
        new = _fixed_settings(spec, family_of(spec))
        if (
            spec.model.type == self.manifest.components[-1].type
            and new["model.type"] != old["model.type"]
        ):
            raise InputError(
                f"version {self.number} has a {old['model.type']} network, and with this job's "
                f"`time` or `order`, or their absence, it would be {new['model.type']}. Train "
                "without `warm_start`.",
                "train.warm_start",
            )
        for key, value in new.items():
            if old.get(key) != value:
                raise InputError(
                    f"differs from version {self.number}, which `warm_start` names. "
                    "Make them equal, or train without `warm_start`.",
                    key,
                )
        if not self.schema.has_label and self.schema.by_name[str(self.schema.user)].of_item:
            raise InputError(
                f"version {self.number} treated the user column as an item feature, "
                "so its towers cannot be trained further. Train without `warm_start`.",
                "train.warm_start",
            )

    def inherit(self, schema: Schema) -> Schema:
        """Return the schema with the parent's feature order and normalisation statistics."""
        features = []
        for old in self.schema.features:
            feature = schema.by_name[old.name]
            if len(feature.statistics) != len(old.statistics):
                raise InputError(
                    f"has {len(feature.statistics):,} numbers, and had {len(old.statistics):,} in "
                    f"version {self.number}. Train without `warm_start`.",
                    f"features.{old.name}",
                )
            feature = feature.with_statistics(old.statistics)
            features.append(replace(feature, of_item=old.of_item and old.name != schema.user))
        targets = [
            replace(target, mean=old.mean, deviation=old.deviation)
            for target, old in zip(schema.targets, self.schema.targets, strict=True)
        ]
        return replace(schema, features=features, targets=targets)

    def side(self, info: SideInfo) -> SideTable | None:
        """Return the parent's side table for the same join, or None if it has none."""
        for number, old in enumerate(self.schema.sides):
            if old.key == info.key and set(old.columns) & set(info.columns):
                return SideTable.load(self.folder / layout.side(number))
        return None

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue.load(self.folder / layout.CATALOGUE)

    @cached_property
    def histories(self) -> Histories:
        return Histories(self.folder / layout.HISTORIES)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        withheld = {}
        if len(self.forgotten.keys) and self.schema.user:
            (slot,) = self.schema.by_name[self.schema.user].slots
            withheld[slot.table] = self.forgotten.keys
        return Vocabulary(self.component_folder / layout.VOCABULARY, withheld)


def _fixed_settings(spec: JobSpec, family: AnyFamily) -> dict[str, object]:
    """Return the settings that a warm start cannot change, by job-file key."""
    schema = family.schema
    settings: dict[str, object] = {
        "labels": [(target.name, target.task) for target in schema.targets if target.name],
        "task": schema.task,
        "user": schema.user,
        "item": schema.item,
        "position": schema.position is not None,
        "model.type": family.type_name,
    }
    if isinstance(family, NeuralFamily):
        settings |= {f"model.{key}": value for key, value in family.options.model_dump().items()}
    settings["features"] = {feature.name: feature.layout for feature in schema.features}
    settings["train.optimizer"] = spec.train.optimizer
    return settings
