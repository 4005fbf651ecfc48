"""Tells the event log from its side tables. Size is no guide: a catalogue may be the larger."""

from collections.abc import Sequence
from dataclasses import dataclass

from recommender.data.frame import Frame
from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.keys import find_key
from training.draft.tables import Table

_JUDGED_ROWS = 20_000
_JUDGED_COLUMNS = 50  # limited, as every pair of columns from two tables is compared


@dataclass(frozen=True)
class _FirstRows:
    table: Table
    columns: list[ColumnProfile]

    @staticmethod
    def of(table: Table) -> "_FirstRows":
        rows = table.first_rows(_JUDGED_ROWS)
        if rows is None:
            return _FirstRows(table, [])
        frame = Frame.of(rows, rows.column_names[:_JUDGED_COLUMNS])
        return _FirstRows(table, [ColumnProfile.of(*each) for each in frame.columns.items()])

    def refers_to(self, other: "_FirstRows") -> bool:
        """Return whether a column here repeats the values of the other table's primary key."""
        repeating = [column for column in self.columns if not column.is_unique]
        key = find_key(repeating, other.columns, other.table.subject)
        return key is not None and key.problem is None and not key.has_duplicates

    @property
    def has_events(self) -> bool:
        """Whether its column names suggest a user, and an item that occurs more than once."""
        actors = [*names.PEOPLE, *names.SESSIONS, *names.ORDERS]
        items = names.named_like(self.columns, names.ITEMS, loosely=True)
        has_actor = bool(names.named_like(self.columns, actors, loosely=True))
        return has_actor and not all(item.is_unique for item in items)


def likeliest_log(tables: Sequence[Table]) -> Table:
    """Return the first table, unless a later one looks more like a log of events."""
    if len(tables) == 1:
        return tables[0]
    best = _FirstRows.of(tables[0])
    for other in map(_FirstRows.of, tables[1:]):
        if best.refers_to(other):
            continue
        if other.refers_to(best) or (other.has_events and not best.has_events):
            best = other
    return best.table


def with_log_first(tables: Sequence[Table], path_count: int) -> list[Table]:
    """Return the tables with the log first. It is guessed only if the user gave a single path."""
    log = likeliest_log(tables) if path_count == 1 else tables[0]
    return [log, *(table for table in tables if table is not log)]
