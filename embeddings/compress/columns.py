"""Stores rare ids in fewer columns, by a PCA that is weighted by the Hessian of the loss.

With the Hessian H = LL', a row w [dim] is stored as y = (w - fallback) LU, [columns]. U holds the
leading eigenvectors of the count-weighted second moment of (w - fallback) L. For this number of
columns, that minimises the sum of count * e'He, where e is a row's error. The map is linear, so the
y of a bag can be pooled first and decoded afterwards.

In the stored columns the Hessian distance is Euclidean, so k-means can find rows for ids to share.
"""

from dataclasses import dataclass

import numpy as np

from embeddings.compress.perfect_hash import SHARED_ROWS
from embeddings.compress.prune import FullTable

_SAMPLED_ROWS = 4096
_LLOYD_ROUNDS = 20


def sampled_rows(table: FullTable) -> tuple[np.ndarray, np.ndarray]:
    """Return a stratified sample of row numbers, and how many rows each represents.

    Frequent rows are sampled more densely.
    """
    edges = np.arange(table.rows + 1)
    if table.rows > _SAMPLED_ROWS:
        edges = np.union1d(
            np.geomspace(1, table.rows, _SAMPLED_ROWS).astype(int),
            np.linspace(0, table.rows, _SAMPLED_ROWS).astype(int),
        )
    return edges[:-1], np.diff(edges).astype(float)


@dataclass(frozen=True)
class ColumnBasis:
    """A projection of rows to fewer columns, in which errors cost the same in every direction."""

    fallback: np.ndarray  # fp32 [dim]
    encoder: np.ndarray  # fp32 [dim, columns]
    decoder: np.ndarray  # fp32 [columns, dim]

    @staticmethod
    def fit(
        table: FullTable, first_row: int, fallback: np.ndarray, columns: int, by_hessian: bool
    ) -> "ColumnBasis":
        """Fit the projection to the table's rows from `first_row` on."""
        root = np.eye(table.dim)
        curvatures, directions = np.linalg.eigh(table.hessian.astype(np.float64))
        if by_hessian and curvatures[-1] > 0:
            # Scaled to the size of the weights, or the stored values would underflow fp16.
            root = directions * np.sqrt(curvatures.clip(0) / curvatures[-1])
        rows, stands_for = sampled_rows(table)
        reads = table.counts[rows] * stands_for * (rows >= first_row)
        spread = (table.weights[rows] - fallback) * np.sqrt(reads)[:, None]
        _, components = np.linalg.eigh(root.T @ (spread.T @ spread) @ root)
        encoder = root @ components[:, : -columns - 1 : -1]
        # Solve by least squares instead of inverting L, because H may be singular.
        decoder, *_ = np.linalg.lstsq(spread @ encoder, spread, rcond=1e-3)
        return ColumnBasis(fallback, encoder.astype(np.float32), decoder.astype(np.float32))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((rows - self.fallback) @ self.encoder)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return np.asarray(stored @ self.decoder + self.fallback)

    @property
    def hessian(self) -> np.ndarray:
        """The Hessian in the stored columns, up to a constant factor."""
        return np.eye(len(self.decoder))


def shared_rows(stored: np.ndarray, reads: np.ndarray) -> np.ndarray:
    """Return the k-means centres of encoded rows, weighted by how often each row is read.

    The centres are initialised at quantiles of the first principal component.
    """
    count = SHARED_ROWS - 1
    order = np.argsort(stored[:, 0])
    centres = stored[order[np.linspace(0, len(order) - 1, count).astype(int)]]
    for _ in range(_LLOYD_ROUNDS):
        members = nearest(centres, stored)
        totals = np.bincount(members, reads, count)
        sums = np.stack([np.bincount(members, reads * column, count) for column in stored.T], 1)
        centres[totals > 0] = sums[totals > 0] / totals[totals > 0, None]
    return centres


def nearest(centres: np.ndarray, stored: np.ndarray) -> np.ndarray:
    from scipy.cluster.vq import vq

    return np.asarray(vq(stored, centres.astype(stored.dtype))[0])
