"""Decides where inference runs, so that a large request does not hold up small ones."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from recommender.errors import InputError, ShardrecError
from recommender.inference.predict import Prediction, Predictor
from recommender.inference.requests import Row

Reply = TypeVar("Reply")
_Waiting = tuple[Sequence[Row], asyncio.Future[Prediction]]
MAX_WAITING = 256
_BATCHED_ROWS = 32
# By a request's estimated work: up to the first it runs on the event loop, which spares it two
# changes of thread. Past the second it waits its turn among the large ones.
_INLINE_SECONDS = 0.01
LARGE_SECONDS = 0.05


class BusyError(ShardrecError):
    """Try again shortly."""


class Dispatcher:
    """Runs work on the event loop, on a thread for small work, or on one for large."""

    def __init__(self) -> None:
        self._batches: dict[Predictor, list[_Waiting]] = {}
        # Two lanes, so that a slow call of one kind is no reason for the other kind to wait.
        self._lanes = {large: ThreadPoolExecutor(1, "inference") for large in (False, True)}
        self._waiting = dict.fromkeys(self._lanes, 0)

    async def run(self, work: Callable[[], Reply], large: bool) -> Reply:
        if self._waiting[large] >= MAX_WAITING:
            raise BusyError("The server has too many requests waiting. Try again shortly.")
        self._waiting[large] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._lanes[large], work)
        finally:
            self._waiting[large] -= 1

    async def predict(
        self, predictor: Predictor, rows: Sequence[Row], context: Row | None, size: int
    ) -> Prediction:
        """Small requests that arrive in one turn of the event loop are scored together."""
        seconds = predictor.cost.of_rows(len(rows), size)
        if seconds > _INLINE_SECONDS:
            work = partial(predictor.predict, rows, context)
            return await self.run(work, large=seconds > LARGE_SECONDS)
        if context or len(rows) > _BATCHED_ROWS:
            return predictor.predict(rows, context)
        loop = asyncio.get_running_loop()
        if not self._batches:
            loop.call_soon(self._flush)
        reply = loop.create_future()
        self._batches.setdefault(predictor, []).append((rows, reply))
        result: Prediction = await reply
        return result

    def _flush(self) -> None:
        batches, self._batches = self._batches, {}
        for predictor, waiting in batches.items():
            _answer(predictor, [(rows, reply) for rows, reply in waiting if not reply.done()])


def _answer(predictor: Predictor, waiting: list[_Waiting]) -> None:
    try:
        joint = predictor.predict([row for rows, _ in waiting for row in rows])
    except Exception as error:
        if isinstance(error, InputError) and len(waiting) > 1:
            # Halving finds the bad requests, and leaves the others their answers.
            _answer(predictor, waiting[: len(waiting) // 2])
            _answer(predictor, waiting[len(waiting) // 2 :])
            return
        for _, reply in waiting:
            reply.set_exception(error)
        return
    start = 0
    for rows, reply in waiting:
        stop = start + len(rows)
        reply.set_result(joint.of_rows(slice(start, stop)))
        start = stop
