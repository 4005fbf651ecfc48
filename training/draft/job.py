"""A commented job file that trains as it is."""

import json
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from recommender.data.frame import Frame, fold
from recommender.data.values import BLANK_WORDS, parse_binary
from recommender.errors import InputError, quoted, suggest
from training.draft.columns import ColumnProfile, words
from training.draft.sample import DataSample, take_sample
from training.read.times import time_formats

_USERS = "user customer visitor member client account reader buyer uid session"
_ITEMS = "item product movie film sku stock article book isbn track song video asin iid"
_LABELS = "label target click clicked converted conversion purchased bought liked y rating stars"
_ID_SUFFIXES = {"id", "code", "no", "number", "key"}


@dataclass(frozen=True)
class DraftedLabel:
    task: str
    text: str
    values: np.ndarray
    """Per row."""


def _yaml(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII) and text != "null"
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())


def draft_job(pattern: str, label: str | None, user: str | None, item: str | None) -> str:
    sample = take_sample(pattern, [name for name in (label, user, item) if name])
    columns = {
        name: ColumnProfile.of(name, own) for name, own in Frame.of(sample.table).columns.items()
    }
    roles = _roles(columns, {"label": label, "user": user, "item": item}, sample)
    labels = roles["label"].without(BLANK_WORDS) if "label" in roles else None
    target = _label(labels) if labels else None
    if target is None and len(roles) < 2:
        raise InputError(
            "Cannot tell what to learn. Name a --label to predict, or a --user and an --item to "
            f"recommend. The columns are {', '.join(map(quoted, columns))}."
        )
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", Path(pattern).resolve().name.split(".")[0]).strip("-_")
    lines = [
        f"# Drafted from the first {len(sample.table):,} rows. Read it before you train.",
        f"name: {_yaml(stem[:64] or 'model')}",
        f"task: {target.task if target else 'retrieval'}",
        "data:",
        f"  train: {_yaml(pattern)}  # relative to this file",
    ]
    if sample.made_up_names:
        lines += ["  # The data has no header. Rename these, here and below, as you like."]
        lines += [f"  columns: [{', '.join(sample.made_up_names)}]"]
    if bad := [row for chunk in sample.chunks for row in chunk.bad_rows({})]:
        lines += [f"  max_bad_rows: {len(bad)}  # the first: {_yaml(bad[0].message)}"]
    if labels and (labels.codes < 0).any():
        blanks = [json.dumps(v) for v in roles["label"].values if v.casefold() in BLANK_WORDS]
        test = f"{{column: {_yaml(labels.name)}, not_in: [{', '.join(['null', *blanks])}]}}"
        lines += [f"  filter: [{test}]  # some rows have no label"]
    lines += [f"label: {target.text}"] if target else []
    lines += [f"{role}: {_yaml(roles[role].name)}" for role in ("user", "item") if role in roles]
    others = [own for own in columns.values() if all(own is not r for r in roles.values())]
    features = [_feature(own, sample, roles, target) for own in others]
    if all(line.lstrip().startswith("#") for line in features) and not {"user", "item"} & set(
        roles
    ):
        raise InputError(f"No column can serve as a feature:\n{chr(10).join(features)}")
    return "\n".join([*lines, *(["features:", *features] if features else []), ""])


def _roles(
    columns: dict[str, ColumnProfile], given: dict[str, str | None], sample: DataSample
) -> dict[str, ColumnProfile]:
    by_fold, roles = {fold(name): own for name, own in columns.items()}, {}
    for role, name in given.items():
        if name is not None:
            if fold(name) not in by_fold:
                raise InputError(
                    f"there is no column {quoted(name)}. {suggest(name, columns)}", f"--{role}"
                )
            roles[role] = by_fold[fold(name)]
    if len({own.name for own in roles.values()}) < len(roles):
        raise InputError("--label, --user and --item must be different columns.")
    for role, names in (("user", _USERS), ("item", _ITEMS), ("label", _LABELS)):
        free = [own for own in columns.values() if all(own is not r for r in roles.values())]
        found = [own for name in names.split() for own in free if _is_named(own.name, name)]
        if role == "label":
            if given["user"] and given["item"]:
                continue  # those two alone ask for retrieval
            found = [own for own in found if own.is_binary or own.numbers is not None]
            if sample.made_up_names:
                found = [own for own in (*free[:1], *free[-1:]) if own.is_binary]
        if found := [own for own in found if len(own.values) > 1]:
            roles.setdefault(role, found[0])
    return roles


def _is_named(column: str, name: str) -> bool:
    own = [word for word in words(column) if word not in _ID_SUFFIXES and word != "is"]
    return own in ([name], [f"{name}id"], [f"{name}code"]) or (
        name == "rating" and own[-1:] == [name]
    )


def _label(column: ColumnProfile) -> DraftedLabel:
    name = _yaml(column.name)

    def per_row(values: object) -> np.ndarray:
        return np.append(np.array(values, float), np.nan)[column.codes]

    if column.is_binary:
        return DraftedLabel(
            "binary", name, per_row([parse_binary(value) for value in column.values])
        )
    if len(column.values) == 2:
        rarer = int(np.argmin(column.counts))
        text = f"{{column: {name}, in: [{_yaml(column.values[rarer])}]}}  # the rarer value"
        return DraftedLabel("binary", text, per_row([place == rarer for place in range(2)]))
    if column.numbers is None or len(column.values) < 2:
        raise InputError(
            f"{quoted(column.name)} must hold two values, or numbers that vary.", "--label"
        )
    middle = np.nanmedian(values := per_row(column.numbers))
    hint = f"or, with `task: binary`: {{column: {name}, at_least: {middle:g}}}"
    return DraftedLabel("regression", f"{name}  # {hint}", values)


def _feature(
    column: ColumnProfile,
    sample: DataSample,
    roles: dict[str, ColumnProfile],
    label: DraftedLabel | None,
) -> str:
    kind = column.type if len(column.values) > 1 else "id"
    if kind == "ids" and column.separator != "|":
        kind = f"{{type: ids, separator: {json.dumps(column.separator)}}}"
    reason = _reason_to_leave_out(column, sample, roles, label)
    return (
        f"  # {_yaml(column.name)}: {kind}  # {reason}"
        if reason
        else f"  {_yaml(column.name)}: {kind}"
    )


def _reason_to_leave_out(
    column: ColumnProfile,
    sample: DataSample,
    roles: dict[str, ColumnProfile],
    label: DraftedLabel | None,
) -> str | None:
    has_blanks = bool((column.codes < 0).any())
    if len(column.values) + has_blanks < 2 or not column.values:
        return "left out: it is constant"
    counts_rows = (
        column.numbers is not None
        and len(column.codes) == len(column.values) > 20
        and (np.diff(column.numbers) == 1).all()
    )
    if (column.type == "id" and column.is_unique) or counts_rows:
        return "left out: it is unique per row"
    if label and column.gives_away(label.values):
        return "left out: it gives the label away"
    if label is None:
        if column.type == "time" or not column.follows(roles["item"]):
            return "left out: it does not describe the item, so every request would have to send it"
        if column.type == "id" and roles["item"].follows(column):
            return "left out: it only names the item"
    if column.type == "time":
        try:
            time_formats(
                chain.from_iterable(source.chunks() for source in sample.sources), [column.name]
            )
        except InputError as error:
            return f"left out until it has a format: {_yaml(str(error))}"
    return None
