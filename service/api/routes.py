"""Route classes that read JSON bodies with one parser and report errors in one wording."""

import asyncio
import inspect
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, get_type_hints

import orjson
from fastapi import Query, Request, Response
from fastapi.routing import APIRoute
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.types import ASGIApp, Receive, Scope, Send

from recommender.config.messages import parse
from recommender.errors import InputError, suggest
from service.api.problems import as_problem
from service.api.strict_json import decode

Handler = Callable[[Request], Coroutine[Any, Any, Response]]
Version = Annotated[
    int,
    Query(
        ge=1,
        lt=2**31,
        description="Defaults to the live version, or the user's version in a traffic split.",
    ),
]
_LARGE_BYTES = 1 << 16
_HUGE_BYTES = 1 << 20


class _AnyText(PathConvertor):
    """Starlette's `path` convertor, extended to match newlines, which an id may contain."""

    regex = "(?s:.*)"


register_url_convertor("text", _AnyText())


def reply(**fields: object) -> Response:
    return Response(
        orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json"
    )


class JsonRoute(APIRoute):
    """A route that parses its body as JSON whatever the content type, so a bare `curl -d` works."""

    def get_route_handler(self) -> Handler:
        usual = super().get_route_handler()

        async def handle(request: Request) -> Response:
            body = await request.body() if self.body_field else b""
            if body:
                others = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
                scope = {
                    **request.scope,
                    "headers": [*others, (b"content-type", b"application/json")],
                }
                request = Request(scope, request.receive)
                request._body = body
                request._json = decode(body)
            return await usual(request)

        return handle


class InferenceRoute(APIRoute):
    """A route that calls its endpoint directly, with (request, name, body, version).

    FastAPI's dependency solver would take longer than the model does. FastAPI still reads the
    signature to document the route.
    """

    def get_route_handler(self) -> Handler:
        endpoint = self.endpoint
        parameters = list(inspect.signature(endpoint).parameters)
        if self.dependant.dependencies or parameters != ["request", "name", "body", "version"]:
            raise TypeError(
                f"{self.path}: an InferenceRoute runs no dependencies, and passes only request, "
                "name, body and version. Use a JsonRoute."
            )
        body_type = get_type_hints(endpoint)["body"]

        def read(raw: bytes) -> Any:
            return parse(body_type, decode(raw))

        async def answer(request: Request, body: Any) -> Response:
            version = _version(request) if request.scope["query_string"] else None
            response: Response = await endpoint(request, request.path_params["name"], body, version)
            return response

        async def handle(request: Request) -> Response:
            raw = await request.body()
            if len(raw) < _LARGE_BYTES:
                return await answer(request, read(raw))
            # Handle one large and one huge body at a time. The others wait as raw bytes, which
            # take a tenth of the memory of a parsed body.
            state = request.app.state
            async with state.huge_body_lock if len(raw) >= _HUGE_BYTES else state.large_body_lock:
                return await answer(request, await asyncio.to_thread(read, raw))

        return handle


class Shortcut:
    """Middleware that calls inference routes directly, skipping FastAPI's router and exit stacks.

    docs/benchmarks.md gives the speed-up.
    """

    def __init__(self, app: ASGIApp, routes: list[InferenceRoute]) -> None:
        self._app = app
        self._routes = [(route, route.get_route_handler()) for route in routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            for route, handle in self._routes:
                match = route.path_regex.match(scope["path"])
                if match:
                    scope["route"] = route
                    scope["path_params"] = match.groupdict()
                    response = await _answer_or_problem(handle, Request(scope, receive))
                    return await response(scope, receive, send)
        await self._app(scope, receive, send)


async def _answer_or_problem(handle: Handler, request: Request) -> Response:
    """Call the handler and convert expected errors, as `Shortcut` skips the exception handlers."""
    try:
        return await handle(request)
    except Exception as error:
        problem = as_problem(error)
        if problem is None:
            raise
        return problem


def _version(request: Request) -> int | None:
    for key in request.query_params:
        if key != "version":
            raise InputError(f"is not a query parameter. {suggest(key, ['version'])}", key)
    given = request.query_params.getlist("version")
    if not given:
        return None
    is_number = len(given) == 1 and re.fullmatch("[0-9]{1,10}", given[0])
    if not is_number or not 0 < int(given[0]) < 2**31:
        raise InputError("should be one version number.", "version")
    return int(given[0])
