"""Settings in the order of the loss that curvature predicts, each the smallest for its loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embeddings.compress.prune import FullTable
from embeddings.compress.quantize import BITS, distances, quantize
from embeddings.compress.writer import TablePacking
from recommender.config.job import Export

SMALL_ROWS = 100  # a table up to this size is never pruned
_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, *(0.22 * 0.7**n for n in range(16)), 0)
_SAMPLED_ROWS = 4096


@dataclass(frozen=True)
class Choice:
    packing: TablePacking
    loss: float
    bytes: int


Setting = tuple[Choice, ...]  # one per table


def kept_rows(rows: int, share: float) -> int:
    """With the fallback row."""
    return rows if rows - 1 <= SMALL_ROWS else 1 + round((rows - 1) * share)


def choices(table: FullTable, export: Export, mapped: bool = True) -> list[Choice]:
    """Every way to store a table that `export` allows. Only a `mapped` table can be pruned."""
    by_hessian = export.method == "hessian"
    rows, stands_for = _sample(table.rows)
    weights, mass = table.weights[rows], table.counts[rows] * stands_for
    widths = BITS if export.bits == "auto" else (export.bits,)
    hessian = table.hessian if by_hessian else None
    rounding = {
        bits: mass * distances(quantize(weights, bits, hessian).values() - weights, table.hessian)
        for bits in widths
    }
    shares = (1,) if not mapped else _SHARES if export.keep == "auto" else (export.keep,)
    found = []
    for kept in sorted({kept_rows(table.rows, share) for share in shares}):
        stays, distance = np.ones(len(rows), bool), np.zeros(len(rows))
        centre = table.weights[0]
        for _ in range(3 if kept < table.rows else 0):  # as `Pruning` does, on the sample
            distance = distances(weights - centre, table.hessian)
            worth = table.counts[rows] * distance if by_hessian else -rows.astype(float)
            order = np.argsort(-np.where(rows == 0, np.inf, worth), kind="stable")
            stays[order] = stands_for[order].cumsum() <= kept
            replaced = mass * (~stays | (rows == 0))
            centre = (replaced @ weights / max(replaced.sum(), 1e-30)).astype(np.float32)
        pruning = float((mass * distance)[~stays | (rows == 0)].sum())
        for bits in widths:
            packing = TablePacking(table.name, table.dim, bits, kept)
            loss = (pruning + float(rounding[bits][stays].sum())) / 2
            found.append(Choice(packing, loss, packing.bytes + mapped * packing.remap_bytes))
    return found


def _sample(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, and how many rows each stands for. Frequent rows come first, and closer."""
    if rows <= _SAMPLED_ROWS:
        return np.arange(rows), np.ones(rows)
    edges = np.union1d(
        np.geomspace(1, rows, _SAMPLED_ROWS).astype(int),
        np.linspace(0, rows, _SAMPLED_ROWS).astype(int),
    )
    return edges[:-1], np.diff(edges).astype(float)


def frontier(options: Sequence[list[Choice]], most: int) -> list[Setting]:
    """At most `most` settings from the least loss to the fewest bytes, none beaten in both."""
    settings: list[Setting] = [()]
    sizes, losses = np.zeros(1), np.zeros(1)
    for own in options:
        sizes = np.add.outer(sizes, [choice.bytes for choice in own]).ravel()
        losses = np.add.outer(losses, [choice.loss for choice in own]).ravel()
        best = _unbeaten(sizes, losses, 8 * most)
        settings = [(*settings[n // len(own)], own[n % len(own)]) for n in best.tolist()]
        sizes, losses = sizes[best], losses[best]
    return [settings[number] for number in _unbeaten(sizes, losses, most)[::-1]]


def _unbeaten(sizes: np.ndarray, losses: np.ndarray, most: int) -> np.ndarray:
    """By rising size, and thinned out evenly on its logarithm."""
    order = np.lexsort((losses, sizes))
    order = order[losses[order] < np.minimum.accumulate(np.append(np.inf, losses[order]))[:-1]]
    if len(order) <= most:
        return order
    marks = np.geomspace(sizes[order[0]], sizes[order[-1]], most).round()
    return order[np.unique(sizes[order].searchsorted(marks, "right") - 1)]
