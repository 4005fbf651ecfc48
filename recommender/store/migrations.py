"""Brings a stored manifest, or a stopped job's summary of its prepared data, up to today's format.

The released formats are 1 and 6. A step works on plain JSON, so that it stays right when classes
change. Files keep their format on disk, and are migrated as they are read.
"""

from typing import Any

from recommender.store.formats import FORMAT_VERSION

Document = dict[str, Any]
RELEASED_FORMATS = (1, 6)

_FORMAT_1_SETTINGS = {
    "id": ("table", "dim"),
    "ids": ("table", "dim", "separator", "pooling", "weights"),
    "number": ("mean", "deviation"),
    "time": ("dim", "timezone"),
}


def migrate(document: Document) -> Document:
    version = int(document.get("format_version", 1))  # format 1's summaries did not state it
    if version == 1:
        document = _list_targets(_split_model_into_data_and_component(document))
    if version < FORMAT_VERSION:
        document = _add_list_settings(document)
    return document | {"format_version": FORMAT_VERSION}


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


def _list_targets(document: Document) -> Document:
    """Format 1 had one label, and no calibration, linear part, history or order of events."""
    data = dict(document["data"])
    target = {
        "name": None,
        "task": data["task"],
        "label": data.pop("label"),
        "mean": data.pop("label_mean"),
        "deviation": data.pop("label_deviation"),
        "range": None,
        "calibration": {"linear_share": 0.0, "slope": 1.0, "shift": 0.0},
    }
    data["targets"] = [target] if target["label"] else []
    data["events"] = {
        "order_column": None,
        "timezone": None,
        "keeps_repeats": False,
        "repeats": False,
    }
    components = [
        each | {"options": each["options"] | {"linear": False, "history": 0}}
        if each["name"] == "ranking"
        else each
        for each in document["components"]
    ]
    return document | {"data": data, "components": components}


def _add_list_settings(document: Document) -> Document:
    """Format 6 listed every item, and took every id for a user and every row for a seen item."""
    event = document.get("job", {}).get("event") or {}
    events = document["data"]["events"] | {
        "weights": event.get("weights", {}),
        "negatives_are_impressions": False,
        "marks_stored_events": False,
    }
    targets = [
        each | {"calibration": each["calibration"] | {"live": None}}
        for each in document["data"]["targets"]
    ]
    added: Document = {"events": events, "targets": targets, "placeholders": [], "listed_at": None}
    if document["data"].get("row_hashing"):
        added["row_hashing"] = document["data"]["row_hashing"] | {"revision": 1}
    return document | {"data": document["data"] | added}
