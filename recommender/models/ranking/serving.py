"""Scores rows with a ranking model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.tables import Slot
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.features.schema import Calibration
from recommender.log.recent_events import HistoryRows
from recommender.models.neural.onednn import padded
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.neural.serving import NetworkScorer, ServedWeights, finite
from recommender.models.protocols import GivenVector, RowScores
from recommender.models.ranking.model import RankingModel
from recommender.models.ranking.networks import Dcn
from recommender.models.ranking.shared_columns import SharedColumnsDcn
from recommender.store.version_data import VersionData


@dataclass(frozen=True)
class LookedUpHistories:
    """Embedded histories: one per row, or one for all rows. `HistoryAttention` has the shapes."""

    keys: np.ndarray
    items: Tensor
    signals: Tensor


class RankingScorer(NetworkScorer):
    """Pools all of a row's features, and mixes the outputs of the network and the linear part."""

    def __init__(
        self,
        weights: ServedWeights,
        data: VersionData,
        history_slot: Slot | None,
        history_length: int,
    ) -> None:
        super().__init__(weights, data, FeaturePooler(weights.tables, data.schema.features))
        assert isinstance(weights.network, RankingModel)
        self._network = weights.network
        self._shared_columns = None
        is_on_cpu = weights.tables.device.type == "cpu"
        inner = self._network.network
        if type(inner) is Dcn and inner.deep.layers and is_on_cpu:
            self._shared_columns = SharedColumnsDcn(self._network)
        self._history_slot = history_slot
        self.history_length = history_length
        stale = [target.calibration for target in data.schema.targets]
        # With a live calibration, `pooled` has a last column that is 1 where a row's history is up
        # to date.
        self._has_live_calibration = any(each.live for each in stale)
        shares = [each.linear_share for one in stale for each in (one, one.live or one)]
        self._uses_linear_part = max(shares) > 0
        self._uses_network = min(shares) < 1
        terms = [
            [_mixing_terms(each, each), _mixing_terms(each.live or each, each)] for each in stale
        ]
        self._stale_terms, self._live_terms = torch.tensor(
            terms, device=weights.tables.device
        ).permute(1, 2, 0)

    def encode(self, frame: Frame, given: Sequence[GivenVector] = ()) -> EncodedRows:
        return self.data.encode(frame)

    def network_input(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> NetworkInput:
        inputs = self.pooler(rows, given)
        if self.history_length:
            assert isinstance(rows, HistoryRows), "see `ServedModel.with_history`"
            name = str(self.data.schema.item)
            candidates = rows.bags[name].ids[rows.bag_of_row.get(name, slice(None))]
            histories = self.look_up_histories(rows.history_items, rows.history_signals)
            inputs.pooled = self.with_history(inputs.pooled, candidates, histories)
        return inputs

    def look_up_histories(self, keys: np.ndarray, signals: np.ndarray) -> LookedUpHistories:
        """Look up the item embeddings of histories, given the arrays of `HistoryRows`."""
        assert self._history_slot is not None
        if (keys == keys[:1]).all() and (signals == signals[:1]).all():  # as in most requests
            keys = keys[:1]
            signals = signals[:1]
        vectors = self.weights.tables.lookup([self._history_slot], [Bags(keys.flatten())]).vectors
        items = vectors.reshape(*keys.shape, self._history_slot.dim)
        return LookedUpHistories(keys, items, torch.from_numpy(signals.copy()).to(items.device))

    def with_history(
        self, pooled: Tensor, candidates: np.ndarray, histories: LookedUpHistories
    ) -> Tensor:
        """Append the history's summary to `pooled`. `candidates` are the rows' item keys."""
        is_same = torch.from_numpy(histories.keys == candidates[:, None]).float().to(pooled.device)
        pooled = self._network.with_history(pooled, histories.items, histories.signals, is_same)
        if not self._has_live_calibration:
            return pooled
        return torch.cat([pooled, histories.signals[:, 0, 2:].expand(len(pooled), 1)], 1)

    def input_columns(self) -> dict[str, list[int]]:
        columns = {name: self.pooler.pooled_columns(name) for name in self.pooler.spans}
        width = self.pooler.width
        if self._history_slot:
            width += 2 * self._history_slot.dim + self._has_live_calibration
            columns[self._history_slot.name] = list(range(self.pooler.width, width))
        return self._with_number_columns(columns, width)

    def score(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> RowScores:
        inputs = self.network_input(rows, given)
        scores = self.target_scores(inputs.pooled, inputs.numbers)
        return RowScores(scores[:, 0], inputs.unknown, inputs.pruned, scores)

    def run_network(self, pooled: Tensor, numbers: Tensor) -> np.ndarray:
        return self.target_scores(pooled, numbers)[:, 0]

    def target_scores(self, pooled: Tensor, numbers: Tensor) -> np.ndarray:
        """Return the scores of all targets, float64 [rows, targets]."""
        outputs = self._mixed(self._network_outputs, pooled, numbers)
        columns = zip(self.data.schema.targets, finite(outputs).T, strict=True)
        return np.stack([target.scores(column) for target, column in columns], axis=1)

    def outputs(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        return self.mixed_outputs(pooled, numbers)[:, 0]

    def mixed_outputs(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the mix of the network and the linear part, [rows, targets], differentiably."""
        return self._mixed(self._network, pooled, numbers)

    def _network_outputs(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the network's outputs by the fastest path, which may not support gradients."""
        outputs = self._shared_columns(pooled, numbers) if self._shared_columns else None
        if outputs is None:
            outputs = self._network(padded(pooled), padded(numbers))[: len(pooled)]
        return outputs

    def _mixed(
        self, network: Callable[[Tensor, Tensor], Tensor], pooled: Tensor, numbers: Tensor
    ) -> Tensor:
        """Mix the network's and the linear part's outputs. A part with a share of 0 is not run."""
        share, slope, shift = self._stale_terms
        if self._has_live_calibration:
            terms = self._stale_terms[:, None].lerp(self._live_terms[:, None], pooled[None, :, -1:])
            share, slope, shift = terms
            pooled = pooled[:, :-1]
        linear = self._network.linear_outputs(pooled, numbers) if self._uses_linear_part else None
        if linear is not None and not self._uses_network:
            outputs = linear
        else:
            outputs = network(pooled, numbers)
            outputs = outputs if linear is None else outputs.lerp(linear, share)
        return outputs * slope + shift if self._has_live_calibration else outputs


def _mixing_terms(calibration: Calibration, usual: Calibration) -> list[float]:
    """Return the linear share, and a slope and shift to apply before the `usual` calibration.

    Applying those and then `usual` equals applying `calibration`.
    """
    shift = (calibration.shift - usual.shift) / usual.slope
    return [calibration.linear_share, calibration.slope / usual.slope, shift]
