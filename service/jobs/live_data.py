"""Copies live data from the log into a job's folder, so that no job needs the database."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from service.live.opening import open_log
from service.live.settings import EVERY_MODEL, has_log
from training.ingest.live_snapshot import LiveSnapshot

if TYPE_CHECKING:
    from service.live.log import LiveLog


class LiveExchange:
    """It may raise `DatabaseAwayError`, and can then be called again."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def take_snapshot(self, name: str, snapshot: LiveSnapshot, with_events: bool) -> None:
        snapshot.remove()
        heads = self._log.heads() if has_log(self._home) else {}
        if name in heads or EVERY_MODEL in heads:
            head = heads.get(name, 0)
            pages = self._log.event_pages(name, 0, head) if with_events else ()
            records, erased = (self._log.records_after(each, 0) for each in (name, EVERY_MODEL))
            snapshot.write(head, records, erased, pages)

    @cached_property
    def _log(self) -> "LiveLog":
        return open_log(self._home, writable=True)
