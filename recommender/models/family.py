"""The interface of a model family.

To add a family, make a folder beside this file, subclass one of the two kinds below, and list the
class in `registry.py`. Nothing else needs to know of it.

    ClosedFormFamily (closed_form.py)   fitted in one call, and stored in files of its own
    NeuralFamily (neural/family.py)     embedding tables and a network, trained by gradient descent

A family's own module must not import torch, because every job is checked against it when it is
submitted. Import what needs torch inside the methods that use it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from embeddings.tables import Slot
from recommender.config.job import JobSpec, Task
from recommender.config.section import Section
from recommender.features.schema import Schema
from recommender.models.protocols import LiveUpdate, ServedComponent
from recommender.store import layout
from recommender.store.formats import StoredComponent
from recommender.store.version_data import VersionData

OptionsType = TypeVar("OptionsType", bound=Section)


@dataclass(frozen=True)
class ModelFamily(ABC, Generic[OptionsType]):
    """An instance is one model of the family, without its weights: a type, options and a schema."""

    type_name: str
    options: OptionsType
    schema: Schema

    name: ClassVar[str]
    """The name of the family's component in a version."""
    type_names: ClassVar[tuple[str, ...]]
    """The values of `model.type` that choose it."""
    tasks: ClassVar[tuple[Task, ...]]
    Options: ClassVar[type[Section]] = Section
    """Its keys in the job's `model` section. A version stores them, so they are a stored format."""
    takes_new_items: ClassVar[bool] = False
    """Whether `follow` supports a catalogue that has grown. If not, new items need retraining."""
    inherited_options: ClassVar[tuple[str, ...]] = ()
    """The options that a warm start inherits from its parent, unless its job sets them."""
    plugin: ClassVar[Any] = None
    """The plug-in class that the family runs, if any. The registry makes a subclass per plug-in."""

    @classmethod
    def default_options(cls, spec: JobSpec) -> dict[str, Any]:
        """Return the option defaults that depend on the rest of the job."""
        return {}

    @property
    def history_length(self) -> int:
        """How many of the user's earlier events the model reads with each labelled row."""
        return 0

    @classmethod
    def default_dim(cls, options: OptionsType) -> int:
        """Return the embedding width of a feature for which the job sets no `dim`."""
        return 16

    @abstractmethod
    def check(self, spec: JobSpec) -> None:
        """Raise InputError for a setting of the job that this model cannot honour."""

    def check_plugin(self) -> None:
        """Raise InputError if the plug-in cannot work with the job's data, once that is read."""
        return None

    @abstractmethod
    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        """Open the files in a component's folder, for serving and for evaluation.

        `earlier` are the components that the version lists before this one, by name.
        """

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        """Return the component updated from the live log. Requests may still be using `served`.

        Live histories, fields and hidden items reach a retriever without this method.
        """
        return served

    @cached_property
    def slots(self) -> list[Slot]:
        """The model's embedding lookups, in the order of the network's input."""
        return []

    @cached_property
    def table_dims(self) -> dict[str, int]:
        return {slot.table: slot.dim for slot in self.slots}

    def with_schema(self, schema: Schema) -> Self:
        return replace(self, schema=schema)

    def component(self) -> StoredComponent:
        """Return the model's entry for the manifest of a new version."""
        return StoredComponent(
            name=self.name,
            type=self.type_name,
            folder=layout.component(self.name),
            options=self.options.model_dump(mode="json"),
        )


AnyFamily = ModelFamily[Any]
