"""Serving code shared by all neural families: the loaded weights and the base scorer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from embeddings.serve.lookup import QuantizedTables
from embeddings.serve.topk import QuantizedVectors
from embeddings.tensorfile import TensorFile
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.schema import Schema
from recommender.models.neural.onednn import padded
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.protocols import GivenVector, RowScores
from recommender.store import layout
from recommender.store.upgrade import upgrade_weights
from recommender.store.version_data import VersionData


@dataclass(frozen=True)
class ServedWeights:
    """A neural component's weights, as serving holds them."""

    tables: QuantizedTables
    network: nn.Module
    item_vectors: QuantizedVectors | None = None

    @staticmethod
    def open(folder: Path, network: nn.Module, device: str) -> ServedWeights:
        tables = QuantizedTables.open(folder / layout.TABLES, device)
        item_vectors = None
        if (folder / layout.VECTORS).exists():
            item_vectors = QuantizedVectors.open(folder / layout.VECTORS)
        return ServedWeights(tables, load_network(folder, network).to(device), item_vectors)

    def without_users(self, schema: Schema, keys: np.ndarray) -> ServedWeights:
        """Return weights in which these users read the fallback row. `keys` must be sorted."""
        if not len(keys):
            return self
        (slot,) = schema.by_name[str(schema.user)].slots
        return replace(self, tables=self.tables.withholding(slot.table, keys))

    @property
    def network_size(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())


def load_network(folder: Path, network: nn.Module) -> nn.Module:
    stored = upgrade_weights(TensorFile(folder / layout.NETWORK), network.state_dict())
    network.load_state_dict({name: torch.from_numpy(stored[name]) for name in stored})
    return network.eval().requires_grad_(False)


def finite(outputs: Tensor) -> np.ndarray:
    """Return a network's outputs as float64. Raise InputError if any is NaN or infinite."""
    values = outputs.detach().cpu().numpy().astype(np.float64)
    if not np.isfinite(values).all():
        raise InputError("these vectors or weights are too large to give a score.", "rows")
    return values


class NetworkScorer(ABC):
    """A `Scorer` that runs a network on pooled vectors. `explain` and `lookup` need one."""

    def __init__(self, weights: ServedWeights, data: VersionData, pooler: FeaturePooler) -> None:
        self.weights = weights
        self.data = data
        self.pooler = pooler

    @abstractmethod
    def encode(self, frame: Frame, given: Sequence[GivenVector] = ()) -> EncodedRows: ...

    @abstractmethod
    def network_input(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> NetworkInput:
        """Return the network's input for rows that `encode` has returned."""

    @abstractmethod
    def input_columns(self) -> dict[str, list[int]]:
        """Return by name the input columns whose attributions `explain` sums.

        The columns index `pooled` and `numbers`, concatenated.
        """

    def score(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> RowScores:
        inputs = self.network_input(rows, given)
        scores = self.run_network(inputs.pooled, inputs.numbers)
        return RowScores(scores, inputs.unknown, inputs.pruned)

    def run_network(self, pooled: Tensor, numbers: Tensor) -> np.ndarray:
        """Return the scores, float64 [rows]."""
        return finite(self.outputs(padded(pooled), padded(numbers))[: len(pooled)])

    def outputs(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the raw outputs, [rows], that `explain` attributes: not in a label's units."""
        outputs: Tensor = self.weights.network(pooled, numbers)
        return outputs

    def _with_number_columns(
        self, pooled_columns: dict[str, list[int]], pooled_width: int
    ) -> dict[str, list[int]]:
        columns = dict(pooled_columns)
        for feature in self.data.schema.features:
            for column in self.pooler.number_columns([feature.name]):
                columns.setdefault(feature.name, []).append(pooled_width + column)
        return columns
