"""Drafts a commented job file, ready to train, from a sample of the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recommender.config.job import Query
from recommender.errors import InputError, counted, quoted
from training.draft.document import Draft
from training.draft.events import EventDrafter
from training.draft.features import draft_log_features
from training.draft.groups import filled_down
from training.draft.joins import JoinDrafter
from training.draft.log_choice import likeliest_log, with_log_first
from training.draft.missing import markers
from training.draft.orders import with_orders
from training.draft.roles import (
    Columns,
    DraftedLabel,
    Roles,
    draft_label,
    given_roles,
    guess_roles,
    possible_ids,
)
from training.draft.sample import MAX_ROWS, DataSample, take_sample
from training.draft.shown_lists import (
    NestedLists,
    draft_counts,
    draft_lists,
    types_of_no_item,
    unnested,
)
from training.draft.tables import HeaderChoices, open_tables
from training.read.paths import DataRoot
from training.read.staging import Staging


@dataclass(frozen=True)
class DraftRequest:
    """The data to draft a job for. Roles that are not given are guessed."""

    paths: Sequence[str | Query]
    """The log's path or query, followed by those of any side tables."""
    user: str | None = None
    item: str | None = None
    label: str | None = None
    has_header: Mapping[str, bool] = field(default_factory=dict)
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    is_command: bool = True
    """Whether messages name command-line arguments (true) or the keys of an API request."""


def draft_job(root: DataRoot, request: DraftRequest) -> Draft:
    given = {"label": request.label, "user": request.user, "item": request.item}
    flag, path_key = ("--", "FILE") if request.is_command else ("", "path")
    draft = Draft()
    with Staging(root, query_rows=MAX_ROWS) as staging:
        named = [name for name in given.values() if name]
        headers = HeaderChoices(request.has_header, request.columns, named)
        tables = open_tables(staging, request.paths, path_key, headers, draft)
        staging.end_snapshots()
        log, *sides = tables = with_log_first(tables, len(request.paths))
        order_hint = ""
        if (likelier := likeliest_log(tables)) is not log:
            order_hint = f"{likelier.name} looks more like the log. If it is, name it first."
            draft.remark(order_hint)
        sample, group = filled_down(take_sample(log))
        roles = {role: name for role, name in given.items() if name}
        sample, nested = unnested(sample, roles)
        sample, orders = with_orders(sample, sides, named)
        extent = "all" if sample.is_whole else "a sample of"
        draft.remark(
            f"Drafted from {extent} {counted(sample.rows, 'row')}. Read it before you train."
        )
        draft.set("name", log.short_name(root.folder.name if request.is_command else ""))

        roles = given_roles(sample.columns, given, flag) | (nested.roles if nested else {})
        missing = markers(sample.columns.values(), possible_ids(sample.columns, roles))
        columns = {name: column.without(missing) for name, column in sample.columns.items()}
        roles = guess_roles(columns, roles, log.has_numbered_columns, draft)
        _require_a_task(sample, roles, flag, order_hint)
        _draft_reading(sample, missing, draft)
        if group:
            draft.set("fill_down", group, "some columns are given only in its first row", "data")
        if nested:
            nested.draft(draft)
        columns = _draft_roles(sample, columns, roles, nested, flag, draft)

        joiner = JoinDrafter(columns, roles, draft)
        bad_rows = [row.message for row in sample.bad_rows]
        if orders:  # first, because other tables may join on its columns
            bad_rows += joiner.add(orders)
            sides = [side for side in sides if side is not orders.table]
        for side in sides:
            bad_rows += joiner.add(take_sample(side))
        time = columns[roles["time"]] if "time" in roles else None
        joiner.draft_catalogue(time.per_row(time.seconds) if time else None)
        joiner.draft_features()
    if bad_rows:
        draft.set("max_bad_rows", len(bad_rows), f"the first: {bad_rows[0]}", "data")
    if not (draft.job.get("features") or "user" in roles or "item" in roles):
        raise InputError("No column can serve as a feature. " + "; ".join(draft.notes[1:20]))
    return draft


def _require_a_task(sample: DataSample, roles: Roles, flag: str, hint: str) -> None:
    if "label" not in roles and not ("user" in roles and "item" in roles):
        has_names = not sample.table.has_numbered_columns
        listed = ", ".join(
            quoted(name)
            if not column.values or (has_names and not column.holds_objects)
            else f"{quoted(name)} ({quoted(column.values[0])})"
            for name, column in list(sample.columns.items())[:100]
        )
        raise InputError(
            f"Cannot tell what to learn. Name a {flag}label to predict, or a {flag}user and an "
            f"{flag}item to recommend. The columns are {listed}. {hint}".strip()
        )


def _draft_reading(sample: DataSample, missing: list[str], draft: Draft) -> None:
    table = sample.table
    draft.set("train", table.written_paths, section="data")
    if table.made_up_names:
        why = "the data has no header. Rename these, here and below, as you like"
        draft.set("columns", table.made_up_names, why, "data")
    form = table.format(missing)
    if form:
        draft.set(
            "format",
            form,
            "`missing` lists texts that stand for a blank" if missing else None,
            "data",
        )


def _draft_roles(
    sample: DataSample,
    columns: Columns,
    roles: Roles,
    nested: NestedLists | None,
    flag: str,
    draft: Draft,
) -> Columns:
    """Draft the roles and the log's features, and return its columns after the drafted filters."""
    for role in ("user", "item"):
        if role in roles:
            draft.set(role, roles[role])
    if "visitor" in roles:
        draft.set("visitor", roles["visitor"], "stands in for a blank user, until they sign in")
        user = columns[roles["user"]]
        columns = columns | {user.name: user.or_else(columns[roles["visitor"]])}
    everywhere = set.intersection(*(set(source.columns) for source in sample.table.sources))
    everywhere |= sample.joined
    usable_names = everywhere | set(roles.values())
    usable = {name: column for name, column in columns.items() if name in usable_names}
    events = EventDrafter(sample, usable, roles, draft)
    label = None
    if "label" in roles:
        foreign_types = []
        if nested and nested.clicks:
            label = nested.draft_label(columns[roles["label"]], draft)
            foreign_types = types_of_no_item(columns, roles)
        else:
            label = draft_label(columns[roles["label"]], flag, draft)
        draft_lists(usable, roles, draft)
        events.for_labelled_rows(foreign_types)
        label = DraftedLabel(label.name, label.values[events.is_kept])
        if "user" in roles and "item" in roles and not nested:
            draft.remark(
                f"To recommend what comes next instead, give {flag}user and {flag}item alone."
            )
    else:
        draft.set("task", "retrieval")
        events.for_interactions()
    if not events.is_kept.any():
        raise InputError("No row has both a user and an item.")
    kept = {name: column.where(events.is_kept) for name, column in columns.items()}
    draft_log_features(kept, roles, label, set(columns) - everywhere, draft)
    draft_counts(kept, roles, draft)
    return kept
