"""The routes for scenarios, which are list requests stored under a name."""

import asyncio
import json
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel

from recommender.config.section import NAME_PATTERN
from recommender.errors import InputError
from service.api import list_bodies as bodies
from service.api.grants import Granted
from service.api.list_requests import DEFAULT, given_in, require_keys_of
from service.api.lists import ListMaker
from service.api.problems import documented, require_size
from service.api.routes import JsonRoute
from service.live.gateway import LiveGateway
from service.live.site import SiteSettings

MAX_SCENARIO_BYTES = 128 << 10
Name = Annotated[str, Path(pattern=NAME_PATTERN)]


class Scenarios(BaseModel):
    """A model's scenarios, by name."""

    scenarios: dict[str, dict[str, Any]]


def routes(site: SiteSettings, live: LiveGateway, maker: ListMaker, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}/scenarios",
        route_class=JsonRoute,
        tags=["scenarios"],
        responses=documented(409),
    )

    @router.get("")
    async def list_scenarios(name: str) -> Scenarios:
        await live.versions_with_traffic(name)  # refuses an unknown model
        await asyncio.to_thread(site.follow)
        stored = sorted(site.scenarios.get(name, {}).items())
        return Scenarios(scenarios={each: json.loads(text) for each, text in stored})

    @router.get("/{scenario}")
    def show_scenario(name: str, scenario: Name) -> dict[str, Any]:
        site.follow()
        return dict(json.loads(site.scenario(name, scenario)))

    if not writable:
        return router

    @router.put("/{scenario}")
    async def set_scenario(
        name: str, scenario: Name, body: bodies.Scenario, request: Request, grant: Granted
    ) -> dict[str, Any]:
        """Create or replace a scenario. The one named `default` applies to every list.

        The scenario is first tested on each version that serves traffic.
        """
        require_size(len(await request.body()), MAX_SCENARIO_BYTES)
        given = given_in(body)
        if body.verb and scenario == DEFAULT:
            raise InputError("cannot be given, as `default` applies to every list.", "verb")
        if body.verb:
            require_keys_of(body.verb, given)
        for version in await live.versions_with_traffic(name):
            await maker.try_scenario(name, version, given, grant)
        stored: dict[str, Any] = await request.json()
        await asyncio.to_thread(site.set_scenario, name, scenario, json.dumps(stored))
        return stored

    @router.delete("/{scenario}", status_code=204)
    def remove_scenario(name: str, scenario: Name) -> None:
        site.remove_scenario(name, scenario)

    return router
