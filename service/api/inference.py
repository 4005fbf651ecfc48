"""The routes that score rows and look up embeddings."""

import asyncio
from functools import partial
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response

from embeddings.keys import canonical_id
from recommender.config.job import MAX_COLUMNS
from recommender.data.frame import fold
from recommender.inference.explain import NETWORK_PASSES
from recommender.inference.explain import explain as explain_rows
from recommender.inference.lookup import look_up
from service.api import bodies, metrics
from service.api.dispatch import LARGE_SECONDS, Dispatcher
from service.api.problems import documented
from service.api.routes import InferenceRoute, Version, reply
from service.live.gateway import LiveGateway
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel


def routes(host: ModelHost, live: LiveGateway, dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter(route_class=InferenceRoute, tags=["inference"], responses=documented(409))

    def route(verb: str, model: type) -> Any:
        return router.post(f"/v1/models/{{name}}/{verb}", response_model=model)

    @route("predict", bodies.Predicted)
    async def predict(
        request: Request, name: str, body: bodies.Predict, version: Version = 0
    ) -> Response:
        """Score rows."""
        model = await _for_rows(host, live, name, version, body)
        size = len(await request.body())
        result = await dispatcher.predict(model.predictor, body.rows, body.context, size)
        metrics.count_rows(name, result.unknown)
        return reply(version=model.version, **result.as_json())

    @route("lookup", bodies.LookedUp)
    async def lookup(
        request: Request, name: str, body: bodies.Lookup, version: Version = 0
    ) -> Response:
        """Look up a feature's embeddings, and return one pooled vector per bag of ids."""
        model = await host.get(name, version)
        work = partial(look_up, model.served, body.feature, body.bags, body.weights, body.pooling)
        seconds = model.predictor.cost.of_lookup(len(body.bags), len(await request.body()))
        result = await dispatcher.run(work, seconds > LARGE_SECONDS)
        return reply(version=model.version, vectors=result.vectors, found=result.found)

    @route("explain", bodies.Explained)
    async def explain(
        request: Request, name: str, body: bodies.Explain, version: Version = 0
    ) -> Response:
        """Return each feature's contribution to each row's score."""
        model = await _for_rows(host, live, name, version, body)
        work = partial(explain_rows, model.predictor, body.rows, body.context)
        size = len(await request.body())
        seconds = model.predictor.cost.of_rows(len(body.rows), size, NETWORK_PASSES)
        result = await dispatcher.run(work, seconds > LARGE_SECONDS)
        return reply(version=model.version, **vars(result))

    return router


async def _for_rows(
    host: ModelHost, live: LiveGateway, name: str, version: int | None, body: bodies.Predict
) -> LoadedModel:
    """Return the version that will score these rows.

    In a traffic split, this also removes from `body` the columns that only other versions know.
    """
    model = await host.get(name, version)
    if not version and host.is_split(name):
        routed = await host.route(name, None, *_person_of(body, model))
        model = routed.model
        if routed.foreign_columns:
            own_values = routed.own_values
            body.context = body.context and dict(own_values(body.context))
            body.rows = await asyncio.to_thread(lambda: [dict(own_values(r)) for r in body.rows])
    if model.served.reads_events:
        await live.await_own_events(name, model.user_or_visitor(*_person_of(body, model)))
    return model


def _person_of(body: bodies.Predict, model: LoadedModel) -> tuple[object, object]:
    return _id_in(body, model.schema.user), _id_in(body, model.schema.visitor)


def _id_in(body: bodies.Predict, column: str | None) -> object:
    """Return the id in `column`, from `context` or else from the first row. None if absent."""
    for values in (body.context or {}, *body.rows[:1]) if column else ():
        for name, value in islice(values.items(), MAX_COLUMNS):
            is_id = isinstance(value, str | int | float) and canonical_id(value)
            if is_id and fold(name) == fold(str(column)):
                return value
    return None
