"""Decides which rows of the training files are held out. Ingestion has made a random split."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY
from recommender.config.job import JobSpec
from recommender.features.schema import Schema
from recommender.log.histories import SEEN_ONLY, SplitPart
from recommender.tasks import Tasks
from training.database import database
from training.ingest.attribution import attributed
from training.ingest.log import TEXT, IngestedLog, LogRows, cut_into_parts
from training.ingest.partitions import Partitions
from training.parent import ParentVersion

# The time of the row at a rank. Only the hour that holds the rank is sorted.
_HOUR_AT_RANK = """
    SELECT hour, $rank - (sum(size) OVER (ORDER BY hour) - size) AS within
    FROM hours QUALIFY within >= 0 ORDER BY hour DESC LIMIT 1
"""
_TIME_IN_HOUR = "SELECT time FROM cut WHERE floor(time / 3600) = ? ORDER BY time LIMIT 1 OFFSET ?"

# Leave-last-out. A step is a user's basket, or without `basket` one event. A user's first step is
# always trained on, and an event that only marks its item as seen goes with the step before it.
_LAST_STEPS = """
    WITH steps AS (
        SELECT user, step, max(turn) AS turn FROM ordered WHERE is_positive GROUP BY user, step
    ), last_steps AS (
        SELECT *, row_number() OVER (PARTITION BY user ORDER BY turn DESC) - 1 AS age
        FROM steps QUALIFY age < $parts AND turn > min(turn) OVER (PARTITION BY user)
    )
    SELECT row, min(age) AS age
    FROM ordered JOIN last_steps USING (user)
    WHERE ordered.step = last_steps.step OR (NOT is_positive AND ordered.turn > last_steps.turn)
    GROUP BY row
"""


@dataclass(frozen=True)
class Split:
    """Gives each row of a partition its `SplitPart`."""

    valid_from: float = np.inf
    test_from: float = np.inf
    """These two are times."""
    last_steps: tuple[SplitPart, ...] = ()
    """The parts of each user's last step, and of the one before it."""
    learnt_until: float = -np.inf
    """Rows up to this time are not held out, because an ancestor has learnt them."""
    trains_on_validation: bool = False

    def parts(self, rows: LogRows, scratch: Path) -> np.ndarray:
        parts = rows.part.copy()
        cut = np.flatnonzero(parts == SplitPart.TRAIN)
        if rows.time is not None:
            parts[cut] = cut_into_parts(rows.time[cut], self.valid_from, self.test_from)
            if self.last_steps:
                held, ages = _ages(rows, cut, len(self.last_steps), scratch)
                parts[held] = np.array(self.last_steps)[ages]
            is_learnt = rows.time <= self.learnt_until
            parts[is_learnt & (rows.part != SplitPart.TEST)] = SplitPart.TRAIN
        if self.trains_on_validation:
            parts[parts == SplitPart.VALID] = SplitPart.TRAIN
        return parts


def choose_split(
    tasks: Tasks, spec: JobSpec, log: IngestedLog, parent: ParentVersion | None, scratch: Path
) -> Split:
    valid, test = spec.data.shares
    split = Split()
    if spec.split_by == "last":
        split = Split(last_steps=(SplitPart.TEST,) * bool(test) + (SplitPart.VALID,) * bool(valid))
    elif spec.split_by == "time" and (valid or test):
        split = Split(*tasks.run("split", partial(_quantiles, spec, log, scratch)))
    # Only for labelled rows. What a parent has learnt of interactions is in its histories.
    if parent and spec.label_conditions and spec.time and spec.split_by == "time":
        before = parent.record
        refitted = before.split.refit and before.split.by == "time"
        times = [before.learnt_until, before.split.valid_until if refitted else None]
        split = replace(split, learnt_until=max(filter(None, times), default=-np.inf))
    return split


def _quantiles(spec: JobSpec, log: IngestedLog, scratch: Path) -> tuple[float, float]:
    """Return the times at which validation and the test begin. One moment's rows stay together."""
    valid, test = spec.data.shares
    is_cut = f"part = {SplitPart.TRAIN}" + (" AND list <> -1" if spec.list_column else "")
    with database(scratch, log=log.partitions.files()) as db:
        db.execute(f"CREATE VIEW cut AS SELECT time FROM log WHERE {is_cut}")
        db.execute(
            "CREATE TABLE hours AS SELECT floor(time / 3600) AS hour, count(*) AS size, "
            "min(time) AS first FROM cut GROUP BY hour"
        )
        ((count, first),) = db.execute("SELECT sum(size), min(first) FROM hours").fetchall()
        thresholds = []
        for share in (valid + test, test):
            rank = max(1, round((count or 0) * (1 - share)))
            time = np.inf
            if rank < (count or 0):
                (place,) = db.execute(_HOUR_AT_RANK, {"rank": rank}).fetchall()
                ((time,),) = db.execute(_TIME_IN_HOUR, place).fetchall()
                time = max(time, float(np.nextafter(first, np.inf)))  # the first is trained on
            thresholds.append(time)
    return thresholds[0], thresholds[1]


def _ages(rows: LogRows, cut: np.ndarray, parts: int, scratch: Path) -> tuple[np.ndarray, ...]:
    """Return the rows of each user's last steps, and 0 for the last step, 1 for the one before."""
    assert rows.time is not None
    cut = cut[((rows.user != MISSING_KEY) & rows.is_example)[cut]]
    cut = cut[np.argsort(rows.time[cut], kind="stable")]
    steps = next(each for each in (rows.list, rows.basket, rows.place) if each is not None)
    ordered = {
        "row": cut,
        "turn": np.arange(len(cut)),
        "user": rows.user[cut],
        "step": steps[cut],
        "is_positive": np.full(len(cut), True)
        if rows.weight is None
        else rows.weight[cut] != SEEN_ONLY,
    }
    with database(scratch, ordered=ordered) as db:
        return tuple(db.execute(_LAST_STEPS, {"parts": parts}).fetchnumpy().values())


@dataclass(frozen=True)
class SplitLog:
    """The log under one split, and the folder for what the tasks make of it on the way."""

    spec: JobSpec
    schema: Schema
    log: IngestedLog
    past: Partitions | None
    """The entries that a warm start inherits."""
    split: Split
    oldest: float
    work: Path

    def rows(self, table: pa.Table) -> LogRows:
        rows = attributed(self.schema, self.log.rows(table))
        return replace(rows, part=self.split.parts(rows.as_examples(), self.work))

    def examples(self, number: int) -> LogRows:
        """Return a partition's labelled rows as a model is to learn them."""
        return self.rows(self.log.partitions.read(number, without=TEXT)).as_examples()

    def block_file(self, number: int) -> Path:
        return self.work / f"entries-{number}.safetensors"

    @property
    def items_file(self) -> Path:
        """The catalogue's features, with keys where the prepared file has table rows."""
        return self.work / "items.safetensors"

    def counts_folder(self, name: str) -> Path:
        """Return the folder that has a Parquet file of these counts from each partition."""
        return self.work / "counts" / name
