"""Joins, filters and encodes one chunk of the log."""

from dataclasses import dataclass

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.config.job import JobSpec
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.data.values import parse_weight
from recommender.features.conditions import labels, passes
from recommender.features.encoding import encode, time_reader
from recommender.features.schema import Schema
from recommender.store.side_tables import SideJoiner, SideTable
from training.prepare.inputs import named_columns
from training.read.chunk import BadRow, Chunk


@dataclass(frozen=True)
class Sifted:
    logged: Frame
    frame: Frame
    """With the side tables' columns."""
    rows: EncodedRows
    """Of the whole chunk, as `frame` is."""
    kept: np.ndarray
    filtered: int
    bad: list[BadRow]


class Sieve:
    def __init__(self, spec: JobSpec, schema: Schema, sides: list[SideTable]) -> None:
        self._spec, self._schema = spec, schema
        self._join = SideJoiner(schema, sides, named_columns(spec))

    def __call__(self, chunk: Chunk, is_train: bool) -> Sifted:
        spec, schema = self._spec, self._schema
        logged = Frame.of(chunk.table)
        frame = self._join(Frame(logged.size, dict(logged.columns)))
        wanted = np.ones(frame.size, bool)
        for condition in spec.data.filter:
            passing = passes(schema, condition, frame)
            passing[list(frame.problems)] = True  # what cannot be read is bad, not filtered
            wanted &= passing
        arrays = {}
        for role in ("user", "item") if schema.recommends else ():
            arrays[role] = np.broadcast_to(frame.keys(getattr(schema, role)), frame.size)
            if schema.task == "retrieval":
                wanted &= arrays[role] != MISSING_KEY
        rows = encode(schema, schema.features, frame).filled_out()
        if schema.task == "retrieval":  # the item's features were only checked
            rows = encode(schema, schema.row_features, frame).filled_out()
        else:
            arrays["label"] = labels(schema, frame)
        if spec.weight and (is_train or schema.task == "retrieval"):
            weights = frame.numbers(spec.weight.column, parse_weight if is_train else lambda _: 1.0)
            arrays["weight"] = weights.astype(np.float32)
        if is_train and (column := spec.data.split.column):
            arrays["time"] = frame.numbers(column, time_reader(schema, column))
            for row in np.flatnonzero(np.isnan(arrays["time"])).tolist():
                frame.problems.setdefault(
                    row, (column, "the time is missing, and the split needs it")
                )
        problems = {row: problem for row, problem in frame.problems.items() if wanted[row]}
        filtered = int((~wanted).sum())
        wanted[list(problems)] = False
        return Sifted(
            logged, frame, rows.adding(**arrays), wanted, filtered, chunk.bad_rows(problems)
        )
