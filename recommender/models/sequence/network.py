"""The sequence network: SASRec (arXiv 1808.09781) with pre-norm blocks and relative positions.

    tokens   [start, item 1, ..., item n]     an item's vector, plus rows for its gap and type
    states   causal self-attention            state t has seen tokens 0 to t
    score    (state n + context) . item       the same item vectors, so input and output are tied

Attention has a learned bias for each distance, in place of a vector for each position. A window
that is cut from the middle of a history is then like any other.

The names of the modules' attributes are the names of the stored weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embeddings.bags import Bags, offsets_of
from recommender.config.section import Section
from recommender.features.encoder import number_count, slots_of
from recommender.features.schema import Schema
from recommender.models.neural.layers import Tower
from recommender.models.neural.onednn import Linear, padded
from recommender.models.sequence.marks import GAP_ROWS, TYPE_ROWS

Dropout = Callable[[Tensor], Tensor]
FEED_FORWARD_FACTOR = 2
_GROUP_LENGTHS = (8, 20, 64, 256)
_STATE_SCALE = 0.5  # one over the softmax's temperature
# Unscaled, the user id's embedding memorises the user's items, and the history is not learnt.
_USER_ID_SCALE = 0.02


class TokenLayout:
    """The layout of the T packed tokens of a batch of sequences.

    Only attention pads them, to [sequences, longest]. Most histories are far shorter than the
    longest, so sequences are padded in groups of similar length.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.shapes: list[tuple[int, int]] = [(len(lengths), int(lengths.max(initial=1)))]
        """For each group, the number of sequences and the length of the longest."""
        self.lengths = lengths
        self._token_of_cell: Tensor | None = None
        self._cell_of_token: Tensor | None = None
        if len(lengths) < 2:
            return
        starts = lengths.cumsum() - lengths
        group_of_sequence = np.searchsorted(_GROUP_LENGTHS, lengths)
        self.shapes = []
        token_of_cell = []
        first_cells = np.empty(len(lengths), np.int64)
        cell_count = 0
        for group in np.unique(group_of_sequence):
            members = np.flatnonzero(group_of_sequence == group)
            longest = int(lengths[members].max())
            # Padding repeats a sequence's last token. Being later, it is hidden by the causal mask.
            steps = np.minimum(np.arange(longest), lengths[members, None] - 1)
            token_of_cell.append((starts[members, None] + steps).ravel())
            first_cells[members] = cell_count + np.arange(len(members)) * longest
            cell_count += steps.size
            self.shapes.append((len(members), longest))
        self._token_of_cell = torch.from_numpy(np.concatenate(token_of_cell)).to(device)
        self._cell_of_token = torch.from_numpy(Bags.ranges(first_cells, lengths).ids).to(device)

    def padded(self, values: Tensor) -> Sequence[Tensor]:
        """Pad [T, width] values into one [sequences * longest, width] tensor per group."""
        if self._token_of_cell is None:
            return [values]
        cells = values.index_select(0, self._token_of_cell)
        return cells.split([sequences * longest for sequences, longest in self.shapes])

    def packed(self, groups: list[Tensor], rows: int = 0) -> Tensor:
        """Undo `padded`: return [T, width], with arbitrary rows appended to reach `rows`."""
        if self._cell_of_token is None:
            return groups[0]
        cells = nn.functional.pad(self._cell_of_token, (0, max(0, rows - len(self._cell_of_token))))
        return torch.cat(groups).index_select(0, cells)

    def rounded(self, tokens: Tensor) -> Tensor:
        """Return the tokens with a few rows added, where that makes their products quicker."""
        return tokens if self._token_of_cell is None else padded(tokens)

    def ends(self, device: torch.device) -> Tensor:
        """Return [sequences]: the row of each one's last token."""
        return torch.from_numpy(self.lengths.cumsum() - 1).to(device)


def _no_dropout(values: Tensor) -> Tensor:
    return values


@lru_cache(maxsize=256)
def _distances(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each key's distance back from its query, and the causal mask: [length, length]."""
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
        self.query_key_value = Linear(dim, 3 * dim)
        self.attention_output = Linear(dim, dim)
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.widen = Linear(dim, FEED_FORWARD_FACTOR * dim)
        self.narrow = Linear(FEED_FORWARD_FACTOR * dim, dim)
        # The heads start with attention that falls off by different powers of the distance.
        powers = torch.linspace(1.5, 0.3, heads)[:, None]
        self.distance_bias = nn.Parameter(-powers * torch.arange(max_length + 1.0).log1p())

    def forward(self, tokens: Tensor, layout: TokenLayout, dropout: Dropout) -> Tensor:
        """Apply the block to packed tokens. The input and the output are [T, dim]."""
        tokens = tokens + dropout(self._attention(self.attention_norm(tokens), layout))
        return tokens + dropout(self._feed_forward(tokens))

    def at_ends(self, tokens: Tensor, layout: TokenLayout) -> Tensor:
        """Return `forward`'s output for only the last token of each sequence, [sequences, dim]."""
        sequences = Bags(np.arange(layout.lengths.sum()), offsets_of(layout.lengths))
        owners = torch.from_numpy(sequences.owners).to(tokens.device)
        distances = torch.from_numpy(sequences.steps_back).to(tokens.device)
        ends = layout.ends(tokens.device)
        projected = self.query_key_value(self.attention_norm(tokens))[: len(owners)]
        queries, keys, values = projected.view(len(owners), 3, self._heads, -1).unbind(1)
        products = (queries.index_select(0, ends[owners]) * keys).sum(2)  # [T, heads]
        logits = torch.add(self.distance_bias.T[distances], products, alpha=keys.shape[2] ** -0.5)

        # A softmax over each sequence's tokens.
        zeros = logits.new_zeros(len(ends), self._heads)
        places = owners[:, None].expand_as(logits)
        highest = zeros.scatter_reduce(0, places, logits, "amax", include_self=False)
        odds = (logits - highest.index_select(0, owners)).exp_()
        weights = odds / zeros.scatter_add(0, places, odds).index_select(0, owners)
        weighted = (weights[:, :, None] * values).flatten(1)
        mixed = weighted.new_zeros(len(ends), weighted.shape[1]).index_add_(0, owners, weighted)
        last = tokens.index_select(0, ends) + self.attention_output(mixed)
        return last + self._feed_forward(last)

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = self.narrow(self.widen(self.feed_forward_norm(tokens), relu=True))
        return output

    def _attention(self, tokens: Tensor, layout: TokenLayout) -> Tensor:
        groups = zip(layout.padded(self.query_key_value(tokens)), layout.shapes, strict=True)
        mixed = [self._attend(projected, *shape) for projected, shape in groups]
        output: Tensor = self.attention_output(layout.packed(mixed, len(tokens)))
        return output

    def _attend(self, projected: Tensor, sequences: int, longest: int) -> Tensor:
        """Map projections, [sequences * longest, 3 * dim], to attention outputs of width dim."""
        dim = projected.shape[1] // 3
        head_dim = dim // self._heads
        by_head = projected.view(sequences, longest, 3, self._heads, head_dim)
        queries, keys, values = by_head.permute(2, 0, 3, 1, 4)  # [sequences, heads, longest, ...]
        distances, mask = _distances(longest, projected.device)
        bias = self.distance_bias[:, distances] + mask
        logits = torch.add(bias, queries @ keys.mT, alpha=head_dim**-0.5)
        return (logits.softmax(-1) @ values).transpose(1, 2).reshape(-1, dim)


@dataclass(frozen=True)
class SequenceShape:
    """The sizes and options from which a sequence network is built."""

    dim: int
    max_length: int
    """The most tokens of one sequence: a start token, and then the user's latest events."""
    options: Any
    """The job's `model` section, with the keys of the network's own `Options`."""

    @staticmethod
    def of(options: Any) -> "SequenceShape":
        return SequenceShape(options.dim, options.max_length + 1, options)


class SequenceNetwork(nn.Module):
    """Turns a user's events into states. A subclass builds its layers from `shape`."""

    class Options(Section):
        """The network's keys under `model`. A subclass may declare its own `Options`."""

    def __init__(self, shape: SequenceShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, tokens: Tensor) -> Tensor:
        """Return a state for each token. Both are [batch, length, dim], oldest first.

        State t predicts the item after token t, so it must not depend on later tokens. Padding
        comes last, and therefore needs no mask.
        """
        raise NotImplementedError

    def packed(self, tokens: Tensor, layout: TokenLayout, dropout: Dropout) -> Tensor:
        """Compute `forward` for packed [T, dim] tokens. Override it only to save work."""
        groups = zip(layout.padded(tokens), layout.shapes, strict=True)
        return layout.packed(
            [self(each.view(*size, self.shape.dim)).flatten(0, 1) for each, size in groups]
        )

    def at_ends(self, tokens: Tensor, layout: TokenLayout) -> Tensor:
        """Return `packed` for each sequence's last token alone, as serving needs it."""
        return self.packed(tokens, layout, _no_dropout).index_select(0, layout.ends(tokens.device))


class Transformer(SequenceNetwork):
    """SASRec's encoder."""

    def __init__(self, shape: SequenceShape) -> None:
        super().__init__(shape)
        self.blocks = nn.ModuleList(
            TransformerBlock(shape.dim, shape.options.heads, shape.max_length - 1)
            for _ in range(shape.options.blocks)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        layout = TokenLayout(np.full(len(tokens), tokens.shape[1]), tokens.device)
        return self.packed(tokens.flatten(0, 1), layout, _no_dropout).view_as(tokens)

    def packed(self, tokens: Tensor, layout: TokenLayout, dropout: Dropout) -> Tensor:
        states = layout.rounded(tokens)
        for block in self.blocks:
            states = block(states, layout, dropout)
        return states[: len(tokens)]

    def at_ends(self, tokens: Tensor, layout: TokenLayout) -> Tensor:
        *earlier, last = self.blocks
        states = layout.rounded(tokens)
        for block in earlier:
            states = block(states, layout, _no_dropout)
        assert isinstance(last, TransformerBlock)
        return last.at_ends(states, layout)


def new_sequence_network(
    network_type: type[SequenceNetwork] | None, options: Any
) -> SequenceNetwork:
    return (network_type or Transformer)(SequenceShape.of(options))


class SequenceModel(nn.Module):
    """A sequence network, a tower for the item's features, and one for the user and the context."""

    def __init__(
        self, schema: Schema, network_type: type[SequenceNetwork] | None, options: Any
    ) -> None:
        super().__init__()
        dim, layers = options.dim, options.layers
        context_dims = [slot.dim for slot in slots_of(schema.context_features)]
        item_dims = [slot.dim for slot in slots_of(schema.item_features)]
        self.dim = dim
        self.max_length: int = options.max_length
        self.context_width = sum(context_dims)
        self._user_id_dim = context_dims[0]
        self.context = Tower(context_dims, number_count(schema.context_features), dim, layers)
        self.item = Tower(item_dims, number_count(schema.item_features), dim, layers)
        self.start = nn.Parameter(torch.randn(1, dim) * 0.1)
        self.gaps = nn.Parameter(torch.zeros(GAP_ROWS, dim)) if options.gaps else None
        self.types = nn.Parameter(torch.zeros(TYPE_ROWS, dim)) if options.types else None
        self.input_norm = nn.LayerNorm(dim, eps=1e-3)
        self.network = new_sequence_network(network_type, options)
        self.output_norm = nn.LayerNorm(dim)

    def states(
        self, item_vectors: Tensor, histories: Bags, marks: np.ndarray, dropout: Dropout
    ) -> Tensor:
        """Return each user's state before each item and after the last, [U + all items, dim].

        `histories` holds row indexes of `item_vectors`, oldest first and at most `max_length` per
        user. `marks` has one value per item of `histories`.
        """
        tokens = dropout(self._tokens(item_vectors, histories, marks))
        layout = TokenLayout(histories.lengths + 1, tokens.device)
        states: Tensor = self.output_norm(self.network.packed(tokens, layout, dropout))
        return states * _STATE_SCALE

    def last_states(self, item_vectors: Tensor, histories: Bags, marks: np.ndarray) -> Tensor:
        """Return [U, dim]: each user's state after all of their items."""
        if not len(histories):
            return item_vectors.new_zeros(0, self.dim)
        tokens = self._tokens(item_vectors, histories, marks)
        layout = TokenLayout(histories.lengths + 1, tokens.device)
        states: Tensor = self.output_norm(self.network.at_ends(tokens, layout))
        return states * _STATE_SCALE

    def _tokens(self, item_vectors: Tensor, histories: Bags, marks: np.ndarray) -> Tensor:
        assert histories.offsets is not None
        device = item_vectors.device
        rows = np.insert(histories.ids, histories.offsets[:-1], len(item_vectors))
        vectors = torch.cat([item_vectors, self.start])
        tokens: Tensor = vectors.index_select(0, torch.from_numpy(rows).to(device))
        tokens = self.input_norm(tokens)
        marks = np.insert(marks, histories.offsets[:-1], 0)
        for table, of_token in zip((self.gaps, self.types), divmod(marks, TYPE_ROWS), strict=True):
            if table is not None:
                tokens = tokens + table.index_select(0, torch.from_numpy(of_token).to(device))
        return tokens

    def contexts(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the context vectors, [U, dim], from the context's slots."""
        user_id = pooled[:, : self._user_id_dim] * _USER_ID_SCALE
        vectors: Tensor = self.context(
            torch.cat([user_id, pooled[:, self._user_id_dim :]], 1), numbers
        )
        return vectors

    def users(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the user vectors, [U, dim]. `pooled` has the context, then the last state."""
        width = self.context_width
        return self.contexts(pooled[:, :width], numbers) + pooled[:, width:]

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the scores, [rows]. `pooled` has the input of `users`, then the item's vector."""
        return (self.users(pooled[:, : -self.dim], numbers) * pooled[:, -self.dim :]).sum(1)
