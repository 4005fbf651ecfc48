"""The routes that answer with a list of items, or with a page of several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fastapi import APIRouter, Request, Response

from recommender.errors import ForbiddenError, InputError
from recommender.inference.lists.rerank import reranked_count
from recommender.inference.query import ListCall, Recommendation, Verb
from recommender.inference.requests import Row
from recommender.log.visitors import as_user
from service.api import list_bodies as bodies
from service.api import metrics
from service.api.dispatch import LARGE_SECONDS, Dispatcher
from service.api.grants import Grant, grant_of
from service.api.list_requests import Layer, ListRequest, given_in, resolve, trials
from service.api.problems import documented
from service.api.routes import InferenceRoute, Version, reply
from service.api.tokens import RateLimit
from service.live.gateway import LiveGateway
from service.live.list_ids import NO_SPLIT, Audience
from service.online.counter import ListCounter
from service.registry.host import ModelHost, Routed


@dataclass(frozen=True)
class _Planned:
    """One list, with the versions that will make it."""

    request: ListRequest
    call: ListCall
    routed: Routed
    ranker: Routed | None
    place: str
    """The prefix for an error's field, such as `widgets[2].`"""


class ListMaker:
    """Answers a list request: picks the versions, applies scenarios, and builds the reply."""

    def __init__(
        self,
        host: ModelHost,
        live: LiveGateway,
        dispatcher: Dispatcher,
        counter: ListCounter,
        rate_limit: RateLimit,
    ) -> None:
        self._host = host
        self._live = live
        self._dispatcher = dispatcher
        self._counter = counter
        self._rate_limit = rate_limit

    async def make(
        self,
        name: str,
        version: int | None,
        viewer: bodies.Viewer,
        widgets: Sequence[Layer],
        grant: Grant,
        verb: Verb | None,
        body_bytes: int = 0,
    ) -> list[dict[str, Any]]:
        """Return a reply for each widget. `verb` is the route's verb, or None for a page."""
        if grant.person and (version or viewer.preview):
            raise ForbiddenError("a token may not send this.", "version" if version else "preview")
        if grant.person and len(widgets) > 1:
            self._rate_limit.take(grant, len(widgets) - 1)  # the request already counted as one
        user, visitor = grant.person_in(vars(viewer)).values()
        await self._live.await_own_events(name, user, as_user(visitor))
        routed = await self._host.route(name, version, user, visitor)
        scenarios = await self._live.scenarios(name, [each.get("scenario") for each in widgets])

        plans = []
        for number, given in enumerate(widgets):
            place = "" if verb else f"widgets[{number}]."
            with _located(place):
                request = resolve(given, scenarios, grant, verb)
            with _located(place, grant):
                plans.append(await self._plan(request, routed, user, visitor, place))

        lists = await self._run(plans, body_bytes)
        return [self._reply(*each, bool(viewer.preview)) for each in zip(plans, lists, strict=True)]

    async def try_scenario(self, name: str, version: int, given: Layer, grant: Grant) -> None:
        """Raise if a version cannot serve a scenario, because every call using it would fail."""
        routed = await self._host.route(name, version, None)
        for trial in trials(given):
            request = resolve(trial, {}, grant)
            await self._run([await self._plan(request, routed, None, None, "")], 0)

    async def _plan(
        self, request: ListRequest, routed: Routed, user: object, visitor: object, place: str
    ) -> _Planned:
        ranker = None
        if request.rerank is not None:
            await self._live.await_own_events(request.rerank, user, as_user(visitor))
            try:
                ranker = await self._host.route(request.rerank, None, user, visitor)
            except InputError as error:
                raise InputError(str(error), "rerank") from None
        call = request.for_user(routed.model.user_or_visitor(user, visitor))
        if call.user.context:
            context = _own_context(call.user.context, routed, ranker)
            call = replace(call, user=replace(call.user, context=context))
        return _Planned(request, call, routed, ranker, place)

    async def _run(self, plans: list[_Planned], body_bytes: int) -> list[Recommendation]:
        first = plans[0]
        seconds = sum(_seconds(plan, body_bytes if plan is first else 0) for plan in plans)
        recommender = first.routed.model.recommender  # all lists see the same live data
        if len(plans) == 1 and first.call.verb == "recommend" and not first.ranker:
            with _located(first.place, first.request.grant, first.routed):
                call = first.call
                return [
                    await self._dispatcher.recommend(recommender, call.user, call.query, seconds)
                ]

        def work() -> list[Recommendation]:
            page, lists = recommender.new_page() if plans[1:] else recommender.answer, []
            for plan in plans:
                with _located(plan.place, plan.request.grant, plan.routed):
                    lists.append(
                        page(plan.call, plan.ranker.model.predictor if plan.ranker else None)
                    )
            return lists

        return await self._dispatcher.run(work, large=seconds > LARGE_SECONDS)

    def _reply(self, plan: _Planned, listed: Recommendation, is_preview: bool) -> dict[str, Any]:
        model, list_id = plan.routed.model, ""
        if not is_preview:
            if listed.fallback:
                metrics.count_fallback(model.name)
            audiences = {
                each.model.name: Audience(
                    each.model.version,
                    each.split or NO_SPLIT,
                    each.unit,
                    plan.request.scenario or "",
                )
                for each in (plan.ranker, plan.routed)
                if each
            }
            list_id = self._counter.count(audiences)
        more = {"rerank_version": plan.ranker.model.version} if plan.ranker else {}
        return {
            "version": model.version,
            **bodies.as_json(plan.request.shown(listed, model.recommender.is_withheld)),
            "list": list_id,
            **more,
        }


@contextmanager
def _located(
    place: str, grant: Grant | None = None, routed: Routed | None = None
) -> Iterator[None]:
    """Add the widget and the version to an InputError.

    A caller that may read only some fields gets a generic message instead.
    """
    try:
        yield
    except InputError as error:
        message, field = error.message, error.field
        if grant and grant.fields is not None:  # a model's message may quote any column or value
            message = (
                "The model cannot make this list. To see why, use a key that reads all fields."
            )
            field = None
        elif routed and routed.split is not None:  # other versions may accept this request
            message += f" (Version {routed.model.version})"
        raise type(error)(message, (place + (field or "")).rstrip(".") or None) from None


def _seconds(plan: _Planned, body_bytes: int) -> float:
    call, model = plan.call, plan.routed.model
    cost, memory = model.predictor.cost, model.recommender.memory
    seconds = cost.of_list(call.query, body_bytes)
    if plan.ranker:
        depth = call.query.offset + len(call.query.shown)
        seconds += plan.ranker.model.predictor.cost.of_rows(
            reranked_count(call.query.k) + 2 * depth, 0
        )
    if call.verb == "together":
        seconds += cost.of_basket(len(call.items), memory.has_baskets)
    if call.verb == "search":
        seconds += cost.of_text(call.text, memory.texts.is_built)
    return seconds + cost.of_window() if call.window else seconds


def _own_context(context: Row, routed: Routed, ranker: Routed | None) -> Row:
    """Return `context` without the columns that only other versions in a traffic split know.

    A column stays if either the serving version or its reranker knows it.
    """
    if ranker is None:
        return routed.own_values(context)
    foreign = routed.foreign_columns | ranker.foreign_columns
    foreign = foreign.difference(routed.model.schema.spellings, ranker.model.schema.spellings)
    return replace(routed, foreign_columns=foreign).own_values(context)


def routes(maker: ListMaker) -> APIRouter:
    router = APIRouter(
        route_class=InferenceRoute, tags=["inference"], responses=documented(409, 429)
    )

    def route(verb: str, response: type = bodies.Recommended) -> Callable:
        return router.post(f"/v1/models/{{name}}/{verb}", response_model=response)

    async def one(
        request: Request, name: str, version: int, body: bodies.Selection, verb: Verb
    ) -> Response:
        grant, size = await grant_of(request), len(await request.body())
        (listed,) = await maker.make(name, version, body, [given_in(body)], grant, verb, size)
        return reply(**listed)

    @route("recommend")
    async def recommend(
        request: Request, name: str, body: bodies.Recommend, version: Version = 0
    ) -> Response:
        """Return the best items for a user, or for a visitor with only a history."""
        return await one(request, name, version, body, "recommend")

    @route("similar")
    async def similar(
        request: Request, name: str, body: bodies.Similar, version: Version = 0
    ) -> Response:
        """Return the items that are most similar to an item."""
        return await one(request, name, version, body, "similar")

    @route("together")
    async def together(
        request: Request, name: str, body: bodies.Together, version: Version = 0
    ) -> Response:
        """Return the items that best complete a basket."""
        return await one(request, name, version, body, "together")

    @route("popular")
    async def popular(
        request: Request, name: str, body: bodies.Popular, version: Version = 0
    ) -> Response:
        """Return the most popular items, either recently or within a time window."""
        return await one(request, name, version, body, "popular")

    @route("search")
    async def search(
        request: Request, name: str, body: bodies.Search, version: Version = 0
    ) -> Response:
        """Return the items that match a text query, ranked for the user."""
        return await one(request, name, version, body, "search")

    @route("page", bodies.Widgets)
    async def page(
        request: Request, name: str, body: bodies.Page, version: Version = 0
    ) -> Response:
        """Return several lists from one version, with no item repeated."""
        grant, size = await grant_of(request), len(await request.body())
        widgets = list(map(given_in, body.widgets))
        return reply(widgets=await maker.make(name, version, body, widgets, grant, None, size))

    return router
