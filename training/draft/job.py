"""Drafts a commented job file, ready to train, from a sample of the data."""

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
_MOST_RATING_VALUES = 11
_ID_SUFFIXES = {"id", "code", "no", "number", "key"}


@dataclass(frozen=True)
class DraftedLabel:
    """The task that a label column suggests, and its entry in the job file."""

    task: str
    text: str
    values: np.ndarray
    """float64 [rows], and NaN where a row has no label."""


def _yaml(text: str) -> str:
    """The text as a YAML scalar, in quotes only where it needs them."""
    plain = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII) and text != "null"
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())


def draft_job(pattern: str, label: str | None, user: str | None, item: str | None) -> str:
    """The job file's text. The label, user and item columns are guessed unless given."""
    sample = take_sample(pattern, [name for name in (label, user, item) if name])
    frame = Frame.of(sample.table)
    columns = {name: ColumnProfile.of(name, column) for name, column in frame.columns.items()}
    roles = _roles(columns, {"label": label, "user": user, "item": item}, sample)
    target = _label(roles["label"].without(BLANK_WORDS)) if "label" in roles else None
    if target is None and len(roles) < 2:
        raise InputError(
            "Cannot tell what to learn. Name a --label to predict, or a --user and an --item to "
            f"recommend. The columns are {', '.join(map(quoted, columns))}."
        )
    lines = [
        f"# Drafted from the first {len(sample.table):,} rows. Read it before you train.",
        f"name: {_yaml(_model_name(pattern))}",
        f"task: {target.task if target else 'retrieval'}",
        *_data_section(pattern, sample, roles.get("label")),
    ]
    if target:
        lines.append(f"label: {target.text}")
    lines += [f"{role}: {_yaml(roles[role].name)}" for role in ("user", "item") if role in roles]
    if target is None:
        lines += _rating_events(_without_role(columns, roles))
    lines += _features_section(_without_role(columns, roles), sample, roles, target)
    return "\n".join(lines) + "\n"


def _rating_events(columns: list[ColumnProfile]) -> list[str]:
    """A filter would drop a low rating, and its item could then be recommended to that user."""
    for column in _named_like(columns, "rating stars"):
        ratings = column.numbers
        is_scale = ratings is not None and 1 < len(ratings) <= _MOST_RATING_VALUES
        if ratings is None or not is_scale or (column.codes < 0).any() or np.isnan(ratings).any():
            continue
        middle = (ratings.min() + ratings.max()) / 2
        weights = [
            f"{json.dumps(column.values[place])}: {int(ratings[place] >= middle)}"
            for place in np.argsort(ratings)
        ]
        return [
            "# A weight of 0 marks the item as seen, and not as liked.",
            f"event: {{column: {_yaml(column.name)}, weights: {{{', '.join(weights)}}}}}",
        ]
    return []


def _model_name(pattern: str) -> str:
    stem = Path(pattern).resolve().name.split(".")[0]
    return re.sub(r"[^A-Za-z0-9_-]+", "-", stem).strip("-_")[:64] or "model"


def _data_section(pattern: str, sample: DataSample, label: ColumnProfile | None) -> list[str]:
    lines = ["data:", f"  train: {_yaml(pattern)}  # relative to this file"]
    if sample.made_up_names:
        lines.append("  # The data has no header. Rename these, here and below, as you like.")
        lines.append(f"  columns: [{', '.join(sample.made_up_names)}]")
    bad_rows = [row for chunk in sample.chunks for row in chunk.bad_rows({})]
    if bad_rows:
        lines.append(f"  max_bad_rows: {len(bad_rows)}  # the first: {_yaml(bad_rows[0].message)}")
    if label and (label.without(BLANK_WORDS).codes < 0).any():
        blanks = [json.dumps(value) for value in label.values if value.casefold() in BLANK_WORDS]
        condition = f"{{column: {_yaml(label.name)}, not_in: [{', '.join(['null', *blanks])}]}}"
        lines.append(f"  filter: [{condition}]  # some rows have no label")
    return lines


def _roles(
    columns: dict[str, ColumnProfile], given: dict[str, str | None], sample: DataSample
) -> dict[str, ColumnProfile]:
    """The column of each of the roles user, item and label that is given or can be guessed."""
    roles = _given_roles(columns, given)
    for role, usual_names in (("user", _USERS), ("item", _ITEMS)):
        if role not in roles:
            candidates = _named_like(_without_role(columns, roles), usual_names)
            _assign_first_varying(roles, role, candidates)
    asks_for_retrieval = given["user"] and given["item"]
    if "label" not in roles and not asks_for_retrieval:
        candidates = _label_candidates(_without_role(columns, roles), sample)
        _assign_first_varying(roles, "label", candidates)
    return roles


def _given_roles(
    columns: dict[str, ColumnProfile], given: dict[str, str | None]
) -> dict[str, ColumnProfile]:
    by_folded_name = {fold(name): column for name, column in columns.items()}
    roles = {}
    for role, name in given.items():
        if name is None:
            continue
        if fold(name) not in by_folded_name:
            message = f"there is no column {quoted(name)}. {suggest(name, columns)}"
            raise InputError(message, f"--{role}")
        roles[role] = by_folded_name[fold(name)]
    if len({column.name for column in roles.values()}) < len(roles):
        raise InputError("--label, --user and --item must be different columns.")
    return roles


def _without_role(
    columns: dict[str, ColumnProfile], roles: dict[str, ColumnProfile]
) -> list[ColumnProfile]:
    taken = {column.name for column in roles.values()}
    return [column for column in columns.values() if column.name not in taken]


def _assign_first_varying(
    roles: dict[str, ColumnProfile], role: str, candidates: list[ColumnProfile]
) -> None:
    varying = [column for column in candidates if len(column.values) > 1]
    if varying:
        roles[role] = varying[0]


def _label_candidates(columns: list[ColumnProfile], sample: DataSample) -> list[ColumnProfile]:
    if sample.made_up_names:
        # Files without a header have their label first or last.
        return [column for column in (*columns[:1], *columns[-1:]) if column.is_binary]
    named = _named_like(columns, _LABELS)
    return [column for column in named if column.is_binary or column.numbers is not None]


def _named_like(columns: list[ColumnProfile], usual_names: str) -> list[ColumnProfile]:
    """In the order of `usual_names`, which is that of preference."""
    return [
        column for name in usual_names.split() for column in columns if _is_named(column.name, name)
    ]


def _is_named(column: str, name: str) -> bool:
    """`CustomerID` is named customer, `is_click` click, and `movie_rating` rating."""
    main_words = [word for word in words(column) if word not in _ID_SUFFIXES and word != "is"]
    if name == "rating" and main_words[-1:] == [name]:
        return True
    return main_words in ([name], [f"{name}id"], [f"{name}code"])


def _label(column: ColumnProfile) -> DraftedLabel:
    name = _yaml(column.name)

    def per_row(values: object) -> np.ndarray:
        # The code of a blank is -1, which picks the NaN at the end.
        return np.append(np.array(values, float), np.nan)[column.codes]

    if column.is_binary:
        labels = per_row([parse_binary(value) for value in column.values])
        return DraftedLabel("binary", name, labels)
    if len(column.values) == 2:
        rarer = int(np.argmin(column.counts))
        text = f"{{column: {name}, in: [{_yaml(column.values[rarer])}]}}  # the rarer value"
        return DraftedLabel("binary", text, per_row([place == rarer for place in range(2)]))
    if column.numbers is None or len(column.values) < 2:
        raise InputError(
            f"{quoted(column.name)} must hold two values, or numbers that vary.", "--label"
        )
    labels = per_row(column.numbers)
    hint = f"or, with `task: binary`: {{column: {name}, at_least: {np.nanmedian(labels):g}}}"
    return DraftedLabel("regression", f"{name}  # {hint}", labels)


def _features_section(
    columns: list[ColumnProfile],
    sample: DataSample,
    roles: dict[str, ColumnProfile],
    label: DraftedLabel | None,
) -> list[str]:
    """A line for each column. One that should not be a feature is commented out, with why."""
    lines = []
    has_feature = "user" in roles or "item" in roles
    for column in columns:
        entry = f"{_yaml(column.name)}: {_feature_type(column)}"
        reason = _reason_to_leave_out(column, sample, roles, label)
        if reason:
            lines.append(f"  # {entry}  # {reason}")
        else:
            lines.append(f"  {entry}")
            has_feature = True
    if not has_feature:
        raise InputError("No column can serve as a feature:\n" + "\n".join(lines))
    return ["features:", *lines] if lines else []


def _feature_type(column: ColumnProfile) -> str:
    if len(column.values) <= 1:
        return "id"
    if column.type == "ids" and column.separator != "|":
        return f"{{type: ids, separator: {json.dumps(column.separator)}}}"
    return column.type


def _reason_to_leave_out(
    column: ColumnProfile,
    sample: DataSample,
    roles: dict[str, ColumnProfile],
    label: DraftedLabel | None,
) -> str | None:
    has_blanks = bool((column.codes < 0).any())
    if not column.values or (len(column.values) == 1 and not has_blanks):
        return "left out: it is constant"
    is_row_number = (
        column.numbers is not None
        and len(column.codes) == len(column.values) > 20
        and (np.diff(column.numbers) == 1).all()
    )
    if (column.type == "id" and column.is_unique) or is_row_number:
        return "left out: it is unique per row"
    if label and column.leaks(label.values):
        return "left out: it gives the label away"
    if label is None:
        if column.type == "time" or not column.is_determined_by(roles["item"]):
            return "left out: it does not describe the item, so every request would have to send it"
        if column.type == "id" and roles["item"].is_determined_by(column):
            return "left out: it only names the item"
    if column.type == "time":
        # The value that settles the format may lie beyond the sample.
        chunks = chain.from_iterable(source.chunks() for source in sample.sources)
        try:
            time_formats(chunks, [column.name])
        except InputError as error:
            return f"left out until it has a format: {_yaml(str(error))}"
    return None
