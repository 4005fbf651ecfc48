"""Requests and replies about live data. These names are public: none may be renamed or removed."""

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
# A batch's members are plain mappings, because pydantic checks those without calling Python.
_strict_keys = with_config(ConfigDict(extra="forbid", use_attribute_docstrings=True))


@_strict_keys
class Event(TypedDict):
    """A user has had an item."""

    user: NotRequired[Name | None]
    visitor: NotRequired[Name | None]
    """The browser's id. One of the two is required, and both together are a sign-in."""
    item: Name
    time: NotRequired[Name | None]
    """ISO 8601, or epoch seconds or milliseconds. Now, unless given and earlier."""
    type: NotRequired[Name | None]
    """Required where the model's job has `event`."""
    basket: NotRequired[Name | None]
    id: NotRequired[Name | None]
    """An event with the id, user, item and type of an earlier one is left out as a duplicate."""
    list: NotRequired[Name | None]
    """The `list` of the reply that led to it."""
    value: NotRequired[
        Annotated[StrictFloat, Field(ge=-MAX_EVENT_VALUE, le=MAX_EVENT_VALUE)] | None
    ]
    """What it is worth, such as the total of an order's line."""
    position: NotRequired[Annotated[StrictInt, Field(ge=0, le=MAX_POSITION)] | None]
    """The item's place in the list that was shown."""
    context: NotRequired[GivenFields | None]
    """The job's context features, such as the device."""


@_strict_keys
class ItemChange(TypedDict):
    """Adds an item, or changes what is named of it."""

    id: Name
    hidden: NotRequired[StrictBool | None]
    available_from: NotRequired[Name | None]
    available_until: NotRequired[Name | None]
    """The item is in no list outside these times, which are written as an event's `time` is."""
    fields: NotRequired[GivenFields | None]


@_strict_keys
class UserChange(TypedDict):
    """Sets some of a user's fields."""

    id: Name
    fields: GivenFields


class Events(Body):
    """Events to record. All are taken, or none."""

    events: Annotated[Many[Event], Field(max_length=MAX_BATCH)]


class ItemChanges(Body):
    """Changes to items. All are taken, or none."""

    items: Annotated[Many[ItemChange], Field(max_length=MAX_BATCH)]


class UserChanges(Body):
    """Changes to users. All are taken, or none."""

    users: Annotated[Many[UserChange], Field(max_length=MAX_BATCH)]


class Merge(Body):
    """The visitor who has signed in."""

    visitor: Name


class SegmentMessage(TypedDict, total=False):
    """One of Segment's calls. Its other keys are not read."""

    userId: Name | None
    anonymousId: Name | None
    messageId: Name | None
    timestamp: Name | None
    event: StrictStr | None
    properties: dict[str, Any] | None


class SegmentPayload(SegmentMessage, total=False):
    """A call, or a `batch` of them."""

    batch: Annotated[Many[SegmentMessage], Field(max_length=MAX_BATCH)]


class WantedAudience(Body):
    """Asks for the `k` users who are likeliest to want any of these items."""

    items: Annotated[Many[Name], Field(min_length=1, max_length=MAX_AUDIENCE_ITEMS)]
    k: Annotated[StrictInt, Field(ge=1, le=MAX_AUDIENCE)] = 100


class Reply(BaseModel):
    """Its fields' docstrings go into the OpenAPI document."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class EventsAccepted(Reply):
    """The accepted events are on disk."""

    accepted: int
    duplicates: int
    erased: int
    """Left out, because they are from before their user was erased."""
    unknown_items: list[str]
    """Up to 100 that the model does not have. Without an item table, these events add them."""
    unknown_types: list[str]
    """Up to 100 that the live version has no weight for. Their events count once one does."""
    unknown_lists: list[str]
    """Up to 100 that are no `list` of this model's replies. No version is credited for them."""


class SegmentAccepted(EventsAccepted):
    """The same, for Segment's calls."""

    ignored: int
    """The calls that name neither a product nor a sign-in."""


class AudienceMember(Reply):
    """A user, and how much they are expected to want the items. Only the order has a meaning."""

    id: str
    score: float


class FoundAudience(Reply):
    """Users, the likeliest first."""

    version: int
    users: list[AudienceMember]
    unknown: list[str]
    """The items that the model does not know."""


class ChangesAccepted(Reply):
    """The accepted changes are on disk."""

    accepted: int
    new_fields: list[str]
    """Up to 100 names that are no column of the live version. Check them for misspellings."""
    new_items: list[str]
    """Up to 100 ids that this call has added to the catalogue. Check them for misspellings too."""


class ItemDetails(Reply):
    """An item as it is served now."""

    id: str
    hidden: bool
    unlisted: bool
    """Whether it is in no list because the job's item table lacks it."""
    available_from: str | None
    available_until: str | None
    fields: dict[str, str | None]


class ShownItem(ItemDetails):
    """The same, with the version that serves it."""

    version: int


class FoundItems(Reply):
    """The item with that id, and then the others that match, the best first."""

    version: int
    items: list[ItemDetails]


class ItemValue(Reply):
    """A value that a filter can name, and how many items have it."""

    value: str
    items: int


class ItemValues(Reply):
    """The commonest values of an item column. For a column of lists, they are the members."""

    version: int
    values: list[ItemValue]


class FoundUser(Reply):
    """A user, with the fields that have a value."""

    id: str
    fields: dict[str, str]


class FoundUsers(Reply):
    """The user with that id, and then the others that match."""

    version: int
    users: list[FoundUser]


class HistoryEntry(Reply):
    """One event. A version without `time` has kept no times, and one without `event` no types."""

    item: str
    time: str | None
    type: str | None
    label: float | None
    """The main label of a stored row: 0 or 1, or a regression's value. A live event has none."""


class ShownUser(Reply):
    """A user's latest events, oldest first, and the fields that have a value."""

    version: int
    id: str
    history: list[HistoryEntry]
    fields: dict[str, str]


class UserInModel(Reply):
    """What one model holds of a user. A model that has only live data has no `version`."""

    version: int | None
    history: list[HistoryEntry]
    fields: dict[str, str]


class UserEverywhere(Reply):
    """A user, by the name of each model that knows them."""

    id: str
    models: dict[str, UserInModel]
