"""Evaluates retrieval on newer data, by ranking the whole catalogue for each user in it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embeddings.bags import Bags
from recommender.errors import InputError, quoted
from recommender.inference.served import ServedModel
from recommender.log.histories import SEEN_ONLY, SplitPart
from recommender.log.identity import EventKeys
from recommender.log.questions import Questions, evaluated_users, is_session_log
from recommender.store.version import StoredVersion
from recommender.store.version_data import VersionData
from recommender.tasks import HERE
from training.evaluate.baselines import simple_rules
from training.evaluate.later.outcome import Outcome
from training.evaluate.later.rows import LaterFiles
from training.evaluate.retrieval import RetrieverEvaluator, Rule, held_out_evaluator
from training.ingest.log import LogRows


def evaluate_interactions(files: LaterFiles, versions: Sequence[StoredVersion]) -> Outcome:
    """Evaluate the versions, and baselines that are computed from the first version's data."""
    outcome = Outcome(users=None)
    first = versions[0].data
    rows, is_ordered = _new_rows(files, versions)
    for version in versions:
        outcome.note_older_rows(version, rows.time if is_ordered else None)
        if not (is_ordered and version.schema.events.keeps_repeats):
            outcome.note_known_pairs(version, rows.user, rows.item)

    users, starts, lengths = np.unique(rows.user, return_index=True, return_counts=True)
    most = evaluated_users(len(first.log.items.keys))
    if len(users) > most:
        outcome.notes.append(
            f"The metrics are over a sample of {most:,} of the {len(users):,} users."
        )
        users, starts, lengths = users[:most], starts[:most], lengths[:most]
    is_known = first.log.stored.find(users) >= 0
    are_sessions = is_ordered and is_session_log(~is_known)
    if are_sessions:
        outcome.notes.append(
            "Most of these users are new, as sessions are, so each is judged on their last event "
            "or basket, given their own earlier ones."
        )
    # An item is new to a user only if no version would leave it out as seen.
    earlier = Bags.empty(len(users))
    for log in (version.data.log for version in versions):
        seen = log.histories(users).seen
        earlier = earlier.joined(seen.with_ids(log.items.keys[seen.ids]))
    later = Bags.ranges(starts, lengths)
    baskets = None if rows.basket is None else rows.basket[later.ids]
    questions = Questions.of(earlier, later.with_ids(rows.item[later.ids]), baskets, are_sessions)
    context = _rows_numbered(files, first, rows.place[starts])

    def evaluator_of(model: ServedModel) -> RetrieverEvaluator:
        data = model.data
        assert data.catalogue is not None
        counts = data.catalogue.popularity if model.trend is None else model.trend
        allowed = data.item_changes.shown if len(data.item_changes.withheld) else None
        evaluator = RetrieverEvaluator.of(
            questions, users, context, data.log, data, allowed, counts
        )
        return replace(evaluator, counts_repeats=first.schema.events.counts_repeats)

    def judge(name: str, evaluator: RetrieverEvaluator, contender: ServedModel | Rule) -> None:
        evaluation = outcome.evaluations[name] = evaluator(contender)
        outcome.segments[name] = evaluator.segments(
            contender, evaluation, {"known_users": is_known}
        )

    models = list(map(ServedModel.of, versions))
    evaluators = list(map(evaluator_of, models))
    outcome.users = len(evaluators[0].asked())
    if not outcome.users:
        raise InputError(
            f"no user in {quoted(files.path)} has an item that is new to them.", "path"
        )
    for version, model, evaluator in zip(versions, models, evaluators, strict=True):
        judge(f"version {version.number}", evaluator, model)
    validation = held_out_evaluator(versions[0].folder, first, "valid", HERE)
    for name, rule in simple_rules(first, SplitPart.TEST, validation).items():
        judge(name, evaluators[0], rule)
    return outcome


def _new_rows(files: LaterFiles, versions: Sequence[StoredVersion]) -> tuple[LogRows, bool]:
    """Return the positive rows that no version has, sorted by user, and whether they are ordered.

    A row's `place` is its index among the kept rows of all files.
    """
    data = versions[0].data
    rows = LogRows.concat(
        [
            encoded.rows.without_features(but=()).take(np.flatnonzero(encoded.is_kept))
            for _, encoded in files.chunks(data)
        ]
    )
    rows = replace(rows, place=np.arange(rows.size))
    is_ordered = data.schema.events.is_ordered and rows.time is not None
    is_learnt = np.zeros(rows.size, bool)
    for version in versions:
        if is_ordered and version.schema.events.keeps_repeats:
            is_learnt |= version.data.log.contains(EventKeys(rows.user, rows.item, rows.time))
        elif not data.schema.events.counts_repeats:
            is_learnt |= version.data.log.contains(EventKeys(rows.user, rows.item))
    files.counts.learnt = int(is_learnt.sum())
    files.counts.used -= files.counts.learnt
    is_positive = True if rows.weight is None else rows.weight != SEEN_ONLY
    rows = rows.take(np.flatnonzero(~is_learnt & is_positive))
    if not rows.size:
        message = "has no positive row that these versions do not have already."
        raise InputError(f"{quoted(files.path)} {message}", "path")
    order = np.lexsort((rows.place if rows.time is None else rows.time, rows.user))
    return rows.take(order), is_ordered


def _rows_numbered(files: LaterFiles, first: VersionData, numbers: np.ndarray) -> pa.Table:
    """Return the original rows at these indices among the kept rows.

    This reads the files again, so that the first pass does not have to hold any text in memory.
    """
    counts = files.counts
    rising = np.sort(numbers)
    tables = []
    start = 0
    for chunk, encoded in files.chunks(first):
        kept = np.flatnonzero(encoded.is_kept)
        wanted = rising[(rising >= start) & (rising < start + len(kept))]
        tables.append(chunk.table.take(kept[wanted - start]))
        start += len(kept)
    files.counts = counts
    return pa.concat_tables(tables, promote_options="default").take(rising.searchsorted(numbers))
