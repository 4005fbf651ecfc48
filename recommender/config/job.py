"""The job file. Every key here is public: none may be renamed or removed."""

from __future__ import annotations

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from embeddings.tables import Optimizer, Placement, Precision, Sharding
from recommender.config.events import EventColumn, ItemTimeColumn, TimeColumn
from recommender.config.filters import Condition, Filter
from recommender.config.section import (
    NAME_PATTERN,
    Dim,
    Dropout,
    Layers,
    Many,
    Section,
    Text,
    Texts,
    TypedSection,
    as_list,
)
from recommender.data.values import parse_duration
from recommender.errors import InputError, quoted, suggest

MAX_COLUMNS = 10_000
MAX_LABELS = 16
MAX_COUNTS = 100
MAX_DERIVED_FROM = 8  # columns of a `count` or a `cross`
_DERIVED_FROM = {"count": "by", "cross": "columns"}

LabelTask = Literal["binary", "regression"]
Task = Literal[LabelTask, "retrieval"]
SplitBy = Literal["random", "time", "last"]
Promote = Literal["auto", "always", "if_better", "never"]
Finding = Literal["leak", "rounded_ids", "unique_items", "constant_label", "placeholder_users"]


def _digits_as_int(value: Any) -> Any:
    """Convert digits to an int. The YAML loader leaves scalars as text, which `Literal` rejects."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _shorthand(key: str) -> BeforeValidator:
    """Return a validator that expands a bare value to the section `{key: value}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str | int) else value)


def at_most(entries: int) -> BeforeValidator:
    """Return a validator that limits a mapping to `entries` entries.

    It runs before the entries are validated, because pydantic does not stop at a mapping's first
    bad entry.
    """

    def check(given: Any) -> Any:
        if isinstance(given, dict) and len(given) > entries:
            raise ValueError(f"should have at most {entries:,} entries")
        return given

    return BeforeValidator(check)


def _source(value: Any) -> Any:
    """Validate a mapping as a query only, or the error for a path would hide the query's error."""
    return Query.model_validate(value) if isinstance(value, dict) else value


class Query(Section):
    """Rows from a database."""

    sql: Annotated[str, StringConstraints(min_length=1, max_length=100_000, pattern=r"^[^\x00]*$")]
    connection: str
    """The connection's name. The name `shop` refers to the URL in SHARDREC_CONNECTION_SHOP."""

    @field_validator("connection")
    @classmethod
    def _name(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):  # not quoted: it may be the URL itself
            raise ValueError(
                "should be a name, such as `shop` for the URL in SHARDREC_CONNECTION_SHOP"
            )
        return name


Source = Annotated[Text | Query, BeforeValidator(_source)]
Paths = Annotated[
    Many[Source], BeforeValidator(as_list, list[Text | Query] | Text | Query), Field(min_length=1)
]
ColumnNames = Annotated[Many[Text], Field(max_length=MAX_COLUMNS)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Version = Annotated[int, Field(ge=1, lt=2**31)]
Workers = Annotated[int, Field(ge=1, le=4096)]


class Label(Condition):
    """One of several targets: a column or, for `binary`, a condition on a column."""

    task: LabelTask
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """The largest loss in this label's main metric that compression may cause."""

    @property
    def condition(self) -> Condition:
        given = self.model_dump(exclude={"task", "max_drop"}, exclude_unset=True)
        return Condition.model_validate(given)


class Format(Section):
    """The format of a file. Settings that are left out are detected."""

    separator: Annotated[str, StringConstraints(min_length=1, max_length=4)] | None = None
    encoding: Text | None = None
    decimal: Literal[".", ","] | None = None
    skip_lines: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The number of lines to skip above the header, or above the first row if there is none."""
    missing: Annotated[Many[str], BeforeValidator(as_list)] = []
    """Strings that mean a missing value, in addition to a blank."""
    sheet: Annotated[Texts, Field(max_length=1000)] = []
    """The sheets to read from a workbook. The default is the one that has the job's columns."""

    @field_validator("separator")
    @classmethod
    def _separator(cls, text: str) -> str:
        if set(text) & set('"\r\n\x00'):
            raise ValueError("cannot hold a quote or a line break")
        return {"\\t": "\t", "tab": "\t"}.get(text, text)

    @field_validator("encoding")
    @classmethod
    def _encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except LookupError:
            hint = suggest(name, ["utf-8", "utf-16", "latin-1", "windows-1252"])
            raise ValueError(f"{quoted(name)} is not a text encoding. {hint}") from None


class Join(Section):
    """A side table, which adds columns to the log's rows by an id that they contain."""

    path: Paths
    key: Text | Annotated[dict[Text, Text], Field(min_length=1, max_length=1), at_most(MAX_COLUMNS)]
    """The key column's name in both tables, or {log column: side column}."""
    columns: ColumnNames | None = None
    format: Format = Format()
    fill_down: Text | None = None
    """A column to group rows by. A blank takes the first value that is given in its group."""
    duplicates: Literal["error", "first", "last"] = "error"
    min_match: Annotated[float, Field(ge=0, le=1)] | None = None
    """The job stops if a smaller share of the rows find their key in this table.

    By default it stops if under 2% of the rows find a key and under 2% of the keys find a row.
    """
    updated: Annotated[TimeColumn, _shorthand("column")] | None = None
    """The column that says when each row last changed. The default is the time of its file."""

    @model_validator(mode="before")
    @classmethod
    def _query_as_path(cls, given: Any) -> Any:
        """Accept `sql` and `connection` in place of `path`."""
        if not isinstance(given, dict) or "path" in given or "sql" not in given:
            return given
        query = {key: value for key, value in given.items() if key in Query.model_fields}
        return {key: value for key, value in given.items() if key not in query} | {"path": query}

    @property
    def keys(self) -> tuple[str, str]:
        """The column's name in the log, and in the side table."""
        if isinstance(self.key, str):
            return self.key, self.key
        (pair,) = self.key.items()
        return pair


class Split(Section):
    """How validation and test rows are split off from the training files."""

    by: SplitBy | None = None
    """The default is `time` if the job has `time`, `last` if it has `order`, and else `random`."""
    valid: float = Field(0.1, ge=0, lt=1)
    test: float = Field(0.0, ge=0, lt=1)
    seed: Seed = 0
    column: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.valid + self.test >= 1:
            raise ValueError("valid and test leave no rows to train on")
        if self.column is not None and self.by != "time":
            raise ValueError("`by: time` and `column` go together")
        return self


class Unnest(Section):
    """For a log in which one row holds a whole shown list."""

    columns: Annotated[Texts, Field(min_length=1, max_length=100)]
    """The column that lists the items, then any columns that list a value for each item."""
    chosen: Text | None = None
    """The column that names the chosen item. The other items of its row become impressions."""
    separator: Text = "|"


class Data(Section):
    """The data sources, and which of their rows are used."""

    train: Paths | None = None
    """Required unless `events` is true."""
    events: bool = False
    """Whether the live events recorded for this model are added to the training rows."""
    valid: Paths | None = None
    test: Paths | None = None
    split: Split = Split()
    columns: ColumnNames | None = None
    """Column names for files without a header."""
    format: Format = Format()
    fill_down: Text | None = None
    """A column to group rows by, such as an order id. A blank takes its group's first value."""
    unnest: Unnest | None = None
    window: Text | None = None
    """A duration such as `90d`. Rows older than the newest row minus this are left out."""
    filter: Filter = []
    joins: Annotated[Many[Join], BeforeValidator(as_list)] = []
    max_bad_rows: int = Field(0, ge=0)
    allow: Annotated[Many[Finding], BeforeValidator(as_list), Field(max_length=100)] = []
    """Data checks whose findings are expected in this data, and so do not stop the job."""

    @field_validator("window")
    @classmethod
    def _window(cls, text: str) -> str:
        parse_duration(text)
        return text

    @model_validator(mode="after")
    def _check(self) -> Self:
        for part in ("valid", "test"):
            asked = part in self.split.model_fields_set and getattr(self.split, part)
            if asked and getattr(self, part):
                raise ValueError(f"give `{part}` files or `split.{part}`, not both")
        return self

    @property
    def shares(self) -> tuple[float, float]:
        """The shares of `train` that are split off for validation and for test."""
        valid = 0.0 if self.valid else self.split.valid
        test = 0.0 if self.test else self.split.test
        return valid, test


class Weight(Section):
    """A column that says how much each row counts in the loss."""

    column: Text
    transform: Literal["log1p"] | None = None


class TableOptions(Section):
    """Where an embedding table is kept during training."""

    sharding: Sharding = "auto"
    placement: Placement = "auto"
    cache_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a cached table that is kept on the GPU. The default is 0.2. CUDA only."""
    dtype: Precision = "fp32"


TABLE_KEYS = frozenset({"dim", *TableOptions.model_fields})
VOCABULARY_KEYS = frozenset({"min_count", "max_rows", "table"})


class FeatureOptions(TableOptions, TypedSection):
    """A feature. Its type determines which of these keys apply, and may add others."""

    type: Text = "id"
    of: Literal["user", "item", "context"] | None = None
    """What the feature describes. By default it is inferred from the data."""
    dim: Dim | None = None
    min_count: int = Field(1, ge=1)
    """Ids that occur fewer times than this in training use the fallback row."""
    max_rows: Annotated[int, Field(ge=1)] | None = None
    """The largest number of ids that get their own row. The most frequent ids are kept."""
    table: Text | None = None
    """The name of a table, or of another feature, whose embedding rows this feature shares."""


class BlendSource(TypedSection):
    """A candidate source that an installed package provides. It may have keys of its own."""

    type: Text


class Model(TypedSection):
    """The model. These keys apply to the types that have a network. A type may add others."""

    type: Text | None = None
    """The default is `auto` for retrieval and `dcn` for the other tasks."""
    dim: Dim | None = None
    """The embedding dimension. The default is 64 for retrieval and 16 for the other tasks."""
    layers: Layers | None = None
    """Widths of the hidden layers."""
    dropout: Dropout | None = None
    """The dropout rate on the pooled embedding vectors."""
    sources: Annotated[
        Many[Annotated[BlendSource, _shorthand("type")]],
        BeforeValidator(as_list),
        Field(max_length=16),
    ] = []
    """For `auto`: candidate sources from plug-ins, in addition to the built-in ones."""


class Train(Section):
    """The hardware and the optimizer. The default rates depend on the model and the data."""

    workers: Workers | None = None
    """The default is one per GPU. On CPU it is 1, or 2 in a cluster."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    epochs: int = Field(20, ge=1, le=100_000)
    """The maximum number of epochs.

    If it is left out, a log of over 2 million rows gets 20 * sqrt(2 million / rows), and the
    network of `auto` must pass a short trial before it is trained in full.
    """
    max_minutes: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """A time limit for training. The job then continues from the best checkpoint to the export."""
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    """The batch size, summed over all workers.

    The default is 2048, or 4096 for `two_tower`, and is smaller for small data.
    """
    seed: Seed = 0
    optimizer: Optimizer = "rowwise_adagrad"
    lr: Annotated[float, Field(ge=0, le=1e30)] | None = None
    dense_lr: Annotated[float, Field(ge=0, le=1e30)] | None = None
    warmup_steps: int = Field(0, ge=0)
    lr_decay: Annotated[float, Field(ge=0, le=1)] | None = None
    """The factor by which `lr` and `dense_lr` are multiplied after each epoch."""
    clip_value: Annotated[float, Field(gt=0, le=1e30)] | None = None
    l2: Annotated[float, Field(ge=0, le=1e30)] | None = None
    """The L2 penalty on embedding rows, relative to the loss summed over one epoch."""
    hard_negatives: Annotated[int, Field(ge=1)] | None = None
    checkpoint_seconds: float = Field(300, gt=0)
    warm_start: Literal["live", "auto"] | Version | None = None
    """The version to start from. `auto` is `live` if there is one, and else trains from scratch."""
    refit: bool | None = None
    """Whether the served model also trains on the validation rows.

    The default is true if the job has `time` or `order`.
    """


class Export(Section):
    """How the tables are compressed for serving."""

    bits: Annotated[Literal["auto", 32, 16, 8, 4, 2], BeforeValidator(_digits_as_int)] = "auto"
    keep: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = "auto"
    """The share of each large table's ids that keep a row."""
    columns: Literal["all", "auto"] = "all"
    """With `auto`, a large table's rare ids may be stored in fewer columns than frequent ids."""
    method: Literal["hessian", "plain"] = "hessian"
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """The largest loss in the task's main metric that the `auto` settings may cause."""
    remap: Literal["hashmap", "perfect", "approximate"] = "hashmap"
    """The map from ids to rows: FBGEMM's pruned hashmap, or a minimal perfect hash.

    `approximate` is a perfect hash under which `columns: auto` may also let rare ids share rows.
    """


class JobSpec(Section):
    """A job file."""

    name: Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
    task: Task | None = None
    """Required unless there are `labels`."""
    data: Data
    label: Annotated[Condition, _shorthand("column")] | None = None
    labels: Annotated[dict[Text, Label], at_most(MAX_LABELS)] = {}
    """In place of `task` and `label`: several targets, by name. The first is the main one."""
    weight: Annotated[Weight, _shorthand("column")] | None = None
    user: Text | None = None
    visitor: Text | None = None
    """The column of browser ids. A visitor replaces a blank user, and is merged at sign-in."""
    item: Text | None = None
    variant_of: Text | None = None
    """An item column. Items that share its value are variants of one product."""
    time: Annotated[TimeColumn, _shorthand("column")] | None = None
    order: Text | None = None
    """In place of `time`, a column of numbers that puts each user's rows in order."""
    basket: Text | None = None
    """A column such as an order id. A user's rows with the same value form one basket."""
    event: EventColumn | None = None
    event_id: Text | None = None
    """The column of event ids. Rows with the same id, user, item and type count as one event."""
    item_time: Annotated[ItemTimeColumn, _shorthand("column")] | None = None
    """The column that says when an item appeared. The default is the time of its first event."""
    value: Text | None = None
    """The column of a row's value, such as revenue. A recorded event's `value` fills it."""
    position: Text | None = None
    """The column of an item's position in the shown list. An event's `position` fills it."""
    list_column: Text | None = Field(None, alias="list")
    """The column of list ids. Rows with the same value were shown together."""
    repeats: bool = False
    """Whether users come back for the same items."""
    features: Annotated[
        dict[Text, Annotated[FeatureOptions, _shorthand("type")]], at_most(MAX_COLUMNS)
    ] = {}
    model: Model = Model()
    train: Train = Train()
    tables: TableOptions = TableOptions()
    export: Export = Export()
    catalogue: Literal["table", "all"] | None = None
    """Which items may be listed. The default is `table` if an item table is joined, else `all`."""
    promote: Promote = "auto"
    """With `auto`, the new version goes live unless a promotion check fails."""
    keep_versions: Version | None = None
    """How many of the newest versions to keep.

    Once the job has succeeded, older versions are deleted unless they are still needed.
    """
    keep_events: Text | None = None
    """A duration such as `400d`. While this job's version is live, older events are deleted."""

    @field_validator("keep_events")
    @classmethod
    def _keep_events(cls, text: str | None) -> str | None:
        if text and parse_duration(text) < 86400:  # `6m` is minutes, and may be meant as months
            raise ValueError('should be at least a day, such as "400d"')
        return text

    def stored(self) -> dict[str, Any]:
        """Return the job as JSON with only the given keys: some checks ask if a key was given."""
        return self.model_dump(mode="json", exclude_unset=True)

    def started_cold(self) -> JobSpec:
        """Return the job without `warm_start`, which would lower the default learning rates."""
        if self.train.warm_start is None:
            return self
        stored = self.stored()
        del stored["train"]["warm_start"]
        return JobSpec.model_validate(stored)

    @property
    def main_task(self) -> Task:
        """The task, or the main label's task. The job must have passed `check`."""
        return self.task or next(iter(self.labels.values())).task

    @property
    def label_conditions(self) -> dict[str, Condition]:
        """The labels by their job-file keys, the main one first. Retrieval has none."""
        if self.label:
            return {"label": self.label}
        return {f"labels.{name}": label.condition for name, label in self.labels.items()}

    @property
    def label_columns(self) -> list[str]:
        return [condition.column for condition in self.label_conditions.values()]

    def all_features(self) -> dict[str, FeatureOptions]:
        """Return the listed features, plus implicit `id` features.

        Those are the user, the item, and the columns that a count or a cross reads.
        """
        ids = {name: FeatureOptions() for name in (self.user, self.item) if name}
        features = ids | self.features
        for options in self.features.values():
            for name in as_list(options.other_keys.get(_DERIVED_FROM.get(options.type, ""), [])):
                if isinstance(name, str) and name and name not in features:
                    features[name] = FeatureOptions()
        return features

    @property
    def reads_types_as_labels(self) -> bool:
        """Whether recorded event types map to a 0/1 label: `click` to 1 and `impression` to 0."""
        is_plain = (
            self.main_task == "binary" and not next(iter(self.label_conditions.values())).is_test
        )
        return is_plain and bool(self.has_counts or self.list_column)

    @property
    def has_counts(self) -> bool:
        return any(options.type == "count" for options in self.features.values())

    @property
    def has_time_or_order(self) -> bool:
        return self.time is not None or self.order is not None

    @property
    def order_column(self) -> str | None:
        """The column that orders the rows. A split by time has one, with or without `time`."""
        if self.time:
            return self.time.column
        return self.order or self.data.split.column

    @property
    def value_column(self) -> str:
        return self.value or "value"

    @property
    def position_column(self) -> str:
        return self.position or "position"

    @property
    def keeps_positions(self) -> bool:
        """Whether the histories store each event's list position, from which a blend learns."""
        return self.task == "retrieval" and bool(self.time and (self.position or self.data.events))

    @property
    def split_by(self) -> SplitBy:
        if self.data.split.by:
            return self.data.split.by
        if self.time:
            return "time"
        return "last" if self.order else "random"

    @property
    def refits(self) -> bool:
        return self.has_time_or_order if self.train.refit is None else self.train.refit

    def check(self) -> Self:
        """Raise InputError for settings that are each valid but conflict with one another.

        The keys that depend on a `type` are checked later, by `models.registry.family_of`.
        """
        if not (self.data.train or self.data.events):
            raise InputError("is required.", "data.train")
        self._check_task()
        self._check_events()
        self._check_lists()
        features = self.all_features()
        if not features:
            raise InputError("name at least one feature, or `user` and `item`.", "features")
        roles: dict[str, str] = {}
        for key in ("user", "item", "visitor", "variant_of"):
            column = getattr(self, key)
            if column and roles.setdefault(column, key) != key:
                raise InputError(f"must be another column than `{roles[column]}`.", key)
        for column in self.label_columns:
            if column in features:
                message = "this is the label's column, so it would give the answer away."
                raise InputError(message, f"features.{column}")
        if self.promote == "if_better" and not (self.data.valid or self.data.split.valid):
            raise InputError("`if_better` needs validation rows.", "promote")
        return self

    def _check_lists(self) -> None:
        if self.main_task == "retrieval":
            for key, value in (("list", self.list_column), ("data.unnest", self.data.unnest)):
                if value:
                    raise InputError("applies only to a job with a label.", key)
            return
        for key, column in (("list", self.list_column), ("position", self.position)):
            if column in self.label_columns:
                raise InputError("must be another column than the label's.", key)
        if self.data.unnest and not self.list_column:
            raise InputError("is required with `data.unnest`, which makes this column.", "list")
        for key, label in self.label_conditions.items():
            is_made = self.data.unnest and label.column not in self.data.unnest.columns
            is_low = isinstance(label.at_least, int | float) and label.at_least > 0
            if is_made and label.is_test and not (label.among or is_low):
                message = "with `data.unnest`, needs `in`, or an `at_least` above 0."
                raise InputError(message, key)
        if self.list_column and self.list_column == self.position:
            raise InputError("must be another column than `list`.", "position")
        if self.position in self.all_features():
            message = (
                "is the job's `position`, which is ignored in serving, so it cannot be a feature. "
                "Remove the feature or `position`."
            )
            raise InputError(message, f"features.{self.position}")

    def _check_labels(self) -> None:
        for key in ("task", "label"):
            if getattr(self, key) is not None:
                raise InputError("`labels` takes its place: give one or the other.", key)
        for name, label in self.labels.items():
            if label.task == "regression" and label.is_test:
                raise InputError("a regression label is only a column's name.", f"labels.{name}")
        main_name, main = next(iter(self.labels.items()))
        if main.max_drop is not None and self.export.max_drop is not None:
            message = f"is the main label's, and `labels.{main_name}.max_drop` gives that too."
            raise InputError(message, "export.max_drop")

    def _check_task(self) -> None:
        if self.labels:
            return self._check_labels()
        if self.task is None:
            raise InputError("is required.", "task")
        required = ["label"]
        if self.task == "retrieval":
            required = ["user", "item"]
        for key in required:
            if getattr(self, key) is None:
                raise InputError(f"is required for the {self.task} task.", key)
        if self.label and "label" not in required:
            raise InputError("retrieval takes no label; choose rows with `data.filter`.", "label")
        if self.task == "regression" and self.label and self.label.is_test:
            raise InputError("a regression label is only a column's name.", "label")

    def _check_events(self) -> None:
        if self.time and self.order:
            raise InputError("give `time` or `order`, not both.", "order")
        for key, setting in (("data.window", self.data.window), ("item_time", self.item_time)):
            if setting and not self.time:
                raise InputError("needs the job's `time`.", key)
        if self.item_time and self.time and self.item_time.column == self.time.column:
            raise InputError("must be another column than `time`.", "item_time")
        if self.split_by == "time" and not self.order_column:
            raise InputError("`by: time` needs `column`, or the job's `time`.", "data.split")
        if self.data.split.column not in (None, self.order_column):
            raise InputError("differs from the job's `time` or `order`.", "data.split.column")
        if self.split_by == "last" and not self.has_time_or_order:
            raise InputError("`by: last` needs the job's `time` or `order`.", "data.split")
        if self.event and self.task != "retrieval":
            raise InputError("applies only to retrieval. Use `label` and `weight`.", "event")
        about_users = {
            "order": self.order,
            "basket": self.basket,
            "repeats": self.repeats,
            "item_time": self.item_time,
            "visitor": self.visitor,
            "variant_of": self.variant_of,
            "data.events": self.data.events,
            "data.split": self.split_by == "last",
        }
        for name, options in self.features.items():
            about_users[f"features.{name}.of"] = options.of in ("user", "item")
        for key, is_given in about_users.items():
            if is_given and not (self.user and self.item):
                raise InputError("needs `user` and `item`.", key)
