"""What an inference route does before it calls a model."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from fastapi import APIRouter, Depends, Header, Request

from service.api import inference
from service.api.bodies import Predict
from service.api.routes import InferenceRoute
from service.registry.host import Routed


def check():
    raise AssertionError("a dependency that is accepted must run")


async def plain(request: Request, name: str, body: Predict, version: int = 0):
    pass


async def with_dependency(
    request: Request,
    name: str,
    body: Predict,
    version: int = 0,
    checked=Depends(check),  # noqa: B008
):
    pass


async def with_header(request: Request, name: str, body: Predict, key: str = Header()):
    pass


@pytest.mark.parametrize(
    ("endpoint", "on_router", "on_route"),
    [
        (with_dependency, [], []),
        (with_header, [], []),
        (plain, [Depends(check)], []),
        (plain, [], [Depends(check)]),
    ],
)
def test_a_dependency_or_parameter_that_would_not_run_is_refused(endpoint, on_router, on_route):
    """It skips FastAPI's dependency solver, so it must not seem to have one."""
    APIRouter(route_class=InferenceRoute).post("/{name}")(plain)
    router = APIRouter(route_class=InferenceRoute, dependencies=on_router)
    with pytest.raises(TypeError, match="JsonRoute"):
        router.post("/{name}", dependencies=on_route)(endpoint)


def test_in_a_split_the_users_own_version_says_whether_to_wait_for_events():
    def version(reads_events):
        served = SimpleNamespace(reads_events=reads_events)
        return SimpleNamespace(
            served=served,
            schema=SimpleNamespace(user="user", visitor=None),
            user_or_visitor=lambda user, _: user,
        )

    host = AsyncMock(is_split=lambda name: True)
    host.get.return_value = version(False)
    host.route.return_value = Routed(version(True))
    live = AsyncMock()
    asyncio.run(inference._for_rows(host, live, "clicks", None, Predict(rows=[{"user": "u1"}])))
    live.await_own_events.assert_awaited_once_with("clicks", "u1")
