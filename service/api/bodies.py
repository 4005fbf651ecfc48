"""Request and reply bodies. Their field names are public: never rename or remove one."""

from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from recommender.config.job import Export, Promote
from recommender.config.section import Many, Text
from recommender.inference.requests import MAX_BAG
from service.jobs.formats import MAX_EVALUATED
from service.registry.versions import ModelInfo, ModelSummary

MAX_ROWS = 10_000
MAX_EXPLAINED = 500
_MAX_KEYS = 50

Id = StrictStr | StrictInt | StrictFloat | StrictBool | None
Row = dict[str, Any]
Number = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Revision = Annotated[
    str | None,
    Query(max_length=64, description="Refuse the change unless this is the model's `revision`."),
]
VersionQuery = Annotated[
    int | None, Query(ge=1, lt=2**31, description="Defaults to the live version.")
]
Weight = Annotated[StrictFloat, Field(ge=-1e6, le=1e6)]
# pydantic holds the GIL while it validates. A call into Python after each bag lets other
# threads run.
_LET_OTHERS_RUN = AfterValidator(lambda bag: bag)
Bag = Annotated[Many[Id], Field(max_length=MAX_BAG), _LET_OTHERS_RUN]
BagWeights = Annotated[Many[Weight], Field(max_length=MAX_BAG), _LET_OTHERS_RUN]


def _uncopied(rows: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Return a valid list of rows as it is, and leave anything else to pydantic.

    Keys in parsed JSON are always strings, so nothing inside a row needs checking or copying.
    """
    if isinstance(rows, list) and len(rows) <= MAX_ROWS and set(map(type, rows)) <= {dict}:
        return rows
    return validate(rows)


class Body(BaseModel):
    """A request's body. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_excess_keys(cls, given: Any) -> Any:
        """Keep only the first `_MAX_KEYS` keys of an oversized body.

        pydantic builds an error for every unknown key, and the first ones are enough to fail.
        """
        if isinstance(given, dict) and len(given) > _MAX_KEYS:
            return dict(islice(given.items(), _MAX_KEYS))
        return given


class Predict(Body):
    """Rows to score."""

    rows: Annotated[Many[Row], Field(max_length=MAX_ROWS), WrapValidator(_uncopied)]
    """Each row maps column names to raw values. A feature's value may be {"vector": [...]}."""
    context: Row | None = None
    """Values that all rows share. A row's own value takes precedence."""


class Explain(Predict):
    """Rows whose scores are to be attributed to their features."""

    rows: Annotated[Many[Row], Field(max_length=MAX_EXPLAINED)]


class Lookup(Body):
    """Bags of one feature's ids, each to be pooled into one embedding."""

    feature: StrictStr
    bags: Annotated[Many[Bag], Field(max_length=MAX_ROWS)]
    weights: Annotated[Many[BagWeights], Field(max_length=MAX_ROWS)] | None = None
    pooling: Literal["sum", "mean"] | None = None
    """Defaults to the pooling that the feature is configured with."""


class Live(Body):
    """The version to make live."""

    version: Number


class Resume(Body):
    """How to resume a job. By default it keeps its number of workers."""

    workers: Annotated[StrictInt, Field(ge=1, le=4096)] | None = None


class ExportAgain(Export):
    """How to compress a stored version into a new one."""

    version: Number | None = None
    """The version to compress. Defaults to the live version."""
    promote: Promote | StrictBool = "never"


class Evaluate(Body):
    """Versions to evaluate on data that they were not trained on."""

    path: Text
    """A file, folder or glob in the data root, or under an allowed s3:// prefix."""
    versions: Annotated[Many[Number], Field(min_length=1, max_length=MAX_EVALUATED)] | None = None
    """Defaults to the live version, any versions in the traffic split, and the newest version."""


class Predicted(BaseModel):
    """For each row, its score and the features whose values the model does not know."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    version: int
    scores: list[float]
    unknown: list[list[str]]
    pruned: list[list[str]]
    """Per row, the features whose id was seen in training but whose embedding row was pruned."""
    outputs: dict[str, list[float]] = {}
    """The scores for each of the job's `labels`, by name. `scores` holds those of the first."""


class LookedUp(BaseModel):
    """For each bag, its pooled vector and which of its ids have a row in the table."""

    version: int
    vectors: list[list[float]]
    found: list[list[bool]]


class Explained(BaseModel):
    """For each row, its score and each feature's contribution, by integrated gradients."""

    version: int
    scores: list[float]
    baseline: float
    contributions: list[dict[str, float]]


class Models(BaseModel):
    """Every model, with the result of each version."""

    models: list[ModelInfo]


class ModelSummaries(BaseModel):
    """Every model, with its version numbers."""

    models: list[ModelSummary]


class DriftReport(BaseModel):
    """Drift as population stability indexes (PSI). A value is missing until 200 rows are scored."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    version: int
    features: dict[str, float]
    drifted: list[str]
    """The features whose PSI is above 0.25."""
    score: float | None
    """The PSI of recent scores, compared with the scores of the validation rows."""
    mean_score: float | None
    expected_mean_score: float


class Health(BaseModel):
    """The reply to a liveness or readiness probe."""

    status: str
