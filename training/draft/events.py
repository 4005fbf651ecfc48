"""Drafts the keys that describe an event: its time, basket, type and weight, and the filters."""

import re
from typing import Any

import numpy as np

from recommender.data import event_names
from recommender.data.values import AmbiguousTimeError
from recommender.errors import percent, quoted
from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.document import Draft
from training.draft.missing import placeholder_ids
from training.draft.roles import (
    Columns,
    Roles,
    describes,
    is_scale,
    ratings,
    without_role,
    zero_means_unrated,
)
from training.draft.sample import DataSample

_MOST_EVENT_TYPES = 50
_MOST_LISTED_VALUES = 100
_MOST_BLANK_TIMES = 0.05
_LEAST_REPEATS = 0.1
_FEW_BLANK_IDS = 0.05
_ACCOUNTANTS_NEGATIVE = re.compile(r"\([\d.,]+\)|[\d.,]+-")


class EventDrafter:
    """Adds event keys to `roles` and the draft. `is_kept` marks rows that pass its filters."""

    def __init__(self, sample: DataSample, columns: Columns, roles: Roles, draft: Draft) -> None:
        self._sample = sample
        self._columns = columns
        self._roles = roles
        self._draft = draft
        self.is_kept = np.ones(sample.rows, bool)
        self._moments: np.ndarray | None = None
        """float64 [rows]: each row's time or `order` value."""

    def for_labelled_rows(self, foreign_types: list[str]) -> None:
        label = self._columns[self._roles["label"]]
        if foreign_types:
            self._exclude(label, foreign_types, "these events are not about an item")
        if label.blank_share:
            self._exclude(label, [None], "some rows have no label")
        if zero_means_unrated(label):
            self._exclude(label, [0], "0 seems to stand for no rating")
        self._time()
        self._sample_weight(label)
        if "list" not in self._roles and self._newest_users_are_new():
            why = "the newest rows are mostly of new users, who would say little about the others"
            self._draft.set("split", {"by": "random"}, why, "data")

    def for_interactions(self) -> None:
        for role in ("user", "item"):
            column = self._columns[self._roles[role]]
            self.is_kept &= column.codes >= 0
            if column.blank_share > _FEW_BLANK_IDS:
                share = percent(column.blank_share)
                self._draft.remark(
                    f"{share} of the rows have no {quoted(column.name)}, and are not used."
                )
            placeholders = placeholder_ids(column)
            if placeholders:
                self._exclude(column, placeholders, f"a stand-in for any unknown {role}")
        self._child_lines()
        self._returns()
        self._undone_orders()
        self._time()
        self._basket()
        if "time" not in self._roles:
            self._order()
        if not self._event_types():
            self._ratings()
        self._weight()
        self._repeats()
        if self._users_are_people() and self._newest_users_are_new():
            why = "most of the latest users are new, but any other split would leak the future"
            self._draft.set("split", {"by": "time"}, why, "data")

    def _free(self) -> list[ColumnProfile]:
        """Return the columns that have no role yet, restricted to the rows kept so far."""
        return [column.where(self.is_kept) for column in without_role(self._columns, self._roles)]

    def _named(self, usual: list[str], loosely: bool = False) -> list[ColumnProfile]:
        named = names.named_like(without_role(self._columns, self._roles), usual, loosely)
        return [column.where(self.is_kept) for column in named]

    def _kept(self, role: str) -> ColumnProfile:
        return self._columns[self._roles[role]].where(self.is_kept)

    def _is_about_one_event(self, column: ColumnProfile) -> bool:
        """Return whether the column describes the event, rather than the item or the person."""
        if "item" in self._roles and describes(column, self._kept("item")):
            return False
        # If the user is a session or an order, it has one date, which is still the event's.
        return not (self._users_are_people() and describes(column, self._kept("user")))

    def _users_are_people(self) -> bool:
        users = [self._columns[self._roles["user"]]] if "user" in self._roles else []
        return bool(names.named_like(users, names.PEOPLE, loosely=True))

    def _exclude(self, column: ColumnProfile, values: list[Any], why: str) -> None:
        self._draft.append("filter", {"column": column.name, "not_in": values}, why, "data")
        whole = self._columns[column.name]
        self.is_kept &= ~whole.is_among([str(value) for value in values if value is not None])
        if None in values:
            self.is_kept &= whole.codes >= 0

    def _sample_weight(self, label: ColumnProfile) -> None:
        """Draft `weight` if a column holds sampling weights, as after negative downsampling."""
        for column in self._free():
            *qualifiers, last = names.words(column.name) or [""]
            is_positive = column.numbers is not None and (column.numbers > 0).all()
            if last not in ("weight", "weights") or not is_positive or column.blank_share:
                continue
            is_by_label = len(column.values) > 1 and column.is_determined_by(
                label.where(self.is_kept)
            )
            if is_by_label or names.SAMPLING_WORDS.intersection(qualifiers):
                self._roles["weight"] = column.name
                return self._draft.set("weight", column.name, "the sampling weight of each row")

    def _child_lines(self) -> None:
        """Draft a filter that drops child order lines.

        Magento writes a product with options twice, and `parent_item_id` marks the second line.
        """
        by_words = {tuple(names.words(name)): column for name, column in self._columns.items()}
        for words, column in by_words.items():
            line = by_words.get(words[1:])
            is_parent = words[:1] == ("parent",) and line is not None and line.is_unique
            if (
                is_parent
                and line
                and line.name not in self._roles.values()
                and 0 < column.blank_share < 1
            ):
                why = "the other rows are parts of another line"
                self._draft.append("filter", {"column": column.name, "in": [None]}, why, "data")
                self.is_kept &= column.codes < 0

    def _returns(self) -> None:
        quantities = self._named(names.QUANTITIES, loosely=True)
        if not quantities:
            return
        column = quantities[0]
        if column.numbers is None:
            negative = list(filter(_ACCOUNTANTS_NEGATIVE.fullmatch, column.values))
            if negative:
                self._exclude(column, negative[:_MOST_LISTED_VALUES], "these look like returns")
            return
        if not column.numbers.min(initial=0) < 0:
            return
        why = f"{percent(column.counts[column.numbers < 0].sum() / len(column.codes))} of the "
        why += "rows have a negative quantity, and look like returns"
        if column.blank_share:  # an `at_least` filter would also drop the blanks
            negative = np.array(column.values, object)[column.numbers < 0].tolist()
            return self._exclude(column, negative[:_MOST_LISTED_VALUES], why)
        # If many rows have a quantity of 0, as views do, those rows are valid.
        has_zeros = column.counts[column.numbers == 0].sum() > 0.05 * len(column.codes)
        least = 0 if has_zeros or (column.numbers % 1).any() else 1
        self._draft.append("filter", {"column": column.name, "at_least": least}, why, "data")
        whole = self._columns[column.name]
        if whole.numbers is not None:
            self.is_kept &= whole.per_row(whole.numbers) >= least

    def _undone_orders(self) -> None:
        statuses = [
            column.where(self.is_kept)
            for column in without_role(self._columns, self._roles)
            if names.words(column.name)[-1:] in (["status"], ["state"])
        ]
        for column in statuses:
            undone = sorted(filter(event_names.is_undone, column.values))
            if 0 < len(undone) < len(column.values) <= _MOST_EVENT_TYPES:
                self._exclude(column, undone, "these orders did not end in a purchase")

    def _time(self) -> None:
        """Draft `time`: the first time column with at least half as many values as the finest."""
        times = [column for column in self._free() if column.type == "time"]
        times = [column for column in times if column.blank_share <= _MOST_BLANK_TIMES]
        times = [column for column in times if len(column.values) > 1]
        times = [column for column in times if self._is_about_one_event(column)]
        if not times:
            return
        finest = max(len(column.values) for column in times)
        column = next(column for column in times if 2 * len(column.values) >= finest)
        problem = time_problem(column)
        if problem:
            return self._draft.leave_out("time", column.name, problem)
        no_times = np.array(column.values, object)[np.isnan(column.seconds)].tolist()
        if len(no_times) > _MOST_LISTED_VALUES:
            return self._draft.leave_out("time", column.name, "many values are not times")
        moments = np.full(len(self.is_kept), np.nan)
        moments[self.is_kept] = column.per_row(column.seconds)
        self._moments = moments
        if no_times or column.blank_share:
            self._exclude(column, [None, *no_times], "some rows have no time")
        self._roles["time"] = column.name
        pattern = column.time_pattern
        self._draft.set(
            "time", {"column": column.name, "format": pattern} if pattern else column.name
        )

    def _basket(self) -> None:
        user = self._kept("user")
        named = self._named([*names.ORDERS, *names.SESSIONS], loosely=True)
        for column in [*named, *self._named(names.VAGUE_ORDERS)]:
            groups_rows = len(column.values) > 1 and column.counts.mean() > 1.1
            is_finer = len(column.values) > len(user.values)
            if (
                groups_rows
                and is_finer
                and column.blank_share < 0.5
                and user.is_determined_by(column)
            ):
                self._roles["basket"] = column.name
                return self._draft.set("basket", column.name)

    def _order(self) -> None:
        for column in self._named(names.POSITIONS):
            if column.numbers is None or column.blank_share or len(column.values) < 2:
                continue
            # A position within the basket would interleave a user's baskets.
            if "basket" in self._roles and not column.is_determined_by(self._kept("basket")):
                continue
            if self._is_about_one_event(column):
                self._moments = np.full(len(self.is_kept), np.nan)
                self._moments[self.is_kept] = column.per_row(column.numbers)
                self._roles["order"] = column.name
                return self._draft.set("order", column.name)

    def _event_types(self) -> bool:
        unnamed = [column for column in self._free() if event_names.are_event_types(column.values)]
        for column in [*self._named(names.EVENTS), *unnamed]:
            has_few_values = 1 < len(column.values) <= _MOST_EVENT_TYPES
            if not has_few_values or not self._is_about_one_event(column):
                continue
            is_any_known = any(map(event_names.is_known, column.values))
            if names.words(column.name) == ["type"] and not is_any_known:
                continue  # it may be the type of anything
            weights = {value: event_names.weight_of(value) for value in sorted(column.values)}
            failures = [value for value, weight in weights.items() if weight is None]
            weights = {value: weight for value, weight in weights.items() if weight is not None}
            if not any(weights.values()):
                continue
            if failures:
                self._exclude(column, failures, "these say nothing of what the user likes")
            self._keep_only(column, list(weights))
            self._roles["event"] = column.name
            why = "guessed from the names. A type with a weight of 0 is never a positive"
            self._draft.set("event", {"column": column.name, "weights": weights}, why)
            return True
        return False

    def _keep_only(self, column: ColumnProfile, types: list[str]) -> None:
        """Draft a filter for `types` if others may occur: a type without a weight fails the job."""
        if column.blank_share or not self._sample.is_whole:
            why = "a row with another type, or none, has no weight and would stop the job"
            self._draft.append("filter", {"column": column.name, "in": types}, why, "data")
            self.is_kept &= self._columns[column.name].is_among(types)

    def _ratings(self) -> None:
        """Draft a rating column as `event`, with weight 0 for ratings below the scale's midpoint.

        A filter would drop low ratings, and their items could then be recommended to those users.
        """
        for column in ratings(self._free()):
            if not is_scale(column) or column.blank_share or not self._is_about_one_event(column):
                continue
            assert column.numbers is not None
            is_unrated = (column.numbers == 0) & zero_means_unrated(column)
            scale = column.numbers[~is_unrated]
            is_liked = is_unrated | (column.numbers >= (scale.min() + scale.max()) / 2)
            weights = {
                column.values[place]: int(is_liked[place]) for place in np.argsort(column.numbers)
            }
            self._keep_only(column, list(weights))
            self._roles["event"] = column.name
            why = "a weight of 0 marks the item as seen, and not as liked"
            return self._draft.set("event", {"column": column.name, "weights": weights}, why)

    def _weight(self) -> None:
        for column in self._named(names.COUNTS):
            counts = column.numbers
            if counts is None or len(counts) < 2 or column.blank_share or not (counts >= 0).all():
                continue
            if self._is_about_one_event(column):  # and not an item's weight in grams
                self._roles["weight"] = column.name
                weight = {"column": column.name, "transform": "log1p"}
                return self._draft.set("weight", weight, "how much the user liked the item")

    def _repeats(self) -> None:
        """Draft `repeats` if at least 10% of events repeat a user's earlier event with the item.

        A view followed by a purchase is not a repeat, nor is a second line of the same order.
        """
        if self._moments is None or not self.is_kept.any():
            return
        what = [self._kept(role).codes for role in ("user", "item", "event") if role in self._roles]
        when = self._moments[self.is_kept]
        if "basket" in self._roles:
            when = self._kept("basket").codes
        share = 1 - _count_distinct(what) / _count_distinct([*what, when])
        if share >= _LEAST_REPEATS:
            why = f"in {percent(share)} of the events, a user comes back for an item"
            self._draft.set("repeats", True, why)

    def _newest_users_are_new(self) -> bool:
        if self._moments is None or not {"time", "user"} <= set(self._roles):
            return False
        users = self._kept("user")
        times = self._moments[self.is_kept]
        is_late = times >= np.quantile(times, 0.9)
        is_stranger = ~np.isin(np.unique(users.codes[is_late]), users.codes[~is_late])
        return bool(is_stranger.mean() > 0.5 and users.counts.mean() >= 2)


def _count_distinct(columns: list[np.ndarray]) -> int:
    """Return the number of distinct rows in these columns, each of shape [rows]."""
    ordered = np.stack(columns)[:, np.lexsort(columns)]
    return 1 + int(np.diff(ordered).any(axis=0).sum())


def time_problem(column: ColumnProfile) -> str | None:
    """Return why a job could not read this column's times without a `format`, or else None."""
    try:
        _ = column.seconds
    except AmbiguousTimeError as error:
        return str(error)
    return None
