"""Turns Segment's `track`, `identify` and `batch` payloads into events and sign-ins.

The names of properties are those of Segment's e-commerce specification.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from recommender.data.event_names import SHOWN, UNDO, kind_of
from recommender.data.frame import fold
from service.live.records import MAX_EVENT_VALUE, MAX_POSITION

Json = Mapping[str, Any]
# Maps an event's keys to those of a Segment call. All other values come from its `properties`.
KEYS = {
    "user": "userId",
    "visitor": "anonymousId",
    "time": "timestamp",
    "type": "event",
    "id": "messageId",
}
# Despite their names, these Segment events list products that the user has not just chosen. The
# first counts as an impression, and the second is ignored.
_OTHER_TYPES = {"product list filtered": SHOWN, "order updated": None}


@dataclass
class Translated:
    """The events and sign-ins of a payload. Each has its message's index under `message`."""

    events: list[dict[str, Any]] = field(default_factory=list)
    sign_ins: list[dict[str, Any]] = field(default_factory=list)
    ignored: int = 0
    """The number of messages that contain neither a product nor a sign-in."""


def translate(
    messages: Sequence[Json], is_item: Callable[[object], bool], context: Collection[str]
) -> Translated:
    """Convert Segment messages. `context` names the properties to keep as context features."""
    translated, wanted = Translated(), set(map(fold, context))
    for number, message in enumerate(messages):
        person = {"user": message.get("userId"), "visitor": message.get("anonymousId")}
        person |= {"time": message.get("timestamp"), "message": number}
        properties = message.get("properties") or {}
        kind = message.get("event")
        kind = kind and _OTHER_TYPES.get(kind.casefold(), kind)
        products = properties.get("products")
        products = products if isinstance(products, list) and products else [properties]
        shared = {
            "type": kind,
            "id": message.get("messageId"),
            "basket": _scalar(properties.get("order_id")),
            "context": {name: properties[name] for name in properties if fold(name) in wanted},
        }
        lines: dict[object, dict[str, Any]] = {}
        for product in products if kind else ():
            if isinstance(product, dict) and (
                line := _line(product, properties, str(kind), is_item)
            ):
                first = lines.setdefault(line["item"], line)
                if first is not line and line["value"]:  # two sizes of a product are one event
                    first["value"] = (first["value"] or 0) + line["value"]
        events = [person | shared | line for line in lines.values()]
        translated.events += events
        if not events and None not in (person["user"], person["visitor"]):
            translated.sign_ins.append(person)
        elif not events:
            translated.ignored += 1
    return translated


def _line(
    product: Json, properties: Json, kind: str, is_item: Callable[[object], bool]
) -> dict[str, Any] | None:
    """Return the event fields for one product, or None if it has no id.

    If it has both `product_id` and `sku`, the item is the first of them that the model knows, or
    else `product_id`.
    """
    ids = [id for key in ("product_id", "sku") if (id := _scalar(product.get(key))) is not None]
    if not ids:
        return None
    price, quantity = _number(product.get("price")), _number(product.get("quantity"))
    value = math.nan if price is None else price * (1 if quantity is None else quantity)
    position = _number(product.get("position"))
    return {
        "item": next(filter(is_item, ids), ids[0]) if len(ids) > 1 else ids[0],
        "list": _scalar(product.get("list") or properties.get("list")),
        "value": value
        if kind_of(kind) in ("purchase", UNDO) and abs(value) <= MAX_EVENT_VALUE
        else None,
        "position": int(position)
        if position is not None and 0 <= position <= MAX_POSITION
        else None,
    }


def _scalar(value: object) -> object:
    return value if isinstance(value, str | int | float) and value != "" else None


def _number(value: Any) -> float | None:
    """Return a float, or None: properties are free-form, so a `position` may be "top"."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
