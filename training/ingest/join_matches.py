"""Counts how many of the log's keys each side table has, and stops a job whose join is empty."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from embeddings.keys import canonical_id
from recommender.config.job import Join
from recommender.data.frame import Frame
from recommender.errors import InputError, percent, quoted
from recommender.store.checks import JoinMatch
from recommender.store.side_tables import SideTable
from training.ingest.side_tables import ID_COLUMN, is_in_file
from training.read.arrow_column import ArrowColumn

# A join is broken if under 2% of the log's rows match and under 2% of the table's keys are used.
# Either alone may be valid: a short list of offers, or one day's log of a large shop.
_NEXT_TO_NONE = 0.02
_ROWS_TO_JUDGE_BY = 20


@dataclass
class JoinCounter:
    """The match counts of one join, over the log rows that are kept."""

    rows: int = 0
    matched: int = 0
    matched_in_file: int = 0
    """The matches in this job's own files, not counting inherited or live table rows."""
    unmatched_key: str | None = None
    """An example of an unmatched key: the smallest, so that file order has no effect."""
    is_used: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))
    """bool [table rows]: whether a log row matched each. It starts as one broadcast False."""

    def add(
        self, frame: Frame, key: str, table: SideTable, is_kept: np.ndarray, is_catalogue: bool
    ) -> None:
        """Count a chunk's matches. If `is_catalogue`, only rows from this job's files can match."""
        ids = ArrowColumn.in_frame(frame, key).ids
        counts = frame.id_counts(key, is_kept)
        table_rows = table.find(frame.value_keys(key))
        in_file = np.append(is_in_file(table), False)[table_rows]
        if is_catalogue:
            table_rows = np.where(in_file, table_rows, -1)
        is_used = np.zeros(len(table), bool)
        is_used[table_rows[(counts > 0) & (table_rows >= 0)]] = True
        least = pc.min(ids.filter((counts > 0) & (table_rows < 0))).as_py()
        matched = int(counts[table_rows >= 0].sum())
        totals = (int(counts.sum()), matched, int(counts[in_file].sum()))
        self.absorb(JoinCounter(*totals, least, is_used))

    def absorb(self, other: "JoinCounter") -> None:
        self.rows += other.rows
        self.matched += other.matched
        self.matched_in_file += other.matched_in_file
        examples = filter(None, (self.unmatched_key, other.unmatched_key))
        self.unmatched_key = min(examples, default=None)
        self.is_used = self.is_used | other.is_used

    def report(self, join: Join, table: SideTable) -> JoinMatch:
        unused = table.table[ID_COLUMN].filter(is_in_file(table) & ~self.is_used)
        return JoinMatch(
            key=join.keys[0],
            rows=self.rows,
            matched=self.matched,
            match_rate=self.matched / self.rows if self.rows else None,
            unmatched_key=self.unmatched_key,
            unused_key=canonical_id(pc.min(unused).as_py()) if self.unmatched_key else None,
        )

    def require_matches(self, join: Join, table: SideTable, field: str) -> None:
        match = self.report(join, table)
        if match.match_rate is None:
            return
        if join.min_match is None:
            is_used = np.broadcast_to(self.is_used, len(table))[is_in_file(table)]
            match.match_rate = self.matched_in_file / self.rows
            is_empty = max(match.match_rate, is_used.sum() / max(1, len(is_used))) < _NEXT_TO_NONE
            if is_empty and match.rows >= _ROWS_TO_JUDGE_BY:
                advice = "Spell the keys alike, or set `min_match: 0` on this join to go on."
                raise InputError(f"{match_text(match)} {advice}", field)
        elif match.match_rate < join.min_match:
            raise InputError(f"{match_text(match)} `min_match` is {join.min_match:g}.", field)


def match_text(match: JoinMatch) -> str:
    text = (
        f"{percent(match.match_rate or 0)} of the rows find their {quoted(match.key)} in the table."
    )
    if match.unmatched_key is not None:
        text += f" The log has {quoted(match.unmatched_key)}"
        if match.unused_key is not None:
            text += f", and the table {quoted(match.unused_key)}"
        text += "."
    return text
