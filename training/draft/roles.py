"""Finds the user, item and label columns, and infers the task from the label."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from recommender.data.frame import fold
from recommender.data.values import parse_binary
from recommender.errors import InputError, quoted, suggest
from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.document import Draft

MOST_RATING_VALUES = 21
_MOST_COLUMNS_BY_POSITION = 5

Columns = dict[str, ColumnProfile]
Roles = dict[str, str]
"""Maps a key of the job file, such as `user` or `time`, to its column's name."""


def without_role(columns: Columns, roles: Roles) -> list[ColumnProfile]:
    return [column for column in columns.values() if column.name not in roles.values()]


def given_roles(columns: Columns, given: dict[str, str | None], flag: str) -> Roles:
    """Return the roles that the user named, checked. `flag` prefixes a role's name in errors."""
    by_folded_name = {fold(name): name for name in columns}
    roles = {}
    for role, name in given.items():
        if name is None:
            continue
        if fold(name) not in by_folded_name:
            message = f"there is no column {quoted(name)}. {suggest(name, columns)}"
            raise InputError(message, f"{flag}{role}")
        roles[role] = by_folded_name[fold(name)]
    if len(set(roles.values())) < len(roles):
        raise InputError(f"{flag}label, {flag}user and {flag}item must be different columns.")
    return roles


def possible_ids(columns: Columns, given: Roles) -> list[ColumnProfile]:
    """Return the columns that could become the user or the item."""
    usual = [*names.PEOPLE, *names.SESSIONS, *names.ORDERS, *names.ITEMS]
    asked = [columns[given[role]] for role in ("user", "item") if role in given]
    return [*asked, *names.named_like(columns.values(), usual, loosely=True)]


def guess_roles(columns: Columns, given: Roles, is_headless: bool, draft: Draft) -> Roles:
    roles = dict(given)
    if is_headless and not given:
        _by_position(columns, roles, draft)
    if "item" not in roles:
        items = _ids(without_role(columns, roles), names.ITEMS)
        # An order line's own number may be called `item_id` too.
        _assign_first(roles, "item", sorted(items, key=lambda column: column.is_unique))
    if "label" not in roles and not ("user" in given and "item" in given):
        _assign_first(roles, "label", _label_candidates(columns, roles, is_headless))
    if "user" not in roles:
        _assign_user(columns, roles, draft)
    if "user" in roles and "item" in roles and "visitor" not in roles:
        _assign_visitor(columns, roles, columns[roles["user"]])
    return roles


def _assign_visitor(columns: Columns, roles: Roles, user: ColumnProfile) -> None:
    """Assign `visitor` to a browser id column that has values in some rows without a user."""
    is_blank = user.codes < 0
    for column in names.named_like(without_role(columns, roles), names.BROWSERS, loosely=True):
        is_id = names.names_an_id(column.name) or names.named_like([column], names.PEOPLE)
        if is_id and len(column.values) > 1 and (column.codes[is_blank] >= 0).any():
            roles["visitor"] = column.name
            return


def _ids(columns: Iterable[ColumnProfile], usual: list[str]) -> list[ColumnProfile]:
    named = names.named_like(columns, usual, loosely=True)
    return [
        column
        for column in named
        if len(column.values) > 1 and not column.holds_objects and column.values[0][0] != "["
    ]


def _assign_first(roles: Roles, role: str, candidates: Iterable[ColumnProfile]) -> None:
    for column in candidates:
        if len(column.values) > 1:
            roles[role] = column.name
            return


def _assign_user(columns: Columns, roles: Roles, draft: Draft) -> None:
    """Assign `user` to a person's id if most rows have one, or else to a session id.

    For retrieval, an order id is the last resort.
    """
    free = without_role(columns, roles)
    people = _ids(free, names.PEOPLE)
    stand_ins = _ids(free, names.SESSIONS)
    if "label" not in roles:
        stand_ins += _ids(free, names.ORDERS)
    candidates = [*people, *stand_ins]
    # Even if few rows have an account id, it is the user when a browser id fills its blanks.
    for account in people[:1] if "item" in roles else ():
        trial = roles | {"user": account.name}
        _assign_visitor(columns, trial, account)
        if "visitor" in trial and not account.is_unique:
            return roles.update(trial)
    usable = [column for column in candidates if column.blank_share <= 0.5 and not column.is_unique]
    _assign_first(roles, "user", [*usable, *candidates])
    if people and roles["user"] != people[0].name:
        draft.remark(
            f"{quoted(roles['user'])} is the user, because {quoted(people[0].name)} is missing in "
            "most rows, or never comes twice."
        )


def _by_position(columns: Columns, roles: Roles, draft: Draft) -> None:
    """Assign roles in a narrow log without a header by convention: user, item, rating, time."""
    if not 2 <= len(columns) <= _MOST_COLUMNS_BY_POSITION:
        return
    untimed = [column for column in columns.values() if column.type != "time"]
    if len(untimed) < 2:
        return
    user, item, *others = untimed
    for column in (user, item):
        has_fractions = column.numbers is not None and (column.numbers % 1).any()
        if len(column.values) <= 2 or has_fractions:
            return
    roles |= {"user": user.name, "item": item.name}
    _assign_first(roles, "label", [column for column in others[:1] if is_scale(column)])
    draft.remark("With no header, the first two columns of ids are taken for user and item.")


def is_scale(column: ColumnProfile) -> bool:
    numbers = column.numbers
    return numbers is not None and 1 < len(numbers) <= MOST_RATING_VALUES and numbers.max() <= 10


def zero_means_unrated(column: ColumnProfile) -> bool:
    """Return whether 0 seems to mean "not rated": it is over 3x as common as the next rating."""
    if column.numbers is None or "0" not in column.values or not is_scale(column):
        return False
    if len(column.values) < 4 or column.numbers.min() < 0 or not ratings([column]):
        return False
    zeros, lowest, *higher = column.counts[np.argsort(column.numbers)]
    return bool(zeros > 3 * lowest and max(higher) > lowest)


def ratings(columns: Iterable[ColumnProfile]) -> list[ColumnProfile]:
    numeric = [column for column in columns if column.numbers is not None]
    named = names.named_like(numeric, names.RATINGS)
    return [*named, *(column for column in numeric if names.words(column.name)[-1:] == ["rating"])]


def _label_candidates(columns: Columns, roles: Roles, is_headless: bool) -> list[ColumnProfile]:
    free = without_role(columns, roles)
    if is_headless:
        # Files without a header have their label first or last.
        ends = [*free[:1], *free[-1:]]
        two_valued = [column for column in free[-1:] if len(column.values) == 2]
        return [*(column for column in ends if column.is_binary), *two_valued]
    outcomes = names.named_like(free, names.OUTCOMES)
    outcomes = [column for column in outcomes if column.is_binary or column.numbers is not None]
    rated = ratings(free)
    if "item" in roles:  # an item's mean rating is not a label
        rated = [column for column in rated if not describes(column, columns[roles["item"]])]
    return [*outcomes, *rated]


def describes(column: ColumnProfile, item: ColumnProfile) -> bool:
    """Return whether `item` determines the column, given at least 2 rows per item on average."""
    return item.counts.mean() >= 2 and column.is_determined_by(item)


@dataclass(frozen=True)
class DraftedLabel:
    """The label's column name, and the label values that the job will train on."""

    name: str
    values: np.ndarray
    """float64 [rows], and NaN where a row has no label."""


def draft_label(column: ColumnProfile, flag: str, draft: Draft) -> DraftedLabel:
    name = column.name
    if zero_means_unrated(column):
        column = column.without(["0"])
    if column.is_binary:
        draft.set("task", "binary")
        draft.set("label", name)
        return DraftedLabel(name, column.per_row([parse_binary(value) for value in column.values]))
    if len(column.values) == 2:
        rarer = int(np.argmin(column.counts))
        draft.set("task", "binary")
        draft.set("label", {"column": name, "in": [column.values[rarer]]}, "the rarer value")
        return DraftedLabel(name, column.per_row([place == rarer for place in range(2)]))
    if column.numbers is None or len(column.values) < 2:
        message = f"{quoted(name)} must hold two values, or numbers that vary."
        raise InputError(message, f"{flag}label")
    labels = column.per_row(column.numbers)
    draft.set("task", "regression")
    hint = f"or, with `task: binary`, a condition such as `at_least: {np.nanmedian(labels):g}`"
    draft.set("label", name, hint)
    return DraftedLabel(name, labels)
