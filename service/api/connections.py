"""Connection limits that uvicorn lacks: timeouts, header size and the number of connections.

A connection waits for its client while a request's head (request line and headers) or body is due,
or while a reply is unread. One timer per process checks all connections every second, so that
requests need no timers of their own.
"""

from __future__ import annotations

import asyncio
import heapq
import time
from enum import Enum, auto
from operator import attrgetter
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from service.api.config import is_upload
from service.api.problems import problem
from service.api.processes import connection_limit

MAX_HEAD_BYTES = 64 << 10
MAX_UNREAD_BYTES = 256 << 20
MAX_PIPELINED = 64
PAUSE_SECONDS = 30.0  # limit for a whole head, and between the blocks of a body or a reply
BODY_SECONDS = 58.0  # limit for a whole body, except uploads; the sweep adds up to 1 s
_SWEEP_SECONDS = 1.0


class _Due(Enum):
    """What the client should send next."""

    NOTHING = auto()
    ANOTHER_REQUEST = auto()  # or nothing: uvicorn closes a connection that stays idle
    HEAD = auto()
    BODY = auto()


class GuardedProtocol(HttpToolsProtocol):
    """uvicorn's protocol for one connection, which it closes if the client stalls or floods."""

    _is_sweeping: ClassVar[bool] = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0
        self._is_in_head = False
        self._unread_bytes = 0
        self._reply_progress_at = time.monotonic()
        self._expect(_Due.HEAD)
        if len(self.connections) > connection_limit():
            _make_room(self.connections)
        if not GuardedProtocol._is_sweeping:
            GuardedProtocol._is_sweeping = True
            self.loop.call_later(_SWEEP_SECONDS, _sweep, self.loop, self.connections)

    def data_received(self, data: bytes) -> None:
        if self._due is _Due.ANOTHER_REQUEST:
            self._expect(_Due.HEAD)
        # The parser buffers a header until it ends. Its callbacks reset this count.
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse_head()

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        if self._head_bytes > MAX_HEAD_BYTES:  # this count may include body bytes
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > MAX_HEAD_BYTES:
                self._refuse_head()
        if len(self.pipeline) >= MAX_PIPELINED:
            self._refuse(503, "Too many requests were sent ahead of their replies.")
        if not self.transport.is_closing():
            super().on_headers_complete()
            self._head_bytes = 0
            self._expect(_Due.BODY)

    def on_body(self, body: bytes) -> None:
        if not self.transport.is_closing():
            self._head_bytes = 0
            self._last_heard = time.monotonic()
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.transport.is_closing():
            self._head_bytes = 0
            self._expect(_Due.HEAD if self.cycle.response_complete else _Due.NOTHING)
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._due is _Due.NOTHING and not self.pipeline:
            self._expect(_Due.HEAD if self._is_in_head else _Due.ANOTHER_REQUEST)
        super().on_response_complete()

    def _expect(self, due: _Due) -> None:
        self._due = due
        self._due_since = self._last_heard = time.monotonic()

    def enforce_deadlines(self, now: float) -> None:
        """Close the connection if the client has stopped reading or is too slow to send."""
        unread = self.transport.get_write_buffer_size()
        if not unread or unread != self._unread_bytes:
            self._reply_progress_at = now
        self._unread_bytes = unread
        if now - self._reply_progress_at > PAUSE_SECONDS:
            self.transport.abort()
        elif self.flow.read_paused or unread:
            self._last_heard = now  # it is not the client's turn to send
        elif self._due in (_Due.HEAD, _Due.BODY) and now - self._last_heard > PAUSE_SECONDS:
            self._refuse(408, f"The request stalled for {PAUSE_SECONDS:g} seconds.")
        elif self._due is _Due.BODY and now - self._due_since > BODY_SECONDS:
            is_being_stored = is_upload(self.cycle.scope) and not self.cycle.response_complete
            if not is_being_stored:
                self._refuse(408, f"The body took more than {BODY_SECONDS:g} seconds to arrive.")

    def _refuse_head(self) -> None:
        self._refuse(431, f"The headers are larger than the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def _refuse(self, status: int, detail: str) -> None:
        """Close the connection, first sending an error reply unless a reply has already started."""
        if self.transport.is_closing():
            return
        if self._due is _Due.HEAD or (self._due is _Due.BODY and not self.cycle.response_started):
            response = problem(status, detail, Connection="close")
            head = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
            self.transport.write(STATUS_LINE[status] + head + b"\r\n" + response.body)
        if self.cycle is not None:
            self.cycle.disconnected = True  # so that the application writes nothing more
        self.transport.close()


def _make_room(connections: set[Any]) -> None:
    """Close the longest-silent connections, because a new connection may be a health probe.

    About 1% of the waiting connections are closed at once, so that not every new connection needs a
    scan of all of them.
    """
    still_open = [connection for connection in connections if not connection.transport.is_closing()]
    if len(still_open) <= connection_limit():
        return
    waited_on = [connection for connection in still_open if connection._due is not _Due.NOTHING]
    count = 1 + len(waited_on) // 100
    for connection in heapq.nsmallest(count, waited_on, key=attrgetter("_last_heard")):
        connection._refuse(503, "The server has too many connections.")


def _sweep(loop: asyncio.AbstractEventLoop, connections: set[Any]) -> None:
    loop.call_later(_SWEEP_SECONDS, _sweep, loop, connections)
    now = time.monotonic()
    for connection in list(connections):
        connection.enforce_deadlines(now)
    _limit_unread_replies(connections)


def _limit_unread_replies(connections: set[Any]) -> None:
    """Abort the longest-stalled connections once unread replies exceed `MAX_UNREAD_BYTES`.

    A reply stays in memory until the client reads it.
    """
    unread = 0
    holding = [connection for connection in connections if connection._unread_bytes]
    for connection in sorted(holding, key=attrgetter("_reply_progress_at"), reverse=True):
        if unread > MAX_UNREAD_BYTES:
            connection.transport.abort()
        unread += connection._unread_bytes
