"""Detects signs that a new version's input data was truncated, stale or partly blank."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.frame import fold
from recommender.data.values import BLANK_WORDS
from recommender.errors import percent, quoted
from recommender.store.version import StoredVersion
from recommender.store.version_data import VersionData
from training.ingest.checks import LATE_ROWS
from training.ingest.side_tables import IN_FILE, is_in_file

_FAR_FEWER = 2 / 3  # of what the live version had
_FAR_LESS_MATCHED = 0.8
_MOSTLY_FILLED = 0.8
_SAME_START = 0.1  # of the period that the live version's files covered
_LEAST_JOINED_ROWS = 20
_STALE_SECONDS = 2 * 86400
_NOTHING = ("0", "0.0", "0.00", "false")


def data_losses(new: StoredVersion, live: StoredVersion, title: str) -> Iterator[str]:
    """Yield a message for each sign of lost data. `title` names the live version."""
    ours, theirs = _sizes(new), _sizes(live)
    is_incremental = _has_new_rows_only(new, live)
    if is_incremental:
        ours.pop("rows", None)
    elif new.files and live.files and new.data.histories and _adds_to_its_files(new):
        ours["rows in its files"] = new.files.rows
        theirs["rows in its files"] = live.files.rows
    for name, count in ours.items():
        if count < _FAR_FEWER * theirs.get(name, 0):
            yield f"It has {count:,} {name}, and {title} had {theirs[name]:,}."

    ends = _ends(new, live)
    if ends and ends[0] < ends[1]:
        end, later = (datetime.fromtimestamp(each, UTC).strftime("%Y-%m-%d %H:%M") for each in ends)
        yield f"Its log ends earlier, at {end} UTC. {title.capitalize()} has rows from {later}."

    ours_at, theirs_at = new.schema.listed_at, live.schema.listed_at
    if ours_at is not None and theirs_at is not None and ours_at < theirs_at - _STALE_SECONDS:
        days = (theirs_at - ours_at) / 86400
        yield f"Its item table is {days:.0f} days older than that of {title}."

    yield from _weaker_joins(new, live, title, is_incremental)
    yield from _emptied_columns(new, live, title)


def _sizes(version: StoredVersion) -> dict[str, int]:
    """Return a version's data sizes, by name. Histories include what a warm start inherited."""
    histories, catalogue = version.data.histories, version.data.catalogue
    if histories is None or catalogue is None:
        rows = version.result.rows
        return {"rows": rows.train + rows.valid + rows.test}
    return {
        "rows with a user and an item": len(histories.items),
        "users": len(histories.users),
        "items in its log": int(np.count_nonzero(np.bincount(histories.items[:]))),
        "items to list": len(catalogue) - len(catalogue.unlisted),
    }


def _adds_to_its_files(new: StoredVersion) -> bool:
    """Return whether the version also has inherited or recorded events.

    Those can make up for rows that are missing from its files, and so hide a truncated export.
    """
    return new.spec.data.events or new.result.parent is not None


def _has_new_rows_only(new: StoredVersion, live: StoredVersion) -> bool:
    """Return whether this is a warm start whose files are expected to have only recent rows."""
    if new.result.parent is None:
        return False
    ours, theirs = new.files, live.files
    if not (ours and theirs) or ours.first_time is None:
        return True
    if theirs.first_time is None or theirs.late_time is None:
        return True
    period = theirs.late_time - theirs.first_time
    return ours.first_time > theirs.first_time + _SAME_START * period


def _ends(new: StoredVersion, live: StoredVersion) -> tuple[float, float] | None:
    """Return the new log's last timestamp and a late timestamp of the live one, if both are known.

    The second is the tenth newest, so that a stray future date does not affect it.
    """
    ours = new.files.last_time if new.files else new.newest_time
    theirs = live.files.late_time if live.files else None
    histories = live.data.histories
    if live.files is None and histories is not None and live.schema.events.has_clock:
        assert histories.times is not None
        theirs = float(np.unique(histories.times[:])[-LATE_ROWS:][0])
        if histories.has_recorded_events:  # they cannot be told apart from the files' rows
            ours = new.newest_time
    return None if ours is None or theirs is None else (ours, theirs)


def _weaker_joins(
    new: StoredVersion, live: StoredVersion, title: str, is_incremental: bool
) -> Iterator[str]:
    ours, theirs = new.result.checks, live.result.checks
    if not (ours and theirs):
        return
    for number, (join, before) in enumerate(zip(ours.joins, theirs.joins, strict=False)):
        if join.key != before.key or join.rows < _LEAST_JOINED_ROWS:
            continue
        if is_incremental and join.key != new.spec.item:  # a day's rows may all be of new users
            continue
        rate, earlier = join.match_rate or 0, before.match_rate or 0
        if rate < _FAR_LESS_MATCHED * earlier:
            yield (
                f"In `data.joins[{number}]`, {percent(rate)} of the rows find their "
                f"{quoted(join.key)}. For {title}, {percent(earlier)} did."
            )


def _emptied_columns(new: StoredVersion, live: StoredVersion, title: str) -> Iterator[str]:
    """Yield a message for each item column that was over 80% filled and has lost half of that.

    A filter on a column that has gone blank, such as the stock, would empty every list.
    """
    ours, theirs = _filled_shares(new.data), _filled_shares(live.data)
    if not ours:  # the new job joins no item table
        return
    for name, earlier in theirs.items():
        share = ours.get(name, 0.0)
        # Skip sparse columns, such as a sale price: their fill rate varies normally.
        if earlier > _MOSTLY_FILLED and share < earlier / 2:
            yield (
                f"{percent(share)} of the item table's rows have a value for {quoted(name)}. "
                f"For {title}, {percent(earlier)} had."
            )


def _filled_shares(data: VersionData) -> dict[str, float]:
    """Return the share of rows that have a value, for each column of the item tables.

    A column in which every value is 0 or false counts as blank.
    """
    shares = {}
    for info, side in zip(data.schema.sides, data.sides, strict=True):
        if info.key != data.schema.item:
            continue
        rows = side.table
        if IN_FILE in rows.column_names:
            rows = rows.filter(is_in_file(side))
        for name in info.columns:
            values = pc.utf8_lower(pc.utf8_trim_whitespace(rows[name])).fill_null("")
            is_blank = np.asarray(pc.is_in(values, pa.array(BLANK_WORDS)))
            is_nothing = is_blank | np.asarray(pc.is_in(values, pa.array(_NOTHING)))
            shares[fold(name)] = 0.0 if is_nothing.all() else float(1 - is_blank.mean())
    return shares
