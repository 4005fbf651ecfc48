"""Middleware for every request: access control, size limits, request ids, logging and metrics."""

import logging
import os
import re
import time

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recommender.errors import ShardrecError
from service.api import logs, metrics
from service.api.access import AccessPolicy
from service.api.config import MAX_BODY_BYTES, MAX_UPLOAD_BYTES, is_upload
from service.api.dispatch import BusyError
from service.api.grants import IN_SCOPE
from service.api.problems import as_problem, problem, require_size

MAX_IN_FLIGHT = 2048
MAX_BUFFERED_BYTES = 256 << 20
MAX_TOKEN_BODY_BYTES = 128 << 10
_SMALL_BODY_BYTES = 1 << 16  # always accepted: the connection limit bounds their total size
_PROBES = ("/healthz", "/readyz")
_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")
log = logging.getLogger("shardrec")


class RequestMiddleware:
    """ASGI middleware that checks access, sheds load, and logs and times each request."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app = app
        self._access = access
        self._in_flight = 0
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        headers = dict(scope["headers"])
        status = 0  # until the reply starts
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = os.urandom(8).hex().encode()

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")]
                added += self._access.cors_headers(scope["method"], headers)
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            if preflight := self._access.preflight(scope["method"], headers):
                return await preflight(scope, receive, send_with_headers)
            grant = scope[IN_SCOPE] = await self._access.grant(
                scope["method"], scope["path"], headers
            )
            if is_upload(scope):
                require_size(int(headers.get(b"content-length", 0)), MAX_UPLOAD_BYTES)
                await self._admit(scope, _limited(receive, MAX_UPLOAD_BYTES), send_with_headers)
            else:
                # Paths outside /v1/ may need no key, so they must not use up the body buffer.
                limit = MAX_BODY_BYTES if scope["path"].startswith("/v1/") else _SMALL_BODY_BYTES
                limit = MAX_TOKEN_BODY_BYTES if grant.person else limit
                require_size(int(headers.get(b"content-length", 0)), limit)
                await self._admit_when_read(scope, receive, send_with_headers, limit)
        except ClientDisconnect:
            status = 499  # nginx's code for a client that left
        except Exception as error:
            response = _error_response(error, request_id.decode())
            if not status:
                await response(scope, receive, send_with_headers)
        finally:
            seconds = time.perf_counter() - started
            metrics.observe(getattr(scope.get("route"), "path", "other"), status, seconds)
            logs.request(request_id.decode(), scope["method"], scope["path"], status, seconds)

    async def _admit_when_read(
        self, scope: Scope, receive: Receive, send: Send, limit: int
    ) -> None:
        """Read the whole body before admitting the request, so a slow sender is not in flight."""
        blocks: list[bytes] = []
        size = 0
        reserved = 0  # this request's part of `_buffered_bytes`
        try:
            more = True
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                more = message.get("more_body", False)
                blocks.append(message["body"])
                size += len(message["body"])
                if size > _SMALL_BODY_BYTES:
                    require_size(size, limit)
                    self._buffered_bytes += size - reserved
                    reserved = size
                    if self._buffered_bytes > MAX_BUFFERED_BYTES:
                        raise BusyError(
                            "The server holds too many large requests. Try again shortly."
                        )
            unread: list[Message] = [{"type": "http.request", "body": b"".join(blocks)}]
            blocks.clear()

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._admit(scope, replay, send)
        finally:
            self._buffered_bytes -= reserved

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._in_flight >= MAX_IN_FLIGHT and scope["path"] not in _PROBES:
            raise BusyError("The server has too many requests in progress. Try again shortly.")
        self._in_flight += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight -= 1


def _error_response(error: Exception, request_id: str) -> Response:
    """Return the reply for an error.

    An unexpected error is logged, and the client gets only the request id to look it up by.
    """
    response = as_problem(error) if isinstance(error, ShardrecError) else None
    if response is not None:
        return response
    log.error("A request failed.", exc_info=error, extra={"fields": {"request_id": request_id}})
    return problem(500, f"The server failed. Its log has the cause, under {request_id}.")


def _limited(receive: Receive, limit: int) -> Receive:
    """Wrap `receive` so that it raises TooLargeError once the body exceeds `limit` bytes."""
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        require_size(size, limit)
        return message

    return counted
