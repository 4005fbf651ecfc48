"""The Pareto front of size against predicted loss, over all ways to compress a set of tables.

The prediction is second-order: a change e to a row that was read c times adds c * e'He / 2 to the
mean loss, and the tables' losses add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from embeddings.compress.columns import ColumnBasis, nearest, sampled_rows, shared_rows
from embeddings.compress.packing import WHOLE_ROW_BITS, Narrowing, TablePacking
from embeddings.compress.prune import FullTable
from embeddings.compress.quantize import BITS, distances, quantize
from embeddings.formats import RemapKind
from recommender.config.job import Export

SMALL_ROWS = 100  # a table up to this size is never pruned
_KEPT_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, *(0.25 * 0.84**n for n in range(32)), 0)
_WHOLE_ROWS = (256, 2048, 16_384)
_WHOLE_BESIDE_SHARED = (64, 512, 4096)
_FALLBACK_ROUNDS = 3
# Pruning moves a row too far for a second-order estimate, which falls short by about this factor.
_PRUNING_FACTOR = 4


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
    """Estimates the loss from compressing a table, on a sample of its rows."""

    def __init__(self, table: FullTable, by_hessian: bool) -> None:
        self._table = table
        self._by_hessian = by_hessian
        self._rows, self._stands_for = sampled_rows(table)
        self._weights = table.weights[self._rows]
        self._reads = table.counts[self._rows] * self._stands_for

    def rounding_costs(self, bits: int, narrowing: Narrowing | None) -> np.ndarray:
        """Return c * e'He for each sampled row, where e is its quantization and narrowing error."""
        table = self._table
        hessian = table.hessian if self._by_hessian else None
        served = quantize(self._weights, WHOLE_ROW_BITS if narrowing else bits, hessian).values()
        if narrowing:
            first_row = narrowing.whole_rows
            fallback = table.weights[0]
            basis = ColumnBasis.fit(table, first_row, fallback, narrowing.columns, self._by_hessian)
            is_rare = self._rows >= first_row
            stored = basis.encode(self._weights[is_rare])
            if narrowing.shared:
                centres = quantize(shared_rows(stored, self._reads[is_rare]), bits).values()
                stored = centres[nearest(centres, stored)]
            else:
                hessian = basis.hessian if self._by_hessian else None
                stored = quantize(stored, bits, hessian).values()
            served[is_rare] = basis.decode(stored)
        errors = served - self._weights
        costs: np.ndarray = self._reads * distances(errors, self._table.hessian)
        return costs

    def prune(self, kept: int) -> tuple[np.ndarray, float]:
        """Return a mask of the sampled rows that are kept, and the total c * e'He of the others.

        This mirrors `RowPruner`.
        """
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


def table_choices(
    table: FullTable, export: Export, has_id_map: bool = True, narrowing: Narrowing | None = None
) -> list[TableChoice]:
    """Return every way to store a table that `export` allows, with its size and predicted loss.

    The choices use the given `narrowing`, plus those that `columns: auto` tries. A table without an
    id map keeps all its rows and columns.
    """
    widths = BITS if export.bits == "auto" else (export.bits,)
    shares: Sequence[float] = _KEPT_SHARES if export.keep == "auto" else (export.keep,)
    narrowings = [narrowing]
    if not has_id_map or table.rows - 1 <= SMALL_ROWS:
        shares = (1,)
    elif export.columns == "auto":
        narrowings += _narrowings(table, may_share=export.remap == "approximate")
    sample = _TableSample(table, by_hessian=export.method == "hessian")
    rounding_costs = {form: sample.rounding_costs(*form) for form in product(widths, narrowings)}

    remap: RemapKind = "hashmap" if export.remap == "hashmap" else "perfect"
    choices = []
    for kept in sorted({1 + round((table.rows - 1) * share) for share in shares}):
        stays, pruning_cost = sample.prune(kept)
        for (bits, narrowed), costs in rounding_costs.items():
            if narrowed and kept < narrowed.whole_rows:
                continue
            packing = TablePacking(table.name, table.dim, bits, kept, remap, narrowed)
            loss = (_PRUNING_FACTOR * pruning_cost + float(costs[stays].sum())) / 2
            size = packing.bytes + (packing.remap_bytes if has_id_map else 0)
            choices.append(TableChoice(packing, loss, size))
    return choices


def _narrowings(table: FullTable, may_share: bool) -> list[Narrowing]:
    """Return the ways to store rare rows with fewer columns that `columns: auto` tries.

    Column counts are multiples of 4, so that FBGEMM's rows are whole bytes at any bit width.
    """
    column_counts = sorted({4, table.dim // 16 * 4, table.dim // 8 * 4} - {0, table.dim})
    narrowings = [Narrowing(*each) for each in product(_WHOLE_ROWS, column_counts)]
    if may_share and 4 * _WHOLE_ROWS[0] < table.rows:
        narrowings += [Narrowing(whole_rows, 4, shared=True) for whole_rows in _WHOLE_BESIDE_SHARED]
    return [each for each in narrowings if 4 * each.whole_rows < table.rows]


def pareto_front(
    tables: Sequence[list[TableChoice]], item_vectors: list[TableChoice] | None, most: int
) -> list[CompressionPlan]:
    """Return at most `most` Pareto-optimal plans, from the lowest loss to the smallest size.

    This is the dynamic program for a multiple-choice knapsack: add one table at a time to the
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
    """Return the indices of the Pareto-optimal points, by ascending size.

    If there are more than `most`, keep that many at most, evenly spaced in log size.
    """
    order = np.lexsort((losses, sizes))
    least_loss_before = np.minimum.accumulate(np.append(np.inf, losses[order]))[:-1]
    order = order[losses[order] < least_loss_before]
    if len(order) <= most:
        return order
    marks = np.geomspace(sizes[order[0]], sizes[order[-1]], most).round()
    return order[np.unique(sizes[order].searchsorted(marks, "right") - 1)]
