"""Carries live data between the log and a job's folder, so that no job needs the database."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from service.live.records import RecordChange
from service.live.settings import has_log, open_log
from training.prepare.live_snapshot import LiveSnapshot

if TYPE_CHECKING:
    from service.live.log import LiveLog


class LiveExchange:
    """Both methods raise `DatabaseAwayError`, and can then be called again."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def take_snapshot(self, name: str, snapshot: LiveSnapshot, with_events: bool) -> None:
        snapshot.remove()
        head = self._log.heads().get(name, 0) if has_log(self._home) else 0
        if head:
            pages = self._log.event_pages(name, 0, head) if with_events else ()
            snapshot.write(head, self._log.records_after(name, 0), pages)

    def take_back(self, name: str, snapshot: LiveSnapshot) -> None:
        """Values that have changed in the job's files replace the live fields that it was given.

        They become the live values, so that a rollback does not undo them.
        """
        superseded = snapshot.superseded()
        for subject in ("item", "user"):
            changes = [
                RecordChange(str(record.id), record.fields)
                for record in superseded
                if record.subject == subject
            ]
            if changes:
                self._log.change(name, subject, changes, unless_set_after=snapshot.serial)

    @cached_property
    def _log(self) -> "LiveLog":
        return open_log(self._home, writable=True)
