"""The Pareto front of size against predicted loss, over all ways to compress a set of tables.

The prediction is second-order: a change e to a row that was read c times adds c * e'He / 2 to the
mean loss, and the tables' losses add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embeddings.compress.prune import FullTable
from embeddings.compress.quantize import BITS, distances, quantize
from embeddings.compress.writer import TablePacking
from recommender.config.job import Export

SMALL_ROWS = 100  # a table up to this size is never pruned
_KEPT_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, *(0.22 * 0.7**n for n in range(16)), 0)
_SAMPLED_ROWS = 4096
_FALLBACK_ROUNDS = 3


@dataclass(frozen=True)
class TableChoice:
    """One way to store one table."""

    packing: TablePacking
    loss: float
    bytes: int


@dataclass(frozen=True)
class CompressionPlan:
    """A choice for each table of a component."""

    tables: tuple[TableChoice, ...]
    item_vectors: TableChoice | None

    @property
    def choices(self) -> tuple[TableChoice, ...]:
        return (*self.tables, self.item_vectors) if self.item_vectors else self.tables

    @property
    def packings(self) -> list[TablePacking]:
        return [choice.packing for choice in self.tables]

    @property
    def bytes(self) -> int:
        return sum(choice.bytes for choice in self.choices)


class _TableSample:
    """A stratified sample of a table's rows. Frequent rows come first, and are sampled closer."""

    def __init__(self, table: FullTable, by_hessian: bool) -> None:
        self._table = table
        self._by_hessian = by_hessian
        edges = np.arange(table.rows + 1)
        if table.rows > _SAMPLED_ROWS:
            edges = np.union1d(
                np.geomspace(1, table.rows, _SAMPLED_ROWS).astype(int),
                np.linspace(0, table.rows, _SAMPLED_ROWS).astype(int),
            )
        self._rows = edges[:-1]
        self._stands_for = np.diff(edges).astype(float)
        self._weights = table.weights[self._rows]
        self._reads = table.counts[self._rows] * self._stands_for

    def rounding_costs(self, bits: int) -> np.ndarray:
        """c * e'He of each sampled row."""
        hessian = self._table.hessian if self._by_hessian else None
        errors = quantize(self._weights, bits, hessian).values() - self._weights
        costs: np.ndarray = self._reads * distances(errors, self._table.hessian)
        return costs

    def prune(self, kept: int) -> tuple[np.ndarray, float]:
        """Which sampled rows stay, and the c * e'He of the others. It mirrors `RowPruner`."""
        table = self._table
        stays = np.ones(len(self._rows), bool)
        if kept == table.rows:
            return stays, 0.0
        is_fallback = self._rows == 0
        fallback = table.weights[0]
        for _ in range(_FALLBACK_ROUNDS):
            distance = distances(self._weights - fallback, table.hessian)
            saliency = -self._rows.astype(float)  # by count alone
            if self._by_hessian:
                saliency = table.counts[self._rows] * distance
            order = np.argsort(-np.where(is_fallback, np.inf, saliency), kind="stable")
            stays[order] = self._stands_for[order].cumsum() <= kept
            is_replaced = ~stays | is_fallback
            reads = self._reads * is_replaced
            fallback = (reads @ self._weights / max(reads.sum(), 1e-30)).astype(np.float32)
        return stays, float((self._reads * distance)[is_replaced].sum())


def table_choices(table: FullTable, export: Export, has_id_map: bool = True) -> list[TableChoice]:
    """Every way to store a table that `export` allows. Without an id map it cannot be pruned."""
    widths = BITS if export.bits == "auto" else (export.bits,)
    shares: Sequence[float] = _KEPT_SHARES if export.keep == "auto" else (export.keep,)
    if not has_id_map or table.rows - 1 <= SMALL_ROWS:
        shares = (1,)
    sample = _TableSample(table, by_hessian=export.method == "hessian")
    rounding_costs = {bits: sample.rounding_costs(bits) for bits in widths}

    choices = []
    for kept in sorted({1 + round((table.rows - 1) * share) for share in shares}):
        stays, pruning_cost = sample.prune(kept)
        for bits in widths:
            packing = TablePacking(table.name, table.dim, bits, kept, export.remap)
            loss = (pruning_cost + float(rounding_costs[bits][stays].sum())) / 2
            size = packing.bytes + (packing.remap_bytes if has_id_map else 0)
            choices.append(TableChoice(packing, loss, size))
    return choices


def pareto_front(
    tables: Sequence[list[TableChoice]], item_vectors: list[TableChoice] | None, most: int
) -> list[CompressionPlan]:
    """At most `most` plans, from the least loss to the fewest bytes, none beaten in both.

    It is the dynamic program for a multiple-choice knapsack: add one table at a time to the
    combinations so far, and drop those that are dominated.
    """
    combinations: list[tuple[TableChoice, ...]] = [()]
    sizes = np.zeros(1)
    losses = np.zeros(1)
    for choices in [*tables, item_vectors] if item_vectors else tables:
        sizes = np.add.outer(sizes, [choice.bytes for choice in choices]).ravel()
        losses = np.add.outer(losses, [choice.loss for choice in choices]).ravel()
        survivors = _undominated(sizes, losses, 8 * most)
        pairs = [divmod(number, len(choices)) for number in survivors.tolist()]
        combinations = [(*combinations[before], choices[added]) for before, added in pairs]
        sizes = sizes[survivors]
        losses = losses[survivors]

    plans = []
    for number in _undominated(sizes, losses, most)[::-1]:
        combination = combinations[number]
        for_items = combination[len(tables)] if item_vectors else None
        plans.append(CompressionPlan(combination[: len(tables)], for_items))
    return plans


def _undominated(sizes: np.ndarray, losses: np.ndarray, most: int) -> np.ndarray:
    """Their numbers by rising size, thinned out evenly on its logarithm."""
    order = np.lexsort((losses, sizes))
    least_loss_before = np.minimum.accumulate(np.append(np.inf, losses[order]))[:-1]
    order = order[losses[order] < least_loss_before]
    if len(order) <= most:
        return order
    marks = np.geomspace(sizes[order[0]], sizes[order[-1]], most).round()
    return order[np.unique(sizes[order].searchsorted(marks, "right") - 1)]
