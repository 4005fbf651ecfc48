"""Runs a model's job at the times of a cron expression."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, ConfigDict

from recommender.config.job import JobSpec
from recommender.config.loader import parse_job
from recommender.config.section import NAME_PATTERN
from recommender.data.values import time_zone
from recommender.errors import InputError, NotFoundError, ShardrecError, quoted
from recommender.files import write_atomically
from service.home import locked
from service.jobs.queue import JobQueue
from training.ingest.inputs import check_inputs
from training.read.paths import DataRoot

log = logging.getLogger("shardrec")


class Schedule(BaseModel):
    """A job and its times. It is stored as `schedules/NAME.json`: rename no field."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    cron: str
    timezone: str
    job: dict[str, Any]
    next: datetime
    """When it is due."""
    last_job: str | None = None
    """The id of the job that it last queued."""
    error: str | None = None
    """Why it queued none when it was last due."""


class Scheduler:
    """Any number of processes may use one home.

    A job is queued under an idempotency key that names the time at which it was due. So neither a
    second process nor a crash before the schedule is saved can queue it twice.
    """

    def __init__(self, home: Path, queue: JobQueue, root: DataRoot) -> None:
        self._folder = home / "schedules"
        self._queue = queue
        self.root = root

    def has(self, name: str) -> bool:
        return bool(re.fullmatch(NAME_PATTERN, name)) and self._file(name).exists()

    def job(self, name: str) -> JobSpec | None:
        return parse_job(self.get(name).job) if self.has(name) else None

    def get(self, name: str) -> Schedule:
        if not self.has(name):
            raise NotFoundError(f"{quoted(name)} has no schedule.")
        try:
            return Schedule.model_validate_json(self._file(name).read_bytes())
        except ValueError:
            raise ShardrecError(f"The schedule of {name} is damaged. Set it again.") from None

    def set(self, name: str, cron: str, timezone: str, job: JobSpec) -> Schedule:
        """The job is checked as if it were submitted now."""
        if job.name != name:
            raise InputError(f"should be {quoted(name)}, as in the path.", "job.name")
        due = _next_time(cron, timezone, datetime.now(UTC))
        try:
            check_inputs(job.check(), self.root)
        except InputError as error:
            raise InputError(error.message, f"job.{error.field or ''}".rstrip(".")) from None
        schedule = Schedule(cron=cron, timezone=timezone, job=job.stored(), next=due)
        with self._locked():
            write_atomically(self._file(name), schedule.model_dump_json())
        return schedule

    def remove(self, name: str) -> None:
        with self._locked():
            if not self.has(name):
                raise NotFoundError(f"{quoted(name)} has no schedule.")
            self._file(name).unlink()

    def queue_due(self, now: datetime | None = None) -> None:
        """However many times a schedule has been due since it last ran, it runs once."""
        now = now or datetime.now(UTC)
        problems = []
        for file in sorted(self._folder.glob("*.json")):
            with self._locked():
                try:
                    self._queue_if_due(file.stem, now)
                except NotFoundError:  # removed just now
                    continue
                except ShardrecError as error:  # it stays due, and holds up no other
                    problems.append(error)
        if problems:
            raise problems[0]

    def _queue_if_due(self, name: str, now: datetime) -> None:
        schedule = self.get(name)
        if schedule.next > now:
            return
        schedule.error = None
        try:
            if not self._is_waiting(schedule.last_job):
                key = f"schedule {name} {schedule.next.isoformat()}"
                schedule.last_job = self._queue.submit(parse_job(schedule.job), self.root, key).id
        except InputError as error:
            schedule.error = str(error)
            fields = {"model": name, "reason": schedule.error}
            log.error("A scheduled job was refused.", extra={"fields": fields})
        schedule.next = _next_time(schedule.cron, schedule.timezone, now)
        write_atomically(self._file(name), schedule.model_dump_json())

    def _is_waiting(self, job: str | None) -> bool:
        """A job reads its data when it starts, so one that has not yet started covers this time."""
        return any(entry.id == job for entry in self._queue.store.in_state("queued"))

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        with locked(self._folder / ".lock"):
            yield


def _next_time(cron: str, timezone: str, after: datetime) -> datetime:
    if len(cron.split()) != 5:
        raise InputError("needs five fields: minute, hour, day, month and weekday.", "cron")
    try:
        times = CronSim(cron, after.astimezone(time_zone(timezone)))
        # In the hour that is repeated when clocks go back, the first may already have passed.
        return next(time for time in times if time - after > timedelta(0)).astimezone(UTC)
    except CronSimError as error:
        raise InputError(f"{str(error).lower()} in {quoted(cron)}.", "cron") from None
    except StopIteration:
        raise InputError(f"{quoted(cron)} is never due.", "cron") from None
