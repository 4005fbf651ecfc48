"""Keeps versions in memory for serving, and follows each model's live pointer."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

from embeddings.keys import MISSING_KEY
from recommender.data.frame import fold
from recommender.errors import NotFoundError, ShardrecError, quoted
from recommender.inference.requests import Row
from service.allocator import release_freed_memory
from service.home import file_stamp
from service.registry.loaded import LoadedModel
from service.registry.traffic import Split
from service.registry.versions import Registry

_OTHER_VERSIONS = 4  # kept in memory besides those with traffic; the oldest load is evicted first
_WAIT_SECONDS = 0.25  # for a newly live version, before the old one answers instead
_RETRY_SECONDS = 5.0  # between attempts at a version that failed to load
log = logging.getLogger("shardrec")


@dataclass
class _LiveLoad:
    """One attempt to load the version that a live pointer names."""

    pointer: str
    stamp: tuple[int, int] | None
    """The `file_stamp` of the pointer's file, which changes when the pointer moves."""
    started_at: float
    loading: Future[None] = field(init=False)
    is_done: bool = False
    """A copy of `loading.done()`, which spares every request the future's lock."""
    failure: ShardrecError | None = None
    """The load's error, if any. It has no traceback, which would keep a model in memory."""


@dataclass(frozen=True, slots=True)
class Routed:
    """The version that answers a request."""

    model: LoadedModel
    split: int | None = None
    """The id of the traffic split that chose the version, if any."""
    foreign_columns: frozenset[str] = frozenset()
    """The columns that only other versions of a running split read, normalized by `fold`."""
    unit: int = MISSING_KEY
    """The key of the visitor or user by which a split is assigned and lists are counted."""

    def own_values(self, row: Row) -> Row:
        """Return the row without the columns that only other versions of the split read.

        A caller cannot tell which version will answer, and so sends the columns of all of them.
        """
        if not self.foreign_columns:
            return row
        return {
            name: value for name, value in row.items() if fold(name) not in self.foreign_columns
        }


@dataclass(frozen=True)
class _LoadedSplit:
    """A running split, with those of its versions that could be loaded."""

    split: Split
    models: dict[int, LoadedModel]

    @cached_property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(model.schema.spellings for model in self.models.values()))


class ModelHost:
    """Hands out loaded models, and swaps in a newly live version without pausing requests.

    Only the loader's one thread changes `live`, `refused` and the other versions in memory.
    """

    def __init__(self, registry: Registry, device: str = "cpu") -> None:
        self.registry = registry
        self._device = device
        self.live: dict[str, LoadedModel] = {}
        self.refused: dict[str, str] = {}
        """The reason why a model's live or split version could not be loaded, by model name."""
        self._splits: dict[str, _LoadedSplit] = {}
        self._live_loads: dict[str, _LiveLoad] = {}
        self._others: dict[tuple[str, int], LoadedModel] = {}
        self._loader = ThreadPoolExecutor(1, "loader")
        self._lock = threading.Lock()
        self.prepare: Callable[[LoadedModel], None] = lambda model: None
        """A hook called on each version before it takes traffic. It may raise to reject it."""

    def in_memory(self) -> list[LoadedModel]:
        # `dict.copy` is atomic, so the loader's thread cannot interfere.
        models = [*self.live.copy().values(), *self._others.copy().values()]
        for split in self._splits.copy().values():
            models += split.models.values()
        return list(dict.fromkeys(models))

    def is_split(self, name: str) -> bool:
        return name in self._splits

    async def route(
        self, name: str, version: int | None, user: object, visitor: object = None
    ) -> Routed:
        """Choose the named version, else the person's version in a split, else the live one."""
        model = await self.get(name, version)
        unit, text = model.split_unit(user, visitor)
        running = self._splits.get(name)
        if running is None or version is not None:
            return Routed(model, unit=unit)
        theirs = running.models.get(running.split.version_for(name, text)) if text else None
        if theirs and theirs.is_intact():
            foreign = running.columns.difference(theirs.schema.spellings)
            return Routed(theirs, running.split.id, foreign, unit)
        return Routed(model, None, running.columns.difference(model.schema.spellings), unit)

    def versions_with_traffic(self, name: str) -> list[int]:
        running = self._splits.get(name)
        return list({self.live[name].version, *(running.models if running else ())})

    async def get(self, name: str, version: int | None = None) -> LoadedModel:
        """Return a loaded version, by default the live one.

        After a promotion, the old version keeps answering until the new one is loaded and warm.
        """
        if version is not None:
            loaded = self._in_memory(name, version)
            return loaded or await asyncio.wrap_future(self.load(name, version))
        loaded = self._intact_live(name)
        attempt = self._follow(name, is_served=loaded is not None)
        if loaded and attempt.is_done and loaded is self.live.get(name):
            return loaded
        # Wait briefly: a small model loads at once, and whoever just promoted it expects to get it.
        wait_seconds = attempt.started_at + _WAIT_SECONDS - time.monotonic()
        if loaded is None or wait_seconds > 0:
            done = asyncio.wrap_future(attempt.loading)
            await asyncio.wait([done], timeout=wait_seconds if loaded else None)
        loaded = self._intact_live(name)
        if loaded:
            return loaded
        # A copy, so that the stored error gains no traceback.
        raise copy(attempt.failure or ShardrecError(f"{name} is being loaded. Try again."))

    def load(self, name: str, version: int) -> Future[LoadedModel]:
        self.registry.folder(name, version)  # raises at once if there is no such version
        return self._loader.submit(self._load, name, version)

    def refresh(self) -> None:
        """Load newly live versions and wait for them. Release versions that were removed."""
        self.registry.catch_up()
        for name in self._loader.submit(self._forget_removed).result():
            with suppress(NotFoundError):  # removed just now
                models = self._splits[name].models.values() if name in self._splits else ()
                is_served = bool(self._intact_live(name)) and all(m.is_intact() for m in models)
                self._follow(name, is_served).loading.result()

    def is_waiting_for(self, cause: type[ShardrecError]) -> bool:
        """Return whether any model is unserved because it is loading or failed with `cause`."""
        return any(
            name not in self.live and (not attempt.is_done or isinstance(attempt.failure, cause))
            for name, attempt in self._live_loads.copy().items()
        )

    def _intact_live(self, name: str) -> LoadedModel | None:
        loaded = self.live.get(name)
        return loaded if loaded and loaded.is_intact() else None

    def _follow(self, name: str, is_served: bool) -> _LiveLoad:
        """Return the latest load attempt for a model, starting a new one if needed.

        One is needed if the pointer has moved, or if the version that it names is not being served.
        """
        latest = self._live_loads.get(name)
        if latest and latest.stamp == file_stamp(latest.pointer):
            if not latest.is_done or (is_served and not latest.failure):
                return latest
            if latest.failure and time.monotonic() - latest.started_at < _RETRY_SECONDS:
                return latest
        else:
            self.registry.require(name)
        with self._lock:
            # Another thread may have started an attempt since `latest` was read.
            if self._live_loads.get(name, latest) is latest:
                pointer = str(self.registry.pointer(name))
                attempt = _LiveLoad(pointer, file_stamp(pointer), time.monotonic())
                attempt.loading = self._loader.submit(self._run_attempt, name, attempt)
                self._live_loads[name] = attempt
            return self._live_loads[name]

    def _run_attempt(self, name: str, attempt: _LiveLoad) -> None:
        try:
            attempt.failure = self._go_live(name)
        finally:
            attempt.is_done = True

    def _go_live(self, name: str) -> ShardrecError | None:
        """Load and serve the versions that the pointer names. Return the error if any failed."""
        if self._intact_live(name) is None or not self.registry.pointer(name).exists():
            self.live.pop(name, None)
        try:
            pointer = self.registry.read_pointer(name)
            loaded = self._load(name, int(self.registry.folder(name, pointer.live).name))
        except ShardrecError as error:
            self._splits.pop(name, None)
            self._note_refusal(name, error)
            return copy(error)
        self.live[name] = loaded
        self._others.pop((name, loaded.version), None)
        failure = self._serve_split(name, pointer.split)
        if failure is None:
            self.refused.pop(name, None)
        return failure

    def _serve_split(self, name: str, split: Split | None) -> ShardrecError | None:
        """Load a split's versions, and return the first error if any failed.

        The users of a version that cannot be loaded get the live version, outside the split.
        """
        if split is None:
            self._splits.pop(name, None)
            return None
        models = {}
        failure = None
        for version in split.shares:
            try:
                models[version] = self._load(name, version)
            except ShardrecError as error:
                failure = failure or copy(error)
        self._splits[name] = _LoadedSplit(split, models)
        for version in models:
            self._others.pop((name, version), None)
        if failure:
            self._note_refusal(name, failure)
        return failure

    def _note_refusal(self, name: str, error: ShardrecError) -> None:
        """Log a load failure once, not at every retry. Having no live version is not a failure."""
        reason = str(error)
        if self.refused.get(name) == reason or not self.registry.pointer(name).exists():
            return
        fields = {"model": name, "reason": reason}
        log.error("A live version was refused.", extra={"fields": fields}, exc_info=error.__cause__)
        self.refused[name] = reason

    def _forget_removed(self) -> list[str]:
        """Unload removed models and versions. Return the models that still have a live pointer."""
        names = [name for name in self.registry.names() if self.registry.pointer(name).exists()]
        with self._lock:
            for name in {*self.live, *self.refused, *self._live_loads} - set(names):
                self.live.pop(name, None)
                self._splits.pop(name, None)
                self.refused.pop(name, None)
                self._live_loads.pop(name, None)
        for key, loaded in list(self._others.items()):
            if not loaded.is_still_stored():
                del self._others[key]
        return names

    def _in_memory(self, name: str, version: int) -> LoadedModel | None:
        loaded = self.live.get(name)
        if loaded is None or loaded.version != version:
            running = self._splits.get(name)
            loaded = self._others.get((name, version))
            if loaded is None and running:
                loaded = running.models.get(version)
        return loaded if loaded and loaded.is_intact() and loaded.is_still_stored() else None

    def _load(self, name: str, version: int) -> LoadedModel:
        folder = self.registry.folder(name, version)
        loaded = self._in_memory(name, version)
        if loaded:
            return loaded
        self._others.pop((name, version), None)
        try:
            hold = self.registry.fetch(folder)
            loaded = LoadedModel(folder, self._device, hold=hold).warmed()
            self.prepare(loaded)
        except ShardrecError:
            raise
        except Exception as error:
            reason = "memory ran out" if isinstance(error, MemoryError) else quoted(error)
            message = f"Version {version} of {name} could not be loaded: {reason}."
            raise ShardrecError(message) from error
        finally:
            release_freed_memory()  # reading the live log takes far more than its result keeps
        self._others[name, version] = loaded
        while len(self._others) > _OTHER_VERSIONS:
            del self._others[next(iter(self._others))]
        return loaded
