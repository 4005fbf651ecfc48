"""The types of requests. They are plain dicts, with the keys of the REST API."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NotRequired, TypedDict
from uuid import UUID

Id = str | int | float | UUID
Row = Mapping[str, Any]
JobFile = Mapping[str, Any]
Scope = Literal["lists", "predict", "events", "catalogue", "jobs", "admin"]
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
        "missing": NotRequired[bool],
        "separator": NotRequired[str],
    },
)


class AnyOf(TypedDict):
    """Passes when one of its conditions does."""

    any: Sequence[Condition]


class Boost(TypedDict):
    """Divides the ranks of the items that pass a filter by `factor`."""

    filter: Sequence[Condition | AnyOf]
    factor: float


class Pin(TypedDict):
    """Puts an item at a fixed position, counted from 1."""

    id: Id
    position: int


class FrequencyCap(TypedDict):
    """Leaves out an item that the user has ignored `views` times within `per`, such as "24h"."""

    views: int
    per: str


class _Rules(TypedDict, total=False):
    k: int
    offset: int
    exclude: Sequence[Id]
    candidates: Sequence[Id]
    filter: Sequence[Condition | AnyOf]
    fields: Sequence[str]
    max_per: Mapping[str, int]
    diversity: float
    boost: Sequence[Boost]
    pin: Sequence[Pin]
    explore: float
    frequency_cap: FrequencyCap
    because: bool
    maximize: str


class _Personal(TypedDict, total=False):
    history: Sequence[Id]
    context: Row
    exclude_seen: bool


class Viewer(TypedDict, total=False):
    """The person that a list is for."""

    user: Id | None
    visitor: Id | None
    preview: bool


class Selection(_Rules, Viewer, total=False):
    """The options of every list: which items may be returned, their order, and their fields."""

    scenario: str
    cursor: str | None


class PersonalSelection(Selection, _Personal, total=False):
    """The options of `search`, apart from its query."""


class Recommend(PersonalSelection, total=False):
    """The options of `recommend`."""

    rerank: str
    objective: Mapping[str, float]


class Scenario(_Rules, _Personal, total=False):
    """A stored request."""

    verb: Literal["recommend", "similar", "together", "popular", "search"]
    rerank: str
    objective: Mapping[str, float]
    item: Id
    items: Sequence[Id]
    window: str
    query: str


class Widget(Scenario, total=False):
    """One list of a page."""

    scenario: str
    cursor: str | None


class ExportSettings(TypedDict, total=False):
    """How to compress a version."""

    bits: Literal["auto", 32, 16, 8, 4, 2]
    keep: Literal["auto"] | float
    columns: Literal["all", "auto"]
    method: Literal["hessian", "plain"]
    max_drop: float | None
    remap: Literal["hashmap", "perfect", "approximate"]


class Event(TypedDict):
    """A user's interaction with an item. The server ignores one whose `id` it already has."""

    user: NotRequired[Id | None]
    visitor: NotRequired[Id | None]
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
    """Adds an item, or changes the given attributes of an existing one."""

    id: Id
    hidden: NotRequired[bool]
    available_from: NotRequired[datetime | str | float | None]
    available_until: NotRequired[datetime | str | float | None]
    fields: NotRequired[Row]


class UserChange(TypedDict):
    """Sets some of a user's fields."""

    id: Id
    fields: Row
