"""The routes that answer with a list of items."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from embeddings.keys import id_key
from recommender.errors import InputError
from recommender.inference.lists.rerank import reranked_count
from recommender.inference.query import Recommendation
from recommender.inference.requests import Row
from service.api import list_bodies as bodies
from service.api import metrics
from service.api.dispatch import LARGE_SECONDS, Dispatcher
from service.api.problems import documented
from service.api.routes import InferenceRoute, Version, reply
from service.live.gateway import LiveGateway
from service.live.list_ids import ANONYMOUS, NO_SPLIT, Audience
from service.online.counter import ListCounter
from service.registry.host import ModelHost, Routed


def routes(
    host: ModelHost, live: LiveGateway, dispatcher: Dispatcher, counter: ListCounter
) -> APIRouter:
    router = APIRouter(route_class=InferenceRoute, tags=["inference"], responses=documented(409))

    def route(verb: str) -> Callable:
        return router.post(f"/v1/models/{{name}}/{verb}", response_model=bodies.Recommended)

    def on_a_thread(
        work: Callable[[], Recommendation], seconds: float
    ) -> Awaitable[Recommendation]:
        return dispatcher.run(work, large=seconds > LARGE_SECONDS)

    async def route_for(name: str, version: int, body: bodies.Selection) -> Routed:
        if body.frequency_cap or body.explore:  # these read the user's own impressions
            await live.await_own_events(name, body.user)
        return await host.route(name, version, body.user)

    async def answer(
        listing: Awaitable[Recommendation],
        body: bodies.Selection,
        routed: Routed,
        ranker: Routed | None = None,
    ) -> Response:
        model = routed.model
        try:
            listed = await listing
        except InputError as error:
            if routed.split is None:
                raise
            # Other users' versions may take the same request.
            raise InputError(f"{error.message} (Version {model.version})", error.field) from None
        if listed.fallback and not body.preview:
            metrics.count_fallback(model.name)
        user_key = ANONYMOUS if model.schema.is_placeholder(body.user) else id_key(body.user)
        audiences = {
            each.model.name: Audience(each.model.version, each.split or NO_SPLIT, user_key)
            for each in (ranker, routed)
            if each
        }
        more = {"rerank_version": ranker.model.version} if ranker else {}
        list_id = "" if body.preview else counter.count(audiences)
        return reply(version=model.version, **bodies.as_json(listed), list=list_id, **more)

    @route("recommend")
    async def recommend(
        request: Request, name: str, body: bodies.Recommend, version: Version = 0
    ) -> Response:
        """The best items for a user, or for a visitor with only a history."""
        await live.await_own_events(name, body.user)
        routed = await host.route(name, version, body.user)
        ranker = await _reranker(host, body)
        if ranker:
            await live.await_own_events(ranker.model.name, body.user)
        reranker = ranker.model.predictor if ranker else None
        query = body.item_query()
        user = body.user_query()
        if user.context:
            user = replace(user, context=_own_context(user.context, routed, ranker))
        recommender = routed.model.recommender
        seconds = routed.model.predictor.cost.of_list(query, len(await request.body()))
        if reranker is None:
            listing = dispatcher.recommend(recommender, user, query, seconds)
            return await answer(listing, body, routed)
        seconds += reranker.cost.of_rows(reranked_count(body.k) + 2 * body.offset, 0)
        work = partial(recommender.recommend, user, query, reranker)
        return await answer(on_a_thread(work, seconds), body, routed, ranker)

    @route("similar")
    async def similar(
        request: Request, name: str, body: bodies.Similar, version: Version = 0
    ) -> Response:
        """The items most like one."""
        routed = await route_for(name, version, body)
        query = body.item_query()
        work = partial(routed.model.recommender.similar, body.item, query)
        seconds = routed.model.predictor.cost.of_list(query, len(await request.body()))
        return await answer(on_a_thread(work, seconds), body, routed)

    @route("together")
    async def together(
        request: Request, name: str, body: bodies.Together, version: Version = 0
    ) -> Response:
        """What goes in a basket with these items."""
        routed = await route_for(name, version, body)
        recommender = routed.model.recommender
        cost = routed.model.predictor.cost
        query = body.item_query()
        seconds = cost.of_list(query, len(await request.body()))
        seconds += cost.of_basket(len(body.items), recommender.memory.has_baskets)
        work = partial(recommender.together, body.items, query)
        return await answer(on_a_thread(work, seconds), body, routed)

    @route("popular")
    async def popular(
        request: Request, name: str, body: bodies.Popular, version: Version = 0
    ) -> Response:
        """The items that people have had most, lately or in a window of time."""
        routed = await route_for(name, version, body)
        cost = routed.model.predictor.cost
        query = body.item_query()
        work = partial(routed.model.recommender.popular, body.window, query)
        seconds = cost.of_list(query, len(await request.body()))
        if body.window:
            seconds += cost.of_window()
        return await answer(on_a_thread(work, seconds), body, routed)

    return router


def _own_context(context: Row, routed: Routed, ranker: Routed | None) -> Row:
    """Without the columns that only other versions of either model's split know."""
    if ranker is None:
        return routed.own_values(context)
    foreign = routed.foreign_columns | ranker.foreign_columns
    foreign = foreign.difference(routed.model.schema.spellings, ranker.model.schema.spellings)
    return replace(routed, foreign_columns=foreign).own_values(context)


async def _reranker(host: ModelHost, body: bodies.Recommend) -> Routed | None:
    try:
        return None if body.rerank is None else await host.route(body.rerank, None, body.user)
    except InputError as error:
        raise InputError(str(error), "rerank") from None
