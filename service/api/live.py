"""The routes of live data: events, items and users."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from embeddings.keys import id_key
from recommender.errors import InputError
from recommender.inference.items import ItemDetails, ItemFinder
from service.api import live_bodies as bodies
from service.api import metrics
from service.api.problems import documented
from service.api.routes import JsonRoute, reply
from service.live.gateway import LiveGateway
from service.online.counter import ListCounter

MAX_ITEM_IDS = 200
SearchText = Annotated[str, Query(max_length=200)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Version = Annotated[int | None, Query(ge=1, lt=2**31, description="The live one unless given.")]


def routes(live: LiveGateway, counter: ListCounter, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}", route_class=JsonRoute, tags=["live"], responses=documented(409)
    )

    @router.get("/items", response_model=bodies.FoundItems)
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

    @router.get("/items/{id:path}", response_model=bodies.ShownItem)
    async def show_item(name: str, id: str, version: Version = None) -> Response:
        """An item as it is served now."""
        version, item = await live.items(name, version, lambda finder: finder.get(id))
        return reply(version=version, **vars(item))

    @router.get("/users", response_model=bodies.FoundUsers)
    async def search_users(
        name: str, q: SearchText = "", limit: Limit = 20, version: Version = None
    ) -> Response:
        """The users whose id holds `q`."""
        version, users = await live.search_users(name, version, q, limit)
        return reply(version=version, users=users)

    @router.get("/users/{id:path}", response_model=bodies.ShownUser)
    async def show_user(name: str, id: str, version: Version = None) -> Response:
        """A user's history and fields."""
        version, user = await live.profile(name, version, id)
        return reply(version=version, **vars(user))

    if not writable:
        return router

    @router.post("/events", response_model=bodies.EventsAccepted)
    async def add_events(name: str, body: bodies.Events) -> Response:
        """Record what users have done."""
        taken = await live.add_events(name, body.events)
        metrics.count_events(name, taken.accepted, taken.duplicates)
        return reply(**vars(taken))

    @router.patch("/items", response_model=bodies.ChangesAccepted)
    async def change_items(name: str, body: bodies.ItemChanges) -> Response:
        """Add items, change their fields, or hide them."""
        new_fields = await live.change(name, "item", body.items)
        return reply(accepted=len(body.items), new_fields=new_fields)

    @router.patch("/users", response_model=bodies.ChangesAccepted)
    async def change_users(name: str, body: bodies.UserChanges) -> Response:
        """Set users' fields."""
        new_fields = await live.change(name, "user", body.users)
        return reply(accepted=len(body.users), new_fields=new_fields)

    @router.delete("/users/{id:path}", status_code=204)
    async def forget_user(name: str, id: str) -> None:
        """Erase a user's events and fields. No version serves them, and no job learns them."""
        await asyncio.to_thread(counter.forget, name, id_key(id))
        await live.forget(name, id)

    return router
