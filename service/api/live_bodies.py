"""Request and reply bodies for live data. Field names are public: never rename or remove one."""

from typing import Annotated, Any, NotRequired

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    with_config,
)
from typing_extensions import TypedDict

from recommender.config.section import Many
from service.api.bodies import Body
from service.live.records import MAX_EVENT_VALUE, MAX_FIELDS, MAX_POSITION

MAX_BATCH = 10_000
MAX_AUDIENCE = 100_000
MAX_AUDIENCE_ITEMS = 1000

Name = StrictStr | StrictInt | StrictFloat
GivenFields = Annotated[dict[str, Any], Field(max_length=MAX_FIELDS)]
# Batch members are TypedDicts, because pydantic validates those without calling into Python.
_strict_keys = with_config(ConfigDict(extra="forbid", use_attribute_docstrings=True))


@_strict_keys
class Event(TypedDict):
    """An interaction between a user and an item."""

    user: NotRequired[Name | None]
    visitor: NotRequired[Name | None]
    """The browser's id. `user` or `visitor` is required. Giving both also records a sign-in."""
    item: Name
    time: NotRequired[Name | None]
    """ISO 8601, or epoch seconds or milliseconds. A missing or future time means now."""
    type: NotRequired[Name | None]
    """The event type, such as a view or a purchase. Required if the model's job has `event`."""
    basket: NotRequired[Name | None]
    id: NotRequired[Name | None]
    """The event's id. An event that repeats an earlier id, user, item and type is a duplicate."""
    list: NotRequired[Name | None]
    """The `list` id from the reply that led to this event."""
    value: NotRequired[
        Annotated[StrictFloat, Field(ge=-MAX_EVENT_VALUE, le=MAX_EVENT_VALUE)] | None
    ]
    """The event's value, such as the total of an order line."""
    position: NotRequired[Annotated[StrictInt, Field(ge=0, le=MAX_POSITION)] | None]
    """The item's position in the list that was shown."""
    context: NotRequired[GivenFields | None]
    """Values for the job's context features, such as the device."""


@_strict_keys
class ItemChange(TypedDict):
    """Adds an item, or updates it. Keys and fields that are left out keep their values."""

    id: Name
    hidden: NotRequired[StrictBool | None]
    available_from: NotRequired[Name | None]
    available_until: NotRequired[Name | None]
    """The item is listed only from `available_from` until this time.

    Both have the same format as an event's `time`.
    """
    fields: NotRequired[GivenFields | None]


@_strict_keys
class UserChange(TypedDict):
    """Sets some of a user's fields."""

    id: Name
    fields: GivenFields


class Events(Body):
    """Events to record. The batch is accepted or rejected as a whole."""

    events: Annotated[Many[Event], Field(max_length=MAX_BATCH)]


class ItemChanges(Body):
    """Changes to items. The batch is accepted or rejected as a whole."""

    items: Annotated[Many[ItemChange], Field(max_length=MAX_BATCH)]


class UserChanges(Body):
    """Changes to users. The batch is accepted or rejected as a whole."""

    users: Annotated[Many[UserChange], Field(max_length=MAX_BATCH)]


class Merge(Body):
    """The visitor who has signed in."""

    visitor: Name


class SegmentMessage(TypedDict, total=False):
    """A Segment `track` or `identify` call. Other keys are ignored."""

    userId: Name | None
    anonymousId: Name | None
    messageId: Name | None
    timestamp: Name | None
    event: StrictStr | None
    properties: dict[str, Any] | None


class SegmentPayload(SegmentMessage, total=False):
    """A Segment call, or a `batch` of them."""

    batch: Annotated[Many[SegmentMessage], Field(max_length=MAX_BATCH)]


class WantedAudience(Body):
    """Asks for the `k` users who are most likely to want any of these items."""

    items: Annotated[Many[Name], Field(min_length=1, max_length=MAX_AUDIENCE_ITEMS)]
    k: Annotated[StrictInt, Field(ge=1, le=MAX_AUDIENCE)] = 100


class Reply(BaseModel):
    """The base class of replies. Field docstrings become descriptions in the OpenAPI document."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class EventsAccepted(Reply):
    """The result of recording events. The accepted events are already on disk."""

    accepted: int
    duplicates: int
    erased: int
    """The number of events that were dropped because they predate their user's erasure."""
    unknown_items: list[str]
    """Up to 100 item ids that the model lacks. Without an item table, these events add them."""
    unknown_types: list[str]
    """Up to 100 event types that the live version has no weight for.

    Their events are stored, and count once a version has a weight for them.
    """
    unknown_lists: list[str]
    """Up to 100 `list` ids that this model never issued. No version gets credit for them."""


class SegmentAccepted(EventsAccepted):
    """The result of recording Segment calls. The accepted events are already on disk."""

    ignored: int
    """The number of calls that contained neither a product nor a sign-in."""


class AudienceMember(Reply):
    """A user and their predicted interest in the items. Scores are meaningful only as a ranking."""

    id: str
    score: float


class FoundAudience(Reply):
    """The users who are most likely to want the items, best first."""

    version: int
    users: list[AudienceMember]
    unknown: list[str]
    """The items that the model does not know."""


class ChangesAccepted(Reply):
    """The result of changing items or users. The accepted changes are already on disk."""

    accepted: int
    new_fields: list[str]
    """Up to 100 field names that are not columns of the live version. Check them for typos."""
    new_items: list[str]
    """Up to 100 item ids that this call added to the catalogue. Check them for typos."""


class ItemDetails(Reply):
    """An item as it is currently served, with live changes applied."""

    id: str
    hidden: bool
    unlisted: bool
    """Whether the item is left out of all lists because the job's item table lacks it."""
    available_from: str | None
    available_until: str | None
    fields: dict[str, str | None]


class ShownItem(ItemDetails):
    """An item as it is currently served, with the version that serves it."""

    version: int


class FoundItems(Reply):
    """The items found. In a search, an exact id match comes first, then the best other matches."""

    version: int
    items: list[ItemDetails]


class ItemValue(Reply):
    """A column value that a filter can use, and the number of items that have it."""

    value: str
    items: int


class ItemValues(Reply):
    """The most common values of an item column. In a column of lists, each member is a value."""

    version: int
    values: list[ItemValue]


class FoundUser(Reply):
    """A user, with the fields that have a value."""

    id: str
    fields: dict[str, str]


class FoundUsers(Reply):
    """The users found. An exact id match comes first."""

    version: int
    users: list[FoundUser]


class HistoryEntry(Reply):
    """One event in a user's history.

    A version stores no times if its job lacks `time`, and no types if its job lacks `event`.
    """

    item: str
    time: str | None
    type: str | None
    label: float | None
    """The main label of a stored row: 0 or 1, or a regression target. Null for a live event."""


class ShownUser(Reply):
    """A user's latest events, oldest first, and the fields that have a value."""

    version: int
    id: str
    history: list[HistoryEntry]
    fields: dict[str, str]


class UserInModel(Reply):
    """One model's data about a user. `version` is null if the model has only live data so far."""

    version: int | None
    history: list[HistoryEntry]
    fields: dict[str, str]


class UserEverywhere(Reply):
    """A user's data in each model that knows them, keyed by model name."""

    id: str
    models: dict[str, UserInModel]
