"""The operations behind the live-data routes.

Database calls run on their own threads, so they never block a thread that serves inference.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from embeddings.keys import canonical_id, id_key
from recommender.config.job import JobSpec
from recommender.data.dominance import NO_PERSON
from recommender.errors import ConflictError, NotFoundError, ShardrecError
from recommender.inference.items import ItemFinder
from recommender.log.visitors import as_user
from recommender.store.live_log import Subject
from recommender.store.manifest import DamagedError, Manifest
from service.home import DatabaseAwayError
from service.live import intake, users
from service.live.follower import Follower
from service.live.log import LiveLog
from service.live.settings import EVERY_MODEL
from service.live.sign_ins import NewSignIn
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel

Reply = TypeVar("Reply")
MAX_WAITING = 256  # pending database calls per model
_THREADS = 8
_THREADS_A_MODEL = 2  # so that calls blocked on one model's lock leave threads for other models
_CHECKPOINT_SECONDS = 2.0
_DATABASE_SECONDS = 20.0
_APPLY_SECONDS = 1.0  # how long a reply waits for its change to show in this process
_OWN_EVENTS_SECONDS = 0.25


class JobRecords(Protocol):
    """The part of the job queue that an erasure needs. A replica has no queue."""

    def unfinished_models(self) -> set[str]: ...

    def erase_user(self, user: str, model: str | None, visitors: Collection[int]) -> None: ...


class LiveGateway:
    """Reads and writes live data for the API. In its methods, `name` is a model's name."""

    def __init__(
        self,
        log: LiveLog,
        host: ModelHost,
        follower: Follower,
        planned_job: Callable[[str], JobSpec | None],
        jobs: JobRecords | None = None,
    ) -> None:
        """Create the gateway. A model with a `planned_job` accepts data before it has a version."""
        self._log = log
        self._host = host
        self._follower = follower
        self._planned_job = planned_job
        self._threads = ThreadPoolExecutor(_THREADS, "live")
        # Calls that read all events or all users wait here, and leave the other threads to writes.
        self._scans = ThreadPoolExecutor(1, "scan")
        self._jobs = jobs
        self._waiting: Counter[str] = Counter()
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _THREADS_A_MODEL)
        )

    async def add_events(
        self, name: str, given: Sequence[intake.Given], is_from_browser: bool = False
    ) -> intake.EventsTaken:
        model = await self.version_to_check_by(name)
        if is_from_browser:  # browser events must be validated against a version
            model = model or await self._host.get(name)

        def add() -> intake.EventsTaken:
            job = model.spec if model else self._job_of(name)
            events = intake.read_events(given, job, placeholders_of(model))
            unknown: list[str] = []
            if is_from_browser and model:
                events, unknown = intake.from_browser(events, name, model)
            taken = intake.record_events(self._log, name, events, model)
            self._follower.note_events(name, {event.user_id for event in events})
            return replace(taken, unknown_items=unknown) if unknown else taken

        return await self._run(name, add)

    async def sign_in(self, name: str, new: Sequence[NewSignIn]) -> None:
        """Assign each visitor's anonymous events so far to the account that signed in."""
        await self._run(name, partial(self._log.sign_in, name, new))
        self._follower.note_events(
            name, {id for each in new for id in (each.user_id, each.visitor_id)}
        )

    async def await_own_events(self, name: str, *users: object) -> None:
        """Wait up to 0.25 s for this process to apply the events it accepted for these users."""
        for user in users:
            if user is not None and self._follower.lacks_events(name, canonical_id(user) or ""):
                await self._caught_up(_OWN_EVENTS_SECONDS)

    async def scenarios(self, name: str, wanted: Sequence[str | None]) -> Mapping[str, str]:
        """Return the model's scenarios as JSON by name.

        If one of `wanted` is unknown, poll the log first: another process may have just stored it.
        """
        site = self._follower.site
        if any(each and each not in site.scenarios.get(name, ()) for each in wanted):
            await self._caught_up(_OWN_EVENTS_SECONDS)
        return site.scenarios.get(name, {})

    async def versions_with_traffic(self, name: str) -> list[int]:
        """Return the versions being served: none for a scheduled model without a version yet."""
        return (
            self._host.versions_with_traffic(name) if await self.version_to_check_by(name) else []
        )

    async def change(
        self, name: str, subject: Subject, given: Sequence[intake.Given]
    ) -> intake.ChangesTaken:
        model = await self.version_to_check_by(name)
        work = partial(intake.record_changes, self._log, name, subject, given, model)
        taken = await self._run(name, work)
        await self._caught_up(_APPLY_SECONDS)
        return taken

    async def forget(self, name: str | None, user: str) -> None:
        """Erase a user from one model or, if `name` is None, from all present and future ones."""
        assert self._jobs is not None
        user = intake.required_id(user, "id")
        names = {name} if name else set()
        if name is None:
            # Write the home-wide erasure first. A job that starts later reads it, and the model of
            # a job that started earlier is among those listed next.
            visitors = await self._visitors(await self._all_names(), user)
            await self._run(EVERY_MODEL, partial(self._log.forget, EVERY_MODEL, user, visitors))
            names = await self._all_names() | await asyncio.to_thread(self._jobs.unfinished_models)
        elif await asyncio.to_thread(self._planned_job, name) is None:
            self._host.registry.require(name)
        visitors = await self._visitors(names, user)
        for each in sorted(names):
            await self._run(each, partial(self._log.forget, each, user, visitors))
        await asyncio.to_thread(self._jobs.erase_user, user, name, visitors)
        await self._caught_up(_APPLY_SECONDS)
        if not await asyncio.to_thread(self._log.database.overwrite_deleted, _CHECKPOINT_SECONDS):
            raise DatabaseAwayError(
                "The user is no longer served, but another program is reading live.sqlite, so "
                "their rows cannot be overwritten yet. That happens when it ends. Call again then."
            )

    async def _visitors(self, names: Collection[str], user: str) -> set[int]:
        """Return the keys of the visitors that a user has signed in from.

        If no model knows the user, treat the id as a visitor id, as `profile` does.
        """
        links = [
            await self._run(
                name, partial(users.visitors_of, self._log, self._host.registry, name, user)
            )
            for name in names
        ]
        if all(each is None for each in links):
            return {id_key(visitor)} if (visitor := as_user(user)) else set()
        return {key for each in links for key in each or ()}

    async def profiles(self, user: str) -> dict[str, tuple[int | None, users.UserProfile]]:
        """Return each model's version number and profile for a user, by model name.

        If no model knows the user, treat the id as a visitor id.
        """
        user = intake.required_id(user, "id")
        found = await self._profiles(user) or await self._profiles(as_user(user) or user)
        if not found:
            raise NotFoundError("No model knows anything of this user.")
        return found

    async def _profiles(self, user: str) -> dict[str, tuple[int | None, users.UserProfile]]:
        """Return the user's profile from each model's live version, or else from its newest."""
        found: dict[str, tuple[int | None, users.UserProfile]] = {}
        for name in sorted(await self._all_names()):
            folders = self._host.registry.live_then_newest(name)
            version = int(folders[0].name) if folders else None
            work = partial(users.recorded_profile, self._log, name, user)
            if version is not None:
                work = partial(users.profile, self._log, await self._host.get(name, version), user)
            with suppress(NotFoundError):
                found[name] = (version, await self._run(name, work))
        return found

    async def _all_names(self) -> set[str]:
        await self._run(EVERY_MODEL, self._host.registry.refresh)
        with_live_data = await self._run(EVERY_MODEL, self._log.heads)
        return {*self._host.registry.names(), *with_live_data} - {EVERY_MODEL}

    async def profile(
        self, name: str, version: int | None, user: str
    ) -> tuple[int, users.UserProfile]:
        """Return the number of the version used, by default the live one, and a user's profile.

        If the model does not know the user, treat the id as a visitor id.
        """
        model = _with_catalogue(await self._host.get(name, version))
        user, read = intake.required_id(user, "id"), partial(users.profile, self._log, model)
        with suppress(NotFoundError):
            return model.version, await self._run(name, partial(read, user))
        return model.version, await self._run(name, partial(read, as_user(user) or user))

    async def search_users(
        self, name: str, version: int | None, text: str, limit: int
    ) -> tuple[int, list[users.FoundUser]]:
        model = _with_catalogue(await self._host.get(name, version))
        part = intake.required_id(text, "q") if text.strip() else ""
        found = await self._run(name, partial(users.search, self._log, model, part, limit))
        if part and len(found) < limit:
            work = partial(users.search_fields, self._log, model, part, limit)
            found += await asyncio.get_running_loop().run_in_executor(self._scans, work)
        return model.version, list({user.id: user for user in found}.values())[:limit]

    async def audience(
        self, name: str, version: int | None, items: Sequence[object], count: int
    ) -> tuple[int, users.FoundAudience]:
        model = _with_catalogue(await self._host.get(name, version))
        work = partial(users.audience, self._log, model, items, count)
        return model.version, await asyncio.get_running_loop().run_in_executor(self._scans, work)

    async def items(
        self,
        name: str,
        version: int | None,
        readable: Collection[str] | None,
        ask: Callable[[ItemFinder], Reply],
    ) -> tuple[int, Reply]:
        model = _with_catalogue(await self._host.get(name, version))
        return model.version, await asyncio.to_thread(ask, model.item_finder(readable))

    async def version_to_check_by(self, name: str) -> LoadedModel | None:
        """Return the live version to validate writes against, or None if none is being served.

        Writes are accepted without one, because live data belongs to the model and not to a
        version.
        """
        try:
            model = await self._host.get(name)
        except NotFoundError:
            if await self._run(EVERY_MODEL, partial(self._planned_job, name)) is None:
                raise
            return None
        except ShardrecError:
            return None
        return _with_catalogue(model)

    def _job_of(self, name: str) -> JobSpec | None:
        """Return an unserved model's job: that of a stored version, or else the planned one."""
        for folder in self._host.registry.live_then_newest(name):
            with suppress(DamagedError):
                return Manifest.read(folder).spec
        return self._planned_job(name)

    async def _run(self, name: str, work: Callable[[], Reply]) -> Reply:
        if self._waiting[name] >= MAX_WAITING:
            raise DatabaseAwayError("Too many calls are waiting for the live database.")
        self._waiting[name] += 1
        try:
            async with asyncio.timeout(_DATABASE_SECONDS), self._turns[name]:
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except TimeoutError:
            raise DatabaseAwayError("The live database does not answer.") from None
        finally:
            self._waiting[name] -= 1

    async def _caught_up(self, seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(self._follower.catch_up())], timeout=seconds)


def placeholders_of(model: LoadedModel | None) -> Collection[str]:
    return model.schema.placeholders if model else NO_PERSON


def _with_catalogue(model: LoadedModel) -> LoadedModel:
    if not model.schema.has_catalogue:
        raise ConflictError(f"{model.name} has no live data: its job file lacks `user` or `item`.")
    return model
