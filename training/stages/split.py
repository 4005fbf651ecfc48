"""Decides which rows of the training files are held out. Random splits happen in ingestion."""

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

# Find the timestamp of the row at a given rank. Only the hour that contains it is sorted.
_HOUR_AT_RANK = """
    SELECT hour, $rank - (sum(size) OVER (ORDER BY hour) - size) AS within
    FROM hours QUALIFY within >= 0 ORDER BY hour DESC LIMIT 1
"""
_TIME_IN_HOUR = "SELECT time FROM cut WHERE floor(time / 3600) = ? ORDER BY time LIMIT 1 OFFSET ?"

# Leave-last-out. A step is one shown list or basket of a user, or else a single event. A user's
# first step is always trained on. A non-positive event belongs to the step before it.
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
    """The rule that assigns each row of a partition to a `SplitPart`."""

    valid_from: float = np.inf
    test_from: float = np.inf
    """`valid_from` and `test_from` are the timestamps at which those parts begin."""
    last_steps: tuple[SplitPart, ...] = ()
    """For leave-last-out, the parts that get each user's last step and the step before it."""
    learnt_until: float = -np.inf
    """Rows up to this timestamp are not held out, as an ancestor version has trained on them."""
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
    # Only labelled rows need this. The interactions that a parent trained on are in its histories.
    if parent and spec.label_conditions and spec.time and spec.split_by == "time":
        before = parent.record
        refitted = before.split.refit and before.split.by == "time"
        times = [before.learnt_until, before.split.valid_until if refitted else None]
        split = replace(split, learnt_until=max(filter(None, times), default=-np.inf))
    return split


def _quantiles(spec: JobSpec, log: IngestedLog, scratch: Path) -> tuple[float, float]:
    """Return the timestamps at which the validation and test parts begin.

    Rows with equal timestamps stay in the same part.
    """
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
                time = max(time, float(np.nextafter(first, np.inf)))  # always train on the earliest
            thresholds.append(time)
    return thresholds[0], thresholds[1]


def _ages(rows: LogRows, cut: np.ndarray, parts: int, scratch: Path) -> tuple[np.ndarray, ...]:
    """Return the row numbers in each user's last `parts` steps, and each row's age.

    The age is 0 in the last step, and 1 in the step before it.
    """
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
    """The log with one split applied, and the folder for the tasks' intermediate files."""

    spec: JobSpec
    schema: Schema
    log: IngestedLog
    past: Partitions | None
    """The history entries that a warm start inherits."""
    split: Split
    oldest: float
    work: Path

    def rows(self, table: pa.Table) -> LogRows:
        rows = attributed(self.schema, self.log.rows(table))
        return replace(rows, part=self.split.parts(rows.as_examples(), self.work))

    def examples(self, number: int) -> LogRows:
        """Return a partition's labelled rows, with their labels and times as examples."""
        return self.rows(self.log.partitions.read(number, without=TEXT)).as_examples()

    def block_file(self, number: int) -> Path:
        return self.work / f"entries-{number}.safetensors"

    @property
    def items_file(self) -> Path:
        """The file of item features. It holds keys, where `PreparedData.items_file` holds rows."""
        return self.work / "items.safetensors"

    def counts_folder(self, name: str) -> Path:
        """Return the folder for one kind of count. Each partition writes a Parquet file there."""
        return self.work / "counts" / name
