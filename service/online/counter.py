"""Counts the lists that a process serves in memory, and flushes the counts to the database."""

import logging
import threading
import time
from collections import Counter

from recommender.errors import ShardrecError
from service.live.list_ids import Audience, new_list_id
from service.online.store import ListStore

MAX_WAITING = 200_000  # distinct (model, audience) pairs between flushes
_TRIM_SECONDS = 86400
logger = logging.getLogger("shardrec")


class ListCounter:
    """Buffers list counts, also while the database is unavailable. A crash loses the buffer."""

    def __init__(self, store: ListStore) -> None:
        self._store = store
        self._counts: Counter[tuple[str, Audience]] = Counter()
        self._first_counted: dict[tuple[str, Audience], float] = {}
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._has_failed = False
        self._trimmed_at = -float("inf")

    def count(self, audiences: dict[str, Audience]) -> str:
        """Count one list for each of these models, and return the list's id."""
        with self._lock:
            for key in audiences.items():
                if len(self._counts) < MAX_WAITING or key in self._counts:
                    self._counts[key] += 1
                    self._first_counted.setdefault(key, time.time())
        return new_list_id(audiences)

    def flush(self) -> None:
        with self._flushing:
            try:
                if self._counts and self._store.takes_counts():
                    self._write()
            except ShardrecError as error:
                if not self._has_failed:
                    fields = {"reason": str(error)}
                    logger.warning("Lists cannot be counted just now.", extra={"fields": fields})
                self._has_failed = True

    def _write(self) -> None:
        with self._lock:
            counts, first_counted = self._counts, self._first_counted
            self._counts, self._first_counted = Counter(), {}
        try:
            self._store.add_lists(counts, first_counted)
        except ShardrecError:
            with self._lock:
                counts.update(self._counts)
                self._counts = counts
                self._first_counted |= first_counted
            raise
        self._has_failed = False
        if time.monotonic() - self._trimmed_at > _TRIM_SECONDS:
            self._trimmed_at = time.monotonic()
            self._store.trim()
