"""A version's components in memory, behind one scorer and one retriever."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from recommender.errors import InputError
from recommender.features.schema import Schema
from recommender.models.neural.serving import NetworkScorer
from recommender.models.protocols import Retriever, Scorer, ServedComponent
from recommender.models.registry import stored_family
from recommender.store.formats import StoredComponent
from recommender.store.version_data import VersionData


class ServedModel:
    """For each protocol, the first component that has it answers."""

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
        data = VersionData.open(folder, schema)
        served = {}
        for component in components:
            family = stored_family(component, schema)
            served[component.name] = family.load(folder / component.folder, data, device)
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
        return self._scorers[0]

    @property
    def retriever(self) -> Retriever:
        if not self._retrievers:
            raise InputError("This model cannot recommend: its job file lacks `user` or `item`.")
        return self._retrievers[0]

    @property
    def network_scorer(self) -> NetworkScorer:
        for scorer in self._scorers:
            if isinstance(scorer, NetworkScorer):
                return scorer
        raise InputError("This model has no embedding tables and no network.")
