"""Drafts the joins of side tables, and the features that they bring."""

from collections import Counter
from typing import Any

import numpy as np

from recommender.data.frame import fold
from recommender.errors import percent
from training.draft.columns import ColumnProfile
from training.draft.document import Draft
from training.draft.features import draft_item_time, draft_side_features, draft_variants
from training.draft.groups import filled_down
from training.draft.keys import find_key
from training.draft.missing import markers
from training.draft.roles import Columns, Roles
from training.draft.sample import DataSample
from training.draft.tables import is_numbered

_RECENT_SHARE = 0.1
_INCOMPLETE_SHARE = 0.02


class JoinDrafter:
    """Drafts a join for each side table. A table may join the log or an earlier side table."""

    def __init__(self, log: Columns, roles: Roles, draft: Draft) -> None:
        self._draft = draft
        self._roles = roles
        self._logged = set(map(fold, log))
        ids = [roles[role] for role in ("item", "user", "basket") if role in roles]
        others = [name for name in log if name not in roles.values() and log[name].type == "id"]
        self._keys: list[ColumnProfile] = [log[name] for name in [*ids, *others]]
        self._features: list[ColumnProfile] = []
        self._item = log[roles["item"]] if "item" in roles and "user" in roles else None
        self._listed: list[str] = []

    def add(self, sample: DataSample) -> list[str]:
        """Draft the table's join, and return the messages for the bad rows that it has."""
        table = sample.table
        sample, group = filled_down(sample)
        missing = markers(sample.columns.values(), [])
        columns = [column.without(missing) for column in sample.columns.values()]
        paths = table.written_paths
        join: dict[str, Any] = paths if isinstance(paths, dict) else {"path": paths}
        if table.made_up_names:
            # The log may have numbered columns too, so these get the table's name before them.
            stem = table.short_name().replace("-", "_")
            names = {n: f"{stem}_{n}" if is_numbered(n) else n for n in table.made_up_names}
            join["columns"] = list(names.values())
            columns = [ColumnProfile(names.get(c.name, c.name), c.values, c.codes) for c in columns]
        key = find_key(self._keys, columns, table.subject)
        if key is None:
            self._draft.remark(f"{table.name} is left out: no column of it matches one of the log.")
            return []

        is_same = key.log.name == key.side.name
        join["key"] = key.log.name if is_same else {key.log.name: key.side.name}
        form = table.format(missing)
        if form:
            join["format"] = form
        if group:
            join["fill_down"] = group
        if key.problem:
            self._draft.append("joins", join, f"left out: {key.problem}", "data", is_used=False)
            return []
        if key.has_duplicates or not sample.is_whole:
            join["duplicates"] = "last"
        why = f"{percent(key.match_rate)} of the rows find their key"
        self._draft.append("joins", join, why, "data")

        if key.log is self._item and sample.is_whole:
            self._listed += key.side.values
        new = [column for column in columns if column is not key.side]
        new = [column for column in new if fold(column.name) not in self._logged]
        if key.log is self._item:
            draft_variants(new, self._roles, self._draft)
            new = [
                column for column in new if not draft_item_time(column, self._roles, self._draft)
            ]
        self._keys += [column for column in new if column.type == "id"]
        self._features += new
        keyless = [f"{table.name} has a row with no key."] * int((key.side.codes < 0).sum())
        return [*(row.message for row in sample.bad_rows), *keyless]

    def draft_catalogue(self, times: np.ndarray | None) -> None:
        """Draft `catalogue: all` if the item table lacks the items of over 2% of recent rows.

        Such a table is incomplete. Items that are missing only from older rows were probably
        delisted.
        """
        if self._item is None or not self._listed:
            return
        is_recent = self._item.codes >= 0
        if times is not None:
            is_recent &= times >= np.nanquantile(times, 1 - _RECENT_SHARE)
        lacking = 1 - self._item.is_among(set(self._listed))[is_recent].mean()
        if lacking > _INCOMPLETE_SHARE:
            rows = "rows" if times is None else "newest rows"
            why = f"the item table lacks the item of {percent(lacking)} of the {rows}"
            self._draft.set("catalogue", "all", f"{why}, and `table` would never recommend those")

    def draft_features(self) -> None:
        tables_with = Counter(fold(column.name) for column in self._features)
        shared = {c.name: c for c in self._features if tables_with[fold(c.name)] > 1}
        draft_side_features([c for c in self._features if c.name not in shared], self._draft)
        for name, column in shared.items():
            self._draft.leave_out(name, column.type, "two side tables have it", "features")
