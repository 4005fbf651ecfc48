"""The results of a job's data checks. These names are public: none may be renamed or removed."""

from recommender.store.report import Report


class DroppedRows(Report):
    """Rows of the log that were not used. Each counts under the first reason that applies."""

    reason: str
    rows: int


class JoinMatch(Report):
    """How many of the log's rows found their key in one side table."""

    key: str
    rows: int
    """The number of used rows that have a value for the key."""
    matched: int
    match_rate: float | None
    unmatched_key: str | None
    """An example of a key that the log has and the table lacks."""
    unused_key: str | None
    """An example of a key that the table has and the log lacks. Set only with `unmatched_key`."""


class DominantId(Report):
    """A user or an item that has far more rows than any other."""

    column: str
    id: str
    share: float


class RoundedId(Report):
    """An example of a column's ids that are in scientific notation, and so have lost digits."""

    column: str
    id: str


class LabelLeak(Report):
    """A feature that predicts the label almost perfectly by itself."""

    feature: str
    explained: float
    """The share of the label's variance that the feature explains, measured leave-one-out."""
    label: str | None = None
    """The name of the label, for a job with `labels`."""


class FileRows(Report):
    """The rows that a job kept from its files, not counting recorded events."""

    rows: int
    first_time: float | None = None
    last_time: float | None = None
    late_time: float | None = None
    """The time of the tenth newest order, which a stray date cannot move.

    An order is the rows with one user and one time. All times here are in epoch seconds.
    """


class DataChecks(Report):
    """A job's data checks. Anything suspicious is also described in the result's `notes`."""

    files: FileRows | None = None
    dropped: list[DroppedRows] = []
    joins: list[JoinMatch] = []
    """One entry per join, in the order of `data.joins`."""
    dominant_ids: list[DominantId] = []
    placeholders: list[str] = []
    """The user ids in the files that were treated as meaning no user."""
    rounded_ids: list[RoundedId] = []
    leaks: list[LabelLeak] = []
    strangers: float | None = None
    """The share of validation users who are cold-start. None without validation users.

    A cold-start user is one who has no earlier row.
    """
