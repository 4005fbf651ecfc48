"""The sequence network: SASRec (arXiv 1808.09781) with pre-norm blocks and relative positions.

    tokens   [start, item 1, ..., item n]     an item's vector is the sum of its features' rows
    states   causal self-attention            state t has seen tokens 0 to t
    score    (state n + context) . item       the same item vectors, so input and output are tied

Attention has a learned bias for each distance, in place of a vector for each position. A window
that is cut from the middle of a history is then like any other.

The names of the modules' attributes are the names of the stored weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from embeddings.bags import Bags
from recommender.features.encoder import number_count, slots_of
from recommender.features.schema import Schema
from recommender.models.neural.layers import Tower

Dropout = Callable[[Tensor], Tensor]
FEED_FORWARD_FACTOR = 2
_STATE_SCALE = 0.5  # one over the softmax's temperature
# At full strength a user's own row just remembers their items, and the history learns nothing.
_USER_ID_SCALE = 0.02


@dataclass(frozen=True)
class TokenLayout:
    """Where the T tokens of U sequences lie. Only attention pads them, to [U, longest]."""

    sequences: int
    longest: int
    cells: Tensor | None
    """[T]: each token's place in the padded array. None where nothing is padded."""

    @staticmethod
    def of(lengths: np.ndarray, device: torch.device) -> "TokenLayout":
        longest = int(lengths.max(initial=1))
        if (lengths == longest).all():
            return TokenLayout(len(lengths), longest, None)
        cells = Bags.ranges(np.arange(len(lengths)) * longest, lengths).ids
        return TokenLayout(len(lengths), longest, torch.from_numpy(cells).to(device))

    def padded(self, values: Tensor) -> Tensor:
        """[T, width] to [U * longest, width]"""
        if self.cells is None:
            return values
        zeros = values.new_zeros(self.sequences * self.longest, values.shape[1])
        return zeros.index_copy_(0, self.cells, values)

    def packed(self, values: Tensor) -> Tensor:
        return values if self.cells is None else values.index_select(0, self.cells)


@lru_cache(maxsize=256)
def _distances(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """[length, length] each: how far back a key is from its query, and the causal mask."""
    steps = np.arange(length)
    distances = steps[:, None] - steps
    mask = np.where(distances < 0, -np.inf, 0).astype(np.float32)
    return torch.from_numpy(distances.clip(0)).to(device), torch.from_numpy(mask).to(device)


class TransformerBlock(nn.Module):
    """Causal multi-head self-attention and a feed-forward layer, each on a residual branch."""

    def __init__(self, dim: int, heads: int, max_length: int) -> None:
        super().__init__()
        self._heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.query_key_value = nn.Linear(dim, 3 * dim)
        self.attention_output = nn.Linear(dim, dim)
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.widen = nn.Linear(dim, FEED_FORWARD_FACTOR * dim)
        self.narrow = nn.Linear(FEED_FORWARD_FACTOR * dim, dim)
        # The heads start with attention that falls off by different powers of the distance.
        powers = torch.linspace(1.5, 0.3, heads)[:, None]
        self.distance_bias = nn.Parameter(-powers * torch.arange(max_length + 1.0).log1p())

    def forward(self, tokens: Tensor, layout: TokenLayout, dropout: Dropout) -> Tensor:
        """[T, dim] to [T, dim]"""
        tokens = tokens + dropout(self._attend(self.attention_norm(tokens), layout))
        hidden = self.widen(self.feed_forward_norm(tokens)).relu_()
        return tokens + dropout(self.narrow(hidden))

    def _attend(self, tokens: Tensor, layout: TokenLayout) -> Tensor:
        dim = tokens.shape[1]
        shape = (layout.sequences, layout.longest, 3, self._heads, dim // self._heads)
        projected = layout.padded(self.query_key_value(tokens)).view(shape)
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)  # [U, heads, longest, dim / heads]
        distances, mask = _distances(layout.longest, tokens.device)
        bias = self.distance_bias[:, distances] + mask
        logits = torch.add(bias, queries @ keys.mT, alpha=shape[-1] ** -0.5)
        mixed = (logits.softmax(-1) @ values).transpose(1, 2).reshape(-1, dim)
        output: Tensor = self.attention_output(layout.packed(mixed))
        return output


class SequenceNetwork(nn.Module):
    """The transformer, a tower for the item's features, and one for the user and the context."""

    def __init__(
        self,
        schema: Schema,
        dim: int,
        layers: Sequence[int],
        blocks: int,
        heads: int,
        max_length: int,
    ) -> None:
        super().__init__()
        context_dims = [slot.dim for slot in slots_of(schema.context_features)]
        item_dims = [slot.dim for slot in slots_of(schema.item_features)]
        self.dim = dim
        self.max_length = max_length
        self.context_width = sum(context_dims)
        self._user_id_dim = context_dims[0]
        self.context = Tower(context_dims, number_count(schema.context_features), dim, layers)
        self.item = Tower(item_dims, number_count(schema.item_features), dim, layers)
        self.start = nn.Parameter(torch.randn(1, dim) * 0.1)
        self.input_norm = nn.LayerNorm(dim, eps=1e-3)
        self.blocks = nn.ModuleList(TransformerBlock(dim, heads, max_length) for _ in range(blocks))
        self.output_norm = nn.LayerNorm(dim)

    def states(self, item_vectors: Tensor, histories: Bags, dropout: Dropout) -> Tensor:
        """[U + items of all histories, dim]: a user's state before each item, and after all.

        `histories` holds rows of `item_vectors`, oldest first and at most `max_length` a user.
        """
        assert histories.offsets is not None
        device = item_vectors.device
        rows = np.insert(histories.ids, histories.offsets[:-1], len(item_vectors))
        vectors = torch.cat([item_vectors, self.start])
        tokens = vectors.index_select(0, torch.from_numpy(rows).to(device))
        tokens = dropout(self.input_norm(tokens))
        layout = TokenLayout.of(histories.lengths + 1, device)
        for block in self.blocks:
            tokens = block(tokens, layout, dropout)
        states: Tensor = self.output_norm(tokens) * _STATE_SCALE
        return states

    def last_states(self, item_vectors: Tensor, histories: Bags) -> Tensor:
        """[U, dim]"""
        ends = torch.from_numpy((histories.lengths + 1).cumsum() - 1).to(item_vectors.device)
        return self.states(item_vectors, histories, lambda values: values).index_select(0, ends)

    def contexts(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """[U, dim], from the context's slots."""
        user_id = pooled[:, : self._user_id_dim] * _USER_ID_SCALE
        vectors: Tensor = self.context(
            torch.cat([user_id, pooled[:, self._user_id_dim :]], 1), numbers
        )
        return vectors

    def users(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """[U, dim], from the context's slots with the last state after them."""
        width = self.context_width
        return self.contexts(pooled[:, :width], numbers) + pooled[:, width:]

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """[rows] scores, from what `users` takes with the item's finished vector after it."""
        return (self.users(pooled[:, : -self.dim], numbers) * pooled[:, -self.dim :]).sum(1)
