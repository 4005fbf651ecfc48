"""The blocking client. `async_client` mirrors it."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack
from weakref import WeakSet

import httpx

from shardrec_client import exchange
from shardrec_client.calls import Call
from shardrec_client.errors import InvalidRequestError, ShardrecError
from shardrec_client.event_queue import EventQueue, OnRefused, log_refused
from shardrec_client.inputs import Event
from shardrec_client.replies import Job
from shardrec_client.routes import Routes
from shardrec_client.waiting import POLL_SECONDS, JobWait

_clients: WeakSet["Client"] = WeakSet()


def _start_afresh_in_child() -> None:
    for client in _clients:
        client._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)


class Client(Routes):
    """A client for a shardrec server. Reuse one: it is safe across threads and after a fork.

    `timeout` is in seconds. A call that reads data or loads a model gets at least 300. A call is
    retried up to `retries` times, and only where that is safe. `http_options` are passed to
    `httpx.Client`.
    """

    def __init__(
        self,
        url: str = exchange.DEFAULT_URL,
        key: str | None = None,
        *,
        timeout: float = 10.0,
        retries: int = 2,
        **http_options: Any,
    ) -> None:
        self._settings = exchange.http_settings(url, key, http_options)
        self._http = httpx.Client(**self._settings)
        self._is_inherited = False
        self._timeout = timeout
        self._retries = retries
        self._batchers: WeakSet[EventBatcher] = WeakSet()
        _clients.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client and its batchers. Closing a batcher may raise `UnsentEventsError`."""
        with ExitStack() as closing:
            closing.callback(lambda: self._own_http().close())
            for batcher in self._batchers:
                closing.callback(batcher.close)

    def wait(
        self,
        job: Job | str,
        *,
        timeout: float | None = None,
        on_progress: Callable[[Job], object] | None = None,
    ) -> Job:
        """Wait until the job succeeds, and return it.

        Raise `JobFailedError` if it fails or is cancelled, and TimeoutError after `timeout`
        seconds.
        """
        waiting = JobWait(job, timeout)
        while True:
            try:
                now = self.job(waiting.id)
            except ShardrecError as error:
                if not waiting.outlasts(error):
                    raise
            else:
                if on_progress:
                    on_progress(now)
                if waiting.has_succeeded(now):
                    return now
            time.sleep(POLL_SECONDS)

    def event_batcher(
        self,
        model: str,
        *,
        batch_size: int = 1000,
        seconds: float = 0.5,
        on_refused: OnRefused = log_refused,
    ) -> "EventBatcher":
        """Return a batcher that sends events in the background, every `seconds` or full batch."""
        batcher = EventBatcher(self, model, EventQueue(batch_size, seconds, on_refused))
        self._batchers.add(batcher)
        return batcher

    def _start_afresh(self) -> None:
        self._is_inherited = True
        for batcher in self._batchers:
            batcher._start_afresh()

    def _own_http(self) -> httpx.Client:
        """Return this process's httpx client, creating a new one after a fork.

        On a connection shared with its parent, a child would read the parent's replies.
        """
        if self._is_inherited:
            self._http = httpx.Client(**self._settings)
            self._is_inherited = False
        return self._http

    def _send(self, call: Call[Any]) -> Any:
        outcome = self._attempt(call)
        for attempt in range(self._retries):
            pause = exchange.pause_before_retry(call, outcome, attempt)
            if pause is None:
                break
            time.sleep(pause)
            outcome = self._attempt(call)
        return exchange.reply_of(outcome, self._http.base_url)

    def _attempt(self, call: Call[Any]) -> exchange.Outcome:
        http = self._own_http()
        build = partial(exchange.build_request, http, call, self._timeout)
        try:
            if call.save_to:
                return _saved(http.send(build(), stream=True), call.save_to)
            if call.open_file is None:
                return http.send(build())
            with call.open_file() as file:
                blocks = iter(partial(file.read, exchange.BLOCK_BYTES), b"")
                return http.send(build(file, blocks))
        except httpx.RequestError as error:
            return error


def _saved(response: httpx.Response, path: Path) -> httpx.Response:
    with closing(response):
        if exchange.is_archive(response):
            with path.open("wb") as file:
                file.writelines(response.iter_bytes())
        else:
            response.read()
    return response


class EventBatcher:
    """Sends one model's events from a thread. While the server is unavailable, they stay queued."""

    def __init__(self, client: Client, model: str, queue: EventQueue) -> None:
        self._client = client
        self._model = model
        self._queue = queue
        self._start_afresh()
        atexit.register(self.close)

    def _start_afresh(self) -> None:
        """Reset the state. After a fork, the thread, locks and events belong to the parent."""
        self._queue.clear()
        self._sending = threading.RLock()
        self._adding = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add(self, **event: Unpack[Event]) -> None:
        """Queue an event without blocking. If 100,000 are waiting, flush first, which may raise."""
        if self._queue.is_full:
            self.flush()
        with self._adding:
            self._queue.add(event)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._send_until_closed, daemon=True)
                self._thread.start()
        if self._queue.is_due:
            self._wake.set()

    def flush(self) -> None:
        """Send the events added so far. If that raises, the unsent events stay queued."""
        with self._sending:
            left = len(self._queue)
            while left > 0 and self._queue:
                batch = self._queue.next_batch()
                try:
                    self._client.add_events(self._model, batch)
                except InvalidRequestError as error:
                    left -= self._queue.leave_out(batch, error)
                else:
                    left -= self._queue.confirm(batch)

    def close(self) -> None:
        """Send the remaining events, or raise `UnsentEventsError`, which holds them."""
        atexit.unregister(self.close)
        try:
            try:
                self.flush()  # before closing, so that `on_refused` can add a fixed event
            finally:
                with self._adding:
                    self._queue.is_closed = True
                self._wake.set()
            self.flush()
        except ShardrecError as error:
            with self._sending:
                raise self._queue.hand_back(error) from error

    def _send_until_closed(self) -> None:
        while not self._queue.is_closed:
            self._wake.wait(self._queue.seconds)
            self._wake.clear()
            try:
                if not self._queue.is_closed:
                    self.flush()
            except ShardrecError as error:
                self._queue.note_failure(error)
