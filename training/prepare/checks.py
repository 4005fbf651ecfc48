"""The checks that every job makes of its data, from totals that the scan keeps."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embeddings.keys import canonical_id, mix
from recommender.config.job import JobSpec
from recommender.data.dominance import ROUNDED, dominant_ids
from recommender.data.frame import Frame
from recommender.features.schema import Schema
from recommender.store.checks import DataChecks, DominantId, DroppedRows, FileRows, RoundedId
from recommender.store.histories import HistoryBlock, SplitPart, last_of_each
from recommender.store.side_tables import SideTable
from training.prepare.chunk_encoder import EncodedChunk
from training.prepare.join_matches import JoinCounter
from training.prepare.leaks import LeakSample

_IDS_A_CHUNK = 32
LATE_ROWS = 10
_CLOCK_SLACK = 86400  # a later row has a wrong date, and does not say where the log ends


@dataclass
class IdTotals:
    """What is known of a column of users or items, without holding all of its ids."""

    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    """The sum of each chunk's commonest ids. An id that dominates the log is among them."""
    lone_rows: int = 0
    """Those whose id no other row of their chunk has."""
    rounded_rows: int = 0
    rounded_id: str | None = None

    def add(self, frame: Frame, name: str, is_kept: np.ndarray) -> None:
        values = frame.column(name).values
        counts = frame.id_counts(name, is_kept)
        commonest: Counter[str] = Counter()
        for place in np.argsort(-counts)[:_IDS_A_CHUNK].tolist():
            commonest[str(canonical_id(values[place]))] += int(counts[place])
        rounded = [
            place
            for place, value in enumerate(values)
            if value and "+" in value and counts[place] and ROUNDED.fullmatch(value.strip())
        ]
        example = min((values[place].strip() for place in rounded), default=None)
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
    """How many rows were kept of the files, and what period they cover."""

    rows: int = 0
    first_time: float = np.inf
    last_times: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The newest few, sorted."""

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
    """Totals of one pass over the log. Those of passes over different files add up."""

    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""
    joins: defaultdict[int, JoinCounter] = field(default_factory=lambda: defaultdict(JoinCounter))
    """By number in `data.joins`."""
    ids: defaultdict[str, IdTotals] = field(default_factory=lambda: defaultdict(IdTotals))
    """By column."""
    placeholders: set[str] = field(default_factory=set)
    files: FileTotals = field(default_factory=FileTotals)
    leak_sample: LeakSample = field(default_factory=LeakSample)
    validation_users: int = 0
    strangers: int = 0

    def add(
        self,
        spec: JobSpec,
        schema: Schema,
        sides: Sequence[SideTable],
        encoded: EncodedChunk,
        is_recorded: bool,
    ) -> None:
        frame = encoded.joined
        is_kept = encoded.is_kept
        for number, table in enumerate(_joined_tables(spec, sides)):
            log_key, _ = spec.data.joins[number].keys
            is_catalogue = log_key == schema.item and schema.listed_at is not None
            self.joins[number].add(frame, log_key, table, is_kept, is_catalogue)
        if is_recorded and spec.data.train:  # many events must not hide a broken export
            return
        for name in filter(None, (spec.user, spec.item)):
            self.ids[name].add(frame, name, is_kept)
        if not is_recorded:
            times = np.empty(0)
            if schema.events.has_clock and encoded.events.times is not None:
                times = encoded.events.times[is_kept]
                if schema.user:  # an order's lines count once
                    moments = mix(frame.role_keys(schema.user)[is_kept]) + times.view(np.uint64)
                    times = times[last_of_each(moments)]
                times = times[times < time.time() + _CLOCK_SLACK]

            self.files.absorb(FileTotals(int(is_kept.sum()), times.min(initial=np.inf), times))

    def count_strangers(self, block: HistoryBlock) -> None:
        validated = np.unique(block.users[block.parts == SplitPart.VALID])
        known = block.users[block.parts <= SplitPart.PAST]
        self.validation_users += len(validated)
        self.strangers += int((~np.isin(validated, known)).sum())

    @property
    def stranger_share(self) -> float | None:
        return self.strangers / self.validation_users if self.validation_users else None

    def absorb(self, other: "CheckTotals") -> None:
        self.dropped += other.dropped
        for number, counter in other.joins.items():
            self.joins[number].absorb(counter)
        for name, hitters in other.ids.items():
            self.ids[name].absorb(hitters)
        self.placeholders |= other.placeholders
        self.files.absorb(other.files)
        self.leak_sample.absorb(other.leak_sample)

    def require_matches(self, spec: JobSpec, sides: Sequence[SideTable]) -> None:
        for number, table in enumerate(_joined_tables(spec, sides)):
            join = spec.data.joins[number]
            self.joins[number].require_matches(join, table, f"data.joins[{number}]")

    def report(self, spec: JobSpec, schema: Schema, sides: Sequence[SideTable]) -> DataChecks:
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
            leaks=self.leak_sample.leaks(schema.features, schema.targets),
        )


def _joined_tables(spec: JobSpec, sides: Sequence[SideTable]) -> Sequence[SideTable]:
    """Those that were made from the log come first, and are no joins."""
    return sides[len(sides) - len(spec.data.joins) :]
