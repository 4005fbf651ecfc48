"""Requests for lists, and their reply. These names are public: none may be renamed or removed."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
)

from recommender.config.filters import MAX_CONDITIONS, Filter
from recommender.config.job import MAX_LABELS, at_most
from recommender.config.section import NAME_PATTERN, Many, as_list
from recommender.data.values import parse_duration
from recommender.inference import query as calls
from recommender.inference.lists.cursor import MAX_CURSOR_LENGTH, read_cursor
from recommender.inference.lists.text_index import MAX_QUERY_LENGTH
from recommender.inference.query import Verb
from recommender.inference.requests import MAX_BAG
from recommender.store.report import Report
from service.api.bodies import Body, Id, Row, Weight

MAX_K = 1000
MAX_OFFSET = 10_000
MAX_IDS = 200_000
MAX_CAPS = 10
MAX_PINS = 100
MAX_VIEWS = 1000
MAX_WIDGETS = 20

Ids = Annotated[Many[Id], Field(max_length=MAX_IDS)]
Count = Annotated[StrictInt, Field(ge=1, le=MAX_OFFSET + MAX_K)]


def _conditions(given: Any) -> list[Any]:
    """Return those of a filter that has not been validated yet, the members of `any` included."""
    conditions: list[Any] = []
    for each in as_list(given):
        conditions += as_list(each["any"]) if isinstance(each, dict) and "any" in each else [each]
        if len(conditions) > MAX_CONDITIONS:
            raise ValueError(f"should have at most {MAX_CONDITIONS} conditions in all")
    return conditions


def _limit_filter(given: Any) -> Any:
    """A job's filter may list any number of values. A request's is held to the limit on ids."""
    conditions = [each for each in _conditions(given) if isinstance(each, dict)]
    listed = [each.get(key) for each in conditions for key in ("in", "not_in")]
    if sum(len(values) for values in listed if isinstance(values, list)) > MAX_IDS:
        raise ValueError(f"should list at most {MAX_IDS:,} values in all")
    return given


def _limit_boosts(given: Any) -> Any:
    """Together, their filters have the limits of one."""
    boosts = given[: MAX_CONDITIONS + 1] if isinstance(given, list) else []
    filters = [each.get("filter") if isinstance(each, dict) else None for each in boosts]
    _limit_filter([condition for each in filters for condition in _conditions(each)])
    return given


class Boost(Body):
    """Lifts or lowers the items that pass a filter."""

    filter: Annotated[Filter, Field(min_length=1)]
    factor: Annotated[StrictFloat, Field(ge=0, le=1e9)]
    """Their ranks are divided by it: 2 makes the tenth item about fifth, and 0.5 twentieth."""


class Pin(Body):
    """Puts an item in a fixed place, unless the list may not hold it."""

    id: Id
    position: Count
    """From 1, and counted from the start of the first page."""


def _check_duration(text: str) -> str:
    parse_duration(text)
    return text


class FrequencyCap(Body):
    """Rests an item that the user was shown so often, and did not choose."""

    views: Annotated[StrictInt, Field(ge=1, le=MAX_VIEWS)]
    per: Annotated[StrictStr, Field(max_length=40), AfterValidator(_check_duration)]
    """How far back impressions count, such as 24h or 7d."""

    def parsed(self) -> calls.FrequencyCap:
        return calls.FrequencyCap(self.views, parse_duration(self.per))


def _check_cursor(text: str) -> str:
    read_cursor(text)
    return text


class _Rules(Body):
    """Which items may be returned, the rules on their order, and what to say of each."""

    k: Annotated[StrictInt, Field(ge=1, le=MAX_K)] = 10
    offset: Annotated[StrictInt, Field(ge=0, le=MAX_OFFSET)] = 0
    """How many items to skip."""
    exclude: Ids | None = None
    candidates: Ids | None = None
    filter: Annotated[Filter | None, BeforeValidator(_limit_filter)] = None
    fields: Annotated[Many[StrictStr], Field(max_length=100)] | None = None
    max_per: Annotated[dict[str, Count], Field(max_length=MAX_CAPS), at_most(MAX_CAPS)] | None = (
        None
    )
    """By column: the most items that the whole list may have of each of its values."""
    diversity: Annotated[StrictFloat, Field(ge=0, le=1)] | None = None
    """How much rank to give up for being unlike the items above."""
    boost: Annotated[Many[Boost] | None, BeforeValidator(_limit_boosts)] = None
    pin: Annotated[Many[Pin], Field(max_length=MAX_PINS)] | None = None
    explore: Annotated[StrictFloat, Field(ge=0, le=1)] | None = None
    """The share of the places that go to items about which little is known."""
    frequency_cap: FrequencyCap | None = None
    because: StrictBool | None = None
    """Whether each item is to say why it is listed."""
    maximize: Annotated[StrictStr, Field(min_length=1)] | None = None
    """An item column, such as the margin. Items go by their chance times its value."""


class _Named(Body):
    scenario: Annotated[StrictStr, Field(pattern=NAME_PATTERN)] | None = None
    """The name of a stored request, which this one may narrow."""
    cursor: (
        Annotated[StrictStr, Field(max_length=MAX_CURSOR_LENGTH), AfterValidator(_check_cursor)]
        | None
    ) = None
    """The `next` of the page before."""


class Viewer(Body):
    """Whom lists are for."""

    user: Id = None
    """Who the list is for. A traffic split goes by this, and so do online results."""
    visitor: Id = None
    """The browser's id, beside or in place of `user`. A traffic split then goes by this."""
    preview: StrictBool | None = None
    """Whether no user will see the list. It then has no id, and no online result counts it."""


class _Personal(Body):
    history: Annotated[Many[Id], Field(max_length=MAX_BAG)] | None = None
    """Items, oldest first. They follow those stored for the user."""
    context: Row | None = None
    exclude_seen: StrictBool | None = None
    """In `recommend`, true unless the model's job has `repeats`. In `search`, false."""


class _Reranked(Body):
    rerank: StrictStr | None = None
    """A binary or regression model, which orders the best candidates."""
    objective: Annotated[dict[str, Weight], at_most(MAX_LABELS)] | None = None
    """Weights by name, for the `labels` of `rerank` or else of this model. Items go by the sum."""


class _OfItem(Body):
    item: Id = None
    """Required for `similar`, unless the scenario has it."""


class _OfBasket(Body):
    items: Annotated[Many[Id], Field(max_length=MAX_BAG)] | None = None
    """Required for `together`, unless the scenario has it. The first to be added comes first."""


class _InWindow(Body):
    window: Annotated[StrictStr, Field(max_length=40)] | None = None
    """Such as 24h or 7d, up to the newest event; or `all`. Unless given, older events fade."""


class _OfText(Body):
    query: Annotated[StrictStr, Field(max_length=MAX_QUERY_LENGTH)] | None = None
    """Required for `search`, unless the scenario has it."""


class Selection(_Named, Viewer, _Rules):
    """What every list takes."""


class Recommend(_Reranked, _Personal, Selection):
    """Asks for the top `k` items for a user, or for a history of items."""


class Similar(_OfItem, Selection):
    """Asks for the `k` items most like an item."""


class Together(_OfBasket, Selection):
    """Asks for the `k` items that best complete a basket."""


class Popular(_InWindow, Selection):
    """Asks for the `k` most popular items."""


class Search(_OfText, _Personal, Selection):
    """Asks for the `k` items that best match a text, for this user."""


class Scenario(_OfText, _InWindow, _OfBasket, _OfItem, _Reranked, _Personal, _Rules):
    """A stored request. Without a `verb`, any may use it, and takes the keys that it has."""

    verb: Verb | None = None


class Widget(_Named, Scenario):
    """One list of a page. Its `verb` is its own, or its scenario's, or `recommend`."""

    def item_query(self, caps: Sequence[FrequencyCap] = ()) -> calls.ItemQuery:
        """`caps` are those of the request and of its scenarios, which all hold."""
        return calls.ItemQuery(
            k=self.k,
            exclude=self.exclude or (),
            candidates=self.candidates,
            filter=self.filter or (),
            fields=self.fields or (),
            offset=0 if self.cursor else self.offset,
            max_per=self.max_per or {},
            diversity=self.diversity or 0.0,
            boost=[calls.Boost(each.filter, each.factor) for each in self.boost or ()],
            pin=[calls.Pin(each.id, each.position) for each in self.pin or ()],
            because=bool(self.because),
            explore=self.explore or 0.0,
            frequency_caps=[cap.parsed() for cap in caps],
            maximize=self.maximize,
            shown=read_cursor(self.cursor) if self.cursor else (),
        )


class Page(Viewer):
    """Asks for several lists, with no item twice. An earlier list has the first pick."""

    widgets: Annotated[Many[Widget], Field(min_length=1, max_length=MAX_WIDGETS)]


class Because(Report):
    """Why an item is listed."""

    source: str
    item: str | None
    """The user's or the request's item that led to it."""
    fields: dict[str, str | None] = {}
    """Of that item."""


class Item(Report):
    """A listed item, with the columns that were asked for."""

    id: str
    score: float
    fields: dict[str, str | None] = {}
    because: Because | None = None


class Recommended(Report):
    """Items, best first. With `fallback`, popular items stand in for an unknown user or item."""

    version: int
    items: list[Item]
    fallback: bool
    unknown: list[str]
    """Up to 1,000 ids of the request that the model does not know."""
    unmatched: dict[str, list[str]]
    """By column, up to 1,000 values of `in` and `not_in` that no item has."""
    list: str
    """Send it with the events that this list leads to. A preview's is empty."""
    next: str | None
    """The `cursor` of the next page. It is null once a page is short."""
    rerank_version: int | None = None


class Widgets(Report):
    """A list for each widget, in order."""

    widgets: list[Recommended]


def as_json(listed: calls.Recommendation) -> dict[str, Any]:
    """What `Recommended` has of it."""
    items: list[dict[str, object]] = [
        {"id": id, "score": score} for id, score in zip(listed.ids, listed.scores, strict=True)
    ]
    for item, fields in zip(items, listed.fields or (), strict=False):
        item["fields"] = fields
    for item, because in zip(items, listed.because or (), strict=False):
        of_item = {"fields": because.fields} if because.fields else {}
        item["because"] = {"source": because.source, "item": because.item, **of_item}
    return {
        "items": items,
        "fallback": listed.fallback,
        "unknown": listed.unknown,
        "unmatched": listed.unmatched,
        "next": listed.next,
    }
