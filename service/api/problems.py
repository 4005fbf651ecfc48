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
    ForbiddenError,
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
    """An error, as RFC 9457 problem details. `field` names the input that is at fault."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = None


class TooLargeError(InputError):
    """The request's body exceeds a size limit."""


class UnauthorizedError(InputError):
    """The request has no valid key or token."""


class TooOftenError(InputError):
    """A token has exceeded its rate limit."""


def require_size(size: int, limit: int) -> None:
    if size > limit:
        text = f"{limit >> 20:,} MiB" if limit >= 1 << 20 else f"{limit >> 10} KiB"
        raise TooLargeError(f"The body is larger than the limit of {text}.")


_INPUT_STATUSES = {
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TooLargeError: 413,
}
_RETRY_AFTER_SECONDS = {429: "30", 503: "1"}


def problem(status: int, detail: str, field: str | None = None, **headers: str) -> Response:
    detail = _encodable(shortened(detail, _MAX_DETAIL_LENGTH))
    if field:
        field = _encodable(field)
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, field=field)
    if status in _RETRY_AFTER_SECONDS:
        headers.setdefault("Retry-After", _RETRY_AFTER_SECONDS[status])
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(body.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def _encodable(text: str) -> str:
    """Replace lone surrogates, which a message may quote from a request and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def as_problem(error: Exception) -> Response | None:
    """Return the problem details reply for an expected error, or None for an unexpected one."""
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    if isinstance(error, TooOftenError):
        return problem(429, str(error), None, **{"Retry-After": "1"})
    if isinstance(error, InputError):
        return problem(_INPUT_STATUSES.get(type(error), 422), str(error), error.field)
    if isinstance(error, ShardrecError):
        return problem(429 if isinstance(error, QueueFullError) else 503, str(error))
    if isinstance(error, HTTPException):
        return problem(error.status_code, f"{error.detail}.", **(error.headers or {}))
    if is_disk_full(error):
        return problem(507, "The server's disk is full.")
    return None


def _from_validation(error: RequestValidationError) -> InputError:
    """Convert a validation error, dropping the `body`, `query`, `path` or `header` prefix."""
    errors = error.errors()
    location = errors[0]["loc"]
    given = error.body if location[0] == "body" else {location[-1]: None}
    return as_input_error([{**entry, "loc": entry["loc"][1:]} for entry in errors], given)


def _allowed_methods(app: FastAPI, path: str) -> list[str]:
    """Return the HTTP methods of the longest route pattern that matches the path.

    Several patterns can match, because a user id could also end in `/merge`.
    """
    routes = [
        each for each in app.routes if isinstance(each, Route) and each.path_regex.match(path)
    ]
    longest = max((route.path for route in routes), key=len, default="")
    return sorted(
        {method for each in routes if each.path == longest for method in each.methods or ()}
    )


def install(app: FastAPI) -> None:
    """Make the application answer expected errors with problem details."""

    async def handle(request: Request, error: Exception) -> Response:
        response = as_problem(error)
        if response is None:
            raise error
        if response.status_code == 405:  # Starlette lists the methods of only one route
            response.headers["Allow"] = ", ".join(_allowed_methods(app, request.scope["path"]))
        return response

    for kind in (ShardrecError, RequestValidationError, HTTPException, OSError):
        app.add_exception_handler(kind, handle)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return OpenAPI `responses` for the errors that any route can give, plus `statuses`."""
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    every = sorted({400, 401, 403, 404, 413, 422, 503, *statuses})
    return {
        status: {"description": HTTPStatus(status).phrase, "content": content} for status in every
    }
