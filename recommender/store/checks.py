"""What a job saw in its data. These names are public: none may be renamed or removed."""

from recommender.store.report import Report


class DroppedRows(Report):
    """Rows of the log that were not used. Each counts under the first reason that applies."""

    reason: str
    rows: int


class JoinMatch(Report):
    """How the log's keys fared in one side table."""

    key: str
    rows: int
    """The rows in use that have a value for the key."""
    matched: int
    match_rate: float | None
    unmatched_key: str | None
    """One that the log has and the table lacks."""
    unused_key: str | None
    """If so, one that the table has and the log lacks."""


class DominantId(Report):
    """A user or an item that has far more rows than any other."""

    column: str
    id: str
    share: float


class RoundedId(Report):
    """One of a column's ids that are in scientific notation, and have lost their last digits."""

    column: str
    id: str


class LabelLeak(Report):
    """A feature that alone all but predicts the label."""

    feature: str
    explained: float
    """The share of the label's variance, on rows that were left out in turn."""
    label: str | None = None
    """Which of the job's `labels`."""


class FileRows(Report):
    """The rows that a job kept of its files, recorded events aside."""

    rows: int
    first_time: float | None = None
    last_time: float | None = None
    late_time: float | None = None
    """That of the tenth newest order, which a stray date does not move. All are epoch seconds."""


class DataChecks(Report):
    """What is suspicious here is also put into words in the result's `notes`."""

    files: FileRows | None = None
    dropped: list[DroppedRows] = []
    joins: list[JoinMatch] = []
    """In the order of `data.joins`."""
    dominant_ids: list[DominantId] = []
    placeholders: list[str] = []
    """The user ids in the files that were taken for no user."""
    rounded_ids: list[RoundedId] = []
    leaks: list[LabelLeak] = []
    strangers: float | None = None
    """The share of the validation users who have no earlier row. None without such users."""
