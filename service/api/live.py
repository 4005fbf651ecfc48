"""The routes of live data: events, items and users."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from starlette.convertors import PathConvertor, register_url_convertor

from embeddings.keys import canonical_id
from recommender.errors import InputError
from recommender.inference.items import ItemDetails, ItemFinder
from service.api import live_bodies as bodies
from service.api import metrics
from service.api.problems import documented
from service.api.routes import JsonRoute, reply
from service.live.gateway import LiveGateway

MAX_ITEM_IDS = 200
SearchText = Annotated[str, Query(max_length=200)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Version = Annotated[int | None, Query(ge=1, lt=2**31, description="The live one unless given.")]


class _AnyText(PathConvertor):
    """Starlette's `path`, but with line feeds too, which an id may hold."""

    regex = "(?s:.*)"


register_url_convertor("text", _AnyText())


def routes(live: LiveGateway, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1", route_class=JsonRoute, tags=["live"], responses=documented(409)
    )

    @router.get("/models/{name}/items", response_model=bodies.FoundItems)
    async def search_items(
        name: str,
        q: SearchText = "",
        limit: Limit = 20,
        id: Annotated[list[str] | None, Query(max_length=MAX_ITEM_IDS)] = None,
        version: Version = None,
    ) -> Response:
        """The items whose id and text fields hold every word of `q`, or those of each `id`."""
        if id and q:
            raise InputError("give `q` or `id`, not both.", "id")

        def find(finder: ItemFinder) -> list[ItemDetails]:
            return finder.get_known(id) if id else finder.search(q, limit)

        version, items = await live.items(name, version, find)
        return reply(version=version, items=items)

    @router.get("/models/{name}/items/{id:text}", response_model=bodies.ShownItem)
    async def show_item(name: str, id: str, version: Version = None) -> Response:
        """An item as it is served now."""
        version, item = await live.items(name, version, lambda finder: finder.get(id))
        return reply(version=version, **vars(item))

    @router.get("/models/{name}/users", response_model=bodies.FoundUsers)
    async def search_users(
        name: str, q: SearchText = "", limit: Limit = 20, version: Version = None
    ) -> Response:
        """The users whose id holds `q`."""
        version, users = await live.search_users(name, version, q, limit)
        return reply(version=version, users=users)

    @router.get("/models/{name}/users/{id:text}", response_model=bodies.ShownUser)
    async def show_user(name: str, id: str, version: Version = None) -> Response:
        """A user's history and fields."""
        version, user = await live.profile(name, version, id)
        return reply(version=version, **vars(user))

    @router.get("/users/{id:text}", response_model=bodies.UserEverywhere)
    async def show_user_everywhere(id: str) -> Response:
        """All that any model holds of a user."""
        models = {
            name: {"version": version, "history": user.history, "fields": user.fields}
            for name, (version, user) in (await live.profiles(id)).items()
        }
        return reply(id=canonical_id(id), models=models)

    if not writable:
        return router

    @router.post("/models/{name}/events", response_model=bodies.EventsAccepted)
    async def add_events(name: str, body: bodies.Events) -> Response:
        """Record what users have done."""
        taken = await live.add_events(name, body.events)
        metrics.count_events(name, taken.accepted, taken.duplicates)
        return reply(**vars(taken))

    @router.patch("/models/{name}/items", response_model=bodies.ChangesAccepted)
    async def change_items(name: str, body: bodies.ItemChanges) -> Response:
        """Add items, change their fields, or hide them."""
        return reply(**vars(await live.change(name, "item", body.items)))

    @router.patch("/models/{name}/users", response_model=bodies.ChangesAccepted)
    async def change_users(name: str, body: bodies.UserChanges) -> Response:
        """Set users' fields."""
        return reply(**vars(await live.change(name, "user", body.users)))

    @router.delete("/models/{name}/users/{id:text}", status_code=204)
    async def forget_user(name: str, id: str) -> None:
        """Erase a user's events and fields. No version serves them, and no job learns them."""
        await live.forget(name, id)

    @router.delete("/users/{id:text}", status_code=204)
    async def forget_user_everywhere(id: str) -> None:
        """Erase a user from every model, also from those that are made later."""
        await live.forget(None, id)

    return router
