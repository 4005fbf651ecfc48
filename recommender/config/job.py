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
    """The YAML loader leaves scalars as text, which a literal number would not match."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _shorthand(key: str) -> BeforeValidator:
    """Lets a bare value stand for a section that has only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str | int) else value)


def at_most(entries: int) -> BeforeValidator:
    """For a mapping. It comes ahead of validation, which there goes on past the first error."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and len(given) > entries:
            raise ValueError(f"should have at most {entries:,} entries")
        return given

    return BeforeValidator(check)


def _source(value: Any) -> Any:
    """A mapping is checked as a query alone, or its error would be hidden behind that of a path."""
    return Query.model_validate(value) if isinstance(value, dict) else value


class Query(Section):
    """Rows from a database."""

    sql: Annotated[str, StringConstraints(min_length=1, max_length=100_000, pattern=r"^[^\x00]*$")]
    connection: str
    """A name. The connection `shop` is the URL in the variable SHARDREC_CONNECTION_SHOP."""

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
    """One of several targets: a column, or for `binary` a test of one."""

    task: LabelTask
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """What compression may cost, in this label's main metric."""

    @property
    def condition(self) -> Condition:
        given = self.model_dump(exclude={"task", "max_drop"}, exclude_unset=True)
        return Condition.model_validate(given)


class Format(Section):
    """How a file is written. What is left out is detected."""

    separator: Annotated[str, StringConstraints(min_length=1, max_length=4)] | None = None
    encoding: Text | None = None
    decimal: Literal[".", ","] | None = None
    skip_lines: Annotated[int, Field(ge=0, le=1000)] | None = None
    """Lines above the header, or above the first row when there is no header."""
    missing: Annotated[Many[str], BeforeValidator(as_list)] = []
    """Texts that stand for a missing value, beside a blank."""
    sheet: Annotated[Texts, Field(max_length=1000)] = []
    """Of a workbook. Unless given, the one that has the job's columns."""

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
    """A side table: columns about an id that the log's rows name."""

    path: Paths
    key: Text | Annotated[dict[Text, Text], Field(min_length=1, max_length=1), at_most(MAX_COLUMNS)]
    """The column that both share, or {log column: side column}."""
    columns: ColumnNames | None = None
    format: Format = Format()
    fill_down: Text | None = None
    """Blanks take the first value among the rows that share this column."""
    duplicates: Literal["error", "first", "last"] = "error"
    min_match: Annotated[float, Field(ge=0, le=1)] | None = None
    """The job stops if a smaller share of the rows find their key. Unless given: next to none."""
    updated: Annotated[TimeColumn, _shorthand("column")] | None = None
    """When each row was last changed. Unless given, every row is as old as its file."""

    @model_validator(mode="before")
    @classmethod
    def _query_as_path(cls, given: Any) -> Any:
        """`sql` and `connection` may stand in place of `path`."""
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
    """How validation and test rows are cut from the training files."""

    by: SplitBy | None = None
    """Unless given: time with `time`, last with `order`, and random otherwise."""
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
    """The list of items, and then any lists that have a value for each of those items."""
    chosen: Text | None = None
    """The column that names the chosen item. The other items of its row become impressions."""
    separator: Text = "|"


class Data(Section):
    """The files, and which of their rows count."""

    train: Paths | None = None
    """Required unless `events` is true."""
    events: bool = False
    """Whether the events that have been recorded for this model are training rows too."""
    valid: Paths | None = None
    test: Paths | None = None
    split: Split = Split()
    columns: ColumnNames | None = None
    """Names for files without a header."""
    format: Format = Format()
    fill_down: Text | None = None
    """Blanks take the first value among the rows that share this column, such as an order's."""
    unnest: Unnest | None = None
    window: Text | None = None
    """A length such as `90d`. Rows that are so much older than the newest are left out."""
    filter: Filter = []
    joins: Annotated[Many[Join], BeforeValidator(as_list)] = []
    max_bad_rows: int = Field(0, ge=0)
    allow: Annotated[Many[Finding], BeforeValidator(as_list), Field(max_length=100)] = []
    """Findings that usually mean a broken export, and that are right for this data."""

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
        """How much of `train` is cut off for validation and for test."""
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
    """The share of a cached table that is kept on the GPU: 0.2 unless given. CUDA only."""
    dtype: Precision = "fp32"


TABLE_KEYS = frozenset({"dim", *TableOptions.model_fields})
VOCABULARY_KEYS = frozenset({"min_count", "max_rows", "table"})


class FeatureOptions(TableOptions, TypedSection):
    """A feature. Its type says which of these keys apply, and may have more."""

    type: Text = "id"
    of: Literal["user", "item", "context"] | None = None
    """What it describes. Inferred unless given."""
    dim: Dim | None = None
    min_count: int = Field(1, ge=1)
    """Ids seen less often in training read the fallback row."""
    max_rows: Annotated[int, Field(ge=1)] | None = None
    """Only this many of the most frequent ids get rows."""
    table: Text | None = None
    """Features that name the same table, or one another, share its rows."""


class BlendSource(TypedSection):
    """A candidate source that an installed package provides. It may have keys of its own."""

    type: Text


class Model(TypedSection):
    """The model. These keys are for the types that have a network, and a type may have more."""

    type: Text | None = None
    """dcn unless given; auto for retrieval."""
    dim: Dim | None = None
    """16 unless given; 64 for retrieval."""
    layers: Layers | None = None
    """Widths of the hidden layers."""
    dropout: Dropout | None = None
    """On the pooled vectors."""
    sources: Annotated[
        Many[Annotated[BlendSource, _shorthand("type")]],
        BeforeValidator(as_list),
        Field(max_length=16),
    ] = []
    """For `auto`: more sources of candidates, beside its own."""


class Train(Section):
    """The hardware and the optimizer. Rates that are left out follow the model and the data."""

    workers: Workers | None = None
    """Unless given: one for each GPU, and on CPU one, or in a cluster two."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    epochs: int = Field(20, ge=1, le=100_000)
    """At most. Unless it is given, a long log gets fewer, and a blend's network has a trial."""
    max_minutes: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """After so long, training stops at its best checkpoint, and the job goes on to its end."""
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    """Over all workers. 2048 unless given, and less for small data."""
    seed: Seed = 0
    optimizer: Optimizer = "rowwise_adagrad"
    lr: Annotated[float, Field(ge=0, le=1e30)] | None = None
    dense_lr: Annotated[float, Field(ge=0, le=1e30)] | None = None
    warmup_steps: int = Field(0, ge=0)
    lr_decay: Annotated[float, Field(ge=0, le=1)] | None = None
    """Both rates are multiplied by this after each epoch."""
    clip_value: Annotated[float, Field(gt=0, le=1e30)] | None = None
    l2: Annotated[float, Field(ge=0, le=1e30)] | None = None
    """How hard rows are pulled to zero, against the loss summed over an epoch."""
    hard_negatives: Annotated[int, Field(ge=1)] | None = None
    checkpoint_seconds: float = Field(300, gt=0)
    warm_start: Literal["live", "auto"] | Version | None = None
    """`auto` is `live` when there is a live version, and a cold start otherwise."""
    refit: bool | None = None
    """Whether the served model learns from the validation rows too. On with `time` or `order`."""


class Export(Section):
    """How the tables are compressed for serving."""

    bits: Annotated[Literal["auto", 32, 16, 8, 4, 2], BeforeValidator(_digits_as_int)] = "auto"
    keep: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = "auto"
    """The share of each large table's ids that keep a row."""
    columns: Literal["all", "auto"] = "all"
    """With `auto`, a large table's rare ids may be stored in fewer columns than the others."""
    method: Literal["hessian", "plain"] = "hessian"
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """What `auto` may cost, in the task's main metric."""
    remap: Literal["hashmap", "perfect", "approximate"] = "hashmap"
    """What takes an id to its row: FBGEMM's pruned hashmap, or a minimal perfect hash.

    `approximate` is the latter, under which `columns: auto` may also let rare ids share rows.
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
    """A browser's id. It stands in for a blank user, and joins the account that signs in."""
    item: Text | None = None
    variant_of: Text | None = None
    """A column about the item. Items that share its value are variants of one product."""
    time: Annotated[TimeColumn, _shorthand("column")] | None = None
    order: Text | None = None
    """In place of `time`, a column of numbers that puts each user's rows in order."""
    basket: Text | None = None
    """Rows of a user that have one value here belong together, as an order's lines do."""
    event: EventColumn | None = None
    event_id: Text | None = None
    """Rows that have one id here, and one user, item and type, are one event."""
    item_time: Annotated[ItemTimeColumn, _shorthand("column")] | None = None
    """When an item appeared. Unless given, at its first event."""
    value: Text | None = None
    """The column of what a row is worth. A recorded event's `value` fills it."""
    position: Text | None = None
    """The column of an item's place in the list that was shown, likewise."""
    list_column: Text | None = Field(None, alias="list")
    """Rows that have one value here were shown together."""
    repeats: bool = False
    """Whether people come back for the same items."""
    features: Annotated[
        dict[Text, Annotated[FeatureOptions, _shorthand("type")]], at_most(MAX_COLUMNS)
    ] = {}
    model: Model = Model()
    train: Train = Train()
    tables: TableOptions = TableOptions()
    export: Export = Export()
    catalogue: Literal["table", "all"] | None = None
    """Which items may be listed. Unless given: `table` if an item table is joined, else `all`."""
    promote: Promote = "auto"
    """With `auto`, the new version goes live unless a check holds it."""
    keep_versions: Version | None = None
    """Once the job has succeeded, older versions are deleted unless they are needed."""
    keep_events: Text | None = None
    """A length such as `400d`. While this job's version is live, older events leave the log."""

    @field_validator("keep_events")
    @classmethod
    def _keep_events(cls, text: str | None) -> str | None:
        if text and parse_duration(text) < 86400:  # `6m` is minutes, and may be meant as months
            raise ValueError('should be at least a day, such as "400d"')
        return text

    def stored(self) -> dict[str, Any]:
        """As JSON, with only what was given: some checks ask whether a key was."""
        return self.model_dump(mode="json", exclude_unset=True)

    def started_cold(self) -> JobSpec:
        """Without its `warm_start`, which lowers the default rates."""
        if self.train.warm_start is None:
            return self
        stored = self.stored()
        del stored["train"]["warm_start"]
        return JobSpec.model_validate(stored)

    @property
    def main_task(self) -> Task:
        """Of a job that has passed `check`."""
        return self.task or next(iter(self.labels.values())).task

    @property
    def label_conditions(self) -> dict[str, Condition]:
        """By the key that gives each, the main one first. Retrieval has none."""
        if self.label:
            return {"label": self.label}
        return {f"labels.{name}": label.condition for name, label in self.labels.items()}

    @property
    def label_columns(self) -> list[str]:
        return [condition.column for condition in self.label_conditions.values()]

    def all_features(self) -> dict[str, FeatureOptions]:
        """Return the listed ones, and as ids the user, the item and what a count or cross reads."""
        ids = {name: FeatureOptions() for name in (self.user, self.item) if name}
        features = ids | self.features
        for options in self.features.values():
            for name in as_list(options.other_keys.get(_DERIVED_FROM.get(options.type, ""), [])):
                if isinstance(name, str) and name and name not in features:
                    features[name] = FeatureOptions()
        return features

    @property
    def reads_types_as_labels(self) -> bool:
        """Whether, for a label of 0 and 1, a recorded `click` is a 1 and an `impression` a 0."""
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
        """Whether the histories have each event's position, from which a blend learns."""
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
        """Refuse settings that are valid apart but not together.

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
                "is the job's `position`, which serving holds neutral. Leave out one of the two."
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
            raise InputError("retrieval takes none; choose rows with `data.filter`.", "label")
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
