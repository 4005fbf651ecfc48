"""The versions that a process has in memory. It follows each model's live pointer."""

import asyncio
import logging
import os
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from recommender.errors import ShardrecError
from service.loaded import Loaded
from service.registry import Registry

_OTHER_VERSIONS = 4
_WAIT_SECONDS, _RETRY_SECONDS = 0.25, 5.0
log = logging.getLogger("shardrec")


@dataclass(frozen=True)
class _Following:
    """One state of a live pointer, and the loading of the version that it names."""

    pointer: str
    stamp: tuple[int, int] | None
    loading: Future[Loaded]
    since: float


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class ModelHost:
    def __init__(self, registry: Registry, device: str = "cpu") -> None:
        self.registry, self._device = registry, device
        self.live: dict[str, Loaded] = {}
        self.refused: dict[str, str] = {}
        """By model, why its live version is not the one being served."""
        self._following: dict[str, _Following] = {}
        self._others: OrderedDict[tuple[str, int], Loaded] = OrderedDict()
        self._loader = ThreadPoolExecutor(1, "loader")
        self._guard = threading.Lock()

    async def get(self, name: str, version: int | None = None) -> Loaded:
        """Traffic stays with the old version until the new one is loaded and warm."""
        if version is not None:
            loaded = self._in_memory(name, version)
            if loaded is None or not loaded.folder.is_dir():
                loaded = await asyncio.wrap_future(self.load(name, version))
            return loaded
        following = self._follow(name)
        if not following.loading.done():
            # A small model loads at once, and whoever has just promoted it expects it.
            patience = following.since + _WAIT_SECONDS - time.monotonic()
            if name not in self.live or patience > 0:
                done = asyncio.wrap_future(following.loading)
                await asyncio.wait([done], timeout=patience if name in self.live else None)
                done.add_done_callback(lambda own: own.exception())
        return self.live.get(name) or following.loading.result()

    def load(self, name: str, version: int) -> Future[Loaded]:
        self.registry.folder(name, version)
        return self._loader.submit(self._load, name, version)

    def refresh(self) -> None:
        """Load whatever has become live, and wait for it."""
        for name in self.registry.names():
            if self.registry.pointer(name).exists():
                self._follow(name).loading.exception()

    def _follow(self, name: str) -> _Following:
        known = self._following.get(name)
        if known and known.stamp == _stamp(known.pointer):
            if name not in self.refused or time.monotonic() - known.since < _RETRY_SECONDS:
                return known
        else:
            self.registry.require(name)
        with self._guard:
            if self._following.get(name) is known:
                pointer = str(self.registry.pointer(name))
                stamp = _stamp(pointer)
                loading = self._loader.submit(self._go_live, name)
                self._following[name] = _Following(pointer, stamp, loading, time.monotonic())
            return self._following[name]

    def _go_live(self, name: str) -> Loaded:
        try:
            loaded = self._load(name, int(self.registry.folder(name).name))
        except ShardrecError as error:
            if self.refused.get(name) != str(error) and self.registry.pointer(name).exists():
                log.error("A live version was refused.", extra={"fields": {"reason": str(error)}})
                self.refused[name] = str(error)
            raise
        self.refused.pop(name, None)
        self._others.pop((name, loaded.version), None)
        self.live[name] = loaded
        return loaded

    def _in_memory(self, name: str, version: int) -> Loaded | None:
        live = self.live.get(name)
        return live if live and live.version == version else self._others.get((name, version))

    def _load(self, name: str, version: int) -> Loaded:
        folder = self.registry.folder(name, version)
        if loaded := self._in_memory(name, version):
            return loaded
        self._others[name, version] = loaded = Loaded(folder, self._device).warmed()
        while len(self._others) > _OTHER_VERSIONS:
            self._others.popitem(last=False)
        return loaded
