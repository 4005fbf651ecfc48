"""Converts the rows of a request to a frame, ready for the encoders."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from recommender.data.frame import Column, Frame, fold, is_blank
from recommender.data.values import parse_list, with_decimal_point
from recommender.errors import InputError, quoted, suggest
from recommender.features.schema import Schema
from recommender.log.visitors import fill_in_visitors
from recommender.models.protocols import GivenVector

Row = Mapping[str, Any]
MAX_BAG = 10_000
_MAX_COMPONENT = 1e6
_SCALARS = {str, int, float, bool, type(None)}


class RequestReader:
    """Checks a request's column names and size limits, and extracts the vectors it supplies."""

    def __init__(self, schema: Schema, input_columns: Collection[str] = ()) -> None:
        """Create a reader. `input_columns` are any that the model reads besides its features."""
        self._schema = schema
        self._known = frozenset(schema.all_columns)
        self._by_fold = schema.spellings
        self._used = {*schema.feature_columns, *input_columns, *(side.key for side in schema.sides)}
        self._separators = {name: schema.separator(name) for name in self._used}

    def frame(self, rows: Sequence[Row], context: Row | None) -> tuple[Frame, list[GivenVector]]:
        """Return the rows as a frame, with blanks filled from `context`, and supplied vectors."""
        row_names = set().union(*rows)
        if not row_names <= self._known:
            rows = [self._respelt(row, f"rows[{number}]") for number, row in enumerate(rows)]
            row_names = set().union(*rows)
        context = self._respelt(context, "context") if context else {}

        frame = Frame(len(rows), {})
        given: list[GivenVector] = []
        for name in sorted(row_names.union(context) & self._used):
            values = [row.get(name) for row in rows] if name in row_names else None
            frame.columns[name] = self._column(name, values, context.get(name), len(rows), given)
        fill_in_visitors(self._schema, frame)
        return frame, given

    def check(self, frame: Frame, rows: Sequence[Row], context: Row | None) -> None:
        """Raise InputError for the first problem that encoding recorded in the frame, if any."""
        if not frame.problems:
            return
        number, (column, reason) = min(frame.problems.items())
        is_in_row = any(
            fold(name) == fold(column) and not is_blank(value)
            for name, value in rows[number].items()
        )
        place = "context" if context and not is_in_row else f"rows[{number}]"
        raise InputError(f"{reason}.", f"{place}.{column}")

    def _column(
        self, name: str, values: list[Any] | None, shared: Any, size: int, given: list[GivenVector]
    ) -> Column:
        """Build one column, and append any supplied vectors to `given`.

        `values` come from the rows, or are None if no row has this column. `shared` is the
        context's value.
        """
        if self._schema.missing or self._schema.decimal:
            shared = self._as_in_the_log(name, shared)
            values = values and [self._as_in_the_log(name, value) for value in values]
        if isinstance(shared, dict):
            blank_rows = [row for row in range(size) if values is None or is_blank(values[row])]
            vector = self._vector(name, shared, f"context.{name}")
            given.append(GivenVector(name, blank_rows, vector))
            shared = None
        if shared is not None:
            self._check_length(name, shared, f"context.{name}")

        if values is None:
            return Column([shared])
        if not self._are_simple(name, values):
            self._take_out_vectors(name, values, given)
        if shared is None:
            return Column(values)
        return Column(values).or_else(Column([shared]), size)

    def _respelt(self, row: Row, place: str) -> Row:
        """Return the row with the model's spelling of each column name."""
        respelt = {}
        for name, value in row.items():
            spelling = name if name in self._known else self._by_fold.get(fold(name))
            if spelling is None:
                hint = suggest(name, self._schema.all_columns)
                message = f"{quoted(name)} is not a column of the training files. {hint}"
                raise InputError(message, f"{place}.{name}")
            respelt[spelling] = value
        if len(respelt) < len(row):
            raise InputError("names one column twice, in different case or spacing.", place)
        return respelt

    def _as_in_the_log(self, name: str, value: Any) -> Any:
        schema = self._schema
        if isinstance(value, str | int | float) and str(value).strip() in schema.missing:
            return None
        # Only convert values with a comma. A program that sends 1.234 means a decimal point,
        # whatever the log's number format.
        if isinstance(value, str) and "," in value and schema.value_kind(name) == "number":
            return with_decimal_point(value.strip(), schema.decimal)
        return value

    def _are_simple(self, name: str, values: list[Any]) -> bool:
        """Return whether the values certainly include no vector and no list that is too long."""
        kinds = set(map(type, values))
        if self._separators[name] is not None:
            return kinds == {str} and max(map(len, values)) <= MAX_BAG
        return kinds <= _SCALARS

    def _check_length(self, name: str, value: object, field: str) -> None:
        length = len(value) if isinstance(value, list) else 0
        separator = self._separators[name]
        if isinstance(value, str) and len(value) > MAX_BAG and separator is not None:
            with suppress(ValueError):  # the encoder reports the error later
                length = len(parse_list(value, separator))
        if length > MAX_BAG:
            raise InputError(f"holds more than {MAX_BAG:,} values.", field)

    def _take_out_vectors(self, name: str, values: list[Any], given: list[GivenVector]) -> None:
        for number, value in enumerate(values):
            if isinstance(value, dict):
                vector = self._vector(name, value, f"rows[{number}].{name}")
                given.append(GivenVector(name, [number], vector))
                values[number] = None
            elif value is not None:
                self._check_length(name, value, f"rows[{number}].{name}")

    def _vector(self, name: str, value: dict[str, Any], field: str) -> np.ndarray:
        feature = self._schema.by_name.get(name)
        if feature is None or not feature.slots:
            raise InputError("has no table, so it cannot take a vector.", field)
        size = sum(slot.dim for slot in feature.slots)
        numbers = value.get("vector")
        if len(value) != 1 or not isinstance(numbers, list) or len(numbers) != size:
            raise InputError(f'an object here must be {{"vector": [{size} numbers]}}.', field)
        if not all(type(x) in (int, float) and abs(x) <= _MAX_COMPONENT for x in numbers):
            raise InputError(f"a vector holds numbers no larger than {_MAX_COMPONENT:g}.", field)
        return np.array(numbers, np.float32)
