"""Errors as RFC 9457 problem details."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Route

from recommender.config.messages import as_input_error
from recommender.errors import (
    ConflictError,
    InputError,
    NotFoundError,
    QueueFullError,
    ShardrecError,
    shortened,
)
from recommender.files import is_disk_full

MEDIA_TYPE = "application/problem+json"
_MAX_DETAIL_LENGTH = 4000


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = None


class TooLargeError(InputError):
    """The body is past a limit."""


def problem(status: int, detail: str, field: str | None = None, **headers: str) -> Response:
    detail = shortened(detail, _MAX_DETAIL_LENGTH)
    detail, field = (text and text.encode(errors="replace").decode() for text in (detail, field))  # type: ignore[assignment]
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, field=field)
    if status in (429, 503):
        headers["Retry-After"] = "30" if status == 429 else "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(body.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def as_problem(error: Exception) -> Response | None:
    """None for an error that is a fault of ours."""
    if isinstance(error, RequestValidationError):
        errors = error.errors()
        found = [{**own, "loc": own["loc"][1:]} for own in errors]
        place = errors[0]["loc"]
        error = as_input_error(found, error.body if place[0] == "body" else {place[-1]: None})
    if isinstance(error, InputError):
        statuses = {NotFoundError: 404, ConflictError: 409, TooLargeError: 413}
        return problem(statuses.get(type(error), 422), str(error), error.field)
    if isinstance(error, ShardrecError):
        return problem(429 if isinstance(error, QueueFullError) else 503, str(error))
    if isinstance(error, HTTPException):
        return problem(error.status_code, f"{error.detail}.", **(error.headers or {}))
    if is_disk_full(error):
        return problem(507, "The server's disk is full.")
    return None


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        if (response := as_problem(error)) is None:
            raise error
        if response.status_code == 405:  # Starlette lists the methods of only one route
            routes = (route for route in app.routes if isinstance(route, Route))
            own = (route for route in routes if route.path_regex.match(request.scope["path"]))
            response.headers["Allow"] = ", ".join(sorted({m for r in own for m in r.methods or ()}))
        return response

    for kind in (ShardrecError, RequestValidationError, HTTPException, OSError):
        app.add_exception_handler(kind, handle)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    every = sorted({400, 401, 403, 404, 413, 422, 503, *statuses})
    return {
        status: {"description": HTTPStatus(status).phrase, "content": content} for status in every
    }
