"""Fills a worker's shards with random initial rows or with stored ones."""

from collections.abc import Sequence

import numpy as np
import torch

from embeddings.keys import id_key
from embeddings.tensorfile import chunks
from embeddings.train.weights import WEIGHTS_PART, LocalShard, StoredWeights

_ROWS_PER_BLOCK = 4096
# One 64-bit draw gives four int16 values. Four columns are also the narrowest column shard.
_COLUMNS_PER_DRAW = 4


def initialize(shards: Sequence[LocalShard], seed: int, scale: float) -> None:
    """Fill the shards with uniform random values whose standard deviation is `scale`.

    The values depend on the seed and not on the sharding: each group of four columns of a table has
    its own random stream, and row r takes draw r of it.
    """
    # A uniform distribution with a standard deviation of 1 spans -sqrt(3) to sqrt(3).
    int16_to_value = np.float32(scale * 3**0.5 / 2**15)
    for shard in shards:
        piece = shard.piece
        for start in range(0, piece.rows, _ROWS_PER_BLOCK):
            block = shard.weights[start : start + _ROWS_PER_BLOCK]
            for column in range(0, piece.columns, _COLUMNS_PER_DRAW):
                entropy = [seed, id_key(piece.table) % 2**64, piece.column + column]
                stream = np.random.PCG64(entropy).advance(start * piece.stride)
                all_draws = stream.random_raw(len(block) * piece.stride)
                draws = np.ascontiguousarray(all_draws[piece.first :: piece.stride])
                values = draws.view(np.int16).reshape(-1, _COLUMNS_PER_DRAW) * int16_to_value
                block[:, column : column + _COLUMNS_PER_DRAW] = torch.from_numpy(values)


def restore(shard: LocalShard, stored: StoredWeights, sources: np.ndarray | None = None) -> None:
    """Load weights and optimizer state.

    `sources` gives each row's number in the stored table, or -1 for a new row. A new row starts
    from the stored fallback row, which its id read in the stored model, plus the shard's current
    values. Its optimizer state starts at zero.
    """
    piece = shard.piece
    for chunk in chunks(piece.rows, piece.columns):
        stored_rows = piece.row_numbers(chunk)
        if sources is not None:
            stored_rows = sources[stored_rows]
        is_new = stored_rows < 0
        for part, tensor in enumerate(shard.parts):
            values = stored.read(piece, part, np.maximum(stored_rows, 0))
            if is_new.any():
                if part == WEIGHTS_PART:
                    values[is_new] += tensor[chunk].cpu().numpy()[is_new]
                else:
                    values[is_new] = 0
            tensor[chunk] = torch.from_numpy(values)


def set_last_columns(shard: LocalShard, values: np.ndarray, dim: int) -> None:
    """Write `values` [table rows, n] to the last n of the table's `dim` columns, in this shard."""
    piece = shard.piece
    first = dim - values.shape[1]
    start = max(first, piece.column)
    stop = piece.column + piece.columns
    if start >= stop:
        return
    for chunk in chunks(piece.rows, piece.columns):
        block = values[piece.row_numbers(chunk), start - first : stop - first]
        shard.weights[chunk, start - piece.column :] = torch.from_numpy(block)
