"""`shardrec.load`: serves a version in this process, with a method for each inference route."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, Unpack

import pyarrow as pa
from pydantic import BaseModel

from recommender.config.messages import parse
from recommender.errors import InputError
from recommender.inference.explain import explain
from recommender.inference.lookup import look_up
from recommender.inference.predict import ROWS_AT_ONCE, Predictor
from recommender.inference.query import ListCall, Recommendation, Verb
from recommender.store.result import Result
from service.api import bodies, list_bodies, live_bodies
from service.api.list_requests import Layer, given_in, resolve
from service.cli.batch_model import BatchModel
from service.cli.lists import stored_scenarios
from service.cli.vectors import vector_tables
from service.home import Home
from service.live.opening import open_log
from service.live.users import audience
from shardrec.frames import as_table, is_frame
from shardrec_client import inputs, replies
from shardrec_client.encoding import as_plain

Body = TypeVar("Body", bound=BaseModel)
Answer = Callable[[ListCall, Predictor | None], Recommendation]


def load(name: str, version: int | None = None) -> "Model":
    """Load a model's live version, or `version`, from the home that the command line uses."""
    return Model(name, version)


class Model:
    """A version with its live data and its scenarios, as they were when it was loaded.

    Each method takes the request keys of the REST route of the same name, and returns that route's
    reply. Lists are not counted in the online results, so their `list` id is empty.
    """

    def __init__(self, name: str, version: int | None = None) -> None:
        self._loaded = BatchModel.find(name, version).loaded
        self._scenarios = stored_scenarios(name)
        self._rankers: dict[str, Model] = {}
        self.name = name
        self.version = self._loaded.version
        self.result: Result = self._loaded.manifest.result

    def __repr__(self) -> str:
        return f"<shardrec.Model {self.name!r}, version {self.version}>"

    def predict(self, rows: Any, *, context: inputs.Row | None = None) -> replies.Predicted:
        """Score rows: a list of dicts, or a data frame. There may be any number of them."""
        rows, predictor = _plain_rows(rows), self._loaded.predictor
        whole = predictor.predict([], _body(bodies.Predict, rows=[], context=context).context)
        for start in range(0, len(rows), ROWS_AT_ONCE):
            body = _body(bodies.Predict, rows=rows[start : start + ROWS_AT_ONCE], context=context)
            try:
                whole.extend(predictor.predict(body.rows, body.context))
            except InputError as error:
                raise _renumbered(error, start) from None
        return self._reply(whole.as_json())

    def explain(self, rows: Any, *, context: inputs.Row | None = None) -> replies.Explained:
        """Return each feature's contribution to each row's score."""
        body = _body(bodies.Explain, rows=_plain_rows(rows), context=context)
        return self._reply(vars(explain(self._loaded.predictor, body.rows, body.context)))

    def lookup(
        self,
        feature: str,
        bags: Sequence[Sequence[inputs.Id]],
        *,
        weights: Sequence[Sequence[float]] | None = None,
        pooling: Literal["sum", "mean"] | None = None,
    ) -> replies.LookedUp:
        """Pool a feature's embeddings into one vector per bag."""
        body = _body(bodies.Lookup, feature=feature, bags=bags, weights=weights, pooling=pooling)
        found = look_up(self._loaded.served, body.feature, body.bags, body.weights, body.pooling)
        return self._reply(as_plain({"vectors": found.vectors, "found": found.found}))

    def recommend(self, **request: Unpack[inputs.Recommend]) -> replies.Recommended:
        """Return the best items for a user, or for a history."""
        return self._list("recommend", _body(list_bodies.Recommend, **request))

    def similar(self, item: inputs.Id, **request: Unpack[inputs.Selection]) -> replies.Recommended:
        """Return the items that are most similar to `item`."""
        return self._list("similar", _body(list_bodies.Similar, item=item, **request))

    def together(
        self, items: Sequence[inputs.Id], **request: Unpack[inputs.Selection]
    ) -> replies.Recommended:
        """Return the items that go in a basket with `items`."""
        return self._list("together", _body(list_bodies.Together, items=items, **request))

    def popular(
        self, *, window: str | None = None, **request: Unpack[inputs.Selection]
    ) -> replies.Recommended:
        """Return the most popular items, recently or in a `window` such as "7d"."""
        return self._list("popular", _body(list_bodies.Popular, window=window, **request))

    def search(
        self, query: str, **request: Unpack[inputs.PersonalSelection]
    ) -> replies.Recommended:
        """Return the items that match `query`, ranked for the user."""
        return self._list("search", _body(list_bodies.Search, query=query, **request))

    def page(
        self, widgets: Sequence[inputs.Widget], **viewer: Unpack[inputs.Viewer]
    ) -> replies.Widgets:
        """Return a list for each widget, with no item in more than one."""
        body = _body(list_bodies.Page, widgets=widgets, **viewer)
        answer = self._loaded.recommender.new_page()
        return {"widgets": [self._answer(answer, body, given_in(each)) for each in body.widgets]}

    def audience(self, items: Sequence[inputs.Id], *, k: int = 100) -> replies.FoundAudience:
        """Return the users who are likeliest to want these items."""
        body = _body(live_bodies.WantedAudience, items=items, k=k)
        log = open_log(Home.at(), writable=False)
        return self._reply(vars(audience(log, self._loaded, body.items, body.k)))

    def vectors(self, of: Literal["items", "users"]) -> pa.Table:
        """Return the table that `shardrec vectors` writes."""
        return pa.concat_tables(vector_tables(self._loaded, of))

    def _list(self, verb: Verb, body: list_bodies.Selection) -> replies.Recommended:
        return self._answer(self._loaded.recommender.answer, body, given_in(body), verb)

    def _answer(
        self, answer: Answer, viewer: list_bodies.Viewer, given: Layer, verb: Verb | None = None
    ) -> replies.Recommended:
        request = resolve(given, self._scenarios, verb=verb)
        call = request.for_user(self._loaded.user_or_visitor(viewer.user, viewer.visitor))
        ranker = self._ranker(request.rerank) if request.rerank else None
        listed = answer(call, ranker._loaded.predictor if ranker else None)
        more = {"rerank_version": ranker.version} if ranker else {}
        return self._reply(as_plain(list_bodies.as_json(listed)) | {"list": ""} | more)

    def _ranker(self, name: str) -> "Model":
        if name not in self._rankers:
            try:
                self._rankers[name] = Model(name)
            except InputError as error:
                raise InputError(str(error), "rerank") from None
        return self._rankers[name]

    def _reply(self, fields: Mapping[str, Any]) -> Any:
        return {"version": self.version, **fields}


def _body(kind: type[Body], **keys: Any) -> Body:
    return parse(kind, as_plain(keys))


def _plain_rows(rows: Any) -> Any:
    rows = as_plain(as_table(rows, "rows").to_pylist() if is_frame(rows) else rows)
    if not isinstance(rows, list):
        raise InputError("should be a list of rows, or a data frame.", "rows")
    return rows


def _renumbered(error: InputError, first_row: int) -> InputError:
    """Return the error with `first_row` added to its row number, to count from the whole input."""
    field = re.sub(
        r"^rows\[(\d+)", lambda row: f"rows[{first_row + int(row[1])}", error.field or ""
    )
    return InputError(error.message, field or None)
