"""The retrieval task on later rows: each user's items there must be ranked among all items."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embeddings.bags import Bags, offsets_of
from recommender.errors import InputError, quoted
from recommender.inference.served import ServedModel
from recommender.log.cases import is_in_last_step, is_session_log
from recommender.log.histories import SEEN_ONLY, SplitPart
from recommender.log.identity import EventKeys
from recommender.models.protocols import UserBatch
from recommender.models.sources import PopularityOrder
from recommender.store.result import evaluated_users
from recommender.tasks import HERE
from training.evaluate.baselines import simple_rules
from training.evaluate.held_out import model_frame
from training.evaluate.later.outcome import Outcome
from training.evaluate.later.rows import LaterFiles, StoredVersion
from training.evaluate.retrieval import RetrieverEvaluator, Rule, held_out_questions


@dataclass(frozen=True)
class _Rows:
    """Positive rows, by user and then in order. Every array is [rows]."""

    numbers: np.ndarray
    """Counted through all kept rows of the files."""
    users: np.ndarray
    items: np.ndarray
    """These two are keys."""
    times: np.ndarray
    """0 where the rows have no order."""
    baskets: np.ndarray
    """Keys. Without `basket`, each row is one of its own."""

    def take(self, index: np.ndarray) -> "_Rows":
        return _Rows(*(column[index] for column in vars(self).values()))


@dataclass(frozen=True)
class _Questions:
    """The same for every contender. Items are keys, since each version has its own catalogue."""

    users: np.ndarray
    context: pa.Table
    """Each user's first row."""
    shown: Bags
    """What a new session did before its last step."""
    wanted: Bags
    is_known: np.ndarray
    """bool [users], by the first version."""


def evaluate_interactions(
    files: LaterFiles,
    versions: Sequence[StoredVersion],
    models: Sequence[ServedModel],
) -> Outcome:
    """The baselines are the simple rules, on the first version's data."""
    outcome = Outcome(users=None)
    rows, is_ordered = _new_rows(files, models)
    for version, model in zip(versions, models, strict=True):
        outcome.note_older_rows(version.number, model.data, rows.times if is_ordered else None)
        if not (is_ordered and model.schema.events.keeps_repeats):
            outcome.note_known_pairs(version.number, model.data, rows.users, rows.items)
    questions = _questions(files, rows, models[0], is_ordered, outcome.notes)
    new = _new_to_each_user(questions, models)
    counts_repeats = models[0].schema.events.counts_repeats
    wanted = questions.wanted if counts_repeats else new
    asked = np.flatnonzero(wanted.lengths)
    if not len(asked):
        raise InputError(
            f"no user in {quoted(files.path)} has an item that is new to them.", "path"
        )
    outcome.users = len(asked)

    evaluators = [_evaluator(model, questions, new, counts_repeats) for model in models]
    contenders: dict[str, tuple[RetrieverEvaluator, ServedModel | Rule]] = {
        f"version {version.number}": pair
        for version, pair in zip(versions, zip(evaluators, models, strict=True), strict=True)
    }
    first = models[0].data
    validation = held_out_questions(versions[0].folder, first, "valid", HERE)
    for name, rule in simple_rules(first, SplitPart.TEST, validation).items():
        contenders[name] = (evaluators[0], rule)
    for name, (evaluator, contender) in contenders.items():
        evaluation = outcome.evaluations[name] = evaluator(contender)
        segments = outcome.segments[name] = {}
        if questions.is_known[asked].any():
            segments["known_users"] = evaluation.segment(questions.is_known[asked])
        if counts_repeats and len(new.ids):
            on_new = evaluator.on_new_items()(contender)
            segments["new_items"] = on_new.segment(np.ones(on_new.support, bool))
    return outcome


def _new_rows(files: LaterFiles, models: Sequence[ServedModel]) -> tuple[_Rows, bool]:
    """Those that no version has, and whether they have an order."""
    data = models[0].data
    blocks = []
    is_ordered = data.schema.events.is_ordered
    for _, encoded in files.chunks(data):
        rows = encoded.rows
        is_ordered &= rows.time is not None
        zeros = np.zeros(len(encoded.is_kept))
        columns = (
            rows.user,
            rows.item,
            zeros if rows.time is None else rows.time,
            zeros if rows.weight is None else rows.weight,
            rows.place if rows.basket is None else rows.basket,
        )
        blocks.append([column[encoded.is_kept] for column in columns])
    users, items, times, weights, baskets = map(np.concatenate, zip(*blocks, strict=True))

    is_learnt = np.zeros(len(users), bool)
    for model in models:
        events_of_model = model.schema.events
        if is_ordered and events_of_model.keeps_repeats:
            is_learnt |= model.data.log.contains(EventKeys(users, items, times))
        elif not data.schema.events.counts_repeats:
            is_learnt |= model.data.log.contains(EventKeys(users, items))
    files.counts.learnt = int(is_learnt.sum())
    files.counts.used -= files.counts.learnt
    later = _Rows(np.arange(len(users)), users, items, times, baskets)
    later = later.take(np.flatnonzero(~is_learnt & (weights != SEEN_ONLY)))
    if not len(later.users):
        message = (
            f"{quoted(files.path)} has no positive row that these versions do not have already."
        )
        raise InputError(message, "path")
    return later.take(np.lexsort((later.times, later.users))), is_ordered


def _questions(
    files: LaterFiles, rows: _Rows, first: ServedModel, is_ordered: bool, notes: list[str]
) -> _Questions:
    """As `CaseMaker` asks them of a job's held-out rows."""
    data = first.data
    assert data.histories is not None and data.catalogue is not None
    users, starts, lengths = np.unique(rows.users, return_index=True, return_counts=True)
    most = evaluated_users(len(data.catalogue))
    if len(users) > most:
        notes.append(f"The metrics are over a sample of {most:,} of the {len(users):,} users.")
        users, starts, lengths = users[:most], starts[:most], lengths[:most]
    by_user = Bags.ranges(starts, lengths)
    is_known = data.histories.find(users) >= 0

    is_shown = np.zeros(len(by_user.ids), bool)
    if is_ordered and is_session_log(~is_known):
        is_shown = ~is_known[by_user.owners] & ~is_in_last_step(by_user, rows.baskets)
        notes.append(
            "Most of these users are new, as sessions are, so each is judged on their last event "
            "or basket, given their own earlier ones."
        )
    items = by_user.with_ids(rows.items[by_user.ids])
    context = _rows_numbered(files, first, rows.numbers[starts])
    return _Questions(
        users, context, items.where(is_shown), _distinct(items.where(~is_shown)), is_known
    )


def _distinct(bags: Bags) -> Bags:
    owners, ids = np.unique(np.stack([bags.owners, bags.ids]), axis=1)
    return Bags(ids, offsets_of(np.bincount(owners, minlength=len(bags))))


def _rows_numbered(files: LaterFiles, first: ServedModel, numbers: np.ndarray) -> pa.Table:
    """A second pass, so that the first need not hold any text."""
    counts = files.counts
    rising = np.sort(numbers)
    tables = []
    start = 0
    for chunk, encoded in files.chunks(first.data):
        kept = np.flatnonzero(encoded.is_kept)
        wanted = rising[(rising >= start) & (rising < start + len(kept))]
        tables.append(chunk.table.take(kept[wanted - start]))
        start += len(kept)
    files.counts = counts
    return pa.concat_tables(tables, promote_options="default").take(rising.searchsorted(numbers))


def _new_to_each_user(questions: _Questions, models: Sequence[ServedModel]) -> Bags:
    """The wanted items that no version would leave out as seen."""
    wanted = questions.wanted
    users = questions.users[wanted.owners]
    is_seen = np.zeros(len(users), bool)
    for model in models:
        is_seen |= model.data.log.contains(EventKeys(users, wanted.ids))
    for user in np.flatnonzero(questions.shown.lengths).tolist():
        assert wanted.offsets is not None
        span = slice(wanted.offsets[user], wanted.offsets[user + 1])
        is_seen[span] |= np.isin(wanted.ids[span], questions.shown.ids_of(user))
    return wanted.where(~is_seen)


def _evaluator(
    model: ServedModel, questions: _Questions, new: Bags, counts_repeats: bool
) -> RetrieverEvaluator:
    """Put the questions with one version's catalogue and histories, as `recommend` would."""
    data = model.data
    catalogue = data.catalogue
    assert catalogue is not None
    shown, wanted, wanted_new = (
        each.with_ids(catalogue.find(each.ids)) for each in (questions.shown, questions.wanted, new)
    )
    shown = shown.where(shown.ids >= 0)
    stored = data.log.histories(questions.users)
    context = data.encode_context(model_frame(questions.context, model.schema)).filled_out()
    return RetrieverEvaluator(
        UserBatch(context, data.log.followed_by(stored.events, shown)),
        stored.seen.joined(shown),
        wanted,
        wanted_new,
        catalogue.keys,
        data.item_changes.shown if len(data.item_changes.withheld) else None,
        PopularityOrder(catalogue.popularity if model.trend is None else model.trend),
        counts_repeats,
    )
