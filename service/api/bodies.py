"""Requests and replies. These names are public: none may be renamed or removed."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from recommender.requests import MAX_BAG
from recommender.spec import Export, Filter, Promote
from service.registry import ModelInfo

MAX_ROWS, MAX_EXPLAINED, MAX_K, MAX_IDS = 10_000, 500, 1000, 200_000

Id = StrictStr | StrictInt | StrictFloat | StrictBool | None
Ids = Annotated[list[Id], Field(max_length=MAX_IDS)]
Row = dict[str, Any]
Number = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Weight = Annotated[StrictFloat, Field(ge=-1e6, le=1e6)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Predict(Body):
    rows: Annotated[list[Row], Field(max_length=MAX_ROWS)]
    """Raw values by column. A feature's value may be {"vector": [...]}."""
    context: Row | None = None
    """Values for every row that has none of its own."""


class Explain(Predict):
    rows: Annotated[list[Row], Field(max_length=MAX_EXPLAINED)]


class Lookup(Body):
    feature: StrictStr
    bags: Annotated[
        list[Annotated[list[Id], Field(max_length=MAX_BAG)]], Field(max_length=MAX_ROWS)
    ]
    weights: list[list[Weight]] | None = None
    pooling: Literal["sum", "mean"] | None = None
    """The feature's own unless given."""


class Selection(Body):
    k: Annotated[StrictInt, Field(ge=1, le=MAX_K)] = 10
    exclude: Ids | None = None
    candidates: Ids | None = None
    filter: Filter | None = None
    fields: Annotated[list[StrictStr], Field(max_length=100)] | None = None


class Recommend(Selection):
    user: Id = None
    history: Annotated[list[Id], Field(max_length=MAX_BAG)] | None = None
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


class Uploaded(BaseModel):
    path: str
    bytes: int


class Health(BaseModel):
    status: str
