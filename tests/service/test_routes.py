"""An inference route skips FastAPI's dependency solver, so it must not seem to have one."""

import pytest
from fastapi import APIRouter, Depends, Header, Request

from service.api.bodies import Predict
from service.api.routes import InferenceRoute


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
    APIRouter(route_class=InferenceRoute).post("/{name}")(plain)
    router = APIRouter(route_class=InferenceRoute, dependencies=on_router)
    with pytest.raises(TypeError, match="JsonRoute"):
        router.post("/{name}", dependencies=on_route)(endpoint)
