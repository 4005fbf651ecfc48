"""The versions that a process has in memory. It follows each model's live pointer."""

import asyncio
import logging
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

from recommender.errors import NotFoundError, ShardrecError, quoted
from service.home import file_stamp
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry

_OTHER_VERSIONS = 4
_WAIT_SECONDS, _RETRY_SECONDS = 0.25, 5.0
log = logging.getLogger("shardrec")


@dataclass
class _Following:
    """One state of a live pointer, and the loading of the version that it names."""

    pointer: str
    stamp: tuple[int, int] | None
    since: float
    loading: Future[None] = field(init=False)
    is_done: bool = False
    """As `loading.done()`, without the lock that every request would take."""
    failure: ShardrecError | None = None
    """Why that version is not being served. It has no traceback, which would hold a model."""


class ModelHost:
    """Only the loader's one thread changes `live`, `refused` and the other versions in memory."""

    def __init__(self, registry: Registry, device: str = "cpu") -> None:
        self.registry, self._device = registry, device
        self.live: dict[str, LoadedModel] = {}
        self.refused: dict[str, str] = {}
        """By model, why its live version is not the one being served."""
        self._following: dict[str, _Following] = {}
        self._others: OrderedDict[tuple[str, int], LoadedModel] = OrderedDict()
        self._loader = ThreadPoolExecutor(1, "loader")
        self._guard = threading.Lock()

    async def get(self, name: str, version: int | None = None) -> LoadedModel:
        """Traffic stays with the old version until the new one is loaded and warm."""
        if version is not None:
            loaded = self._in_memory(name, version)
            return loaded or await asyncio.wrap_future(self.load(name, version))
        loaded = self._intact_live(name)
        following = self._follow(name, is_served=loaded is not None)
        if loaded and following.is_done and loaded is self.live.get(name):
            return loaded
        # A small model loads at once, and whoever has just promoted it expects it.
        patience = following.since + _WAIT_SECONDS - time.monotonic()
        if loaded is None or patience > 0:
            done = asyncio.wrap_future(following.loading)
            await asyncio.wait([done], timeout=patience if loaded else None)
        if loaded := self._intact_live(name):
            return loaded
        raise copy(following.failure or ShardrecError(f"{name} is being loaded. Try again."))

    def load(self, name: str, version: int) -> Future[LoadedModel]:
        self.registry.folder(name, version)
        return self._loader.submit(self._load, name, version)

    def refresh(self) -> None:
        """Load whatever has become live and wait for it. Let go of whatever has been removed."""
        for name in self._loader.submit(self._forget_removed).result():
            with suppress(NotFoundError):  # removed just now
                self._follow(name, is_served=self._intact_live(name) is not None).loading.result()

    def _intact_live(self, name: str) -> LoadedModel | None:
        loaded = self.live.get(name)
        return loaded if loaded and loaded.is_intact() else None

    def _follow(self, name: str, is_served: bool) -> _Following:
        """Starts loading when the pointer has moved, or when what it names is not being served."""
        known = self._following.get(name)
        if known and known.stamp == file_stamp(known.pointer):
            if not known.is_done or (is_served and not known.failure):
                return known
            if known.failure and time.monotonic() - known.since < _RETRY_SECONDS:
                return known
        else:
            self.registry.require(name)
        with self._guard:
            if self._following.get(name, known) is known:  # or another thread has just done this
                pointer = str(self.registry.pointer(name))
                following = _Following(pointer, file_stamp(pointer), time.monotonic())
                following.loading = self._loader.submit(self._settle, name, following)
                self._following[name] = following
            return self._following[name]

    def _settle(self, name: str, following: _Following) -> None:
        try:
            following.failure = self._go_live(name)
        finally:
            following.is_done = True

    def _go_live(self, name: str) -> ShardrecError | None:
        """Returns why it could not."""
        if self._intact_live(name) is None or not self.registry.pointer(name).exists():
            self.live.pop(name, None)
        try:
            loaded = self._load(name, int(self.registry.folder(name).name))
        except ShardrecError as error:
            if self.refused.get(name) != str(error) and self.registry.pointer(name).exists():
                fields = {"model": name, "reason": str(error)}
                log.error(
                    "A live version was refused.",
                    extra={"fields": fields},
                    exc_info=error.__cause__,
                )
                self.refused[name] = str(error)
            return copy(error)
        self.refused.pop(name, None)
        self._others.pop((name, loaded.version), None)
        self.live[name] = loaded
        return None

    def _forget_removed(self) -> list[str]:
        """Returns the models that still have a live pointer."""
        names = [name for name in self.registry.names() if self.registry.pointer(name).exists()]
        with self._guard:
            for name in {*self.live, *self.refused, *self._following} - set(names):
                self.live.pop(name, None)
                self.refused.pop(name, None)
                self._following.pop(name, None)
        for key, loaded in list(self._others.items()):
            if not loaded.is_still_stored():
                del self._others[key]
        return names

    def _in_memory(self, name: str, version: int) -> LoadedModel | None:
        loaded = self.live.get(name)
        if loaded is None or loaded.version != version:
            loaded = self._others.get((name, version))
        return loaded if loaded and loaded.is_intact() and loaded.is_still_stored() else None

    def _load(self, name: str, version: int) -> LoadedModel:
        folder = self.registry.folder(name, version)
        if loaded := self._in_memory(name, version):
            return loaded
        self._others.pop((name, version), None)
        try:
            loaded = LoadedModel(folder, self._device).warmed()
        except ShardrecError:
            raise
        except Exception as error:
            reason = "memory ran out" if isinstance(error, MemoryError) else quoted(error)
            message = f"Version {version} of {name} could not be loaded: {reason}."
            raise ShardrecError(message) from error
        self._others[name, version] = loaded
        while len(self._others) > _OTHER_VERSIONS:
            self._others.popitem(last=False)
        return loaded
