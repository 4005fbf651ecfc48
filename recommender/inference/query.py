"""The parsed form of a list request, and its result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

import numpy as np
import pyarrow as pa

from recommender.config.filters import Clause
from recommender.inference.requests import Row
from recommender.store.live_log import Fields

Verb = Literal["recommend", "similar", "together", "popular", "search"]
MAX_MATCHES = 20_000  # the most items that a text search matches
READ_ITEMS = 100  # `together` reads only this many of a basket's last items


@dataclass(frozen=True)
class Boost:
    """The ranks of the items that pass the filter are divided by the factor."""

    filter: Sequence[Clause]
    factor: float


@dataclass(frozen=True)
class Pin:
    """An item pinned at a position in the whole list, counted from 1."""

    id: object
    position: int


@dataclass(frozen=True)
class FrequencyCap:
    """Excludes an item that the user has ignored `views` times within the last `seconds`."""

    views: int
    seconds: float


@dataclass(frozen=True)
class ItemQuery:
    """Which items a list may contain, the rules for their order, and what to return about each."""

    k: int = 10
    exclude: Sequence[object] = ()
    candidates: Sequence[object] | None = None
    filter: Sequence[Clause] = ()
    fields: Sequence[str] = ()
    offset: int = 0
    max_per: Mapping[str, int] = field(default_factory=dict)
    diversity: float = 0.0
    boost: Sequence[Boost] = ()
    pin: Sequence[Pin] = ()
    because: bool = False
    explore: float = 0.0
    """The share of the list's places that go to items with little exposure."""
    frequency_caps: Sequence[FrequencyCap] = ()
    maximize: str | None = None
    """An item column. If set, items are ranked by their probability times this column's value."""
    shown: Sequence[int] = ()
    """The keys of the items on this list's earlier pages, in order. They come from a cursor."""
    elsewhere: Sequence[object] = ()
    """The ids that other lists on the same page already show."""
    viewer: object = None
    """The user whose impressions the rules read. `recommend` replaces it with its own user."""

    @property
    def reads_impressions(self) -> bool:
        return bool(self.explore or self.frequency_caps)

    @property
    def has_rules(self) -> bool:
        reorders = self.diversity or self.boost or self.maximize
        return bool(reorders or self.max_per or self.pin or self.explore or self.shown)


@dataclass(frozen=True)
class UserQuery:
    """The user that a list is for."""

    user: object = None
    history: Sequence[object] = ()
    """Item ids, oldest first. They are appended to the user's stored history."""
    context: Row | None = None
    exclude_seen: bool | None = None
    """Whether to exclude seen items. None means true, unless the job has `repeats`."""
    objective: Mapping[str, float] | None = None
    """The weight of each label's score, by the names in a ranking model's `labels`."""


@dataclass(frozen=True)
class ListCall:
    """One request for a list, of any verb."""

    verb: Verb
    query: ItemQuery
    user: UserQuery = UserQuery()
    items: Sequence[object] = ()
    """The item of `similar`, or the basket of `together`."""
    window: str | None = None
    text: str = ""
    searched: Collection[str] | None = None
    """The column names, normalised by `fold`, in which `search` may look. None means all."""


@dataclass(frozen=True)
class Because:
    """Why an item is listed: its main source, and the item that led to it if one did."""

    source: str
    item: str | None
    fields: Fields | None
    """The fields of `item`, if the request asks for any fields."""


@dataclass(frozen=True)
class Recommendation:
    """One page of a list."""

    ids: list[str | None]
    scores: list[float]
    """The model's scores. Rules reorder items, but do not change their scores."""
    fallback: bool
    """Whether popular items were returned because the model had no answer."""
    fields: list[Fields] | None = None
    because: list[Because] | None = None
    unknown: Sequence[str] = ()
    """Ids in the request that the model does not know."""
    unmatched: Mapping[str, list[str]] = field(default_factory=dict)
    """For each column, the values in the request's conditions that no item has."""
    next: str | None = None
    """The cursor of the next page, unless the list has ended."""


@dataclass(frozen=True)
class UserLists:
    """The lists of several users, concatenated. All fields but `lengths` have an entry per item."""

    lengths: np.ndarray
    ids: pa.Array
    scores: np.ndarray
    fields: list[Fields]
    because: list[Because]
    """This and `fields` are empty unless the request asked for them."""

    @property
    def ids_by_user(self) -> list[list[str]]:
        ids = iter(self.ids.to_pylist())
        return [list(islice(ids, length)) for length in self.lengths.tolist()]

    @staticmethod
    def of(pages: Sequence[Recommendation]) -> "UserLists":
        return UserLists(
            lengths=np.array([len(page.ids) for page in pages], np.int64),
            ids=pa.array([id for page in pages for id in page.ids], pa.string()),
            scores=np.array([score for page in pages for score in page.scores], np.float64),
            fields=[fields for page in pages for fields in page.fields or ()],
            because=[each for page in pages for each in page.because or ()],
        )
