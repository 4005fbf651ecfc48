"""The client for asyncio. It mirrors `sync_client`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Self, Unpack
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


class AsyncClient(Routes):
    """The asyncio version of `Client`. `http_options` are passed to `httpx.AsyncClient`."""

    def __init__(
        self,
        url: str = exchange.DEFAULT_URL,
        key: str | None = None,
        *,
        timeout: float = 10.0,
        retries: int = 2,
        **http_options: Any,
    ) -> None:
        self._http = httpx.AsyncClient(**exchange.http_settings(url, key, http_options))
        self._timeout = timeout
        self._retries = retries
        self._batchers: WeakSet[AsyncEventBatcher] = WeakSet()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the client and its batchers. Closing a batcher may raise `UnsentEventsError`."""
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self._http.aclose)
            for batcher in self._batchers:
                closing.push_async_callback(batcher.close)

    async def wait(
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
                now = await self.job(waiting.id)
            except ShardrecError as error:
                if not waiting.outlasts(error):
                    raise
            else:
                if on_progress:
                    on_progress(now)
                if waiting.has_succeeded(now):
                    return now
            await asyncio.sleep(POLL_SECONDS)

    def event_batcher(
        self,
        model: str,
        *,
        batch_size: int = 1000,
        seconds: float = 0.5,
        on_refused: OnRefused = log_refused,
    ) -> "AsyncEventBatcher":
        """Return a batcher that sends events in the background, every `seconds` or full batch."""
        batcher = AsyncEventBatcher(self, model, EventQueue(batch_size, seconds, on_refused))
        self._batchers.add(batcher)
        return batcher

    async def _send_async(self, call: Call[Any]) -> Any:
        outcome = await self._attempt(call)
        for attempt in range(self._retries):
            pause = exchange.pause_before_retry(call, outcome, attempt)
            if pause is None:
                break
            await asyncio.sleep(pause)
            outcome = await self._attempt(call)
        return exchange.reply_of(outcome, self._http.base_url)

    async def _attempt(self, call: Call[Any]) -> exchange.Outcome:
        build = partial(exchange.build_request, self._http, call, self._timeout)
        try:
            if call.save_to:
                return await _saved(await self._http.send(build(), stream=True), call.save_to)
            if call.open_file is None:
                return await self._http.send(build())
            with await asyncio.to_thread(call.open_file) as file:
                return await self._http.send(build(file, _blocks(file)))
        except httpx.RequestError as error:
            return error


async def _saved(response: httpx.Response, path: Path) -> httpx.Response:
    async with aclosing(response):
        if exchange.is_archive(response):
            with path.open("wb") as file:
                async for block in response.aiter_bytes():
                    await asyncio.to_thread(file.write, block)
        else:
            await response.aread()
    return response


async def _blocks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while True:
        block = await asyncio.to_thread(file.read, exchange.BLOCK_BYTES)
        if not block:
            return
        yield block


class AsyncEventBatcher:
    """Sends one model's events from a task. While the server is unavailable, they stay queued."""

    def __init__(self, client: AsyncClient, model: str, queue: EventQueue) -> None:
        self._client = client
        self._model = model
        self._queue = queue
        self._sending = asyncio.Lock()
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def add(self, **event: Unpack[Event]) -> None:
        """Queue an event without blocking. If 100,000 are waiting, flush first, which may raise."""
        if self._queue.is_full:
            await self.flush()
        self._queue.add(event)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._send_until_closed())
        if self._queue.is_due:
            self._wake.set()

    async def flush(self) -> None:
        """Send the events added so far. If that raises, the unsent events stay queued."""
        async with self._sending:
            left = len(self._queue)
            while left > 0:
                batch = self._queue.next_batch()
                try:
                    await self._client.add_events(self._model, batch)
                except InvalidRequestError as error:
                    left -= self._queue.leave_out(batch, error)
                else:
                    left -= self._queue.confirm(batch)

    async def close(self) -> None:
        """Send the remaining events, or raise `UnsentEventsError`, which holds them."""
        self._queue.is_closed = True
        self._wake.set()
        if self._task:
            await self._task
        try:
            await self.flush()
        except ShardrecError as error:
            raise self._queue.hand_back(error) from error

    async def _send_until_closed(self) -> None:
        while not self._queue.is_closed:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), self._queue.seconds)
            self._wake.clear()
            try:
                if not self._queue.is_closed:
                    await self.flush()
            except ShardrecError as error:
                self._queue.note_failure(error)
