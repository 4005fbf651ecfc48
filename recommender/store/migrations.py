"""Brings a stored manifest, or a stopped job's summary of its prepared data, up to today's format.

A step takes the JSON of one format and returns that of the next. It works on plain JSON, so that
it stays right when classes change. Files are never rewritten: they are migrated as they are read.
"""

from collections.abc import Callable
from typing import Any

from recommender.store.formats import FORMAT_VERSION

Document = dict[str, Any]

_FORMAT_1_SETTINGS = {
    "id": ("table", "dim"),
    "ids": ("table", "dim", "separator", "pooling", "weights"),
    "number": ("mean", "deviation"),
    "time": ("dim", "timezone"),
}


def migrate(document: Document) -> Document:
    version = int(document.get("format_version", 1))  # format 1's summaries did not state it
    for old_version in range(version, FORMAT_VERSION):
        document = _STEPS[old_version](document) | {"format_version": old_version + 1}
    return document


def _split_model_into_data_and_component(document: Document) -> Document:
    """Format 1 had one `model`, for the data and the network, and no folder for the network."""
    document = dict(document)
    data = dict(document.pop("model"))
    network = data.pop("network")
    component = {
        "name": "two_tower" if network == "two_tower" else "ranking",
        "type": network,
        "folder": "",
        "options": {"dim": data.pop("dim"), "layers": data.pop("layers")},
    }
    data["features"] = [
        {
            "name": feature["name"],
            "type": feature["type"],
            "of_item": feature["of_item"],
            "settings": {key: feature[key] for key in _FORMAT_1_SETTINGS[feature["type"]]},
        }
        for feature in data["features"]
    ]
    return document | {"data": data, "components": [component]}


def _add_event_settings(document: Document) -> Document:
    """Up to format 2, histories were sets with no order, and a regression's scores had no range."""
    events = {"order_column": None, "timezone": None, "keeps_repeats": False, "repeats": False}
    return document | {"data": document["data"] | {"events": events, "label_range": None}}


def _add_log_mark(document: Document) -> Document:
    """Up to format 3, no job read the live log."""
    return document | {"live": {"events_until": 0, "read_until": 0}}


def _list_targets(document: Document) -> Document:
    """Up to format 4, a ranking model had one label, and no calibration, linear part or history."""
    data = dict(document["data"])
    target = {
        "name": None,
        "task": data["task"],
        "label": data.pop("label"),
        "mean": data.pop("label_mean"),
        "deviation": data.pop("label_deviation"),
        "range": data.pop("label_range"),
        "calibration": {"linear_share": 0.0, "slope": 1.0, "shift": 0.0},
    }
    data["targets"] = [target] if target["label"] else []
    components = [
        each | {"options": each["options"] | {"linear": False, "history": 0}}
        if each["name"] == "ranking"
        else each
        for each in document["components"]
    ]
    return document | {"data": data, "components": components}


def _allow_smaller_tables(document: Document) -> Document:
    """Up to format 5, a table had a hashmap and all its columns. Those are the defaults."""
    return document


# By the format that a step reads.
_STEPS: dict[int, Callable[[Document], Document]] = {
    1: _split_model_into_data_and_component,
    2: _add_event_settings,
    3: _add_log_mark,
    4: _list_targets,
    5: _allow_smaller_tables,
}
