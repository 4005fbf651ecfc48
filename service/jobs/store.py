"""Reads and writes the jobs table, and reads the schedules."""

import json
import re
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from recommender.errors import NotFoundError, quoted
from service.database.connections import Database
from service.database.opening import open_jobs
from service.database.tables import jobs, schedules
from service.home import Home
from service.jobs.formats import JobOutcome, JobRequest, JobState
from training.progress import Progress

RESUMABLE_SECONDS = 7 * 86400
LEASE_SECONDS = 30
"""With a home in a bucket, a job whose last heartbeat is older than this is considered dead."""
# Heartbeats use the database's clock, because the machines' clocks may differ.
_DATABASE_TIME = sa.extract("epoch", sa.func.clock_timestamp())


@dataclass(frozen=True)
class JobRow:
    """One job as it is stored. Times are in seconds since 1970."""

    id: str
    state: JobState
    request: JobRequest
    outcome: JobOutcome | None
    """How the job ended. A job that is still `running` has this once its supervisor reports it."""
    attempt: int
    ray_address: str | None
    """The address of the cluster that the job was last sent to. None if it was started locally."""
    created: float
    changed: float
    machine: str | None
    """With PostgreSQL, the only `Home.machine` that can see the job's process."""
    # The remaining fields are used only when the home is in a bucket.
    heartbeat: float | None
    """None until a supervisor has claimed this attempt."""
    progress: Progress | None
    takeovers: int
    """The number of automatic restarts since the job was submitted or resumed."""

    @property
    def running_since(self) -> str | None:
        return iso_time(self.changed) if self.state == "running" else None

    @property
    def seconds(self) -> float:
        """The total run time of all attempts, in seconds."""
        last = 0.0
        if self.state == "running":
            last = time.time() - self.changed
        elif self.outcome and self.outcome.started:
            last = self.changed - datetime.fromisoformat(self.outcome.started).timestamp()
        return self.request.earlier_seconds + last

    @property
    def has_expired(self) -> bool:
        """Whether the job stopped more than `RESUMABLE_SECONDS` ago, so its checkpoints may go."""
        return time.time() - self.changed > RESUMABLE_SECONDS


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _job_row(row: sa.Row) -> JobRow:
    values = {name: getattr(row, name) for name in JobRow.__dataclass_fields__}
    for name, kind in (("request", JobRequest), ("outcome", JobOutcome), ("progress", Progress)):
        values[name] = values[name] and kind.model_validate_json(values[name])
    return JobRow(**values)


class JobStore:
    """The jobs table. Any thread or process may use it. The database is opened on first use."""

    def __init__(self, home: Home) -> None:
        self._home = home

    @cached_property
    def database(self) -> Database:
        return open_jobs(self._home)

    def lock(self) -> AbstractContextManager[bool]:
        """Return the lock to hold while reading a job and then changing its state."""
        return self.database.lock("jobs")

    def _select(self, query: sa.Select) -> list[JobRow]:
        with self.database.reading() as connection:
            return [_job_row(row) for row in connection.execute(query)]

    def get(self, id: str) -> JobRow:
        # An id from a user may hold characters that a database refuses.
        is_storable = re.fullmatch(r"[\w-]+", id, re.ASCII)
        found = self._select(sa.select(jobs).filter_by(id=id)) if is_storable else []
        if not found:
            raise NotFoundError(f"There is no job {quoted(id)}.")
        return found[0]

    def with_key(self, key: str) -> JobRow | None:
        return next(iter(self._select(sa.select(jobs).filter_by(idempotency_key=key))), None)

    def last_ended(self, key_prefix: str) -> JobRow | None:
        """Return the newest succeeded or failed job whose idempotency key has this prefix."""
        query = sa.select(jobs).where(
            jobs.c.idempotency_key.startswith(key_prefix, autoescape=True),
            jobs.c.state.in_(["succeeded", "failed"]),
        )
        return next(iter(self._select(query.order_by(jobs.c.number.desc()).limit(1))), None)

    def newest(
        self,
        limit: int,
        offset: int = 0,
        state: JobState | None = None,
        models: Collection[str] | None = None,
    ) -> list[JobRow]:
        query = sa.select(jobs).where(self._of_models(models)).order_by(jobs.c.number.desc())
        query = query.filter_by(state=state) if state else query
        return self._select(query.limit(limit).offset(offset))

    def _of_models(self, models: Collection[str] | None) -> sa.ColumnElement:
        if models is None:
            return sa.true()
        return self.database.json_text(jobs.c.request, "name").in_(list(models))

    def in_state(self, state: JobState) -> list[JobRow]:
        query = sa.select(jobs).filter_by(state=state)
        return self._select(query.order_by(jobs.c.changed, jobs.c.number))

    def stopped(self) -> list[JobRow]:
        return [*self.in_state("failed"), *self.in_state("cancelled")]

    def counts(self, models: Collection[str] | None = None) -> dict[str, int]:
        query = sa.select(jobs.c.state, sa.func.count()).where(self._of_models(models))
        with self.database.reading() as connection:
            return dict(connection.execute(query.group_by(jobs.c.state)).all())

    def schedules(self, name: str | None = None) -> dict[str, str]:
        """Return the JSON of one model's schedule or of all, by name."""
        query = sa.select(schedules).order_by(schedules.c.model)
        with self.database.reading() as connection:
            rows = connection.execute(query.filter_by(model=name) if name else query)
            return {row.model: row.schedule for row in rows}

    def add(self, request: JobRequest, key: str | None) -> str:
        """Queue a job under an optional idempotency key, and return its id."""
        id = uuid.uuid4().hex[:12]
        moment = time.time()
        row = {"id": id, "state": "queued", "request": request.model_dump_json(), "attempt": 1}
        times = {"created": moment, "changed": moment}
        with self.database.writing() as connection:
            connection.execute(sa.insert(jobs).values(idempotency_key=key, **row, **times))
        return id

    def start(self, id: str, ray_address: str | None, machine: str | None = None) -> None:
        self._change(id, state="running", ray_address=ray_address, machine=machine, heartbeat=None)

    def finish(self, id: str, outcome: JobOutcome) -> None:
        self._change(id, state=outcome.state, outcome=outcome.model_dump_json())

    def queue_again(self, entry: JobRow, takeovers: int = 0) -> None:
        request = entry.request.model_copy(update={"earlier_seconds": entry.seconds})
        attempt = {"attempt": jobs.c.attempt + 1, "request": request.model_dump_json()}
        self._change(entry.id, state="queued", outcome=None, takeovers=takeovers, **attempt)

    def set_progress(self, id: str, progress: Progress) -> None:
        self._update(jobs.c.id == id, progress=progress.model_dump_json())

    # A supervisor calls the next three methods. Each returns False if it does not own the attempt.

    def claim(self, id: str, attempt: int) -> bool:
        """Claim an attempt by writing its first heartbeat. Only one process can succeed."""
        is_unclaimed = _is_running(id, attempt) & jobs.c.heartbeat.is_(None)
        return self._update(is_unclaimed, heartbeat=_DATABASE_TIME)

    def beat(self, id: str, attempt: int) -> bool:
        return self._update(_is_running(id, attempt), heartbeat=_DATABASE_TIME)

    def report(self, id: str, attempt: int, outcome: JobOutcome) -> bool:
        return self._update(_is_running(id, attempt), outcome=outcome.model_dump_json())

    def has_lapsed(self, id: str) -> bool:
        """Return whether a claimed job's heartbeat has stopped."""
        query = sa.select(jobs.c.heartbeat + LEASE_SECONDS < _DATABASE_TIME).where(jobs.c.id == id)
        with self.database.reading() as connection:
            return bool(connection.scalar(query))

    def edit_outcomes(self, text: str, model: str | None, edit: Callable[[Any], Any]) -> list[str]:
        """Apply `edit` to the JSON of each outcome that contains `text` or reports a bad row.

        Return the ids of all those jobs, including any whose outcome did not change.
        """
        may_name_user = sa.or_(*(jobs.c.outcome.contains(each) for each in (text, "Bad row")))
        with self.database.reading() as connection:
            rows = connection.execute(sa.select(jobs).where(may_name_user)).all()
        outcomes = {
            row.id: json.loads(row.outcome)
            for row in rows
            if model in (None, json.loads(row.request)["name"])
        }
        edited = {id: new for id, old in outcomes.items() if (new := edit(old)) != old}
        for id, outcome in edited.items():
            self._update(jobs.c.id == id, outcome=json.dumps(outcome))
        if edited:
            self.database.compact()
        return list(outcomes)

    def _change(self, id: str, **values: object) -> None:
        self._update(jobs.c.id == id, changed=time.time(), **values)

    def _update(self, condition: sa.ColumnElement, **values: object) -> bool:
        with self.database.writing() as connection:
            return connection.execute(sa.update(jobs).where(condition).values(values)).rowcount > 0


def _is_running(id: str, attempt: int) -> sa.ColumnElement:
    return sa.and_(jobs.c.id == id, jobs.c.attempt == attempt, jobs.c.state == "running")
