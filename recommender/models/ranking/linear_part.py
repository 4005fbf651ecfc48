"""Turns a job's rows into the regressions of `linear_fit.py`, and stores their solutions.

Besides what `FixedWeights` reads, the file has the state that a refit or a warm start needs:

    own/TABLE, curvature/TABLE   [table rows, targets]   without the fallback row's share
    own, curvature               [2 * numbers + ramps + position ramps + 1, targets]
    penalties                    [groups, targets]
    is_afresh                    [targets]   whether it was fitted without a parent's prior
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from recommender.data.rows import LabelledRows
from recommender.features.encoder import slots_of
from recommender.features.encoding import NumberScaler
from recommender.features.positions import POSITION_RAMPS
from recommender.features.schema import Schema
from recommender.models.neural.fixed_weights import FixedInputs, FixedWeights
from recommender.models.ranking.linear_fit import Prior, Regression, best_solution, choose_penalties
from recommender.models.ranking.linear_layout import (
    RAMPS,
    WEIGHT_SCALE,
    linear_columns,
    quantile_ramps,
    ramped_columns,
)

_MOST_VALUES = 8_000_000  # ids and numbers in the training sample: it bounds memory and time
_RARE = 8  # up to this count, an id has a share of the fallback row's weight
_KINDS = ("own", "curvature")
_STARTS = "ramps.starts"
_WIDTHS = "ramps.widths"


def fit_linear_part(schema: Schema, inputs: FixedInputs, path: Path) -> None:
    rows = _sample(schema, inputs.training_shards, _MOST_VALUES)
    assert rows is not None
    earlier = inputs.validated or inputs.parent
    design = _Design(schema, inputs, rows, earlier)
    training = design.regressions(rows)
    validation: Sequence[Regression | None] = [None] * len(training)
    validation_rows = _sample(schema, inputs.validation_shards, _MOST_VALUES // 4)
    if validation_rows:
        validation = design.regressions(validation_rows)

    stored = design.inherited()
    for target, (regression, held_out) in enumerate(zip(training, validation, strict=True)):
        start = np.zeros(len(design.groups))
        if earlier:
            penalties = earlier.file["penalties"][:, target].astype(np.float64)
        else:
            penalties, start = choose_penalties(regression, held_out, design.groups)
        afresh = Prior.around_zero(penalties, design.groups)
        priors = [afresh]
        if inputs.parent:
            means, curvature = (design.gathered(stored, kind, target) for kind in _KINDS)
            priors.insert(0, Prior(means, afresh.precisions + curvature))
            if inputs.validated:
                priors = [priors[inputs.validated.file["is_afresh"][target]]]
        prior, coefficients = best_solution(regression, held_out, priors, start)

        if prior is afresh:
            design.forget(stored, target)
        stored["is_afresh"][target] = prior is afresh
        stored["penalties"][:, target] = penalties
        curvature = prior.precisions - afresh.precisions + regression.curvature(coefficients)
        design.scatter(stored, "own", target, coefficients)
        design.scatter(stored, "curvature", target, curvature)
    FixedWeights.save(path, design.table_columns(stored), design.buffers(stored), stored)


def _sample(schema: Schema, shards: Iterable[Path], most_values: int) -> LabelledRows | None:
    """Return the first rows, up to about `most_values` ids and numbers.

    Shards are shuffled, so these are a random sample.
    """
    ramps = RAMPS * len(ramped_columns(schema.features))
    parts = []
    for path in shards:
        rows = LabelledRows.load(path)
        ids = sum(len(bags.ids) for bags in rows.bags.values())
        values = ids + rows.size * (2 * rows.numbers.shape[1] + ramps + 1)
        parts.append(rows.slice(0, max(1, rows.size * most_values // values)))
        most_values -= values
        if most_values <= 0:
            break
    return LabelledRows.concat(parts) if parts else None


def _fallback_shares(counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each table row's share of the fallback weight: 1 / count if it is rare, else 0."""
    is_rare = (counts <= _RARE) & (rows > 0)
    return np.where(is_rare, 1 / np.maximum(counts, 1), 0).astype(np.float32)


@dataclass(frozen=True)
class _TableColumns:
    """The table rows that the sample reads, as columns of the design matrix."""

    name: str
    rows: np.ndarray
    """The sorted table rows. The first is the fallback row."""
    span: slice


class _Design:
    """The design matrix. Its columns are table rows, scaled numbers, ramps, position and bias.

    A group of columns shares a penalty: a table, a vector, all `number` features, or all ramps. A
    single number has too few weights to estimate a penalty of its own.
    """

    def __init__(
        self, schema: Schema, inputs: FixedInputs, rows: LabelledRows, earlier: FixedWeights | None
    ) -> None:
        self._schema = schema
        self._inputs = inputs
        self._target_count = len(schema.targets)
        self._scaler = NumberScaler(schema.features)
        self._ramped = ramped_columns(schema.features)
        self._slots = [
            slot
            for slot in slots_of(schema.features)
            if linear_columns(slot.dim, self._target_count)
        ]
        self._starts, self._widths = self._ramps(rows, earlier)

        self._tables: dict[str, _TableColumns] = {}
        groups = []
        width = 0
        for name in dict.fromkeys(slot.table for slot in self._slots):
            read = [rows.bags[slot.name].ids for slot in self._slots if slot.table == name]
            table_rows = np.unique(np.concatenate([np.zeros(1, np.int32), *read]))
            span = slice(width, width + len(table_rows))
            groups.append(np.full(len(table_rows), len(self._tables)))
            self._tables[name] = _TableColumns(name, table_rows, span)
            width = span.stop
        self._dense_span = slice(width, None)

        sizes = [len(feature.statistics) for feature in schema.features if feature.statistics]
        of_numbers = np.repeat(np.arange(2, 2 + len(sizes)), sizes)
        of_numbers[self._ramped] = 0
        of_ramps = np.ones(self._starts.size)
        self._position_width = POSITION_RAMPS if schema.position else 0
        of_position = np.full(self._position_width, 2 + len(sizes))
        bias = 2 + len(sizes) + bool(schema.position)
        dense = len(self._tables) + np.concatenate(
            [of_numbers, of_numbers, of_ramps, of_position, [bias]]
        )
        self.groups = np.concatenate([*groups, dense]).astype(np.int64)
        self._centres = self._dense(rows).mean(axis=0, dtype=np.float64).astype(np.float32)
        """Centred columns are nearly orthogonal to the bias, which speeds up the search."""

    def _ramps(
        self, rows: LabelledRows, earlier: FixedWeights | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if earlier:
            return np.array(earlier.buffers[_STARTS]), np.array(earlier.buffers[_WIDTHS])
        starts, widths = np.zeros((2, len(self._ramped), RAMPS), np.float32)
        scores = self._scaler(rows.numbers)
        for number, column in enumerate(self._ramped):
            is_known = ~np.isnan(rows.numbers[:, column])
            starts[number], widths[number] = quantile_ramps(scores[is_known, column])
        return starts, widths

    def _dense(self, rows: LabelledRows) -> np.ndarray:
        """Return the uncentred dense columns: scaled numbers, their ramps, and any position.

        The ramps must match those of `NumberRamps`.
        """
        numbers = self._scaler(rows.numbers)
        ramps = ((numbers[:, self._ramped, None] - self._starts) / self._widths).clip(0, 1)
        position = [] if rows.position is None else [rows.position]
        return np.concatenate([numbers, ramps.reshape(rows.size, -1), *position], axis=1)

    def regressions(self, rows: LabelledRows) -> list[Regression]:
        ones = np.ones((rows.size, 1), np.float32)
        blocks = [self._id_block(table, rows) for table in self._tables.values()]
        blocks.append(sparse.csr_array(np.hstack([self._dense(rows) - self._centres, ones])))
        matrix = sparse.hstack(blocks, format="csr")
        weights = ones[:, 0] if rows.weight is None else rows.weight / self._inputs.weight_mean
        regressions = []
        for target, labels in zip(self._schema.targets, rows.label.T, strict=True):
            standardised = np.nan_to_num(target.standardised(labels.astype(np.float64)))
            row_weights = np.where(np.isnan(labels), 0, weights).astype(np.float64)
            regressions.append(
                Regression(matrix, standardised, row_weights, target.task == "binary")
            )
        return regressions

    def _id_block(self, table: _TableColumns, rows: LabelledRows) -> sparse.csr_array:
        counts = self._inputs.vocabulary.counts(table.name)
        shape = (rows.size, len(table.rows))
        block = sparse.csr_array(shape, dtype=np.float32)
        for slot in self._slots:
            if slot.table != table.name:
                continue
            bags = rows.bags[slot.name]
            owners = bags.owners.astype(np.int32)
            values = bags.weights_or_ones * slot.scale(bags.lengths)[owners]
            columns = table.rows.searchsorted(bags.ids).clip(max=len(table.rows) - 1)
            own = values * (table.rows[columns] == bags.ids)  # the sample may lack a validation id
            shared = values * _fallback_shares(counts[bags.ids], bags.ids)
            block += sparse.csr_array((own, (owners, columns.astype(np.int32))), shape)
            block += sparse.csr_array((shared, (owners, np.zeros_like(owners))), shape)
        return block

    def inherited(self) -> dict[str, np.ndarray]:
        """Return the tensors to store, initialised from the parent, or to zeros without one."""
        parent = self._inputs.parent
        targets = self._target_count
        stored = {
            "penalties": np.zeros((self.groups[-1] + 1, targets), np.float32),
            "is_afresh": np.zeros(targets, np.int64),
        }
        for kind in _KINDS:
            stored[kind] = np.zeros((len(self._centres) + 1, targets), np.float32)
            if parent:
                stored[kind][:-1] = parent.file[kind][:-1]  # the bias is not inherited
            for name in self._tables:
                key = f"{kind}/{name}"
                stored[key] = np.zeros(
                    (len(self._inputs.vocabulary.keys(name)), targets), np.float32
                )
                if parent:
                    parent_rows = self._inputs.parent_rows(name)
                    stored[key][parent_rows >= 0] = parent.file[key][parent_rows[parent_rows >= 0]]
        return stored

    def forget(self, stored: dict[str, np.ndarray], target: int) -> None:
        """Zero a target's inherited id weights and curvatures, for a fit from scratch.

        Otherwise the ids that the current sample lacks would keep the parent's values.
        """
        for kind in _KINDS:
            for name in self._tables:
                stored[f"{kind}/{name}"][:, target] = 0

    def gathered(self, stored: dict[str, np.ndarray], kind: str, target: int) -> np.ndarray:
        """Return a target's stored weights or curvatures, in the design's order, [columns]."""
        parts = [stored[f"{kind}/{name}"][each.rows, target] for name, each in self._tables.items()]
        return np.concatenate([*parts, stored[kind][:, target]], dtype=np.float64)

    def scatter(
        self, stored: dict[str, np.ndarray], kind: str, target: int, values: np.ndarray
    ) -> None:
        for name, table in self._tables.items():
            stored[f"{kind}/{name}"][table.rows, target] = values[table.span]
        stored[kind][:, target] = values[self._dense_span]

    def table_columns(self, stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        columns = {}
        for name in self._tables:
            own = stored[f"own/{name}"]
            shares = _fallback_shares(self._inputs.vocabulary.counts(name), np.arange(len(own)))
            columns[name] = (own + shares[:, None] * own[0]) / np.float32(WEIGHT_SCALE)
        return columns

    def buffers(self, stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the network's fixed buffers, by their names in the network."""
        weights, of_position = np.split(
            stored["own"][:-1], [len(self._centres) - self._position_width]
        )
        numbers = len(weights) - self._starts.size
        return ({"position_weights": of_position} if self._position_width else {}) | {
            _STARTS: self._starts,
            _WIDTHS: self._widths,
            "ramps.centres": self._centres[numbers : len(weights)].reshape(self._starts.shape),
            "linear.number_weights": weights,
            "linear.bias": stored["own"][-1] - self._centres[:numbers] @ weights[:numbers],
        }
