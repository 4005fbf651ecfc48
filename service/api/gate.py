"""What happens around every request: access, size limits, its id, its log line and metrics."""

import logging
import os
import re
import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api import logs, metrics
from service.api.access import Access
from service.api.config import MAX_BODY_BYTES, MAX_UPLOAD_BYTES, keys
from service.api.problems import TooLargeError, problem

MAX_IN_FLIGHT = 2048
_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._access, self._in_flight = app, Access(*keys()), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, headers, status = time.perf_counter(), dict(scope["headers"]), 0
        id = headers.get(b"x-request-id", b"")
        id = id if _REQUEST_ID.fullmatch(id) else os.urandom(8).hex().encode()
        limit = MAX_UPLOAD_BYTES if scope["path"].startswith("/v1/data/") else MAX_BODY_BYTES
        room = limit

        async def counted() -> Message:
            nonlocal room
            message = await receive()
            if (room := room - len(message.get("body", b""))) < 0:
                raise TooLargeError(_too_large(limit))
            return message

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                own = [(b"x-request-id", id), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message["headers"], *own]
            await send(message)

        app: ASGIApp | None = self._access.refusal(scope["path"], headers)
        if app is None and int(headers.get(b"content-length", 0)) > limit:
            app = problem(413, _too_large(limit))
        if app is None and self._in_flight >= MAX_IN_FLIGHT:
            app = problem(503, "The server has too many requests in hand. Try again shortly.")
        self._in_flight += 1
        try:
            await (app or self._app)(scope, counted, stamped)
        except ClientDisconnect:
            status = 499
        except Exception:
            fields = {"request_id": id.decode()}
            logging.getLogger("shardrec").exception("A request failed.", extra={"fields": fields})
            if not status:
                detail = f"The server failed. Its log has the cause, under {id.decode()}."
                await problem(500, detail)(scope, counted, stamped)
        finally:
            self._in_flight -= 1
            seconds = time.perf_counter() - started
            metrics.observe(getattr(scope.get("route"), "path", "other"), status, seconds)
            logs.request(id.decode(), scope["method"], scope["path"], status, seconds)


def _too_large(limit: int) -> str:
    return f"The body is larger than the limit of {limit >> 20:,} MiB."
