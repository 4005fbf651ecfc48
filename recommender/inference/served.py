"""A version's components in memory, behind one scorer and one retriever."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from recommender.errors import InputError
from recommender.features.schema import Schema
from recommender.models.neural.serving import NetworkScorer
from recommender.models.protocols import Retriever, Scorer, ServedComponent
from recommender.models.registry import stored_family
from recommender.store.formats import StoredComponent
from recommender.store.version_data import VersionData


class ServedModel:
    """For each protocol, the last component that has it answers: it may be built on the others."""

    def __init__(self, data: VersionData, components: Mapping[str, ServedComponent]) -> None:
        self.data = data
        self.schema = data.schema
        self.components = components
        self._scorers = [part.scorer for part in components.values() if part.scorer]
        self._retrievers = [part.retriever for part in components.values() if part.retriever]

    @staticmethod
    def open(
        folder: Path, schema: Schema, components: Sequence[StoredComponent], device: str = "cpu"
    ) -> ServedModel:
        return ServedModel.load(folder, VersionData.open(folder, schema), components, device)

    @staticmethod
    def load(
        folder: Path,
        data: VersionData,
        components: Sequence[StoredComponent],
        device: str,
        in_memory: Mapping[str, ServedComponent] | None = None,
    ) -> ServedModel:
        """The components that are `in_memory` must be the first ones, and are not read."""
        served = dict(in_memory or {})
        for component in components[len(served) :]:
            family = stored_family(component, data.schema)
            served[component.name] = family.load(
                folder / component.folder, data, device, dict(served)
            )
        return ServedModel(data, served)

    @property
    def can_score(self) -> bool:
        return bool(self._scorers)

    @property
    def can_retrieve(self) -> bool:
        return bool(self._retrievers)

    @property
    def scorer(self) -> Scorer:
        if not self._scorers:
            raise InputError("This model scores no rows. It answers `recommend` and `similar`.")
        return self._scorers[-1]

    @property
    def retriever(self) -> Retriever:
        if not self._retrievers:
            raise InputError("This model cannot recommend: its job file lacks `user` or `item`.")
        return self._retrievers[-1]

    @property
    def recent_popularity(self) -> np.ndarray | None:
        """[items], if a component has it. It then takes the place of the catalogue's counts."""
        counts = [part.popularity for part in self.components.values()]
        return next((each for each in counts if each is not None), None)

    @property
    def network_scorer(self) -> NetworkScorer:
        for scorer in self._scorers:
            if isinstance(scorer, NetworkScorer):
                return scorer
        raise InputError("This model has no embedding tables and no network.")
