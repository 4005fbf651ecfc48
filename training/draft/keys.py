"""Finds the column by which a side table joins the log."""

from collections.abc import Iterable
from dataclasses import dataclass

from recommender.data.frame import fold
from recommender.errors import percent, quoted
from training.draft import names
from training.draft.columns import ColumnProfile

_LEAST_DISTINCT = 0.9  # the least ratio of a key column's distinct values to its rows
_LEAST_MATCHED_BY_NAME = 0.02
_LEAST_MATCHED_BY_VALUE = 0.5


@dataclass(frozen=True)
class KeyCandidate:
    """A possible join key: a column of the log and a column of the side table."""

    log: ColumnProfile
    side: ColumnProfile
    has_one_name: bool
    has_one_kind: bool
    """Whether both columns are named like users, or both like items."""
    match_rate: float
    """The share of the log's rows whose value the side table has."""
    overlap: float
    """The Jaccard index of the two sets of values."""

    @property
    def has_duplicates(self) -> bool:
        return len(self.side.values) < self.side.counts.sum()

    @property
    def problem(self) -> str | None:
        if len(self.side.values) < _LEAST_DISTINCT * self.side.counts.sum():
            return f"it has many rows for each {quoted(self.side.name)}, and a join needs one"
        least = _LEAST_MATCHED_BY_NAME if self.has_one_name else _LEAST_MATCHED_BY_VALUE
        if self.match_rate < least:
            return (
                f"{percent(self.match_rate)} of the rows find their key. The log has "
                f"{quoted(min(self.log.values))}, and the table {quoted(min(self.side.values))}"
            )
        return None


def find_key(
    log_columns: Iterable[ColumnProfile], side_columns: Iterable[ColumnProfile], table_name: str
) -> KeyCandidate | None:
    """Return the best pair of columns to join on, or None.

    Names weigh more than values, because small integers match in any two columns. `table_name` is
    the side table's name, such as `products.csv`.
    """
    logged = [
        (column, set(column.values), _kinds(column))
        for column in log_columns
        if len(column.values) > 1
    ]
    candidates = []
    for side in side_columns:
        side_values = set(side.values)
        side_kinds = _kinds(side, table_name)
        is_distinct = len(side_values) >= _LEAST_DISTINCT * side.counts.sum()
        for log, log_values, log_kinds in logged if side_values else ():
            has_one_name = _have_one_name(log, side, table_name)
            has_one_kind = bool(log_kinds & side_kinds)
            are_unlike = log_kinds and side_kinds and not has_one_kind
            if has_one_name or (is_distinct and not are_unlike):
                shared = side_values & log_values
                match_rate = float(log.is_among(shared).sum() / log.counts.sum()) if shared else 0.0
                overlap = len(shared) / len(side_values | log_values)
                candidates.append(
                    KeyCandidate(log, side, has_one_name, has_one_kind, match_rate, overlap)
                )
    candidates = [each for each in candidates if each.has_one_name or each.problem is None]
    return max(
        candidates,
        key=lambda each: (
            each.has_one_name and not each.has_duplicates,
            each.problem is None,
            each.has_one_name,
            each.has_one_kind,
            each.overlap,
        ),
        default=None,
    )


def _have_one_name(log: ColumnProfile, side: ColumnProfile, table_name: str) -> bool:
    """Return whether the two columns' names refer to the same id.

    `product_id` matches the `ProductID` of any table, and the `id` of `products.csv`. Two columns
    that are both called `id` do not match, as each numbers the rows of its own table.
    """
    subject = "".join(names.own_words(log.name)).removesuffix("id")
    side_subject = "".join(names.own_words(side.name)).removesuffix("id")
    side_subject = side_subject.removeprefix("entity")  # Magento's name for any table's own id
    if "column" in (subject, side_subject) or fold(log.name) in ("id", "_id"):
        return False
    if fold(log.name) == fold(side.name) or (subject and subject == side_subject):
        return True
    return not side_subject and subject in _singulars(table_name)


def _kinds(column: ColumnProfile, table_name: str = "") -> set[str]:
    """Return which of `user` and `item` the column's name suggests, or else its table's name."""
    usual = {"user": names.PEOPLE, "item": names.ITEMS}
    by_column = {kind for kind in usual if names.named_like([column], usual[kind], loosely=True)}
    return by_column or {kind for kind in usual if _singulars(table_name) & set(usual[kind])}


def _singulars(name: str) -> set[str]:
    return {word.removesuffix("s") for word in names.words(name)}
