"""What the routes about live data call. No thread that answers inference waits for the database."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from embeddings.keys import canonical_id
from recommender.config.job import JobSpec
from recommender.errors import ConflictError, NotFoundError, ShardrecError
from recommender.inference.items import ItemFinder
from recommender.store.live_log import Subject
from recommender.store.manifest import DamagedError, Manifest
from service.live import intake, users
from service.live.follower import Follower
from service.live.log import LiveLog
from service.live.settings import DatabaseAwayError
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel

Reply = TypeVar("Reply")
MAX_WAITING = 256
_THREADS = 4
_DATABASE_SECONDS = 20.0
_APPLY_SECONDS = 1.0  # that a change's reply waits for it to show in this process
_OWN_EVENTS_SECONDS = 0.25


class LiveGateway:
    """Each method takes the model's name."""

    def __init__(
        self,
        log: LiveLog,
        host: ModelHost,
        follower: Follower,
        planned_job: Callable[[str], JobSpec | None],
    ) -> None:
        """A model that has a `planned_job` takes live data before its first version."""
        self._log = log
        self._host = host
        self._follower = follower
        self._planned_job = planned_job
        self._threads = ThreadPoolExecutor(_THREADS, "live")
        self._waiting = 0

    async def add_events(self, name: str, given: Sequence[intake.Given]) -> intake.EventsTaken:
        model = await self._version_to_check_by(name)

        def add() -> intake.EventsTaken:
            events = intake.read_events(given, model.spec if model else self._job_of(name))
            taken = intake.record_events(self._log, name, events, model)
            self._follower.note_events(name, {event.user_id for event in events})
            return taken

        return await self._run(add)

    async def await_own_events(self, name: str, user: object) -> None:
        """So that a user's next call to this process reflects what it has just taken for them."""
        if user is not None and self._follower.lacks_events(name, canonical_id(user) or ""):
            await self._caught_up(_OWN_EVENTS_SECONDS)

    async def change(self, name: str, subject: Subject, given: Sequence[intake.Given]) -> list[str]:
        model = await self._version_to_check_by(name)
        work = partial(intake.record_changes, self._log, name, subject, given, model)
        new_fields = await self._run(work)
        await self._caught_up(_APPLY_SECONDS)
        return new_fields

    async def forget(self, name: str, user: str) -> None:
        await self._version_to_check_by(name)
        await self._run(partial(self._log.forget, name, intake.required_id(user, "id")))
        await self._caught_up(_APPLY_SECONDS)

    async def profile(
        self, name: str, version: int | None, user: str
    ) -> tuple[int, users.UserProfile]:
        """With the number of the version, which is the live one unless given. So the next two."""
        model = _with_catalogue(await self._host.get(name, version))
        work = partial(users.profile, self._log, model, intake.required_id(user, "id"))
        return model.version, await self._run(work)

    async def search_users(
        self, name: str, version: int | None, text: str, limit: int
    ) -> tuple[int, list[users.FoundUser]]:
        model = _with_catalogue(await self._host.get(name, version))
        part = intake.required_id(text, "q") if text.strip() else ""
        return model.version, await self._run(partial(users.search, self._log, model, part, limit))

    async def items(
        self, name: str, version: int | None, ask: Callable[[ItemFinder], Reply]
    ) -> tuple[int, Reply]:
        model = _with_catalogue(await self._host.get(name, version))
        return model.version, await asyncio.to_thread(ask, ItemFinder(model.served.data))

    async def _version_to_check_by(self, name: str) -> LoadedModel | None:
        """None where no version is being served. What is written outlives versions."""
        try:
            model = await self._host.get(name)
        except NotFoundError:
            if self._planned_job(name) is None:
                raise
            return None
        except ShardrecError:
            return None
        return _with_catalogue(model)

    def _job_of(self, name: str) -> JobSpec | None:
        """Of a model that is not being served."""
        for folder in self._host.registry.live_then_newest(name):
            with suppress(DamagedError):
                return JobSpec.model_validate(Manifest.read(folder).job)
        return self._planned_job(name)

    async def _run(self, work: Callable[[], Reply]) -> Reply:
        if self._waiting >= MAX_WAITING:
            raise DatabaseAwayError("Too many calls are waiting for the live database.")
        self._waiting += 1
        try:
            async with asyncio.timeout(_DATABASE_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except TimeoutError:
            raise DatabaseAwayError("The live database does not answer.") from None
        finally:
            self._waiting -= 1

    async def _caught_up(self, seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(self._follower.catch_up())], timeout=seconds)


def _with_catalogue(model: LoadedModel) -> LoadedModel:
    if not model.schema.has_catalogue:
        raise ConflictError(f"{model.name} has no live data: its job file lacks `user` or `item`.")
    return model
