"""Requests and replies. These names are public: none may be renamed or removed."""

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
    Query(max_length=64, description="The change is refused unless the model still has this one."),
]
VersionQuery = Annotated[
    int | None, Query(ge=1, lt=2**31, description="The live one unless given.")
]
Weight = Annotated[StrictFloat, Field(ge=-1e6, le=1e6)]
# pydantic holds the GIL while it validates. A call into Python after each bag lets other
# threads in.
_LET_OTHERS_RUN = AfterValidator(lambda bag: bag)
Bag = Annotated[Many[Id], Field(max_length=MAX_BAG), _LET_OTHERS_RUN]
BagWeights = Annotated[Many[Weight], Field(max_length=MAX_BAG), _LET_OTHERS_RUN]


def _uncopied(rows: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Parsed JSON has only text for keys, so nothing inside a row needs checking, or copying."""
    if isinstance(rows, list) and len(rows) <= MAX_ROWS and set(map(type, rows)) <= {dict}:
        return rows
    return validate(rows)


class Body(BaseModel):
    """A request's body. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_excess_keys(cls, given: Any) -> Any:
        """pydantic builds an error for every unknown key. The first keys are enough to fail."""
        if isinstance(given, dict) and len(given) > _MAX_KEYS:
            return dict(islice(given.items(), _MAX_KEYS))
        return given


class Predict(Body):
    """Rows to score."""

    rows: Annotated[Many[Row], Field(max_length=MAX_ROWS), WrapValidator(_uncopied)]
    """Raw values by column. A feature's value may be {"vector": [...]}."""
    context: Row | None = None
    """Values for every row that has none of its own."""


class Explain(Predict):
    """Rows whose scores are to be attributed to their features."""

    rows: Annotated[Many[Row], Field(max_length=MAX_EXPLAINED)]


class Lookup(Body):
    """Bags of one feature's ids, each to be pooled into one embedding."""

    feature: StrictStr
    bags: Annotated[Many[Bag], Field(max_length=MAX_ROWS)]
    weights: Annotated[Many[BagWeights], Field(max_length=MAX_ROWS)] | None = None
    pooling: Literal["sum", "mean"] | None = None
    """The feature's own unless given."""


class Live(Body):
    """The version to make live."""

    version: Number


class Resume(Body):
    """How to continue a job. The number of workers is as before unless given."""

    workers: Annotated[StrictInt, Field(ge=1, le=4096)] | None = None


class ExportAgain(Export):
    """How to compress a stored version into a new one."""

    version: Number | None = None
    """The live one unless given."""
    promote: Promote | StrictBool = "never"


class Evaluate(Body):
    """Versions to measure on rows that they have not seen."""

    path: Text
    """A file, folder or glob in the data root, or under an allowed s3:// prefix."""
    versions: Annotated[Many[Number], Field(min_length=1, max_length=MAX_EVALUATED)] | None = None
    """The live one, any in the traffic split, and the newest, unless given."""


class Predicted(BaseModel):
    """For each row, its score and the features whose values the model does not know."""

    version: int
    scores: list[float]
    unknown: list[list[str]]
    pruned: list[list[str]]
    """Features with an id that was trained on, and whose row compression has dropped."""
    outputs: dict[str, list[float]] = {}
    """By name, the scores of each of the job's `labels`. `scores` are the first one's."""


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
    """Every model, with the numbers of its versions."""

    models: list[ModelSummary]


class DriftReport(BaseModel):
    """Population stability indexes (PSI). A figure is missing until 200 rows have been scored."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    version: int
    features: dict[str, float]
    drifted: list[str]
    """The features whose PSI is above 0.25."""
    score: float | None
    """The PSI of the scores, against those of the validation rows."""
    mean_score: float | None
    expected_mean_score: float


class Health(BaseModel):
    """The reply to a liveness or readiness probe."""

    status: str
