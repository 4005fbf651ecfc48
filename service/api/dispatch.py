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
# By a request's estimated work: up to the first it runs on the event loop, which spares it two
# changes of thread. Past the second it waits its turn among the large ones.
_INLINE_SECONDS = 0.015
LARGE_SECONDS = 0.05
_LIST_BATCH_SECONDS = 0.4  # of estimates for lone calls, which a batch beats several times over


class BusyError(ShardrecError):
    """Try again shortly."""


@dataclass(frozen=True, slots=True)
class _ListCall:
    """A `recommend` call that waits for its batch."""

    user: UserQuery
    query: ItemQuery
    seconds: float
    reply: asyncio.Future[Recommendation]


class Dispatcher:
    """Runs work on the event loop, on a thread for small work, or on one for large."""

    def __init__(self) -> None:
        self._batches: dict[Predictor, list[_Waiting]] = {}
        self._lists: dict[tuple[Recommender, Hashable], list[_ListCall]] = {}
        self._listing: asyncio.Task[None] | None = None
        # Two lanes, so that a slow call of one kind is no reason for the other kind to wait.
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
        """Small calls that wait for their thread at the same time are searched together."""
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
        """One batch at a time, so that the next one fills up meanwhile."""
        while self._lists:
            await self._let_calls_arrive()
            recommender, _ = key = next(iter(self._lists))
            calls = self._lists.pop(key)
            totals = list(accumulate(call.seconds for call in calls))
            count = min(bisect_right(totals, _LIST_BATCH_SECONDS), _BATCHED_LISTS)
            if calls[count:]:
                self._lists[key] = calls[count:]  # behind those of other models and filters
            queries = [(call.user, call.query) for call in calls[:count]]
            work = partial(_outcomes, recommender.recommend_batch, queries)
            outcomes = await asyncio.get_running_loop().run_in_executor(self._lanes[False], work)
            _settle([call.reply for call in calls[:count]], outcomes)

    async def _let_calls_arrive(self) -> None:
        """Yield to the event loop for as long as it has requests to read. There is no timer.

        A batch costs as much as several lists, and one that began now would fight the loop for the
        GIL. A request takes two turns of the loop to get here.
        """
        quiet_turns = 0
        while quiet_turns < _QUIET_TURNS and sum(map(len, self._lists.values())) < _BATCHED_LISTS:
            before = self._waiting[False]
            await asyncio.sleep(0)
            quiet_turns = quiet_turns + 1 if self._waiting[False] == before else 0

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
            requests, replies = zip(*waiting, strict=True)
            _settle(replies, _outcomes(partial(_predict_batch, predictor), requests))


def _predict_batch(predictor: Predictor, requests: Sequence[Sequence[Row]]) -> list[Prediction]:
    joint = predictor.predict([row for rows in requests for row in rows])
    bounds = accumulate(map(len, requests), initial=0)
    return [joint.of_rows(slice(start, stop)) for start, stop in pairwise(bounds)]


def _outcomes(
    answer: Callable[[Sequence[Call]], Sequence[Reply]], calls: Sequence[Call]
) -> Sequence[Reply | Exception]:
    """For each call. Halving finds the bad ones, and leaves the others their answers."""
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
