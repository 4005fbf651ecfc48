"""The types of replies. They are plain dicts, named as in the server's OpenAPI document.

That document describes each key, and the parts of a report that are typed here as `Report`.
"""

from typing import Any, Literal, NotRequired, TypedDict

Report = dict[str, Any]
Fields = dict[str, str | None]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Because(TypedDict):
    """Why an item is listed."""

    source: str
    item: str | None
    fields: NotRequired[Fields]


class Item(TypedDict):
    """A listed item."""

    id: str
    score: float
    fields: NotRequired[Fields]
    because: NotRequired[Because]


class Recommended(TypedDict):
    """Items, best first. `fallback` marks popular items, given for an unknown user or item."""

    version: int
    items: list[Item]
    fallback: bool
    unknown: list[str]
    unmatched: dict[str, list[str]]
    rerank_version: NotRequired[int]
    next: str | None
    list: str


class Widgets(TypedDict):
    """A list for each widget of a page."""

    widgets: list[Recommended]


class Scenarios(TypedDict):
    """A model's stored requests, by name."""

    scenarios: dict[str, dict[str, Any]]


class AudienceMember(TypedDict):
    """A user who may want some items."""

    id: str
    score: float


class FoundAudience(TypedDict):
    """The users who are most likely to want some items, best first."""

    version: int
    users: list[AudienceMember]
    unknown: list[str]


class StoredKey(TypedDict):
    """The permissions of a key. None means no limit."""

    id: str
    created: str
    name: str
    scopes: list[str]
    models: list[str] | None
    fields: list[str] | None
    origins: list[str] | None


class CreatedKey(StoredKey):
    """A new key's permissions and its secret `key`, which is shown only once."""

    key: str


class Keys(TypedDict):
    """The stored keys."""

    keys: list[StoredKey]


class Token(TypedDict):
    """A token for one person's browser."""

    token: str


class Predicted(TypedDict):
    """For each row, its score and the features whose values the model does not know."""

    version: int
    scores: list[float]
    unknown: list[list[str]]
    pruned: list[list[str]]
    outputs: NotRequired[dict[str, list[float]]]


class Explained(TypedDict):
    """For each row, its score and each feature's contribution."""

    version: int
    scores: list[float]
    baseline: float
    contributions: list[dict[str, float]]


class LookedUp(TypedDict):
    """For each bag, its pooled vector and which of its ids have a row."""

    version: int
    vectors: list[list[float]]
    found: list[list[bool]]


class EventsAccepted(TypedDict):
    """How many events were new, and what in them the model does not know."""

    accepted: int
    duplicates: int
    erased: int
    unknown_items: list[str]
    unknown_types: list[str]
    unknown_lists: list[str]


class SegmentAccepted(EventsAccepted):
    """The reply to a Segment payload. `ignored` counts the calls with no product and no sign-in."""

    ignored: int


class ChangesAccepted(TypedDict):
    """The number of changes stored, and the field names and items in them that are new."""

    accepted: int
    new_fields: list[str]
    new_items: list[str]


class ItemDetails(TypedDict):
    """An item as it is served now."""

    id: str
    hidden: bool
    unlisted: bool
    available_from: str | None
    available_until: str | None
    fields: Fields


class ShownItem(ItemDetails):
    """An item, with the version that serves it."""

    version: int


class FoundItems(TypedDict):
    """The items that match."""

    version: int
    items: list[ItemDetails]


class FoundUser(TypedDict):
    """A user, with the fields that have a value."""

    id: str
    fields: dict[str, str]


class FoundUsers(TypedDict):
    """The users that match."""

    version: int
    users: list[FoundUser]


class ItemValue(TypedDict):
    """A value of an item column, and how many items have it."""

    value: str
    items: int


class ItemValues(TypedDict):
    """The commonest values of an item column."""

    version: int
    values: list[ItemValue]


class HistoryEntry(TypedDict):
    """One event of a user."""

    item: str
    time: str | None
    type: str | None
    label: float | None


class ShownUser(FoundUser):
    """A user, with the latest events, oldest first."""

    version: int
    history: list[HistoryEntry]


class UserInModel(TypedDict):
    version: int | None
    history: list[HistoryEntry]
    fields: dict[str, str]


class UserEverywhere(TypedDict):
    id: str
    models: dict[str, UserInModel]


class FolderEntry(TypedDict):
    """A file or a folder. A folder's `bytes` is None."""

    path: str
    bytes: int | None
    modified: str


class FolderListing(TypedDict):
    """A folder's first entries by name, and whether it has more."""

    entries: list[FolderEntry]
    more: bool


class Uploaded(TypedDict):
    """A stored file."""

    path: str
    bytes: int


class TablePreview(TypedDict):
    """A table's columns and first rows."""

    name: str
    paths: list[str | dict[str, str]]
    files: int
    has_header: bool
    likeliest_log: bool
    columns: list[str]
    rows: list[list[str | None]]


class Sampled(TypedDict):
    """Previews of the log and then of each side table."""

    tables: list[TablePreview]


class ConvertedJob(TypedDict):
    """A job file, as YAML text and as the dict that `submit` takes."""

    text: str
    job: dict[str, Any]


class Drafted(ConvertedJob):
    """A drafted job file, with the reasons for what it has and what it leaves out."""

    notes: list[str]
    remarks: list[str]
    decisions: list[Report]


class Result(TypedDict):
    """A version: its data, its metrics, and how it was trained and compressed."""

    name: str
    version: int
    parent: int | None
    job: str
    created: str
    promoted: bool
    held: list[str]
    against_live: Report | None
    against_live_replayed: Report | None
    task: str
    features: dict[str, str]
    user: str | None
    item: str | None
    rows: dict[str, int]
    checks: Report | None
    metrics: dict[str, dict[str, dict[str, float | None]]]
    standard_errors: dict[str, dict[str, float]]
    against_baseline: dict[str, Report]
    segments: dict[str, dict[str, Report]]
    replay: dict[str, Report]
    lists: dict[str, Report]
    half_lives: Report | None
    calibration: Report | None
    reliability: dict[str, list[Report]]
    importance: list[Report]
    labels: dict[str, Report]
    sources: list[Report]
    split: Report
    training: Report
    tables: list[Report]
    compression: Report
    served_bytes: dict[str, int]
    search: Report | None
    plugins: list[Report]
    notes: list[str]


class CurvePoint(TypedDict):
    """One point of the training curve."""

    epoch: float
    loss: float
    metric: float | None
    refit: bool


class Progress(TypedDict):
    """How far a job has come."""

    stage: str
    epoch: int
    step: int
    steps: int
    refit: bool
    cache_hit_rate: float | None
    curve: list[CurvePoint]


class Job(TypedDict):
    """A job that trains, exports or evaluates."""

    id: str
    name: str
    kind: str
    state: JobState
    created: str
    started: str | None
    ended: str | None
    seconds: float
    promote: str | None
    progress: Progress
    error: str | None
    bad_input: bool
    field: str | None
    result: Result | None
    evaluation: Report | None
    note: str | None


class Jobs(TypedDict):
    """A page of jobs, the newest first, and how many there are on all pages."""

    jobs: list[Job]
    total: int


class Split(TypedDict):
    """A traffic split of a model's users. The keys of `shares` are version numbers, as text."""

    id: int
    shares: dict[str, float]
    since: str
    until: str | None


class _ModelState(TypedDict):
    name: str
    live: int | None
    split: Split | None
    previous: int | None
    revision: str | None
    damaged: dict[str, str]


class ModelInfo(_ModelState):
    """A model, with the result of each version."""

    versions: list[Result]


class ModelSummary(_ModelState):
    """A model, with the numbers of its versions."""

    versions: list[int]


class Models(TypedDict):
    """Every model."""

    models: list[ModelInfo]


class ModelSummaries(TypedDict):
    """A summary of every model."""

    models: list[ModelSummary]


class Traffic(TypedDict):
    """The versions that serve requests. With no split, the live one has a share of 1."""

    live: int | None
    shares: dict[str, float]
    split: Split | None
    earlier_splits: list[Split]
    notes: list[str]


class OnlineResults(TypedDict):
    """The lists that each version has served, and the events that followed them."""

    name: str
    split: Split | None
    versions: list[Report]
    comparisons: list[Report]
    value_comparisons: list[Report]
    leaders: list[Report]
    scenarios: list[Report]
    last_split: int | None
    summary: list[str]


class Schedule(TypedDict):
    """A job that runs on a cron schedule."""

    cron: str
    timezone: str
    job: dict[str, Any]
    next: str
    last_job: str | None
    last_ended: str | None
    error: str | None
    troubles: list[str]


class DriftReport(TypedDict):
    """How far the recently scored rows differ from the training rows."""

    version: int
    features: dict[str, float]
    drifted: list[str]
    score: float | None
    mean_score: float | None
    expected_mean_score: float


class Health(TypedDict):
    """The reply to a probe."""

    status: str
