"""Requests and replies. These names are public: none may be renamed or removed."""

from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    model_validator,
)

from recommender.config.job import Export, Filter, Promote
from recommender.config.section import Many
from recommender.inference.requests import MAX_BAG
from service.registry.versions import ModelInfo, ModelSummary

MAX_ROWS, MAX_EXPLAINED, MAX_K, MAX_IDS = 10_000, 500, 1000, 200_000
_MOST_KEYS = 50

Id = StrictStr | StrictInt | StrictFloat | StrictBool | None
Ids = Annotated[Many[Id], Field(max_length=MAX_IDS)]
Row = dict[str, Any]
Number = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Weight = Annotated[StrictFloat, Field(ge=-1e6, le=1e6)]
# pydantic holds the interpreter while it validates. A call into Python after each bag lets
# other threads in.
_LET_OTHERS_RUN = AfterValidator(lambda bag: bag)
Bag = Annotated[Many[Id], Field(max_length=MAX_BAG), _LET_OTHERS_RUN]
BagWeights = Annotated[Many[Weight], Field(max_length=MAX_BAG), _LET_OTHERS_RUN]


def _few_values(given: Any) -> Any:
    """A job's filter may list any number of values. A request's is held to the limit on ids."""
    conditions = given if isinstance(given, list) else [given]
    lists = [
        own.get(key) for own in conditions if isinstance(own, dict) for key in ("in", "not_in")
    ]
    if sum(len(values) for values in lists if isinstance(values, list)) > MAX_IDS:
        raise ValueError(f"should list at most {MAX_IDS:,} values in all")
    return given


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, given: Any) -> Any:
        """Among so many keys one is unknown, which is error enough. Each would build its own."""
        if isinstance(given, dict) and len(given) > _MOST_KEYS:
            return dict(islice(given.items(), _MOST_KEYS))
        return given


class Predict(Body):
    rows: Annotated[Many[Row], Field(max_length=MAX_ROWS)]
    """Raw values by column. A feature's value may be {"vector": [...]}."""
    context: Row | None = None
    """Values for every row that has none of its own."""


class Explain(Predict):
    rows: Annotated[Many[Row], Field(max_length=MAX_EXPLAINED)]


class Lookup(Body):
    feature: StrictStr
    bags: Annotated[Many[Bag], Field(max_length=MAX_ROWS)]
    weights: Annotated[Many[BagWeights], Field(max_length=MAX_ROWS)] | None = None
    pooling: Literal["sum", "mean"] | None = None
    """The feature's own unless given."""


class Selection(Body):
    k: Annotated[StrictInt, Field(ge=1, le=MAX_K)] = 10
    exclude: Ids | None = None
    candidates: Ids | None = None
    filter: Annotated[Filter | None, BeforeValidator(_few_values)] = None
    fields: Annotated[Many[StrictStr], Field(max_length=100)] | None = None


class Recommend(Selection):
    user: Id = None
    history: Annotated[Many[Id], Field(max_length=MAX_BAG)] | None = None
    """Items, added to those stored for the user."""
    context: Row | None = None
    exclude_seen: StrictBool = True
    rerank: StrictStr | None = None
    """A binary or regression model, whose live version orders the best candidates."""


class Similar(Selection):
    item: Id


class Live(Body):
    version: Number


class Resume(Body):
    workers: Annotated[StrictInt, Field(ge=1, le=4096)] | None = None


class ExportAgain(Export):
    version: Number | None = None
    """The live one unless given."""
    promote: Promote | StrictBool = "never"


class Predicted(BaseModel):
    version: int
    scores: list[float]
    unknown: list[list[str]]


class LookedUp(BaseModel):
    version: int
    vectors: list[list[float]]
    found: list[list[bool]]


class Item(BaseModel):
    id: str
    score: float
    fields: dict[str, str | None] = {}


class Recommended(BaseModel):
    version: int
    items: list[Item]
    fallback: bool
    rerank_version: int | None = None


class Explained(BaseModel):
    version: int
    scores: list[float]
    baseline: float
    contributions: list[dict[str, float]]


class Models(BaseModel):
    models: list[ModelInfo]


class ModelSummaries(BaseModel):
    models: list[ModelSummary]


class Uploaded(BaseModel):
    path: str
    bytes: int


class Health(BaseModel):
    status: str
