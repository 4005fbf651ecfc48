"""The routes that show and change items and users."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from recommender.errors import InputError
from recommender.inference.items import ItemDetails, ItemFinder
from recommender.inference.lists.text_index import MAX_QUERY_LENGTH
from service.api import live_bodies as bodies
from service.api.bodies import VersionQuery as Version
from service.api.grants import Granted
from service.api.problems import documented
from service.api.routes import JsonRoute, reply
from service.live.gateway import LiveGateway

MAX_ITEM_IDS = 200
SearchText = Annotated[str, Query(max_length=MAX_QUERY_LENGTH)]
Limit = Annotated[int, Query(ge=1, le=1000)]


async def _leave_to_merge(request: Request) -> None:
    """Answer 405 for a path that belongs to the POST-only `/merge` route.

    A user id may contain slashes, but an id that ends in `/merge` must escape that slash.
    """
    if request.scope["raw_path"].endswith(b"/merge") and "/" in request.path_params["id"]:
        raise HTTPException(405)


_NO_MERGE = [Depends(_leave_to_merge)]


def routes(live: LiveGateway, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1", route_class=JsonRoute, tags=["live"], responses=documented(409)
    )

    @router.get("/models/{name}/items", response_model=bodies.FoundItems)
    async def search_items(
        name: str,
        grant: Granted,
        q: SearchText = "",
        limit: Limit = 20,
        id: Annotated[list[str] | None, Query(max_length=MAX_ITEM_IDS)] = None,
        hidden: Annotated[
            bool | None, Query(description="If true, only hidden items. If false, only the others.")
        ] = None,
        version: Version = None,
    ) -> Response:
        """Return the items that match every word of `q`, or the items with the given `id`s."""
        if id and (q or hidden is not None):
            raise InputError(f"give `{'q' if q else 'hidden'}` or `id`, not both.", "id")

        def find(finder: ItemFinder) -> list[ItemDetails]:
            return finder.get_known(id) if id else finder.search(q, limit, hidden)

        version, items = await live.items(name, version, grant.fields, find)
        return reply(version=version, items=items)

    @router.get("/models/{name}/items/{id:text}", response_model=bodies.ShownItem)
    async def show_item(name: str, id: str, grant: Granted, version: Version = None) -> Response:
        """Return an item as it is currently served, with live changes applied."""
        version, item = await live.items(name, version, grant.fields, lambda finder: finder.get(id))
        return reply(version=version, **vars(item))

    @router.get("/models/{name}/item-values", response_model=bodies.ItemValues)
    async def list_item_values(
        name: str, column: SearchText, grant: Granted, limit: Limit = 100, version: Version = None
    ) -> Response:
        """List the most common values of an item column, in the form that filters use."""
        version, values = await live.items(
            name, version, grant.fields, lambda finder: finder.commonest_values(column, limit)
        )
        return reply(version=version, values=[{"value": v, "items": n} for v, n in values])

    @router.get("/models/{name}/users", response_model=bodies.FoundUsers)
    async def search_users(
        name: str, q: SearchText = "", limit: Limit = 20, version: Version = None
    ) -> Response:
        """Find the users whose id, or a field such as a name, contains `q`."""
        version, users = await live.search_users(name, version, q, limit)
        return reply(version=version, users=users)

    @router.get(
        "/models/{name}/users/{id:text}", response_model=bodies.ShownUser, dependencies=_NO_MERGE
    )
    async def show_user(name: str, id: str, version: Version = None) -> Response:
        """Return a user's history and fields."""
        version, user = await live.profile(name, version, id)
        return reply(version=version, **vars(user))

    @router.get("/users/{id:text}", response_model=bodies.UserEverywhere)
    async def show_user_everywhere(id: str) -> Response:
        """Return the history and fields that each model has for a user."""
        profiles = await live.profiles(id)
        models = {
            name: {"version": version, "history": user.history, "fields": user.fields}
            for name, (version, user) in profiles.items()
        }
        return reply(id=next(iter(profiles.values()))[1].id, models=models)

    @router.post("/models/{name}/audience", response_model=bodies.FoundAudience)
    async def audience(name: str, body: bodies.WantedAudience, version: Version = None) -> Response:
        """Return the users who are most likely to want these items."""
        version, found = await live.audience(name, version, body.items, body.k)
        return reply(version=version, **vars(found))

    if not writable:
        return router

    @router.patch("/models/{name}/items", response_model=bodies.ChangesAccepted)
    async def change_items(name: str, body: bodies.ItemChanges) -> Response:
        """Add items, change their fields, or hide them."""
        return reply(**vars(await live.change(name, "item", body.items)))

    @router.patch("/models/{name}/users", response_model=bodies.ChangesAccepted)
    async def change_users(name: str, body: bodies.UserChanges) -> Response:
        """Set users' fields."""
        return reply(**vars(await live.change(name, "user", body.users)))

    @router.delete("/models/{name}/users/{id:text}", status_code=204, dependencies=_NO_MERGE)
    async def forget_user(name: str, id: str) -> None:
        """Erase a user's events and fields. No version serves them, and no job trains on them."""
        await live.forget(name, id)

    @router.delete("/users/{id:text}", status_code=204)
    async def forget_user_everywhere(id: str) -> None:
        """Erase a user from every model, including models that are created later."""
        await live.forget(None, id)

    return router
