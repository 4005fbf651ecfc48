"""Keeps traffic from a version that lacks a column which a scenario reads.

Such a version would refuse every list of that scenario, and for `default`, every list.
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
    """Map the folded name of each item column to a scenario that reads it. Scenarios are JSON."""
    return {column: name for name, text in scenarios.items() for column in _columns_in(text)}


def missing_columns(
    data: VersionData, read: Mapping[str, str], records: Iterable[LiveRecord] = ()
) -> list[str]:
    """Return a sentence for each column in `read` that neither a version nor a live field has."""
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
    """Raise unless a version can serve its model's scenarios. Pass its `data` if that is open."""
    if not has_log(registry.home):
        return
    folder = registry.folder(name, number)
    log = open_log(registry.home, writable=True)
    # An outage of the live database must not stand in the way of a rollback.
    with suppress(DatabaseAwayError), closing(log.database):
        read = columns_read(log.scenarios_of(name))
        if not read:
            return
        if data is None:
            _hold = registry.fetch(folder)
            version = StoredVersion(folder)
            version.manifest.verify(folder)
            data = version.data
        # The live fields of a whole catalogue take a while to read, and are seldom needed.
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
