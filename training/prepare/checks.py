"""The checks that every job makes of its data, from totals that the scan keeps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embeddings.keys import canonical_id
from recommender.config.job import JobSpec
from recommender.data.dominance import dominant_ids, rounded_id
from recommender.data.frame import Frame
from recommender.features.schema import Schema
from recommender.store.checks import DataChecks, DominantId, DroppedRows, RoundedId
from recommender.store.histories import HistoryBlock, SplitPart
from recommender.store.side_tables import SideTable
from training.prepare.join_matches import JoinCounter
from training.prepare.leaks import LeakSample

_IDS_A_CHUNK = 32


@dataclass
class HeavyHitters:
    """The sum of each chunk's commonest ids. An id that dominates the log is among them."""

    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, frame: Frame, name: str, is_kept: np.ndarray) -> None:
        column = frame.column(name)
        counts = frame.id_counts(name, is_kept)
        self.rows += int(counts.sum())
        for place in np.argsort(-counts)[:_IDS_A_CHUNK].tolist():
            if counts[place]:
                self.counts[str(canonical_id(column.values[place]))] += int(counts[place])

    def absorb(self, other: "HeavyHitters") -> None:
        self.rows += other.rows
        self.counts += other.counts


@dataclass
class CheckTotals:
    """Totals of one pass over the log. Those of passes over different files add up."""

    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""
    joins: defaultdict[int, JoinCounter] = field(default_factory=lambda: defaultdict(JoinCounter))
    """By number in `data.joins`."""
    ids: defaultdict[str, HeavyHitters] = field(default_factory=lambda: defaultdict(HeavyHitters))
    """By column."""
    leak_sample: LeakSample = field(default_factory=LeakSample)
    validation_users: int = 0
    strangers: int = 0

    def count_keys(
        self, spec: JobSpec, sides: Sequence[SideTable], frame: Frame, is_kept: np.ndarray
    ) -> None:
        for number, table in enumerate(_joined_tables(spec, sides)):
            log_key, _ = spec.data.joins[number].keys
            self.joins[number].add(frame, log_key, table, is_kept)
        for name in filter(None, (spec.user, spec.item)):
            self.ids[name].add(frame, name, is_kept)

    def count_strangers(self, block: HistoryBlock) -> None:
        validated = np.unique(block.users[block.parts == SplitPart.VALID])
        known = block.users[block.parts <= SplitPart.PAST]
        self.validation_users += len(validated)
        self.strangers += int((~np.isin(validated, known)).sum())

    def absorb(self, other: "CheckTotals") -> None:
        self.dropped += other.dropped
        for number, counter in other.joins.items():
            self.joins[number].absorb(counter)
        for name, hitters in other.ids.items():
            self.ids[name].absorb(hitters)
        self.leak_sample.absorb(other.leak_sample)

    def require_matches(self, spec: JobSpec, sides: Sequence[SideTable], is_warm: bool) -> None:
        for number, table in enumerate(_joined_tables(spec, sides)):
            join = spec.data.joins[number]
            self.joins[number].require_matches(join, table, f"data.joins[{number}]", is_warm)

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
        rounded = {name: rounded_id(hitters.counts) for name, hitters in self.ids.items()}
        dropped = sorted((+self.dropped).items(), key=lambda pair: (-pair[1], pair[0]))
        return DataChecks(
            dropped=[DroppedRows(reason=reason, rows=rows) for reason, rows in dropped],
            joins=joins,
            dominant_ids=dominant,
            rounded_ids=[RoundedId(column=name, id=id) for name, id in rounded.items() if id],
            leaks=self.leak_sample.leaks(schema.features, schema.targets),
            strangers=self.strangers / self.validation_users if self.validation_users else None,
        )


def _joined_tables(spec: JobSpec, sides: Sequence[SideTable]) -> Sequence[SideTable]:
    """Those that were made from the log come first, and are no joins."""
    return sides[len(sides) - len(spec.data.joins) :]
