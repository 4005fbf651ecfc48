"""The routes of live data: events, items and users."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from embeddings.keys import id_key
from service.api import live_bodies as bodies
from service.api import metrics
from service.api.problems import documented
from service.api.routes import JsonRoute, reply
from service.live.gateway import LiveGateway
from service.online.counter import ListCounter


def routes(live: LiveGateway, counter: ListCounter, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}", route_class=JsonRoute, tags=["live"], responses=documented(409)
    )

    @router.get("/items", response_model=bodies.FoundItems)
    async def search_items(
        name: str,
        q: Annotated[str, Query(max_length=200)] = "",
        limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    ) -> Response:
        """The items whose id and text fields hold every word of `q`, hidden ones included."""
        version, items = await live.items(name, lambda finder: finder.search(q, limit))
        return reply(version=version, items=items)

    @router.get("/items/{id:path}", response_model=bodies.ShownItem)
    async def show_item(name: str, id: str) -> Response:
        """An item as it is served now."""
        version, item = await live.items(name, lambda finder: finder.get(id))
        return reply(version=version, **vars(item))

    @router.get("/users/{id:path}", response_model=bodies.ShownUser)
    async def show_user(name: str, id: str) -> Response:
        """A user's history and fields."""
        version, user = await live.profile(name, id)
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
