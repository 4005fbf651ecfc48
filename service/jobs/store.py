"""The jobs table, in SQLite."""

import json
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recommender.errors import NotFoundError, ShardrecError, quoted
from service.jobs.formats import JobOutcome, JobRequest, JobState

DATABASE = "jobs.sqlite"
SCHEMA_VERSION = 2  # 1 has the same table, and no evaluation among its jobs
_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    job_order TEXT NOT NULL,
    outcome TEXT,
    attempt INTEGER NOT NULL DEFAULT 1,
    ray_address TEXT,
    idempotency_key TEXT UNIQUE,
    created REAL NOT NULL,
    changed REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (state);
"""


@dataclass(frozen=True)
class JobRow:
    """One job as it is stored. Times are in seconds since 1970."""

    id: str
    state: JobState
    request: JobRequest
    outcome: JobOutcome | None
    attempt: int
    ray_address: str | None
    """Of the cluster that it was last sent to. None is an embedded Ray."""
    created: float
    changed: float


def _job_row(row: sqlite3.Row) -> JobRow:
    return JobRow(
        id=row["id"],
        state=row["state"],
        request=JobRequest.model_validate_json(row["job_order"]),
        outcome=JobOutcome.model_validate_json(row["outcome"]) if row["outcome"] else None,
        attempt=row["attempt"],
        ray_address=row["ray_address"],
        created=row["created"],
        changed=row["changed"],
    )


class JobStore:
    """Reads and writes jobs. Each call opens a connection, so any thread or process may call."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._connection() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise ShardrecError(
                    f"{path} has schema version {version}, but this shardrec reads up to "
                    f"{SCHEMA_VERSION}. Upgrade shardrec."
                )
            if version < SCHEMA_VERSION:
                upgrade = f"{_SCHEMA} PRAGMA user_version = {SCHEMA_VERSION};"
                db.executescript(f"BEGIN IMMEDIATE; {upgrade} COMMIT;")

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
                db.row_factory = sqlite3.Row
                yield db
        except sqlite3.DatabaseError as error:
            raise ShardrecError(f"The job database cannot be used: {error}.") from error

    def _select(self, clause: str, *values: object) -> list[JobRow]:
        with self._connection() as db:
            rows = db.execute(f"SELECT * FROM jobs {clause}", values).fetchall()
        return [_job_row(row) for row in rows]

    def get(self, id: str) -> JobRow:
        # SQLite refuses half a surrogate pair, which an id from the user may hold.
        jobs = self._select("WHERE id = ?", id.encode(errors="replace").decode())
        if not jobs:
            raise NotFoundError(f"There is no job {quoted(id)}.")
        return jobs[0]

    def with_key(self, key: str) -> JobRow | None:
        jobs = self._select("WHERE idempotency_key = ?", key)
        return jobs[0] if jobs else None

    def newest(self, limit: int, offset: int = 0, state: JobState | None = None) -> list[JobRow]:
        page = "ORDER BY number DESC LIMIT ? OFFSET ?"
        if state is None:
            return self._select(page, limit, offset)
        return self._select(f"WHERE state = ? {page}", state, limit, offset)

    def in_state(self, state: JobState) -> list[JobRow]:
        return self._select("WHERE state = ? ORDER BY changed, number", state)

    def counts(self) -> dict[str, int]:
        with self._connection() as db:
            return dict(db.execute("SELECT state, count(*) FROM jobs GROUP BY state").fetchall())

    def add(self, request: JobRequest, key: str | None) -> str:
        """Queues a job under an optional idempotency key, and returns its id."""
        id = uuid.uuid4().hex[:12]
        moment = time.time()
        with self._connection() as db:
            db.execute(
                "INSERT INTO jobs (id, state, job_order, idempotency_key, created, changed) "
                "VALUES (?, 'queued', ?, ?, ?, ?)",
                (id, request.model_dump_json(), key, moment, moment),
            )
        return id

    def start(self, id: str, ray_address: str | None) -> None:
        self._update(id, "state = 'running', ray_address = ?", ray_address)

    def finish(self, id: str, outcome: JobOutcome) -> None:
        self._update(id, "state = ?, outcome = ?", outcome.state, outcome.model_dump_json())

    def queue_again(self, id: str, request: JobRequest) -> None:
        changes = "state = 'queued', outcome = NULL, attempt = attempt + 1, job_order = ?"
        self._update(id, changes, request.model_dump_json())

    def edit_outcomes(self, text: str, model: str | None, edit: Callable[[Any], Any]) -> list[str]:
        """Edit the JSON of the outcomes that hold a text or list bad rows, and return their ids."""
        query = (
            "SELECT id, outcome FROM jobs WHERE (instr(outcome, ?) OR instr(outcome, 'Bad row')) "
            "AND coalesce(json_extract(job_order, '$.name') = ?, TRUE)"
        )
        with self._connection() as db:
            outcomes = {id: json.loads(stored) for id, stored in db.execute(query, (text, model))}
            edited = [
                (json.dumps(new), id) for id, old in outcomes.items() if (new := edit(old)) != old
            ]
            db.executemany("UPDATE jobs SET outcome = ? WHERE id = ?", edited)
            db.commit()
            if edited:  # or the old text would stay in the file's free pages
                db.execute("VACUUM")
        return list(outcomes)

    def _update(self, id: str, changes: str, *values: object) -> None:
        with self._connection() as db:
            db.execute(
                f"UPDATE jobs SET {changes}, changed = ? WHERE id = ?", (*values, time.time(), id)
            )
