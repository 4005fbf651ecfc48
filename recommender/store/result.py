"""What a version reports about itself. These names are public: none may be renamed or removed."""

from recommender.log.half_lives import HalfLives
from recommender.plugins import Plugin
from recommender.store.checks import DataChecks
from recommender.store.comparison import PairedTest
from recommender.store.report import Report

Metrics = dict[str, float | None]
MAIN_METRIC = {"binary": "auc", "regression": "rmse", "retrieval": "ndcg@10"}
METRIC_CUTOFF = 10  # the k of the retrieval metrics
SHORT_HISTORY = 5  # the most events that a user in the `short_history` segment has


class RowCounts(Report):
    """The number of rows in the log, by how they were used."""

    train: int = 0
    valid: int = 0
    test: int = 0
    filtered: int = 0
    bad: int = 0


class SplitReport(Report):
    """How the validation rows were chosen, and whether the served model was trained on them."""

    by: str | None = None
    """random, time, last or files. None in a version of format 1."""
    refit: bool = False
    """Whether the served model was also trained on the validation rows.

    If so, the validation metrics are those of the model before that refit.
    """
    valid_from: float | None = None
    valid_until: float | None = None
    """The time of the last validation row, in seconds since 1970. `valid_from` is the first's.

    Both need a job with `time`.
    """


class Segment(Report):
    """The served model's main metric for one group of users."""

    users: int
    metric: float
    standard_error: float


class SourceReport(Report):
    """One source of a blend's candidates. The result's `metrics` show how it performs alone."""

    name: str
    used: bool
    gain: float | None = None
    """How much the main validation metric drops without this source. None if not measured."""
    standard_error: float | None = None


class ReplayReport(Report):
    """A replay: lists requested just before held-out events, with earlier ones sent as live."""

    users: int
    metrics: dict[str, Metrics]
    """The metrics of `served`, and of the baselines given the same events."""
    standard_errors: dict[str, float]
    against_baseline: PairedTest


class ListsReport(Report):
    """How well the rows within each shown list are ranked, judged by the main label."""

    lists: int
    """The number of lists whose rows differ in their label. Other lists cannot be judged."""
    metrics: dict[str, Metrics]
    """`mrr`, `ndcg` and `auc`, for `served` and for `shown`, the order that the log has."""
    standard_errors: dict[str, float]
    against_shown: PairedTest
    """`served` compared with `shown`. This and `standard_errors` refer to the MRR."""


class ReliabilityBin(Report):
    """Rows that were given about the same probability."""

    rows: int
    predicted: float
    """The mean predicted probability of these rows."""
    observed: float
    """The share of these rows that are positive."""


class FeatureImportance(Report):
    """How much the main metric worsens when one input is shuffled among the validation rows."""

    feature: str
    drop: float
    standard_error: float


class CalibrationReport(Report):
    """The calibration that was fitted on the validation rows."""

    linear_share: float
    """The linear part's share of the output. The network has the rest."""
    slope: float
    shift: float
    """For a binary label, the served logit is `slope` * output + `shift`."""
    live: "CalibrationReport | None" = None
    """The calibration used instead for a row whose history is up to date, as with live events."""


class LabelReport(Report):
    """The report for one of a job's `labels`. Its fields mean the same as in `Result`."""

    task: str
    metrics: dict[str, dict[str, Metrics]]
    standard_errors: dict[str, dict[str, float]]
    against_baseline: dict[str, PairedTest] = {}
    calibration: CalibrationReport
    reliability: dict[str, list[ReliabilityBin]]
    importance: list[FeatureImportance]


class CurvePoint(Report):
    """One point of the training curve."""

    epoch: float
    loss: float
    """The mean training loss since the previous point."""
    metric: float | None = None
    """The network's main metric on the validation rows, at the end of an epoch."""
    refit: bool = False
    """Whether this point belongs to the refit, which also trains on the validation rows."""

    def describe(self) -> str:
        """Return the line that the job's log and the command line show for a whole epoch."""
        line = "Refit" if self.refit else f"Epoch {self.epoch:.0f}"
        line += f": loss {self.loss:.4f}"
        return line if self.metric is None else f"{line}, validation {self.metric:.4f}"


class Training(Report):
    """How the model was trained. One that is fitted in closed form has no epochs."""

    workers: int
    epochs: int
    """The number of epochs, not counting a refit."""
    restarts: int
    rows_per_second: float
    best_epoch: int
    seconds: float
    """The time spent on training steps, without start-up, validation and checkpoints."""
    device: str
    executor: str = "ray"
    """`process` for the job's own process, or `ray` for Ray workers."""
    curve: list[CurvePoint]


class ShardReport(Report):
    """One worker's part of a table."""

    rank: int
    rows: int
    columns: int
    bytes: int
    host: str | None = None


class Narrowed(Report):
    """How a table was narrowed.

    Its first `whole_rows` rows keep all columns, at 8 bits. The rest have the table's `bits`.
    """

    whole_rows: int
    columns: int
    """The number of columns that the remaining rows keep."""
    shared: bool = False
    """Whether the remaining rows share 255 stored rows."""


class TableReport(Report):
    """One embedding table, as it was trained and as it is served."""

    name: str
    dim: int
    rows: int
    """The number of trained rows. This and `kept` include the fallback row."""
    kept: int
    bits: int
    narrowed: Narrowed | None = None
    sharding: str
    kernel: str
    placement: str
    fp32_bytes: int
    bytes: int
    remap_bytes: int
    shards: list[ShardReport]


class Trial(Report):
    """A compression setting that `auto` evaluated on the validation rows."""

    bytes: int
    bits: dict[str, int]
    kept: dict[str, int]
    columns: dict[str, int] = {}
    """The number of columns kept in each narrowed table."""
    predicted_loss: float
    metric: float
    drop: float
    standard_error: float
    accepted: bool
    drops: dict[str, float] = {}
    """The `drop` for each of a job's `labels`."""


class Compression(Report):
    """The size of what is served, and the settings that were tried for it."""

    method: str
    max_drop: float | None
    max_drops: dict[str, float] = {}
    """The `max_drop` for each of a job's `labels`."""
    fp32_bytes: int
    bytes: int
    """The compressed size of the table rows, id maps and item vectors."""
    remap: str = "hashmap"
    perfect_saves: int | None = None
    """The bytes that `remap: perfect` would save, if over both a quarter of `bytes` and 50 kB."""
    trials: list[Trial]


class Search(Report):
    """How a retrieval model finds its top items."""

    items: int
    bits: int
    bytes: int
    index: str
    """exact or faiss"""
    recall: float
    """The recall of the top ten items, compared with exact search."""


class Result(Report):
    """A version: its data, its metrics, and how it was trained and compressed."""

    name: str
    version: int = 0
    parent: int | None = None
    """The version that this one was warm-started or exported from."""
    job: str = ""
    created: str = ""
    promoted: bool = False
    """Whether its job made it live."""
    held: list[str] = []
    """Why its job did not make it live. Empty with `promote: never`."""
    against_live: PairedTest | None = None
    """The comparison with the version that was live, if enough rows were new to both."""
    against_live_replayed: PairedTest | None = None
    """Like `against_live`, but with those rows sent to both versions as live events."""
    task: str
    features: dict[str, str]
    user: str | None
    item: str | None
    rows: RowCounts
    checks: DataChecks | None = None
    """None in a version that was trained before jobs checked their data."""
    metrics: dict[str, dict[str, Metrics]]
    """Metrics by model, then by split part.

    Besides `served`, the models are `fp32`, the model's own components, and the baselines.
    """
    standard_errors: dict[str, dict[str, float]] = {}
    """The standard errors of the main metric, with the same keys as `metrics`."""
    against_baseline: dict[str, PairedTest] = {}
    """For each split part, the served model compared with the best baseline."""
    segments: dict[str, dict[str, Segment]] = {}
    """The main metric by segment, then by split part.

    The segments are `short_history`, `strangers` (cold-start users) and `new_items`.
    """
    replay: dict[str, ReplayReport] = {}
    """The replay of each split part, for a retrieval job that is split by time.

    The top-level `metrics` are measured without live events.
    """
    lists: dict[str, ListsReport] = {}
    """The ranking within shown lists for each split part, for a job with `list`."""
    half_lives: HalfLives | None = None
    """The half-lives that were chosen, for a retrieval job that has `time`."""
    calibration: CalibrationReport | None = None
    reliability: dict[str, list[ReliabilityBin]] = {}
    """The served model's reliability curve for each split part, for a binary label."""
    importance: list[FeatureImportance] = []
    """Permutation importances, largest first, for a model with a label."""
    labels: dict[str, LabelReport] = {}
    """A report for each of a job's `labels`. The top-level fields describe the first label."""
    sources: list[SourceReport] = []
    split: SplitReport = SplitReport()
    training: Training
    tables: list[TableReport]
    compression: Compression
    served_bytes: dict[str, int] = {}
    """The bytes that serving reads, by component plus `histories` and `other`.

    It is empty for a version stored before format 7.
    """
    search: Search | None = None
    plugins: list[Plugin] = []
    """The plug-ins that must be installed to serve this version."""
    notes: list[str] = []

    @property
    def main_metric(self) -> str:
        return MAIN_METRIC[self.task]

    @property
    def size(self) -> int:
        """The bytes that serving reads. Before format 7, only the tables' size is known."""
        return sum(self.served_bytes.values()) or self.compression.bytes

    def main_value(self, model: str, part: str) -> float | None:
        return self.metrics[model].get(part, {}).get(self.main_metric)
