"""The rows of a request as a frame, ready for the encoder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from recommender.data.frame import Column, Frame, fold, is_blank
from recommender.data.values import parse_list, with_decimal_point
from recommender.errors import InputError, quoted, suggest
from recommender.features.schema import Schema

Row = Mapping[str, Any]
MAX_BAG = 10_000
_MAX_COMPONENT = 1e6


@dataclass(frozen=True, slots=True)
class GivenVector:
    """A vector that replaces a feature's lookup in some rows."""

    feature: str
    rows: list[int]
    vector: np.ndarray


class RequestReader:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._known = frozenset(schema.all_columns)
        self._folded = {fold(name): name for name in schema.all_columns}
        self._used = {*schema.feature_columns, *(side.key for side in schema.sides)}

    def column(self, name: str, field: str) -> str:
        """The model's spelling of a column."""
        found = name if name in self._known else self._folded.get(fold(name))
        if found is None:
            hint = suggest(name, self._schema.all_columns)
            raise InputError(f"{quoted(name)} was no column of the training files. {hint}", field)
        return found

    def frame(self, rows: Sequence[Row], context: Row | None) -> tuple[Frame, list[GivenVector]]:
        """A value comes from its row, else from `context`."""
        names = set().union(*rows)
        if not names <= self._known:
            rows = [self._respelt(row, f"rows[{number}]") for number, row in enumerate(rows)]
            names = set().union(*rows)
        context = self._respelt(context, "context") if context else {}
        frame, given = Frame(len(rows), {}), list[GivenVector]()
        for name in sorted(names.union(context) & self._used):
            shared = context.get(name)
            values = [row.get(name) for row in rows] if name in names else [None] * len(rows)
            if self._schema.missing or self._schema.decimal:
                shared, *values = (self._as_in_the_log(name, value) for value in (shared, *values))
            if isinstance(shared, dict):
                blank = [number for number, value in enumerate(values) if is_blank(value)]
                given.append(
                    GivenVector(name, blank, self._vector(name, shared, f"context.{name}"))
                )
                shared = None
            self._check_length(name, shared, f"context.{name}")
            if name in names and not self._are_simple(name, values):
                values = self._without_vectors(name, values, given)
            column = Column(values) if name in names else Column([shared])
            if name in names and shared is not None:
                column = column.or_else(Column([shared]), len(rows))
            frame.columns[name] = column
        return frame, given

    def check(self, frame: Frame, rows: Sequence[Row], context: Row | None) -> None:
        """Raise the first of the problems that encoding has found."""
        if frame.problems:
            number, (name, reason) = min(frame.problems.items())
            own = any(fold(k) == fold(name) and not is_blank(v) for k, v in rows[number].items())
            place = "context" if context and not own else f"rows[{number}]"
            raise InputError(f"{reason}.", f"{place}.{name}")

    def _respelt(self, row: Row, place: str) -> Row:
        respelt = {self.column(name, f"{place}.{name}"): value for name, value in row.items()}
        if len(respelt) < len(row):
            raise InputError("names one column twice, in different case or spacing.", place)
        return respelt

    def _as_in_the_log(self, name: str, value: Any) -> Any:
        schema, feature = self._schema, self._schema.by_name.get(name)
        if isinstance(value, str | int | float) and str(value).strip() in schema.missing:
            return None
        # A point is left alone: whatever the log's habit, a program writes 1.234 for just that.
        if isinstance(value, str) and "," in value and feature and feature.type == "number":
            return with_decimal_point(value.strip(), schema.decimal)
        return value

    def _are_simple(self, name: str, values: list[Any]) -> bool:
        """Whether none can be a vector, or a list that is too long."""
        kinds = set(map(type, values))
        if self._is_list(name):
            return kinds == {str} and max(map(len, values)) <= MAX_BAG
        return kinds <= _SCALARS

    def _is_list(self, name: str) -> bool:
        feature = self._schema.by_name.get(name)
        return feature is not None and feature.type == "ids"

    def _check_length(self, name: str, value: object, field: str) -> None:
        length = len(value) if isinstance(value, list) else 0
        if isinstance(value, str) and len(value) > MAX_BAG and self._is_list(name):
            with suppress(ValueError):  # the encoder says what is wrong with it
                length = len(parse_list(value, self._schema.by_name[name].separator))
        if length > MAX_BAG:
            raise InputError(f"holds more than {MAX_BAG:,} values.", field)

    def _without_vectors(self, name: str, values: list[Any], given: list[GivenVector]) -> list[Any]:
        for number, value in enumerate(values):
            if isinstance(value, dict):
                field = f"rows[{number}].{name}"
                given.append(GivenVector(name, [number], self._vector(name, value, field)))
                values[number] = None
            elif value is not None:
                self._check_length(name, value, f"rows[{number}].{name}")
        return values

    def _vector(self, name: str, value: dict[str, Any], field: str) -> np.ndarray:
        feature = self._schema.by_name.get(name)
        if feature is None or not feature.slots:
            raise InputError("has no table, so it cannot take a vector.", field)
        size, numbers = sum(slot.dim for slot in feature.slots), value.get("vector")
        if len(value) != 1 or not isinstance(numbers, list) or len(numbers) != size:
            raise InputError(f'an object here must be {{"vector": [{size} numbers]}}.', field)
        if not all(type(x) in (int, float) and abs(x) <= _MAX_COMPONENT for x in numbers):
            raise InputError(f"a vector holds numbers no larger than {_MAX_COMPONENT:g}.", field)
        return np.array(numbers, np.float32)


_SCALARS = {str, int, float, bool, type(None)}
