"""Copies live data from the log into a job's folder, so that no stage needs the database."""

from functools import cached_property
from typing import TYPE_CHECKING

from recommender.config.loader import parse_job
from service.home import Home
from service.jobs.formats import JobRequest
from service.live.opening import open_log
from service.live.scenario_columns import columns_read
from service.live.settings import EVERY_MODEL, has_log
from training.ingest.live_snapshot import LiveSnapshot
from training.job_folder import JobFolder

if TYPE_CHECKING:
    from service.live.log import LiveLog


class LiveExchange:
    """Writes snapshots of the live log for jobs. Calls can be retried after `DatabaseAwayError`."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def give(self, request: JobRequest, folder: JobFolder) -> None:
        """Write the job's snapshot. A resumed job that has prepared its data keeps its old one."""
        if request.kind == "train" and not folder.prepared.is_complete():
            self.take_snapshot(request.name, folder.live, parse_job(request.spec).data.events)
        elif request.kind == "export":  # an export needs only to know which users were erased
            self.take_snapshot(request.name, folder.live, with_events=False)

    def take_snapshot(self, name: str, snapshot: LiveSnapshot, with_events: bool) -> None:
        snapshot.remove()
        heads = self._log.heads() if has_log(self._home) else {}
        if name in heads or EVERY_MODEL in heads:
            head = heads.get(name, 0)
            pages = self._log.event_pages(name, 0, head) if with_events else ()
            records, erased = (self._log.records_after(each, 0) for each in (name, EVERY_MODEL))
            sign_ins = [
                sign_in
                for each in (name, EVERY_MODEL)
                for sign_in in self._log.sign_ins_between(each, 0, heads.get(each, 0))
            ]
            columns = columns_read(self._log.scenarios_of(name))
            snapshot.write(head, records, erased, pages, sign_ins, columns)

    @cached_property
    def _log(self) -> "LiveLog":
        return open_log(self._home, writable=True)
