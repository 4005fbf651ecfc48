"""Converts values from an application's database or data frames to JSON."""

import json
import math
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

_MISSING_TYPES = ("NAType", "NaTType")  # pandas' types, by name so as not to import it


def as_json(body: object) -> bytes:
    """Encode `body` as JSON. Raise ValueError for infinity and for text that UTF-8 cannot hold."""
    text = json.dumps(as_plain(body), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode()


def as_plain(value: Any) -> Any:
    """Convert to JSON types. A missing value becomes None, and a data frame a list of rows."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if type(value).__name__ in _MISSING_TYPES:
        return None
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, Mapping):
        return {as_plain(key): as_plain(each) for key, each in value.items()}
    return _from_collection(value)


def _from_collection(value: Any) -> Any:
    kind = type(value)
    if hasattr(kind, "to_dicts"):  # a Polars frame
        return as_plain(value.to_dicts())
    if hasattr(kind, "columns") and hasattr(kind, "to_dict"):  # a pandas frame
        return as_plain(value.to_dict("records"))
    if hasattr(kind, "tolist"):  # NumPy's arrays and numbers
        return as_plain(value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(map(as_plain, value))
    raise TypeError(f"A value of type {kind.__name__} cannot be sent as JSON.")
