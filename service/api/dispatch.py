"""Decides where inference runs, so that a large request does not hold up small ones."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeVar

from recommender.errors import InputError, ShardrecError
from recommender.inference.lists.recommend import Recommender, batch_key
from recommender.inference.predict import Prediction, Predictor
from recommender.inference.query import ItemQuery, Recommendation, UserQuery
from recommender.inference.requests import Row

Call = TypeVar("Call")
Reply = TypeVar("Reply")
_Waiting = tuple[Sequence[Row], asyncio.Future[Prediction]]
MAX_WAITING = 256
_BATCHED_ROWS = 32
_BATCHED_LISTS = 64
_QUIET_TURNS = 3
# Thresholds on a request's estimated run time. Up to _INLINE_SECONDS it runs on the event loop,
# which saves two thread switches. Above LARGE_SECONDS it queues for the large-request thread.
_INLINE_SECONDS = 0.015
LARGE_SECONDS = 0.05
# The limit on the sum of a batch's single-call estimates. The batch runs several times faster.
_LIST_BATCH_SECONDS = 0.4


class BusyError(ShardrecError):
    """The server is overloaded. The caller should retry shortly."""


@dataclass(frozen=True, slots=True)
class _ListCall:
    """A `recommend` call that waits for its batch."""

    user: UserQuery
    query: ItemQuery
    seconds: float
    reply: asyncio.Future[Recommendation]


class Dispatcher:
    """Runs inference on the event loop, on a thread for small requests, or on one for large."""

    def __init__(self) -> None:
        self._batches: dict[Predictor, list[_Waiting]] = {}
        self._lists: dict[tuple[Recommender, Hashable], list[_ListCall]] = {}
        self._listing: asyncio.Task[None] | None = None
        # One thread for small calls and one for large, so that neither kind delays the other.
        self._lanes = {large: ThreadPoolExecutor(1, "inference") for large in (False, True)}
        self._waiting = dict.fromkeys(self._lanes, 0)

    async def run(self, work: Callable[[], Reply], large: bool) -> Reply:
        with self._among_the_waiting(large):
            return await asyncio.get_running_loop().run_in_executor(self._lanes[large], work)

    @contextmanager
    def _among_the_waiting(self, large: bool) -> Iterator[None]:
        if self._waiting[large] >= MAX_WAITING:
            raise BusyError("The server has too many requests waiting. Try again shortly.")
        self._waiting[large] += 1
        try:
            yield
        finally:
            self._waiting[large] -= 1

    async def recommend(
        self, recommender: Recommender, user: UserQuery, query: ItemQuery, seconds: float
    ) -> Recommendation:
        """Return recommendations, batching small calls that are waiting at the same time.

        `seconds` is the call's estimated run time.
        """
        key = None if seconds > LARGE_SECONDS else batch_key(user, query)
        if key is None:
            work = partial(recommender.recommend, user, query)
            return await self.run(work, large=seconds > LARGE_SECONDS)
        with self._among_the_waiting(large=False):
            call = _ListCall(user, query, seconds, asyncio.get_running_loop().create_future())
            self._lists.setdefault((recommender, key), []).append(call)
            if self._listing is None or self._listing.done():
                self._listing = asyncio.create_task(self._answer_lists())
            return await call.reply

    async def _answer_lists(self) -> None:
        """Answer the waiting calls one batch at a time, so that the next batch fills meanwhile."""
        while self._lists:
            await self._let_calls_arrive()
            recommender, _ = key = next(iter(self._lists))
            calls = self._lists.pop(key)
            totals = list(accumulate(call.seconds for call in calls))
            count = min(bisect_right(totals, _LIST_BATCH_SECONDS), _BATCHED_LISTS)
            if calls[count:]:
                self._lists[key] = calls[count:]  # requeue behind other models and filters
            queries = [(call.user, call.query) for call in calls[:count]]
            work = partial(_outcomes, recommender.recommend_batch, queries)
            outcomes = await asyncio.get_running_loop().run_in_executor(self._lanes[False], work)
            _settle([call.reply for call in calls[:count]], outcomes)

    async def _let_calls_arrive(self) -> None:
        """Yield to the event loop until calls stop arriving or a batch is full. There is no timer.

        A batch costs as much as several single calls, and one that started now would compete with
        the loop for the GIL. A request takes two iterations of the loop to get here.
        """
        quiet_turns = 0
        while quiet_turns < _QUIET_TURNS and sum(map(len, self._lists.values())) < _BATCHED_LISTS:
            before = self._waiting[False]
            await asyncio.sleep(0)
            quiet_turns = quiet_turns + 1 if self._waiting[False] == before else 0

    async def predict(
        self, predictor: Predictor, rows: Sequence[Row], context: Row | None, size: int
    ) -> Prediction:
        """Score rows, batching small requests that arrive in one iteration of the event loop.

        `size` is the length of the request's body in bytes.
        """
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
            requests, replies = zip(*waiting, strict=True)
            _settle(replies, _outcomes(partial(_predict_batch, predictor), requests))


def _predict_batch(predictor: Predictor, requests: Sequence[Sequence[Row]]) -> list[Prediction]:
    joint = predictor.predict([row for rows in requests for row in rows])
    bounds = accumulate(map(len, requests), initial=0)
    return [joint.of_rows(slice(start, stop)) for start, stop in pairwise(bounds)]


def _outcomes(
    answer: Callable[[Sequence[Call]], Sequence[Reply]], calls: Sequence[Call]
) -> Sequence[Reply | Exception]:
    """Return each call's result or exception.

    After an InputError the batch is bisected, so that only the invalid calls fail.
    """
    try:
        return answer(calls)
    except Exception as error:
        if not isinstance(error, InputError) or len(calls) == 1:
            return [error] * len(calls)
    middle = len(calls) // 2
    return [*_outcomes(answer, calls[:middle]), *_outcomes(answer, calls[middle:])]


def _settle(
    replies: Sequence[asyncio.Future[Reply]], outcomes: Sequence[Reply | Exception]
) -> None:
    for reply, outcome in zip(replies, outcomes, strict=True):
        if reply.done():  # its request was cancelled
            continue
        if isinstance(outcome, Exception):
            reply.set_exception(outcome)
        else:
            reply.set_result(outcome)
