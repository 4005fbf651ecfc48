"""Puts values into a worker's shards: fresh rows, or stored ones."""

from collections.abc import Sequence

import numpy as np
import torch

from embeddings.keys import id_key
from embeddings.tensorfile import chunks
from embeddings.train.weights import LocalShard, StoredWeights


def initialize(shards: Sequence[LocalShard], seed: int, scale: float) -> None:
    """Uniform rows with standard deviation `scale`. Each depends on the seed, not the sharding."""
    for shard in shards:
        piece, weights = shard.piece, shard.parts[0]
        step = 4096 * piece.stride
        for start in range(0, piece.rows * piece.stride, step):
            target = weights[start // piece.stride :][:4096]
            # A stream per four columns, the narrowest that a column shard can be.
            for column in range(0, piece.columns, 4):
                entropy = [seed, id_key(piece.table) % 2**64, piece.column + column]
                bits = np.random.PCG64(entropy).advance(start)
                draws = bits.random_raw(len(target) * piece.stride)[piece.first :: piece.stride]
                whole = np.ascontiguousarray(draws).view(np.int16).reshape(-1, 4)
                values = whole * np.float32(scale * 3**0.5 / 2**15)
                target[:, column : column + 4] = torch.from_numpy(values)


def restore(shard: LocalShard, stored: StoredWeights, sources: np.ndarray | None = None) -> None:
    """Load weights and optimizer state.

    `sources` gives each row's place in the stored table. At -1 the row is new: it starts from
    the stored fallback row, which stood for it until now, plus what the shard already holds.
    """
    piece = shard.piece
    for part in chunks(piece.rows, piece.columns):
        rows = piece.row_numbers(part)
        rows = rows if sources is None else sources[rows]
        new = rows < 0
        for number, tensor in enumerate(shard.parts):
            values = stored.read(piece, number, np.maximum(rows, 0))
            if new.any():
                values[new] = values[new] + tensor[part].cpu().numpy()[new] if number == 0 else 0
            tensor[part] = torch.from_numpy(values)
