"""Stops a version from taking traffic if it lacks an item column that a scenario reads.

Such a version would reject every request for that scenario, or every list request at all if the
scenario is `default`.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from recommender.data.frame import fold
from recommender.errors import ConflictError, quoted
from recommender.store.live_log import LiveRecord
from recommender.store.version import StoredVersion
from recommender.store.version_data import VersionData
from service.home import DatabaseAwayError
from service.live.opening import open_log
from service.live.settings import has_log
from service.registry.versions import Registry


def columns_read(scenarios: Mapping[str, str]) -> dict[str, str]:
    """Map each item column that the JSON scenarios read, normalized by `fold`, to one of them."""
    return {column: name for name, text in scenarios.items() for column in _columns_in(text)}


def missing_columns(
    data: VersionData, read: Mapping[str, str], records: Iterable[LiveRecord] = ()
) -> list[str]:
    """Return a message for each column in `read` that is not in the version or a live field."""
    names = {name for each in records if each.subject == "item" for name in each.fields}
    if data.schema.has_catalogue:
        names.update(data.item_column_names)
    known = set(map(fold, names))
    return [
        f"It has no column {quoted(column)}, which the scenario {quoted(scenario)} reads."
        for column, scenario in read.items()
        if column not in known
    ]


def require_scenario_columns(
    registry: Registry, name: str, number: int, data: VersionData | None = None
) -> None:
    """Raise ConflictError if a version lacks a column that one of its model's scenarios reads.

    Pass the version's `data` if it is already open.
    """
    if not has_log(registry.home):
        return
    folder = registry.folder(name, number)
    log = open_log(registry.home, writable=True)
    # An outage of the live database must not block a rollback.
    with suppress(DatabaseAwayError), closing(log.database):
        read = columns_read(log.scenarios_of(name))
        if not read:
            return
        if data is None:
            _hold = registry.fetch(folder)
            version = StoredVersion(folder)
            version.manifest.verify(folder)
            data = version.data
        # Reading all live fields is slow, so do it only if the version itself lacks a column.
        records = log.records_after(name, 0) if missing_columns(data, read) else ()
        if reasons := missing_columns(data, read, records):
            raise ConflictError(
                f"Version {number} of {name} cannot take traffic. {reasons[0]} "
                "Change or delete that scenario first."
            )


def _columns_in(scenario: str) -> set[str]:
    names: list[object] = []

    def note(mapping: dict[str, Any]) -> dict[str, Any]:
        names.append(mapping.get("column"))
        return mapping

    request = json.loads(scenario, object_hook=note)
    names += [
        request.get("maximize"),
        *(request.get("fields") or ()),
        *(request.get("max_per") or ()),
    ]
    return {fold(str(name)) for name in names if name}
