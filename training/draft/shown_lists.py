"""Drafts what a log of impressions needs: `data.unnest`, `list`, `position` and counts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embeddings.keys import canonical_id
from recommender.config.job import Unnest
from recommender.data.values import parse_list
from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.document import Draft
from training.draft.roles import Columns, DraftedLabel, Roles, without_role
from training.draft.sample import DataSample, take_sample
from training.read.unnest import NOT_CHOSEN, Unnester

_ROWS_CHECKED = 1000
_MOST_EVENT_TYPES = 50
_DAY = 86400
_WINDOWS = {"30d": 30 * _DAY, "7d": 7 * _DAY, "1d": _DAY}

Members = list[list[str | None]]


@dataclass(frozen=True)
class NestedLists:
    """How to unnest a log that holds a whole shown list in each row."""

    unnester: Unnester
    label: str
    clicks: list[str]
    """The event types of the rows that have a list. If there are none, the label is 0 or 1."""

    @property
    def roles(self) -> Roles:
        each = self.unnester
        roles = {"item": each.settings.columns[0], "chosen": each.settings.chosen}
        roles |= {"label": self.label, "list": each.list_column, "position": each.position}
        return {role: name for role, name in roles.items() if name}

    def draft(self, draft: Draft) -> None:
        settings = self.unnester.settings.model_dump(exclude_defaults=True)
        draft.set(
            "unnest", settings, "a row holds a whole list, and becomes one row per item", "data"
        )

    def draft_label(self, column: ColumnProfile, draft: Draft) -> DraftedLabel:
        draft.set("task", "binary")
        why = f"an item that was shown and not chosen has the type {NOT_CHOSEN}"
        draft.set("label", {"column": column.name, "in": self.clicks}, why)
        return DraftedLabel(column.name, column.is_among(self.clicks).astype(float))


def unnested(sample: DataSample, given: Roles) -> tuple[DataSample, NestedLists | None]:
    """Return the sample as a job would unnest it, if a column holds the lists that were shown."""
    columns = sample.columns
    for shown in names.named_like(columns.values(), names.SHOWN_LISTS):
        separator = shown.separator
        if not separator or given.get("item", shown.name) != shown.name:
            continue
        has_list = shown.per_row([bool(text.strip(f"[] {separator}")) for text in shown.values]) > 0
        rows = np.flatnonzero(has_list)[:_ROWS_CHECKED]
        members = _members(shown, rows, separator)
        others = [
            (each, _members(each, rows, separator))
            for each in without_role(columns, {"item": shown.name})
            if each.values and not each.holds_objects
        ]
        beside = [each for each, own in others if _is_parallel(own, members)]
        chosen = next((each for each, own in others if _is_choice(own, members)), None)
        labels = [each.name for each in names.named_like(beside, names.LIST_OUTCOMES)]
        if not (chosen or labels):
            continue
        types = None if labels else _event_types(columns, has_list)
        label = labels[0] if labels else types.name if types else _free_name("clicked", columns)
        if given.get("label", label) != label:
            continue
        settings = Unnest(
            columns=[shown.name, *(each.name for each in beside if each is not chosen)],
            chosen=None if labels or not chosen else chosen.name,
            separator=separator,
        )
        made = _free_name("list", columns), _free_name("position", columns)
        unnester = Unnester(
            settings, *made, {} if labels else {label: NOT_CHOSEN if types else "0"}
        )
        sources = [source.unnested(unnester) for source in sample.table.sources]
        clicks = sorted(types.where(has_list).values) if types else []
        return take_sample(replace(sample.table, sources=sources)), NestedLists(
            unnester, label, clicks
        )
    return sample, None


def _members(column: ColumnProfile, rows: np.ndarray, separator: str) -> Members:
    texts = [column.values[code] if code >= 0 else "" for code in column.codes[rows].tolist()]
    return [list(map(canonical_id, parse_list(text, separator))) for text in texts]


def _is_parallel(column: Members, lists: Members) -> bool:
    """Return whether the column has a value for each item of the shown lists."""
    pairs = zip(column, lists, strict=True)
    return _nearly_all([len(own) == len(shown) for own, shown in pairs if len(shown) > 1])


def _is_choice(column: Members, lists: Members) -> bool:
    """Return whether the column names some of the items of the shown lists."""
    pairs = zip(column, lists, strict=True)
    return _nearly_all([set(own) < set(shown) for own, shown in pairs if own and len(shown) > 1])


def _nearly_all(agreements: list[bool]) -> bool:
    return bool(agreements and np.mean(agreements) > 0.9)


def _event_types(columns: Columns, has_list: np.ndarray) -> ColumnProfile | None:
    """Return the column that tells the rows with a list from the log's other events."""
    for column in names.named_like(columns.values(), names.EVENTS):
        if 1 < len(column.values) <= _MOST_EVENT_TYPES and len(column.where(has_list).values) == 1:
            return column
    return None


def _free_name(name: str, columns: Columns) -> str:
    while name in map(str.casefold, columns):
        name = f"shown_{name}"
    return name


def draft_lists(columns: Columns, roles: Roles, draft: Draft) -> None:
    """Draft `list` and `position`, for a log with a label."""
    if "list" not in roles:
        user = columns[roles["user"]] if "user" in roles else None
        for column in names.named_like(without_role(columns, roles), names.REQUESTS, loosely=True):
            groups_rows = len(column.values) > 1 and column.counts.mean() >= 2
            is_one_visit = names.names_an_id(column.name) or column.type == "id"
            if groups_rows and is_one_visit and not (user and not user.is_determined_by(column)):
                roles["list"] = column.name
                break
    if "position" not in roles and ("list" in roles or "item" in roles):
        for column in names.named_like(without_role(columns, roles), names.PLACES):
            if _is_place(column, columns[roles["list"]] if "list" in roles else None):
                roles["position"] = column.name
                break
    if "list" in roles:
        draft.set("list", roles["list"], "rows that were shown together")
    if "position" in roles:
        draft.set(
            "position", roles["position"], "its bias is learnt in training, and left out in serving"
        )


def _is_place(column: ColumnProfile, lists: ColumnProfile | None) -> bool:
    numbers = column.numbers
    if numbers is None or len(numbers) < 2 or (numbers % 1).any() or numbers.min() not in (0, 1):
        return False
    if lists is None:  # `rank` alone may be an item's sales rank
        return "rank" not in names.words(column.name)
    known = (lists.codes >= 0) & (column.codes >= 0)
    pairs = lists.codes[known] * len(numbers) + column.codes[known]
    return bool(len(np.unique(pairs)) > 0.9 * len(pairs))


def types_of_no_item(columns: Columns, roles: Roles) -> list[str]:
    """Return the event types, such as searches, whose item column mostly holds no shown item."""
    types, items = columns[roles["label"]], columns[roles["item"]]
    is_listed = columns[roles["list"]].codes >= 0
    is_item = np.isin(items.codes, items.codes[is_listed])
    shares = np.bincount(types.codes + 1, is_item, len(types.values) + 1)[1:] / types.counts
    return sorted(name for name, share in zip(types.values, shares, strict=True) if share < 0.25)


def draft_counts(columns: Columns, roles: Roles, draft: Draft) -> None:
    """Draft count features: the user's own events with the item, and all users' events with it."""
    job = draft.job
    if not {"list", "user", "item", "time"} <= roles.keys() or job["task"] != "binary":
        return
    seconds = columns[roles["time"]].seconds
    span = np.nanmax(seconds) - np.nanmin(seconds)
    long = next((name for name, length in _WINDOWS.items() if 4 * length <= span), "1d")
    own, everybodys = [roles["user"], roles["item"]], [roles["item"]]
    clicks = job["label"]["in"] if isinstance(job["label"], dict) else ["click"]
    outside = columns[roles["label"]].where(columns[roles["list"]].codes < 0).values
    others = sorted(set(outside) - set(clicks)) if isinstance(job["label"], dict) else []

    def add(name: str, by: list[str], event: list[str], windows: list[str]) -> None:
        for window in windows:
            options: dict[str, Any] = {"type": "count", "by": by, "window": window}
            options |= {"event": event} if event else {}
            draft.set(_free_name(f"{name}_{window}", columns), options, section="features")

    add("own_clicks", own, clicks, ["2m", long])
    if others:
        add("own_looks", own, others, ["10s", "1m", "5m", long])
    add("own_events", own, [], [long])
    add("clicks", everybodys, clicks, [long])
    add("events", everybodys, [], [long])
    why = "the counts capture what the user has done, and impressions would fill up a history"
    draft.set("model", {"history": 0}, why)
    draft.remark("Counts read the live log, so send the model each event, impressions included.")
