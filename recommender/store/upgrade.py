"""Upgrades data stored by earlier releases, so that all other code sees only the current format.

The released formats are 1 and 6. Each step works on plain JSON or Arrow, so that it stays correct
when classes change. A version is read-only, and is upgraded as it is read. The files of a stopped
job are rewritten by `training/upgrade.py`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from recommender.store.formats import FORMAT_VERSION

Document = dict[str, Any]
RELEASED_FORMATS = (1, 6)

_FORMAT_1_SETTINGS = {
    "id": ("table", "dim"),
    "ids": ("table", "dim", "separator", "pooling", "weights"),
    "number": ("mean", "deviation"),
    "time": ("dim", "timezone"),
}


def upgrade(document: Document) -> Document:
    version = int(document.get("format_version", 1))  # format 1's summaries did not state it
    if version == 1:
        document = _list_targets(_split_model_into_data_and_component(document))
    if version < FORMAT_VERSION:
        document = _add_list_settings(document, is_format_1=version == 1)
    return document | {"format_version": FORMAT_VERSION}


def upgrade_side_table(table: pa.Table) -> pa.Table:
    """Add the update times that formats up to 6 lack. They are 0, so any live value is newer."""
    return _with_defaults(table, {"\x00updated": np.zeros(len(table))})


def upgrade_catalogue(table: pa.Table) -> pa.Table:
    """Add the catalogue columns that older formats lack.

    Format 6 lists every item, and has no user counts, so row counts replace them. Format 1 has no
    confidence, so every item gets 1.
    """
    defaults = {
        "\x00people": table["\x00popularity"],
        "\x00listed": np.ones(len(table), bool),
        "\x00confidence": np.ones(len(table), np.float32),
    }
    return _with_defaults(table, defaults)


def upgrade_weights(
    tensors: Mapping[str, np.ndarray], names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Return a model's weights under the current `names`. Format 6 lacks the `network.` prefix."""
    stored = {name: name if name in tensors else name.removeprefix("network.") for name in names}
    return {name: tensors[stored[name]] for name in stored}


def upgrade_blend(
    tensors: Mapping[str, np.ndarray], notes: Document
) -> tuple[Mapping[str, np.ndarray], Document]:
    """Return a blend's tensors and notes in the current format.

    Format 6 has one list of four half-lives for all purposes. Its only links are each segment's
    item shares.
    """
    if "usual_totals" in notes:
        return tensors, notes
    lives = notes["half_lives"]
    trend = lives[2] if lives else None
    half_lives = {
        "counts": lives,
        "trend": trend,
        "trend_without_events": trend,
        "habits": lives[:1:-1],
    }
    added: dict[str, np.ndarray] = {"repeats": np.zeros((0, 0))}
    if "segments/keys" in tensors:  # turn shares into counts by assuming 1,000 votes per segment
        arrays = {"keys": "keys", "offsets": "offsets", "items": "targets"}
        added |= {
            f"links/segments/{new}": tensors[f"segments/{old}"] for new, old in arrays.items()
        }
        added["links/segments/weights"] = 1000 * tensors["segments/weights"]
    added_notes = {"half_lives": half_lives, "usual_totals": None, "rankers": ["ranker"]}
    return {**tensors, **added}, notes | added_notes | {"all_links": True}


def _with_defaults(table: pa.Table, defaults: dict[str, Any]) -> pa.Table:
    present = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(present | {name: defaults[name] for name in defaults if name not in present})


def _split_model_into_data_and_component(document: Document) -> Document:
    """Split format 1's `model` into `data` and one component, which has no folder of its own."""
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
    """Turn format 1's single label into `targets`, and add defaults for what it lacks.

    It has no calibration, linear part, history or order of events.
    """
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


def _add_list_settings(document: Document, is_format_1: bool) -> Document:
    """Add the schema fields that are new in format 7, with values that keep the old behaviour.

    Format 6 lists every item, has no placeholder user ids, and treats every row's item as seen.
    """
    event = document.get("job", {}).get("event") or {}
    events = document["data"]["events"] | {
        "weights": event.get("weights", {}),
        "negatives_are_impressions": False,
        "marks_stored_events": False,
        "context_columns": [],
    }
    targets = [
        each | {"calibration": each["calibration"] | {"live": None}}
        for each in document["data"]["targets"]
    ]
    hashing = document["data"].get("row_hashing")
    if hashing is None:
        hashing = _hashing_of_all_columns(document["data"], document.get("job", {}))
    added: Document = {"events": events, "targets": targets, "placeholders": [], "listed_at": None}
    added |= dict.fromkeys(["item_time", "visitor", "variant_of", "list_column", "position"])
    added["row_hashing"] = hashing | {"revision": 1}
    # Format 1 stored a binary model's histories without the labels.
    added["has_positives"] = not (is_format_1 and document["data"]["task"] == "binary")
    return document | {"data": document["data"] | added}


def _hashing_of_all_columns(data: Document, job: Document) -> Document:
    """Rebuild the row hashing of format 1's split, which that format does not store.

    It hashes every column, parsed as the job parsed it.
    """
    features = {feature["name"]: feature for feature in data["features"]}
    numeric = {name for name, feature in features.items() if feature["type"] == "number"}
    numeric |= {target["label"]["column"] for target in data["targets"]}
    numeric |= {job["weight"]["column"]} if job.get("weight") else set()
    for condition in job.get("data", {}).get("filter", []):
        bounds = [condition.get("at_least"), condition.get("at_most")]
        if (
            any(isinstance(bound, int | float) for bound in bounds)
            and condition["column"] not in features
        ):
            numeric.add(condition["column"])
    patterns = {name: form for name, form in data["time_formats"].items() if "%" in form}
    columns = [
        {
            "name": name,
            "separator": features.get(name, {}).get("settings", {}).get("separator"),
            "time_pattern": patterns.get(name),
            "numeric": name in numeric,
        }
        for name in data["columns"]
    ]
    return {"columns": columns, "missing": data.get("missing", []), "decimal": data.get("decimal")}
