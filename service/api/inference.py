"""The inference routes."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from recommender.errors import InputError
from recommender.inference.explain import NETWORK_PASSES
from recommender.inference.explain import explain as explain_rows
from recommender.inference.lookup import look_up
from recommender.inference.recommend import Recommendation, UserQuery, reranked_count
from recommender.inference.selection import ItemQuery
from service.api import bodies, metrics
from service.api.dispatch import LARGE_SECONDS, Dispatcher
from service.api.problems import documented
from service.api.routes import InferenceRoute, reply
from service.live.gateway import LiveGateway
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel

Version = Annotated[int, Query(ge=1, lt=2**31, description="The live one unless given.")]


def routes(host: ModelHost, live: LiveGateway) -> APIRouter:
    router = APIRouter(route_class=InferenceRoute, tags=["inference"], responses=documented(409))
    dispatcher = Dispatcher()

    def route(verb: str, model: type) -> Any:
        return router.post(f"/v1/models/{{name}}/{verb}", response_model=model)

    @route("predict", bodies.Predicted)
    async def predict(
        request: Request, name: str, body: bodies.Predict, version: Version = 0
    ) -> Response:
        """Score rows."""
        model = await host.get(name, version)
        size = len(await request.body())
        result = await dispatcher.predict(model.predictor, body.rows, body.context, size)
        metrics.count_rows(name, result.unknown)
        return reply(
            version=model.version,
            scores=result.scores,
            unknown=result.unknown,
            pruned=result.pruned,
        )

    @route("lookup", bodies.LookedUp)
    async def lookup(
        request: Request, name: str, body: bodies.Lookup, version: Version = 0
    ) -> Response:
        """Pool a feature's table rows, one vector a bag."""
        model = await host.get(name, version)
        work = partial(look_up, model.served, body.feature, body.bags, body.weights, body.pooling)
        seconds = model.predictor.cost.of_lookup(len(body.bags), len(await request.body()))
        result = await dispatcher.run(work, seconds > LARGE_SECONDS)
        return reply(version=model.version, vectors=result.vectors, found=result.found)

    @route("recommend", bodies.Recommended)
    async def recommend(
        request: Request, name: str, body: bodies.Recommend, version: Version = 0
    ) -> Response:
        """The best items for a user, or for a visitor with only a history."""
        await live.await_own_events(name, body.user)
        model = await host.get(name, version)
        ranker = await _reranker(host, body.rerank)
        user = UserQuery(body.user, body.history or (), body.context, body.exclude_seen)
        query = _item_query(body)
        reranker = ranker.predictor if ranker else None
        work = partial(model.recommender.recommend, user, query, reranker)
        seconds = model.predictor.cost.of_list(query, len(await request.body()))
        if reranker:
            seconds += reranker.cost.of_rows(reranked_count(body.k), 0)
        recommendation = await dispatcher.run(work, seconds > LARGE_SECONDS)
        if ranker:
            return _items(model, recommendation, rerank_version=ranker.version)
        return _items(model, recommendation)

    @route("similar", bodies.Recommended)
    async def similar(
        request: Request, name: str, body: bodies.Similar, version: Version = 0
    ) -> Response:
        """The items most like one."""
        model = await host.get(name, version)
        query = _item_query(body)
        work = partial(model.recommender.similar, body.item, query)
        seconds = model.predictor.cost.of_list(query, len(await request.body()))
        return _items(model, await dispatcher.run(work, seconds > LARGE_SECONDS))

    @route("explain", bodies.Explained)
    async def explain(
        request: Request, name: str, body: bodies.Explain, version: Version = 0
    ) -> Response:
        """Each feature's share of each row's score."""
        model = await host.get(name, version)
        work = partial(explain_rows, model.predictor, body.rows, body.context)
        size = len(await request.body())
        seconds = model.predictor.cost.of_rows(len(body.rows), size, NETWORK_PASSES)
        result = await dispatcher.run(work, seconds > LARGE_SECONDS)
        return reply(version=model.version, **vars(result))

    return router


async def _reranker(host: ModelHost, name: str | None) -> LoadedModel | None:
    try:
        return None if name is None else await host.get(name)
    except InputError as error:
        raise InputError(str(error), "rerank") from None


def _item_query(body: bodies.Selection) -> ItemQuery:
    return ItemQuery(
        body.k, body.exclude or (), body.candidates, body.filter or (), body.fields or ()
    )


def _items(model: LoadedModel, recommendation: Recommendation, **more: int) -> Response:
    items: list[dict[str, object]] = [
        {"id": id, "score": score}
        for id, score in zip(recommendation.ids, recommendation.scores, strict=True)
    ]
    for item, fields in zip(items, recommendation.fields or (), strict=False):
        item["fields"] = fields
    if recommendation.fallback:
        metrics.count_fallback(model.name)
    return reply(version=model.version, items=items, fallback=recommendation.fallback, **more)
