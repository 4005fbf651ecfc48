"""What a request asks of a list, and what it gets."""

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
MAX_MATCHES = 20_000  # of a search
READ_ITEMS = 100  # of a basket, the last that `together` reads


@dataclass(frozen=True)
class Boost:
    """The ranks of the items that pass the filter are divided by the factor."""

    filter: Sequence[Clause]
    factor: float


@dataclass(frozen=True)
class Pin:
    """An item's place in the whole list, from 1."""

    id: object
    position: int


@dataclass(frozen=True)
class FrequencyCap:
    """An item rests while the user has ignored it `views` times within the last `seconds`."""

    views: int
    seconds: float


@dataclass(frozen=True)
class ItemQuery:
    """Which items a list may hold, the rules on their order, and what to say of each."""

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
    """The share of the places that go to items about which little is known."""
    frequency_caps: Sequence[FrequencyCap] = ()
    maximize: str | None = None
    """An item column. Items then go by their chance times its value."""
    shown: Sequence[int] = ()
    """From a cursor: the keys of the items on this list's earlier pages, in order."""
    elsewhere: Sequence[object] = ()
    """The ids that other lists on the same page have taken."""
    viewer: object = None
    """Who will see a list that is no `recommend`, whose user takes this place."""

    @property
    def reads_impressions(self) -> bool:
        return bool(self.explore or self.frequency_caps)

    @property
    def has_rules(self) -> bool:
        reorders = self.diversity or self.boost or self.maximize
        return bool(reorders or self.max_per or self.pin or self.explore or self.shown)


@dataclass(frozen=True)
class UserQuery:
    """Whom a list is for."""

    user: object = None
    history: Sequence[object] = ()
    """Oldest first. It follows what is stored about the user."""
    context: Row | None = None
    exclude_seen: bool | None = None
    """True unless the job has `repeats`."""
    objective: Mapping[str, float] | None = None
    """By the names of a ranking model's `labels`: what each one's score counts for."""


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
    """The folded names of the columns in which `search` may look, or None for all."""


@dataclass(frozen=True)
class Because:
    """Why an item is listed: its main source, and the item that led to it if one did."""

    source: str
    item: str | None
    fields: Fields | None
    """Of that item, where the request names any."""


@dataclass(frozen=True)
class Recommendation:
    """One page of a list."""

    ids: list[str | None]
    scores: list[float]
    """The model's own. Rules move items, and leave their scores."""
    fallback: bool
    """Whether popular items stand in for an answer that the model does not have."""
    fields: list[Fields] | None = None
    because: list[Because] | None = None
    unknown: Sequence[str] = ()
    """Ids in the request that the model does not know."""
    unmatched: Mapping[str, list[str]] = field(default_factory=dict)
    """By column, the values in the request's conditions that no item has."""
    next: str | None = None
    """The cursor of the next page, unless the list has ended."""


@dataclass(frozen=True)
class UserLists:
    """The pages of several users, end to end. All but `lengths` have an entry for each item."""

    lengths: np.ndarray
    ids: pa.Array
    scores: np.ndarray
    fields: list[Fields]
    because: list[Because]
    """These two are empty unless they were asked for."""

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
