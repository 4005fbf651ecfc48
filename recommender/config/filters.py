"""Conditions on columns, as a job file and a request write them. Every key here is public."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from embeddings.keys import canonical_id
from recommender.config.section import Many, Section, Text, as_list
from recommender.data.values import is_relative_time, parse_bound

MAX_CONDITIONS = 100

Scalar = str | int | float | bool | None
Values = Annotated[Many[Scalar], BeforeValidator(as_list)]


class Condition(Section):
    """A test of one column. A missing value passes only `not_in` and `missing: true`."""

    column: Text
    among: Values | None = Field(None, alias="in")
    not_in: Values | None = None
    at_least: float | str | None = None
    """A number, an ISO time, or a time such as `now` or `now-48h`."""
    at_most: float | str | None = None
    missing: bool | None = Field(None, exclude_if=lambda given: given is None)
    """If true, only a blank or an empty list passes. If false, everything else passes."""
    separator: Text | None = None
    """Splits each value into a list, which is `in` the given values if any of its members is."""

    @field_validator("among", "not_in")
    @classmethod
    def _canonical(cls, values: list[Scalar]) -> list[Scalar]:
        return [canonical_id(value) for value in values]

    @field_validator("at_least", "at_most")
    @classmethod
    def _bound(cls, value: float | str) -> float | str:
        bound, is_time = parse_bound(value)
        return value if is_time else bound

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.missing and (self.has_bounds or self.among is not None):
            raise ValueError(
                "`missing: true` and the other tests cannot pass together. "
                "Give them as separate conditions in `any`"
            )
        return self

    @property
    def has_bounds(self) -> bool:
        return self.at_least is not None or self.at_most is not None

    @property
    def is_relative(self) -> bool:
        """Whether a bound is relative to the current time, such as `now-48h`."""
        return is_relative_time(self.at_least) or is_relative_time(self.at_most)

    @property
    def is_test(self) -> bool:
        """Whether it tests the value. It does not for a label that is only a column's name."""
        others = (self.among, self.not_in, self.missing)
        return self.has_bounds or any(each is not None for each in others)


def _require_test(condition: Condition) -> Condition:
    if not condition.is_test:
        raise ValueError("needs one of in, not_in, at_least, at_most and missing")
    return condition


Test = Annotated[Condition, AfterValidator(_require_test)]


class AnyOf(Section):
    """Passes when at least one of its conditions does."""

    any: Annotated[Many[Test], Field(min_length=1, max_length=MAX_CONDITIONS)]


Clause = Condition | AnyOf


def alternatives(clause: Clause) -> list[Condition]:
    """Return the clause's conditions, of which at least one must pass."""
    return clause.any if isinstance(clause, AnyOf) else [clause]


def conditions_in(clauses: Iterable[Clause]) -> list[Condition]:
    return [condition for clause in clauses for condition in alternatives(clause)]


def _kind(given: Any) -> str:
    has_any = isinstance(given, AnyOf) or (isinstance(given, dict) and "any" in given)
    return "several" if has_any else "one"


def _limit_conditions(clauses: list[Clause]) -> list[Clause]:
    if len(conditions_in(clauses)) > MAX_CONDITIONS:
        raise ValueError(f"should have at most {MAX_CONDITIONS} conditions in all")
    return clauses


_TaggedClause = Annotated[Test, Tag("one")] | Annotated[AnyOf, Tag("several")]
Filter = Annotated[
    Many[Annotated[_TaggedClause, Discriminator(_kind)]],
    BeforeValidator(as_list),
    Field(max_length=MAX_CONDITIONS),
    AfterValidator(_limit_conditions),
]
