"""What a version reports about itself. These names are public: none may be renamed or removed."""

from pydantic import BaseModel, ConfigDict

Metrics = dict[str, float | None]
MAIN_METRIC = {"binary": "auc", "regression": "rmse", "retrieval": "ndcg@10"}


class Report(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class RowCounts(Report):
    train: int = 0
    valid: int = 0
    test: int = 0
    filtered: int = 0
    bad: int = 0


class CurvePoint(Report):
    epoch: float
    loss: float
    """The mean training loss since the point before."""
    metric: float | None = None
    """The main metric on the validation rows, at the end of an epoch."""


class Training(Report):
    workers: int
    epochs: int
    restarts: int
    rows_per_second: float
    best_epoch: int
    seconds: float
    """Spent on training steps: start-up, validation and checkpoints aside."""
    device: str
    curve: list[CurvePoint]


class ShardReport(Report):
    rank: int
    rows: int
    columns: int
    bytes: int
    host: str | None = None


class TableReport(Report):
    name: str
    dim: int
    rows: int
    """With the fallback row, as is `kept`."""
    kept: int
    bits: int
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
    predicted_loss: float
    metric: float
    drop: float
    standard_error: float
    accepted: bool


class Compression(Report):
    method: str
    max_drop: float | None
    fp32_bytes: int
    bytes: int
    """Rows, id maps and item vectors."""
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
    name: str
    version: int = 0
    parent: int | None = None
    """The version that this one was warm-started or exported from."""
    job: str = ""
    created: str = ""
    promoted: bool = False
    """Whether its job made it live."""
    task: str
    features: dict[str, str]
    user: str | None
    item: str | None
    rows: RowCounts
    metrics: dict[str, dict[str, Metrics]]
    """By model (fp32, served, and popularity for retrieval), then by part (valid, test)."""
    training: Training
    tables: list[TableReport]
    compression: Compression
    search: Search | None = None
    notes: list[str] = []
