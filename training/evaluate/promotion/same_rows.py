"""Scores the new and the live version on the new validation rows that neither has trained on."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.data.frame import Frame
from recommender.features.schema import Schema
from recommender.inference.served import ServedModel
from recommender.log.histories import HELD_OUT, SplitPart
from recommender.log.identity import EventKeys
from recommender.store import layout
from recommender.store.comparison import LEAST_USERS
from recommender.store.version import StoredVersion
from recommender.tasks import HERE
from training.evaluate.evaluators import ScorerEvaluator
from training.evaluate.held_out import held_out_hashes, held_out_tables, row_hashes
from training.evaluate.metrics import Evaluation
from training.evaluate.replay import JUDGED_STEPS, Replay
from training.evaluate.replay_report import SERVED, judge_replay
from training.evaluate.retrieval import RetrieverEvaluator

_NEARLY_ALL = 0.95
_FAIR_SHARE = 0.5


class Scores(NamedTuple):
    """Pairs of evaluations: (new version, live version), or None if too few rows are left."""

    frozen: tuple[Evaluation, Evaluation] | None = None
    replayed: tuple[Evaluation, Evaluation] | None = None
    """The pair with the rows sent to both as live events. `frozen` is the pair without them."""


def score_both(new: StoredVersion, live: StoredVersion, scratch: Path) -> Scores:
    held_out = new.folder / layout.held_out("valid")
    if not held_out.exists():
        return Scores()
    if new.result.training == live.result.training:
        # This is one model in two compressions. Both trained on the same rows, so neither is
        # favoured.
        return Scores(_on_rows(held_out, new, live, None, scratch))
    ours, theirs, last_learnt = new.validated, live, live.last_learnt_part
    if ours is None:
        return Scores()
    is_unlearnt = _unlearnt(new, live, live.last_learnt_part)
    if (
        live.result.split.refit
        and is_unlearnt.mean() < _NEARLY_ALL
        and (validated := live.validated)
    ):
        theirs, last_learnt = validated, SplitPart.PAST
        is_unlearnt = _unlearnt(new, live, last_learnt)
    # If the live model trained on most of these rows, it has fresher data than the new model had
    # before its refit. The refit closes that gap, so skip the comparison if the job is the same.
    if is_unlearnt.mean() < _FAIR_SHARE and is_retraining(new, live):
        return Scores()
    frozen = _on_rows(held_out, ours, theirs, is_unlearnt, scratch)
    return Scores(frozen, _replayed(new, ours, theirs, last_learnt) if new.result.replay else None)


def _replayed(
    new: StoredVersion, ours: StoredVersion, theirs: StoredVersion, last_learnt: SplitPart
) -> tuple[Evaluation, Evaluation] | None:
    """Return both versions' evaluations on a replay of the validation rows, or None.

    Each is first sent the events that it lacks, so the older one is not penalised for its age.
    """
    models = [ServedModel.of(ours).up_to(SplitPart.PAST), ServedModel.of(theirs).up_to(last_learnt)]
    replay = Replay.of_held_out(new.folder, new.data, "valid", models, JUDGED_STEPS)
    if replay is None:
        return None
    first, second = (
        judge_replay(replay, model, HERE, with_rules=False).get(SERVED) for model in models
    )
    if not (first and second) or first.support < LEAST_USERS:
        return None
    return first, second


def is_retraining(new: StoredVersion, live: StoredVersion) -> bool:
    """Return whether the new version comes from the same job as the live one, on data no older."""

    def settings(version: StoredVersion) -> dict[str, Any]:
        # Ignore file names, hardware, and the settings that a nightly job adds to a first run.
        ignored: Any = {
            "data": {"train": True, "events": True, "joins": {"__all__": {"path", "updated"}}},
            "train": {"warm_start", "workers", "device", "checkpoint_seconds"},
            "model": True,
            "promote": True,
            "keep_versions": True,
        }
        model = [(each.type, each.options) for each in version.manifest.components]
        return version.spec.model_dump(exclude=ignored) | {"model": model}

    is_older = (new.newest_time or 0) < (live.newest_time or 0)
    return settings(new) == settings(live) and not is_older


def _on_rows(
    held_out: Path,
    new: StoredVersion,
    live: StoredVersion,
    is_used: np.ndarray | None,
    scratch: Path,
) -> tuple[Evaluation, Evaluation] | None:
    """Return both versions' evaluations on the validation rows, or None if there are too few.

    `is_used` selects the rows. It is bool [validation rows], or for retrieval [validation entries].
    """
    evaluations = []
    for model in map(ServedModel.of, (new, live)):
        if model.schema.counts and _counts(model.schema) == _counts(new.schema):
            # The live version has not seen the newest events, and its counts would be too low.
            model.window_counts = replace(new.data.window_counts, schema=model.schema)
        if new.schema.has_label:
            scorer = ScorerEvaluator(held_out, new.data, SplitPart.VALID, model, scratch)
            rows = slice(None) if is_used is None else is_used
            evaluation = scorer.evaluate(scorer.scores(model)[:, :1], rows)
        else:
            assert new.data.histories is not None
            may_ask = new.data.histories.parts == SplitPart.VALID
            if is_used is not None:
                may_ask[np.flatnonzero(may_ask)] = is_used
            retriever = RetrieverEvaluator.of_held_out(
                held_out, new.data, "valid", model.data, may_ask
            )
            if not len(retriever.asked()):
                return None
            evaluation = retriever(model)
        if (
            evaluation.main is None
            or min(evaluation.support, len(evaluation.influence)) < LEAST_USERS
        ):
            return None
        evaluations.append(evaluation)
    return evaluations[0], evaluations[1]


def _counts(schema: Schema) -> list[object]:
    return [count.layout for count in schema.counts]


def _unlearnt(new: StoredVersion, live: StoredVersion, last_learnt: SplitPart) -> np.ndarray:
    """Return a mask of the validation rows or entries that are surely new to the live model."""
    if new.schema.has_label:
        return _unlearnt_rows(new, live, last_learnt)
    histories, catalogue = new.data.histories, new.data.catalogue
    assert histories is not None and catalogue is not None
    entries = np.flatnonzero(histories.parts == SplitPart.VALID)
    if not len(entries):
        return np.zeros(1, bool)
    users = histories.users[histories.offsets.searchsorted(entries, "right") - 1]
    items = catalogue.keys[histories.items[entries]]
    times = None
    if histories.times is not None and all(
        each.schema.events.keeps_repeats for each in (new, live)
    ):
        times = histories.times[entries]
    return ~live.data.log.up_to(last_learnt).contains(EventKeys(users, items, times))


def _unlearnt_rows(new: StoredVersion, live: StoredVersion, last_learnt: SplitPart) -> np.ndarray:
    """Return a mask of the labelled validation rows that the live model surely did not train on.

    A version does not store its training rows. So a row qualifies if the live version held it out,
    or if its split, timestamp or (user, item) pair shows that it is new to that version.
    """
    schema = new.schema
    columns = [name for name in schema.columns if name in live.schema.columns]
    was_held_out, was_refitted = (
        held_out_hashes(
            live.folder,
            [name for name, part in HELD_OUT.items() if (part <= last_learnt) == is_learnt],
            columns,
        )
        for is_learnt in (False, True)
    )
    clock = schema.events.order_column if schema.events.has_clock else None
    join = new.data.joiner([str(schema.user), str(schema.item), str(clock)])
    newest = live.newest_time

    blocks = []
    for table in held_out_tables(new.folder / layout.held_out("valid")):
        frame = join(Frame.of(table, list(join.wanted)))
        is_new = np.full(len(table), _keeps_rows_apart(new, live))
        if clock and newest is not None:
            is_new |= frame.numbers(clock, schema.time_reader(clock)) > newest
        if schema.has_catalogue and live.data.histories is not None:
            users, items = frame.role_keys(schema.user), frame.role_keys(schema.item)
            is_pair = (users != MISSING_KEY) & (items != MISSING_KEY)
            is_new |= is_pair & ~live.data.log.up_to(last_learnt).contains(EventKeys(users, items))
        hashes = row_hashes(table, columns)
        blocks.append(np.isin(hashes, was_held_out) | (is_new & ~np.isin(hashes, was_refitted)))
    return np.concatenate(blocks)


def _keeps_rows_apart(new: StoredVersion, live: StoredVersion) -> bool:
    """Return whether the split keeps the live version's training rows out of the new validation."""
    ways = {each.result.split.by or "random" for each in (new, live)}
    if ways == {"random"}:
        ours, theirs = (
            (
                each.schema.row_hashing,
                each.spec.data.split.seed,
                each.spec.data.shares,
            )
            for each in (new, live)
        )
        return ours == theirs
    return ways == {"files"} and new.spec.data.valid == live.spec.data.valid
