"""Runs a model's job at the times of a cron expression."""

import logging
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from cronsim import CronSim, CronSimError
from pydantic import BaseModel, ConfigDict

from recommender.config.job import JobSpec
from recommender.config.loader import parse_job
from recommender.config.section import NAME_PATTERN
from recommender.data.values import time_zone
from recommender.errors import InputError, NotFoundError, ShardrecError, quoted
from service.database.tables import schedules
from service.jobs.formats import Trouble
from service.jobs.queue import JobQueue
from service.jobs.retention import named_parent
from training.ingest.inputs import check_inputs
from training.read.paths import DataRoot

log = logging.getLogger("shardrec")


class StoredSchedule(BaseModel):
    """A job and its cron schedule. It is stored as JSON: rename no field."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    cron: str
    timezone: str
    job: dict[str, Any]
    next: datetime
    """When the job is next due."""
    last_job: str | None = None
    """The id of the last job that the schedule queued."""
    error: str | None = None
    """Why no job was queued the last time that one was due."""


class Schedule(StoredSchedule):
    """A schedule, and how its last run went."""

    last_ended: str | None
    """The id of the newest scheduled job that has succeeded or failed."""
    troubles: list[Trouble]
    """Why the last run did not make a version live. It is empty if there was no problem."""


class Scheduler:
    """Stores schedules and queues their jobs. Many processes may share one home.

    A job is queued under an idempotency key that contains its due time. So neither a second process
    nor a crash before the schedule is saved can queue it twice.
    """

    def __init__(self, queue: JobQueue, root: DataRoot) -> None:
        self.queue = queue
        self.root = root

    def job(self, name: str) -> JobSpec | None:
        with suppress(NotFoundError):
            return parse_job(self.get(name).job)
        return None

    def get(self, name: str) -> StoredSchedule:
        stored = self.queue.store.schedules(name) if re.fullmatch(NAME_PATTERN, name) else {}
        if not stored:
            raise NotFoundError(f"{quoted(name)} has no schedule.")
        return _parsed(name, stored[name])

    def job_counts(self) -> dict[str, int]:
        return self.queue.store.counts()

    def status(self, name: str) -> Schedule:
        return self._status(name, self.get(name))

    def _status(self, name: str, schedule: StoredSchedule) -> Schedule:
        last = self.queue.store.last_ended(_key_prefix(name))
        result = last.outcome.result if last and last.outcome else None
        troubles: list[Trouble] = ["refused"] if schedule.error else []
        if last and last.state == "failed":
            troubles.append("failed")
        if result and result.held and self.queue.registry.is_held(name, result.version):
            troubles.append("held")
        last_ended = last.id if last else None
        return Schedule(**dict(schedule), last_ended=last_ended, troubles=troubles)

    def troubles(self) -> dict[str, set[Trouble]]:
        """Return, for each model with a schedule, why its last run has not put a version live."""
        troubles: dict[str, set[Trouble]] = {}
        for name, text in self.queue.store.schedules().items():
            try:
                schedule = _parsed(name, text)
            except ShardrecError:
                troubles[name] = {"refused"}
            else:
                troubles[name] = set(self._status(name, schedule).troubles)
        return troubles

    def set(self, name: str, cron: str, timezone: str, job: JobSpec) -> Schedule:
        """Create or replace a schedule, after checking its job as if it were submitted now."""
        if job.name != name:
            raise InputError(f"should be {quoted(name)}, as in the path.", "job.name")
        due = _next_time(cron, timezone, datetime.now(UTC))
        try:
            check_inputs(job.check(), self.root)
            self._require_parent(job)
        except InputError as error:
            raise InputError(error.message, f"job.{error.field or ''}".rstrip(".")) from None
        schedule = StoredSchedule(cron=cron, timezone=timezone, job=job.stored(), next=due)
        with self.queue.store.database.lock("schedules"):
            self._save(name, schedule)
        return self._status(name, schedule)

    def _require_parent(self, job: JobSpec) -> None:
        parent = named_parent(job.stored())
        if parent and parent not in self.queue.registry.refresh().version_numbers(job.name):
            raise InputError(f"{job.name} has no version {parent}.", "train.warm_start")

    def remove(self, name: str) -> None:
        database = self.queue.store.database
        with database.lock("schedules"):
            if not (re.fullmatch(NAME_PATTERN, name) and self.queue.store.schedules(name)):
                raise NotFoundError(f"{quoted(name)} has no schedule.")
            with database.writing() as connection:
                connection.execute(sa.delete(schedules).filter_by(model=name))

    def queue_due(self, now: datetime | None = None) -> None:
        """Queue the job of each schedule that is due, once, however many due times were missed."""
        now = now or datetime.now(UTC)
        problems = []
        for name, text in self.queue.store.schedules().items():
            try:
                if _parsed(name, text).next <= now:
                    with self.queue.store.database.lock("schedules"):
                        self._queue_if_due(name, now)
            except NotFoundError:  # removed just now
                continue
            except ShardrecError as error:  # it stays due, and must not block the others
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
                key = _key_prefix(name) + schedule.next.isoformat()
                schedule.last_job = self.queue.submit(parse_job(schedule.job), self.root, key).id
        except InputError as error:
            schedule.error = str(error)
            fields = {"model": name, "reason": schedule.error}
            log.error("A scheduled job was refused.", extra={"fields": fields})
        schedule.next = _next_time(schedule.cron, schedule.timezone, now)
        self._save(name, schedule)

    def _is_waiting(self, job: str | None) -> bool:
        """Return whether the job is still queued, in which case a second one is not needed.

        A job reads its data when it starts, so the queued job will see the same new data.
        """
        return any(entry.id == job for entry in self.queue.store.in_state("queued"))

    def _save(self, name: str, schedule: StoredSchedule) -> None:
        database = self.queue.store.database
        with database.writing() as connection:
            row = {"model": name, "schedule": schedule.model_dump_json()}
            connection.execute(database.upsert(schedules), row)


def _parsed(name: str, text: str) -> StoredSchedule:
    try:
        return StoredSchedule.model_validate_json(text)
    except ValueError:
        raise ShardrecError(f"The schedule of {name} is damaged. Set it again.") from None


def _key_prefix(name: str) -> str:
    return f"schedule {name} "


def _next_time(cron: str, timezone: str, after: datetime) -> datetime:
    if len(cron.split()) != 5:
        raise InputError("needs five fields: minute, hour, day, month and weekday.", "cron")
    try:
        times = CronSim(cron, after.astimezone(time_zone(timezone)))
        # In the hour that repeats when daylight saving ends, the first match may be in the past.
        return next(time for time in times if time - after > timedelta(0)).astimezone(UTC)
    except CronSimError as error:
        raise InputError(f"{str(error).lower()} in {quoted(cron)}.", "cron") from None
    except StopIteration:
        raise InputError(f"{quoted(cron)} is never due.", "cron") from None
