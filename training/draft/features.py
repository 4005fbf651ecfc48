"""Drafts a feature for each column, or says why it should not be one."""

from collections.abc import Collection
from typing import Any

import numpy as np

from recommender.data.values import is_zero
from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.context import why_not_context
from training.draft.document import Draft
from training.draft.events import time_problem
from training.draft.roles import Columns, DraftedLabel, Roles

_TELLS_THE_RATING = 0.3  # of the label's variance


def draft_log_features(
    columns: Columns,
    roles: Roles,
    label: DraftedLabel | None,
    absent: Collection[str],
    draft: Draft,
) -> None:
    """Draft a feature for each log column without a role. Some files lack the `absent` columns."""
    item = columns[roles["item"]] if "item" in roles else None
    for column in columns.values():
        is_time_feature = label is not None and column.name == roles.get("time")
        if column.name in roles.values() and not is_time_feature:
            continue
        if (
            item
            and column.name not in absent
            and column.is_determined_by(item)
            and draft_item_time(column, roles, draft)
        ):
            continue
        options = _options(column)
        reason = "some files lack it" if column.name in absent else _why_useless(column)
        if label:
            reason = reason or _why_unfair(column, label, item)
        elif item and not reason:
            if not _is_of_item(column, item):
                reason = why_not_context(column, columns[roles["user"]], item)
            elif column.type == "id" and item.is_determined_by(column):
                reason = "it only names the item"
            else:
                options |= {"of": "item"}
        _add(draft, column.name, options, reason)


def draft_item_time(column: ColumnProfile, roles: Roles, draft: Draft) -> bool:
    """Draft an item column as `item_time` if it looks like a release time. Return True if so."""
    is_wanted = "time" in roles and not {"label", "item_time"} & roles.keys()
    is_named = names.APPEARANCE_WORDS.intersection(names.words(column.name))
    if not (is_wanted and is_named and column.type == "time") or _why_useless(column):
        return False
    roles["item_time"] = column.name
    pattern = column.time_pattern
    value = {"column": column.name, "format": pattern} if pattern else column.name
    draft.set("item_time", value, "when an item appeared")
    return True


def draft_variants(columns: Collection[ColumnProfile], roles: Roles, draft: Draft) -> None:
    """Draft `variant_of`, if an item table column is named like a parent id and groups items."""
    for column in names.named_like(columns, names.PRODUCTS)[:1]:
        if "variant_of" not in roles and len(column.values) > 1 and not column.is_unique:
            roles["variant_of"] = column.name
            draft.set("variant_of", column.name, "a list shows only one item with each value")


def draft_side_features(columns: Collection[ColumnProfile], draft: Draft) -> None:
    for column in columns:
        reason = _why_useless(column)
        if column.type == "time":
            reason = reason or "a time feature is only the hour and the weekday"
        _add(draft, column.name, _options(column), reason)


def _add(draft: Draft, name: str, options: dict[str, Any], reason: str | None) -> None:
    value = options if len(options) > 1 else options["type"]
    if reason:
        draft.leave_out(name, value, reason, "features")
    else:
        draft.set(name, value, section="features")


def _options(column: ColumnProfile) -> dict[str, Any]:
    options = {"type": column.type}
    if column.type == "ids" and column.separator not in (None, "|"):
        return options | {"separator": column.separator}
    if column.type == "time" and column.time_pattern:
        return options | {"format": column.time_pattern}
    return options


def _why_useless(column: ColumnProfile) -> str | None:
    if not column.values or (len(column.values) == 1 and not column.blank_share):
        return "it is constant"
    if column.holds_objects:
        return "it holds objects, whose parts are named by dotted paths"
    is_row_number = (
        column.numbers is not None
        and len(column.codes) == len(column.values) > 20
        and (np.diff(column.numbers) == 1).all()
        and not column.numbers[0] % 1
    )
    if (column.type == "id" and column.is_unique) or is_row_number:
        return "it is unique per row"
    if column.type == "time":
        problem = time_problem(column)
        if problem:
            return problem
        no_times = np.flatnonzero(np.isnan(column.seconds))
        if not all(is_zero(column.values[place]) for place in no_times):
            return "some of its values are not times"
    return None


def _why_unfair(
    column: ColumnProfile, label: DraftedLabel, item: ColumnProfile | None
) -> str | None:
    """Return why the column would leak the label or be useless at serving time, or else None.

    A value that arrives with the outcome, or after it, is not known when a score is requested.
    """
    if column.type == "id" and _names_an_occasion(column):
        return "it names one request or visit, whose id will not come again"
    if column.gives_away(label.values):
        return "it gives the label away"
    if column.is_binary and names.named_like([column], names.OUTCOMES):
        return "it is another outcome, and so not known beforehand"
    if column.type == "text" and not (item and column.is_determined_by(item)):
        is_review = bool(names.REVIEW_WORDS & set(names.words(column.name)))
        is_rating = bool(set(names.RATINGS) & set(names.words(label.name)))
        if is_review and (is_rating or column.explains(label.values) > _TELLS_THE_RATING):
            return "it is written together with the rating, and would leak it"
    return None


def _names_an_occasion(column: ColumnProfile) -> bool:
    is_named = names.named_like([column], [*names.REQUESTS, *names.SESSIONS], loosely=True)
    return bool(is_named) and names.names_an_id(column.name)


def _is_of_item(column: ColumnProfile, item: ColumnProfile) -> bool:
    if len(column.values) == 1:  # its only information is whether it is blank
        column = ColumnProfile(column.name, ["", *column.values], column.codes + 1)
    return column.type != "time" and column.is_determined_by(item)
