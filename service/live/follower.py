"""Applies new changes in the live log to the versions that a process has loaded."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

from recommender.errors import ShardrecError
from recommender.inference.live.overlay import Overlay, OverlaySize, without_erased
from recommender.inference.live.reading import PageReader
from service.home import DatabaseAwayError
from service.live.log import LiveLog
from service.live.log_copy import LogReader
from service.live.settings import max_overlay_events
from service.live.site import SiteSettings
from service.registry.loaded import LoadedModel

_RETRY_SECONDS = 5.0  # after applying live data failed for a reason other than the database
logger = logging.getLogger("shardrec")


class LogCursor:
    """One loaded version's position in its model's live log."""

    def __init__(self) -> None:
        self.serial = 0
        self.size = OverlaySize()
        self.current_at: float | None = None
        """The monotonic time at which it was last up to date, or None if it never was."""
        self.retry_at = 0.0
        self._overlay: Overlay | None = None

    def advance(self, log: LogReader, model: LoadedModel, head: int) -> None:
        """Apply the log's changes up to the serial `head` to a loaded version.

        A head below the cursor means that the database was restored, so the log is read again from
        its start.
        """
        if head == self.serial or not model.schema.user:
            return
        if not model.schema.has_catalogue:  # without a catalogue, only erasures apply
            model.show(
                without_erased(model.stored, model.manifest, log.records_after(model.name, 0))
            )
            self.serial = head
            return
        overlay = self._overlay
        trained_until = model.manifest.live.events_until
        records_after = events_after = self.serial
        if overlay is None or head < self.serial:
            limit = max_overlay_events()
            overlay = Overlay(model.stored, model.manifest.live, limit)
            model.forget_filters()
            records_after = 0
            # Read one event more than the limit, so that the overlay detects that it is full.
            events_after = log.before_last_events(model.name, trained_until, head, limit + 1)
        sign_ins = log.sign_ins_between(model.name, records_after, head)
        records = log.records_after(model.name, records_after)
        read = PageReader(model.spec, model.stored.data)
        pages = log.event_pages(model.name, events_after, head)
        try:
            arrivals = (read(page, trained_until) for page in pages)
            model.show(overlay.apply(arrivals, records, sign_ins))
        except DatabaseAwayError:
            raise
        except Exception:
            self._overlay = None
            raise
        self._overlay = overlay
        self.serial = head
        self.size = overlay.size


class Follower:
    """Polls the log on its own thread. In a database outage, versions keep their live data."""

    def __init__(self, log: LiveLog, loaded: Callable[[], Iterable[LoadedModel]]) -> None:
        self._log = log
        self._loaded = loaded
        self.site = SiteSettings(log)
        self._cursors: WeakKeyDictionary[LoadedModel, LogCursor] = WeakKeyDictionary()
        self._thread = ThreadPoolExecutor(1, "follower")
        self._lock = threading.Lock()
        self._next_round: Future[None] | None = None
        # The (model, user) pairs for which this process has accepted events that may not be applied
        # yet. `_written` has those since the current polling round began, and `_being_read` those
        # that the round is reading.
        self._written: set[tuple[str, str]] = set()
        self._being_read: set[tuple[str, str]] = set()
        self.problem: str | None = None
        """The reason why the database cannot be read, or None."""

    def cursor(self, model: LoadedModel) -> LogCursor:
        with self._lock:
            return self._cursors.setdefault(model, LogCursor())

    def prepare(self, model: LoadedModel) -> None:
        """Apply the log to a version before it takes traffic.

        This keeps it from serving an erased user or a hidden item. If the model can have live data
        and the database is unavailable, raise DatabaseAwayError.
        """
        if not model.schema.user:
            self.cursor(model).current_at = time.monotonic()
            return
        for _ in range(2):  # the second pass applies what was written during the first
            started = time.monotonic()
            heads = self._log.heads()
            self.site.follow(heads)
            self._advance(model, heads, started)

    def note_events(self, name: str, users: Iterable[str]) -> None:
        with self._lock:
            self._written.update((name, user) for user in users)

    def lacks_events(self, name: str, user: str) -> bool:
        """Return whether this process has accepted events for a user but not applied them yet."""
        with self._lock:
            return (name, user) in self._written or (name, user) in self._being_read

    def catch_up(self) -> Future[None]:
        """Return a future that completes once the log's current contents are applied or fail."""
        with self._lock:
            if self._next_round is None:
                self._next_round = self._thread.submit(self._round)
            return self._next_round

    def _round(self) -> None:
        with self._lock:
            self._next_round = None
            self._being_read = self._written
            self._written = set()
        try:
            started = time.monotonic()
            heads = self._log.heads()
            self.site.follow(heads)
            for model in self._loaded():
                self._advance_or_report(model, heads, started)
        except ShardrecError as error:
            if self.problem is None:
                logger.error("Live data cannot be read.", extra={"fields": {"reason": str(error)}})
            self.problem = str(error)
        else:
            if self.problem:
                logger.info("Live data can be read again.")
            self.problem = None
        finally:
            self._being_read = set()

    def _advance_or_report(self, model: LoadedModel, heads: dict[str, int], started: float) -> None:
        """Advance one version. Log a failure and retry later, so other versions still advance."""
        if started < self.cursor(model).retry_at:
            return
        try:
            self._advance(model, heads, started)
        except DatabaseAwayError:
            raise
        except Exception:
            fields = {"model": model.name, "version": model.version}
            logger.exception("Live data could not be applied.", extra={"fields": fields})
            self.cursor(model).retry_at = time.monotonic() + _RETRY_SECONDS

    def _advance(self, model: LoadedModel, heads: dict[str, int], started: float) -> None:
        cursor = self.cursor(model)
        cursor.advance(self._log, model, heads.get(model.name, 0))
        cursor.current_at = started
