"""Everything that serving needs of a version, and the names of its files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from embeddings.serve.lookup import QuantizedTables
from embeddings.serve.topk import QuantizedVectors
from embeddings.tensorfile import TensorFile
from recommender.features.schema import Schema, numbers_of
from recommender.models.ranking.networks import RANKERS
from recommender.models.two_tower.network import TwoTower
from recommender.store import layout
from recommender.store.catalogue import Catalogue, Histories
from recommender.store.side_tables import SideTable


def new_network(schema: Schema) -> nn.Module:
    if schema.network == "two_tower":
        return TwoTower(schema)
    dims, numbers = [slot.dim for slot in schema.slots], len(numbers_of(schema.features))
    return RANKERS[schema.network](dims, numbers, schema.dim, schema.layers)


@dataclass(frozen=True)
class Bundle:
    schema: Schema
    tables: QuantizedTables
    network: nn.Module
    sides: list[SideTable]
    catalogue: Catalogue | None
    histories: Histories | None
    vectors: QuantizedVectors | None

    @classmethod
    def open(
        cls,
        folder: Path,
        schema: Schema,
        device: str = "cpu",
        tables: QuantizedTables | None = None,
    ) -> Bundle:
        network = new_network(schema)
        stored = TensorFile(folder / layout.NETWORK)
        network.load_state_dict({name: torch.from_numpy(stored[name]) for name in stored})
        return cls(
            schema,
            tables or QuantizedTables.open(folder / layout.TABLES, device),
            network.requires_grad_(False).to(device),
            [SideTable.load(folder / layout.side(number)) for number in range(len(schema.sides))],
            Catalogue.load(folder / layout.CATALOGUE) if schema.recommends else None,
            Histories(folder / layout.HISTORIES) if schema.recommends else None,
            QuantizedVectors.open(path) if (path := folder / layout.VECTORS).exists() else None,
        )
