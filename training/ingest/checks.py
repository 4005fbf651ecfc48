"""The data checks that every job runs, computed from totals collected during ingestion."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from embeddings.keys import mix
from recommender.config.job import JobSpec
from recommender.data.dominance import ROUNDED, dominant_ids
from recommender.data.frame import Frame
from recommender.features.schema import Schema
from recommender.log.histories import last_of_each
from recommender.models.sources import largest
from recommender.store.checks import DataChecks, DominantId, DroppedRows, FileRows, RoundedId
from recommender.store.side_tables import SideTable
from training.ingest.chunk_encoder import EncodedChunk
from training.ingest.join_matches import JoinCounter
from training.read.arrow_column import ArrowColumn
from training.read.chunk import BadRow, Chunk

_IDS_A_CHUNK = 32
LATE_ROWS = 10


@dataclass
class IdTotals:
    """Summary counts for a column of user or item ids, which avoid holding every id."""

    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    """The summed counts of each chunk's 32 most common ids. A dominant id is among them."""
    lone_rows: int = 0
    """The number of rows whose id occurs only once in their chunk."""
    rounded_rows: int = 0
    rounded_id: str | None = None

    def add(self, frame: Frame, name: str, is_kept: np.ndarray) -> None:
        ids = ArrowColumn.in_frame(frame, name).ids
        counts = frame.id_counts(name, is_kept)
        commonest: Counter[str] = Counter()
        for place in largest(counts, _IDS_A_CHUNK).tolist():
            commonest[str(ids[place].as_py())] += int(counts[place])
        is_rounded = pc.match_substring_regex(ids, f"^{ROUNDED.pattern}$").fill_null(False)
        rounded = np.flatnonzero(np.asarray(is_rounded) & (counts > 0))
        example = pc.min(ids.take(rounded)).as_py()
        lone_rows = int((counts == 1).sum())
        self.absorb(
            IdTotals(int(counts.sum()), commonest, lone_rows, int(counts[rounded].sum()), example)
        )

    def absorb(self, other: "IdTotals") -> None:
        self.rows += other.rows
        self.counts += other.counts
        self.lone_rows += other.lone_rows
        self.rounded_rows += other.rounded_rows
        self.rounded_id = min(filter(None, (self.rounded_id, other.rounded_id)), default=None)


@dataclass
class FileTotals:
    """The number of rows kept from the files, and the period that they cover."""

    rows: int = 0
    first_time: float = np.inf
    last_times: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The `LATE_ROWS` latest timestamps, ascending."""

    def absorb(self, other: "FileTotals") -> None:
        self.rows += other.rows
        self.first_time = min(self.first_time, other.first_time)
        self.last_times = np.sort(np.append(self.last_times, other.last_times))[-LATE_ROWS:]

    def report(self) -> FileRows:
        if not len(self.last_times):
            return FileRows(rows=self.rows)
        late, last = self.last_times[[0, -1]].tolist()
        return FileRows(rows=self.rows, first_time=self.first_time, late_time=late, last_time=last)


@dataclass
class CheckTotals:
    """The totals of one pass over the log. `absorb` adds those of a pass over other files."""

    kept: int = 0
    recorded: int = 0
    """The number of kept rows that are events of the live log."""
    newest: float = -np.inf
    oldest: float = np.inf
    bad: list[BadRow] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of filtered rows, by reason."""
    joins: defaultdict[int, JoinCounter] = field(default_factory=lambda: defaultdict(JoinCounter))
    """The match counts of each join, by its index in `data.joins`."""
    ids: defaultdict[str, IdTotals] = field(default_factory=lambda: defaultdict(IdTotals))
    """The totals of the user and item columns, by column name."""
    placeholders: set[str] = field(default_factory=set)
    files: FileTotals = field(default_factory=FileTotals)

    def add(
        self,
        spec: JobSpec,
        schema: Schema,
        sides: Sequence[SideTable],
        chunk: Chunk,
        encoded: EncodedChunk,
    ) -> None:
        frame, is_kept, is_recorded = encoded.joined, encoded.is_kept, chunk.is_recorded
        kept = int(is_kept.sum())
        times = np.empty(0) if encoded.rows.time is None else encoded.rows.time[is_kept]
        newest, oldest = (
            np.fmax.reduce(times, initial=-np.inf),
            np.fmin.reduce(times, initial=np.inf),
        )
        self.absorb(
            CheckTotals(kept, kept * is_recorded, newest, oldest, encoded.bad, encoded.dropped)
        )
        self.placeholders |= encoded.placeholders
        if not kept:
            return
        for number, table in enumerate(_joined_tables(spec, sides)):
            log_key, _ = spec.data.joins[number].keys
            is_catalogue = log_key == schema.item and schema.listed_at is not None
            self.joins[number].add(frame, log_key, table, is_kept, is_catalogue)
        if is_recorded and spec.data.train:  # many live events must not mask a broken file
            return
        for name in filter(None, (spec.user, spec.item)):
            self.ids[name].add(frame, name, is_kept)
        if not is_recorded:
            if not schema.events.has_clock:
                times = np.empty(0)
            elif schema.user:  # an order's lines count once
                users = frame.role_keys(schema.user)[is_kept]
                times = times[last_of_each(mix(users) + times.view(np.uint64))]
            self.files.absorb(FileTotals(kept, times.min(initial=np.inf), times))

    def absorb(self, other: "CheckTotals") -> None:
        self.kept += other.kept
        self.recorded += other.recorded
        self.newest = max(self.newest, other.newest)
        self.oldest = min(self.oldest, other.oldest)
        self.bad += other.bad
        self.dropped += other.dropped
        for number, counter in other.joins.items():
            self.joins[number].absorb(counter)
        for name, hitters in other.ids.items():
            self.ids[name].absorb(hitters)
        self.placeholders |= other.placeholders
        self.files.absorb(other.files)

    def require_matches(self, spec: JobSpec, sides: Sequence[SideTable]) -> None:
        for number, table in enumerate(_joined_tables(spec, sides)):
            join = spec.data.joins[number]
            self.joins[number].require_matches(join, table, f"data.joins[{number}]")

    def report(self, spec: JobSpec, sides: Sequence[SideTable]) -> DataChecks:
        joins = [
            self.joins[number].report(spec.data.joins[number], table)
            for number, table in enumerate(_joined_tables(spec, sides))
        ]
        dominant = [
            DominantId(column=name, id=id, share=hitters.counts[id] / hitters.rows)
            for name, hitters in self.ids.items()
            for id in dominant_ids(hitters.counts, hitters.rows)
        ]
        rounded = {name: hitters.rounded_id for name, hitters in self.ids.items()}
        dropped = sorted((+self.dropped).items(), key=lambda pair: (-pair[1], pair[0]))
        return DataChecks(
            files=self.files.report() if spec.data.train else None,
            placeholders=sorted(self.placeholders),
            dropped=[DroppedRows(reason=reason, rows=rows) for reason, rows in dropped],
            joins=joins,
            dominant_ids=dominant,
            rounded_ids=[RoundedId(column=name, id=id) for name, id in rounded.items() if id],
            leaks=[],
        )


def _joined_tables(spec: JobSpec, sides: Sequence[SideTable]) -> Sequence[SideTable]:
    """Return the tables of `data.joins`, skipping the leading ones that were built from the log."""
    return sides[len(sides) - len(spec.data.joins) :]
