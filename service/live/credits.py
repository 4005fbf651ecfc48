"""Credits events to the lists that led to them. `service/online` reads these rows."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from embeddings.keys import id_key
from recommender.data.event_names import SHOWN, kind_of
from service.database.connections import Database
from service.live.list_ids import read_list_id
from service.live.records import NewEvent
from service.live.tables import credits, today, values


def credit_lists(
    database: Database, connection: sa.Connection, model: str, new: Sequence[NewEvent]
) -> None:
    """Record which lists led to these events, and the events' values.

    Impressions do not count as outcomes of a list, and a retry adds nothing.
    """
    outcomes = [event for event in new if event.list_id and kind_of(event.type) != SHOWN]
    lists = {id: read_list_id(model, str(id)) for id in {event.list_id for event in outcomes}}
    credited: dict[object, dict[str, Any]] = {}
    valued = []
    for event in outcomes:
        if read := lists[event.list_id]:
            audience, serial = read
            row = {"model": model, "type": event.type or "", "list_serial": serial, "day": today()}
            row = credited[event.list_id, row["type"]] = audience._asdict() | row
            if event.value is not None:
                key = id_key(f"{event.item_id} {event.event_id or event.time}")
                valued.append(row | {"event": key, "value": event.value})
    for table, rows in ((credits, list(credited.values())), (values, valued)):
        if rows:
            database.insert_new(connection, table, rows)
