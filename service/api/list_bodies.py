"""Request and reply bodies for lists. Their field names are public: never rename or remove one."""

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
    """Return the conditions of a filter that is not yet validated, including those inside `any`."""
    conditions: list[Any] = []
    for each in as_list(given):
        conditions += as_list(each["any"]) if isinstance(each, dict) and "any" in each else [each]
        if len(conditions) > MAX_CONDITIONS:
            raise ValueError(f"should have at most {MAX_CONDITIONS} conditions in all")
    return conditions


def _limit_filter(given: Any) -> Any:
    """Reject a filter that lists more than `MAX_IDS` values. A job's filter has no such limit."""
    conditions = [each for each in _conditions(given) if isinstance(each, dict)]
    listed = [each.get(key) for each in conditions for key in ("in", "not_in")]
    if sum(len(values) for values in listed if isinstance(values, list)) > MAX_IDS:
        raise ValueError(f"should list at most {MAX_IDS:,} values in all")
    return given


def _limit_boosts(given: Any) -> Any:
    """Apply the size limits of a single filter to all of the boosts' filters combined."""
    boosts = given[: MAX_CONDITIONS + 1] if isinstance(given, list) else []
    filters = [each.get("filter") if isinstance(each, dict) else None for each in boosts]
    _limit_filter([condition for each in filters for condition in _conditions(each)])
    return given


class Boost(Body):
    """Moves the items that match a filter up or down the list."""

    filter: Annotated[Filter, Field(min_length=1)]
    factor: Annotated[StrictFloat, Field(ge=0, le=1e9)]
    """Each matching item's rank is divided by this.

    A factor of 2 moves an item from rank 10 to about 5, and 0.5 moves it to about 20.
    """


class Pin(Body):
    """Puts an item at a fixed position, unless it is hidden, filtered out or otherwise excluded."""

    id: Id
    position: Count
    """The position, counted from 1 at the start of the first page."""


def _check_duration(text: str) -> str:
    parse_duration(text)
    return text


class FrequencyCap(Body):
    """Leaves out an item that was shown to the user `views` times since they last chose it."""

    views: Annotated[StrictInt, Field(ge=1, le=MAX_VIEWS)]
    per: Annotated[StrictStr, Field(max_length=40), AfterValidator(_check_duration)]
    """The period in which impressions are counted, such as 24h or 7d."""

    def parsed(self) -> calls.FrequencyCap:
        return calls.FrequencyCap(self.views, parse_duration(self.per))


def _check_cursor(text: str) -> str:
    read_cursor(text)
    return text


class _Rules(Body):
    """Which items may be returned, the rules that reorder them, and what to return about each."""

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
    """Maps an item column to the maximum number of items per value, counted across all pages."""
    diversity: Annotated[StrictFloat, Field(ge=0, le=1)] | None = None
    """How strongly to prefer items unlike those ranked above them (maximal marginal relevance)."""
    boost: Annotated[Many[Boost] | None, BeforeValidator(_limit_boosts)] = None
    pin: Annotated[Many[Pin], Field(max_length=MAX_PINS)] | None = None
    explore: Annotated[StrictFloat, Field(ge=0, le=1)] | None = None
    """The fraction of unpinned positions that go to items with few impressions and clicks."""
    frequency_cap: FrequencyCap | None = None
    because: StrictBool | None = None
    """Whether to return the reason why each item is listed."""
    maximize: Annotated[StrictStr, Field(min_length=1)] | None = None
    """An item column, such as the margin. Items are ranked by predicted probability x its value."""


class _Named(Body):
    scenario: Annotated[StrictStr, Field(pattern=NAME_PATTERN)] | None = None
    """The name of a scenario (a stored request). Its filters and caps add to this request's."""
    cursor: (
        Annotated[StrictStr, Field(max_length=MAX_CURSOR_LENGTH), AfterValidator(_check_cursor)]
        | None
    ) = None
    """The `next` value of the previous page."""


class Viewer(Body):
    """The person that lists are made for."""

    user: Id = None
    """The user that the list is for. It is also used for traffic splits and online results."""
    visitor: Id = None
    """The browser's id, with or without `user`. If given, traffic splits assign by this id."""
    preview: StrictBool | None = None
    """Set this if no user will see the list. It then has no id, and online results ignore it."""


class _Personal(Body):
    history: Annotated[Many[Id], Field(max_length=MAX_BAG)] | None = None
    """Item ids, oldest first. They are appended to the user's stored history for this request."""
    context: Row | None = None
    exclude_seen: StrictBool | None = None
    """Whether to leave out items that the user has interacted with.

    In `recommend` the default is true, unless the model's job has `repeats`. In `search` it is
    false.
    """


class _Reranked(Body):
    rerank: StrictStr | None = None
    """The name of a binary or regression model that reranks the top candidates."""
    objective: Annotated[dict[str, Weight], at_most(MAX_LABELS)] | None = None
    """A weight for each label, by name. Items are ranked by the weighted sum of their scores.

    The labels are the `labels` of the `rerank` model if there is one, or else of this model.
    """


class _OfItem(Body):
    item: Id = None
    """The item to find similar items for. `similar` requires it, unless the scenario sets it."""


class _OfBasket(Body):
    items: Annotated[Many[Id], Field(max_length=MAX_BAG)] | None = None
    """The basket, in the order added. `together` requires it, unless the scenario sets it."""


class _InWindow(Body):
    window: Annotated[StrictStr, Field(max_length=40)] | None = None
    """The period to count, such as 24h or 7d, ending at the newest event; or `all`.

    By default all events count, with weights that decay with age.
    """


class _OfText(Body):
    query: Annotated[StrictStr, Field(max_length=MAX_QUERY_LENGTH)] | None = None
    """The text to search for. `search` requires it, unless the scenario sets it."""


class Selection(_Named, Viewer, _Rules):
    """The keys that every list request accepts."""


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
    """A stored request. Without a `verb`, every list route can use it and ignores keys it lacks."""

    verb: Verb | None = None


class Widget(_Named, Scenario):
    """One list on a page. `verb` defaults to the scenario's verb, or else to `recommend`."""

    def item_query(self, caps: Sequence[FrequencyCap] = ()) -> calls.ItemQuery:
        """Return the ItemQuery. `caps` has the request's and scenarios' caps, which all apply."""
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
    """Asks for several lists with no item repeated. Earlier lists get their items first."""

    widgets: Annotated[Many[Widget], Field(min_length=1, max_length=MAX_WIDGETS)]


class Because(Report):
    """Why an item is listed."""

    source: str
    item: str | None
    """The item in the user's history or in the request that led to this recommendation."""
    fields: dict[str, str | None] = {}
    """The requested fields of `item`."""


class Item(Report):
    """A listed item, with the columns that were asked for."""

    id: str
    score: float
    fields: dict[str, str | None] = {}
    because: Because | None = None


class Recommended(Report):
    """A list of items, best first.

    `fallback` is true if the user, item or basket is unknown and popular items are listed instead.
    """

    version: int
    items: list[Item]
    fallback: bool
    unknown: list[str]
    """Up to 1,000 ids from the request that the model does not know."""
    unmatched: dict[str, list[str]]
    """For each filter column, up to 1,000 values of `in` and `not_in` that no item has."""
    list: str
    """The list's id. Send it with the events that this list leads to. It is empty for a preview."""
    next: str | None
    """The `cursor` for the next page. It is null once a page has fewer than `k` items."""
    rerank_version: int | None = None


class Widgets(Report):
    """A list for each widget, in order."""

    widgets: list[Recommended]


def as_json(listed: calls.Recommendation) -> dict[str, Any]:
    """Return the fields of `Recommended` as JSON, except the versions and the list's id."""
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
