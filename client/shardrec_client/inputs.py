"""The types of what is sent. They are plain dicts, with the keys of the REST API."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NotRequired, TypedDict
from uuid import UUID

Id = str | int | float | UUID
Row = Mapping[str, Any]
JobFile = Mapping[str, Any]
Promote = Literal["auto", "always", "if_better", "never"]


class Query(TypedDict):
    """Rows from a database that the server has a connection to."""

    sql: str
    connection: str


Paths = str | Query | Sequence[str | Query]

# A test of one column. `in` is a keyword, so this cannot be a class.
Condition = TypedDict(
    "Condition",
    {
        "column": str,
        "in": NotRequired[Sequence[object]],
        "not_in": NotRequired[Sequence[object]],
        "at_least": NotRequired[float | str | datetime],
        "at_most": NotRequired[float | str | datetime],
        "separator": NotRequired[str],
    },
)


class Boost(TypedDict):
    """Divides the ranks of the items that pass a filter by `factor`."""

    filter: Sequence[Condition]
    factor: float


class Pin(TypedDict):
    """Puts an item in a fixed place, counted from 1."""

    id: Id
    position: int


class FrequencyCap(TypedDict):
    """Rests an item that the user has ignored `views` times within `per`, such as "24h"."""

    views: int
    per: str


class Selection(TypedDict, total=False):
    """What every list takes: which items may be returned, their order, and what to say of each."""

    k: int
    offset: int
    exclude: Sequence[Id]
    candidates: Sequence[Id]
    filter: Sequence[Condition]
    fields: Sequence[str]
    max_per: Mapping[str, int]
    diversity: float
    boost: Sequence[Boost]
    pin: Sequence[Pin]
    explore: float
    frequency_cap: FrequencyCap
    because: bool
    user: Id | None
    preview: bool


class Recommend(Selection, total=False):
    """What `recommend` takes."""

    history: Sequence[Id]
    context: Row
    exclude_seen: bool
    rerank: str
    objective: Mapping[str, float]


class ExportSettings(TypedDict, total=False):
    """How to compress a version."""

    bits: Literal["auto", 32, 16, 8, 4, 2]
    keep: Literal["auto"] | float
    columns: Literal["all", "auto"]
    method: Literal["hessian", "plain"]
    max_drop: float | None
    remap: Literal["hashmap", "perfect"]


class Event(TypedDict):
    """A user has had an item. One whose `id` the server has already is left out."""

    user: Id
    item: Id
    time: NotRequired[datetime | str | float | None]
    type: NotRequired[Id | None]
    basket: NotRequired[Id | None]
    id: NotRequired[Id | None]
    list: NotRequired[str | None]
    value: NotRequired[float | None]
    position: NotRequired[int | None]
    context: NotRequired[Row | None]


class ItemChange(TypedDict):
    """Adds an item, or changes what is named of it."""

    id: Id
    hidden: NotRequired[bool]
    available_from: NotRequired[datetime | str | float | None]
    available_until: NotRequired[datetime | str | float | None]
    fields: NotRequired[Row]


class UserChange(TypedDict):
    """Sets some of a user's fields."""

    id: Id
    fields: Row
