"""What a version reports about itself. These names are public: none may be renamed or removed."""

from recommender.log.half_lives import HalfLives
from recommender.plugins import Plugin
from recommender.store.checks import DataChecks
from recommender.store.comparison import PairedTest
from recommender.store.report import Report

Metrics = dict[str, float | None]
MAIN_METRIC = {"binary": "auc", "regression": "rmse", "retrieval": "ndcg@10"}
METRIC_CUTOFF = 10  # the k of the retrieval metrics
SHORT_HISTORY = 5  # events, at most


class RowCounts(Report):
    """The log's rows, by what became of them."""

    train: int = 0
    valid: int = 0
    test: int = 0
    filtered: int = 0
    bad: int = 0


class SplitReport(Report):
    """How the validation rows were chosen, and whether the served model has learnt from them."""

    by: str | None = None
    """random, time, last or files. None in a version of format 1."""
    refit: bool = False
    """If so, the validation metrics are those of the model before it learnt from those rows."""
    valid_from: float | None = None
    valid_until: float | None = None
    """With `time`: those of the first and the last validation row, in seconds since 1970."""


class Segment(Report):
    """The served model's main metric for some of the users."""

    users: int
    metric: float
    standard_error: float


class SourceReport(Report):
    """One source of a blend's candidates. `metrics` has how it does alone."""

    name: str
    used: bool
    gain: float | None = None
    """What the blend loses in the main validation metric without it. None if not measured."""
    standard_error: float | None = None


class ReplayReport(Report):
    """Lists asked for just before held-out events, with all earlier ones sent as live events."""

    users: int
    metrics: dict[str, Metrics]
    """Of `served`, and of the simple rules that saw the same events."""
    standard_errors: dict[str, float]
    against_baseline: PairedTest


class ListsReport(Report):
    """The order of the rows within each shown list, by the main label."""

    lists: int
    """How many have labels that differ. The others cannot be judged."""
    metrics: dict[str, Metrics]
    """`mrr`, `ndcg` and `auc`, for `served` and for `shown`, the order that the log has."""
    standard_errors: dict[str, float]
    against_shown: PairedTest
    """These two are of the MRR."""


class ReliabilityBin(Report):
    """Rows that were given about the same probability."""

    rows: int
    predicted: float
    """Their mean probability."""
    observed: float
    """The share of them that are positive."""


class FeatureImportance(Report):
    """What the main metric loses when one input is shuffled among the validation rows."""

    feature: str
    drop: float
    standard_error: float


class CalibrationReport(Report):
    """What the validation rows chose."""

    linear_share: float
    """Of the output. The network has the rest."""
    slope: float
    shift: float
    """For a binary label, the served logit is `slope` times that output, plus `shift`."""
    live: "CalibrationReport | None" = None
    """What holds instead for a row whose history is up to date, as with live events."""


class LabelReport(Report):
    """One of a job's `labels`. Its fields mean what they do in `Result`."""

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
    """The mean training loss since the point before."""
    metric: float | None = None
    """The network's main metric on the validation rows, at the end of an epoch."""
    refit: bool = False
    """Whether it belongs to the pass that also learns from the validation rows."""

    def describe(self) -> str:
        """Return the line that the job's log and the command line show for a whole epoch."""
        line = "Refit" if self.refit else f"Epoch {self.epoch:.0f}"
        line += f": loss {self.loss:.4f}"
        return line if self.metric is None else f"{line}, validation {self.metric:.4f}"


class Training(Report):
    """How the model was trained. One that is fitted in closed form has no epochs."""

    workers: int
    epochs: int
    """A refit is not counted."""
    restarts: int
    rows_per_second: float
    best_epoch: int
    seconds: float
    """Spent on training steps: start-up, validation and checkpoints aside."""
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
    """A table's first rows are whole, at 8 bits. Its others have the table's `bits`."""

    whole_rows: int
    columns: int
    """Of the others."""
    shared: bool = False
    """Whether the others share 255 rows."""


class TableReport(Report):
    """One embedding table, as it was trained and as it is served."""

    name: str
    dim: int
    rows: int
    """With the fallback row, as is `kept`."""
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
    """A setting that `auto` ran on the validation rows."""

    bytes: int
    bits: dict[str, int]
    kept: dict[str, int]
    columns: dict[str, int] = {}
    """Of the narrowed tables."""
    predicted_loss: float
    metric: float
    drop: float
    standard_error: float
    accepted: bool
    drops: dict[str, float] = {}
    """For each of a job's `labels`."""


class Compression(Report):
    """The size of what is served, and the settings that were tried for it."""

    method: str
    max_drop: float | None
    max_drops: dict[str, float] = {}
    """For each of a job's `labels`."""
    fp32_bytes: int
    bytes: int
    """Rows, id maps and item vectors."""
    remap: str = "hashmap"
    perfect_saves: int | None = None
    """The bytes that `remap: perfect` would save, if that is a quarter of them and over 50 kB."""
    trials: list[Trial]


class Search(Report):
    """How a retrieval model finds its top items."""

    items: int
    bits: int
    bytes: int
    index: str
    """exact or faiss"""
    recall: float
    """Of the top ten, against exact search."""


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
    """Against the version that was live, if there were enough rows that neither had learnt."""
    against_live_replayed: PairedTest | None = None
    """The same, with those rows sent to both as live events."""
    task: str
    features: dict[str, str]
    user: str | None
    item: str | None
    rows: RowCounts
    checks: DataChecks | None = None
    """None in a version that was trained before jobs checked their data."""
    metrics: dict[str, dict[str, Metrics]]
    """By model, then by part. Beside served: fp32, the model's own parts, and the baselines."""
    standard_errors: dict[str, dict[str, float]] = {}
    """Of the main metric, with the keys of `metrics`."""
    against_baseline: dict[str, PairedTest] = {}
    """By part, the served model against the best simple rule."""
    segments: dict[str, dict[str, Segment]] = {}
    """By name (short_history, strangers, new_items), then by part."""
    replay: dict[str, ReplayReport] = {}
    """By part, for a retrieval job that is split by time. `metrics` are without live events."""
    lists: dict[str, ListsReport] = {}
    """By part, for a job with `list`."""
    half_lives: HalfLives | None = None
    """For a retrieval job that has `time`."""
    calibration: CalibrationReport | None = None
    reliability: dict[str, list[ReliabilityBin]] = {}
    """By part, for a binary label: the served model's curve."""
    importance: list[FeatureImportance] = []
    """For a model with a label, the most important first."""
    labels: dict[str, LabelReport] = {}
    """For each of a job's `labels`. The fields above are then the first one's."""
    sources: list[SourceReport] = []
    split: SplitReport = SplitReport()
    training: Training
    tables: list[TableReport]
    compression: Compression
    served_bytes: dict[str, int] = {}
    """All that serving reads: by component, and `histories` and `other`. Empty before format 7."""
    search: Search | None = None
    plugins: list[Plugin] = []
    """What other packages must provide for the version to be served."""
    notes: list[str] = []

    @property
    def main_metric(self) -> str:
        return MAIN_METRIC[self.task]

    @property
    def size(self) -> int:
        """The bytes that serving reads. Of an older version only the tables' are known."""
        return sum(self.served_bytes.values()) or self.compression.bytes

    def main_value(self, model: str, part: str) -> float | None:
        return self.metrics[model].get(part, {}).get(self.main_metric)
