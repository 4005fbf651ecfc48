"""Evaluates the binary and regression tasks on newer data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embeddings.keys import MISSING_KEY, KeyIndex
from recommender.data.frame import Frame
from recommender.errors import InputError, quoted
from recommender.features.conditions import labels
from recommender.features.schema import Schema
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.log.histories import HELD_OUT
from recommender.log.identity import EventKeys
from recommender.log.live_events import EventArrays, LiveEvents
from recommender.log.window_counts import WindowCounts
from recommender.store import layout
from recommender.store.result import MAIN_METRIC
from recommender.store.version import StoredVersion
from training.evaluate.evaluators import target_scores
from training.evaluate.held_out import held_out_tables, model_frame, row_hashes
from training.evaluate.later.outcome import Outcome
from training.evaluate.later.rows import LaterFiles
from training.evaluate.metrics import Evaluation, evaluate_targets
from training.evaluate.shown_lists import evaluate_lists
from training.read.chunk import Chunk

_PRIOR_ROWS = 10  # each item's mean label is smoothed with this many rows at the overall mean


def evaluate_labelled(files: LaterFiles, versions: Sequence[StoredVersion]) -> Outcome:
    """Evaluate the versions, against the first version's overall and per-item mean label."""
    models = list(map(ServedModel.of, versions))
    for model, version in zip(models, versions, strict=True):
        if model.schema.counts:
            model.window_counts = _counting_later_rows(files, version)
    data = versions[0].data
    schema = data.schema
    scores: list[list[np.ndarray]] = [[] for _ in models]
    label_blocks, user_blocks, item_blocks, time_blocks, list_blocks = [], [], [], [], []
    columns = sorted(
        set.intersection(*({*each.columns} for each in files.sources)) & {*schema.columns}
    )
    row_blocks = []
    for chunk, encoded in files.chunks(data):
        row_blocks.append(row_hashes(chunk.table, columns))
        assert encoded.rows.label is not None
        kept = np.flatnonzero(encoded.is_kept & encoded.rows.is_example)
        files.counts.used -= int(encoded.is_kept.sum()) - len(kept)
        files.counts.filtered += int(encoded.is_kept.sum()) - len(kept)
        list_blocks.append(encoded.joined.role_keys(schema.list_column)[kept])
        for model, blocks in zip(models, scores, strict=True):
            blocks += _scores(model, chunk, kept)
        label_blocks.append(encoded.rows.label[kept])
        user_blocks.append(encoded.joined.role_keys(schema.user)[kept])
        item_blocks.append(encoded.joined.role_keys(schema.item)[kept])
        if encoded.rows.time is not None:
            time_blocks.append(encoded.rows.time[kept])
    if not files.counts.used:
        raise InputError(f"{quoted(files.path)} has no row that was shown in a list.", "path")
    row_labels, users, items = map(np.concatenate, (label_blocks, user_blocks, item_blocks))
    lists = np.concatenate(list_blocks)

    contenders = {
        f"version {version.number}": np.concatenate(blocks)
        for version, blocks in zip(versions, scores, strict=True)
    }
    contenders["mean"] = np.tile([target.mean for target in schema.targets], (len(users), 1))
    item_means = _item_means(versions[0], items)
    if item_means is not None:
        contenders["item_mean"] = item_means[:, None]

    outcome = Outcome(users=len(np.unique(users[users != MISSING_KEY])) if schema.user else None)
    for name, predicted in contenders.items():
        evaluation = evaluate_targets(
            schema.targets[: predicted.shape[1]], predicted, row_labels, users
        )
        within = evaluate_lists(lists, row_labels[:, 0], users, predicted[:, 0])
        if within:
            evaluation.metrics.update(
                {f"list.{key}": value for key, value in within.metrics.items()}
            )
        outcome.evaluations[name] = _with_other_labels(schema, evaluation)
    times = np.concatenate(time_blocks) if time_blocks else None
    for version in versions:
        outcome.note_own_rows(version, columns, np.concatenate(row_blocks), files.sources)
        outcome.note_older_rows(version, times)
        if not version.schema.events.has_clock or times is None:
            outcome.note_known_pairs(version, users, items)
    return outcome


def _counting_later_rows(files: LaterFiles, version: StoredVersion) -> WindowCounts:
    """Return the version's counts as they would be if the later rows had been sent as events."""
    counts, schema = version.data.window_counts, version.schema
    columns, live = schema.events.context_columns, LiveEvents()
    for _, encoded in files.chunks(version.data, version.spec):
        rows = encoded.rows.without_features(but=columns)
        if rows.time is None:
            break
        is_pair = (rows.user != MISSING_KEY) & (rows.item != MISSING_KEY)
        is_new = ~counts.log.contains(EventKeys(rows.user, rows.item, rows.time))
        rows = rows.take(np.flatnonzero(encoded.is_kept & is_pair & is_new))
        blanks = np.full(rows.size, MISSING_KEY)
        keys = EventKeys(
            rows.user, rows.item, rows.time, blanks if rows.type is None else rows.type
        )
        contexts = np.stack([blanks, *(rows.bags[name].ids for name in columns)], axis=1)[:, 1:]
        events = EventArrays.of(rows.place, keys, np.ones(rows.size), blanks, contexts)
        live = live.with_events(live.unseen(events))
    return replace(counts, log=replace(counts.log, live=live))


def _scores(model: ServedModel, chunk: Chunk, kept: np.ndarray) -> list[np.ndarray]:
    scores = []
    for start in range(0, len(kept), ROWS_AT_ONCE):
        rows = kept[start : start + ROWS_AT_ONCE]
        frame = model_frame(chunk.table.take(rows), model.schema)
        encoded = model.encode(frame)
        if frame.problems:  # in a column that the first version does not read
            problems = {int(rows[row]): problem for row, problem in frame.problems.items()}
            raise InputError(replace(chunk, unreadable=[]).bad_rows(problems)[0].message)
        scores.append(target_scores(model, encoded.filled_out()))
    return scores


def _with_other_labels(schema: Schema, evaluation: Evaluation) -> Evaluation:
    """Return the evaluation with each secondary label's main metric added, as in `stars.rmse`."""
    metrics = dict(evaluation.metrics)
    for target in schema.targets[1:]:
        own = evaluation.by_label.get(str(target.name))
        metrics[f"{target.name}.{MAIN_METRIC[target.task]}"] = own.main if own else None
    return replace(evaluation, metrics=metrics)


def _item_means(version: StoredVersion, items: np.ndarray) -> np.ndarray | None:
    """Return the smoothed mean label of each row's item, [rows], or None if there is no data.

    For a binary label, the catalogue has each item's count of positive rows. Otherwise the means
    come from the held-out rows, because a version does not store its training rows.
    """
    data, schema = version.data, version.schema
    rows = version.result.rows
    if data.catalogue is not None and schema.task == "binary":
        keys = data.catalogue.keys
        sums = data.catalogue.positive_rows
        all_rows = rows.train + rows.valid + rows.test
        share_trained = (rows.train + rows.valid * version.result.split.refit) / all_rows
        counts = np.maximum(data.catalogue.train_counts / share_trained, sums)
    else:
        held_items, held_labels = _held_out_labels(version)
        if not (schema.item and len(held_items)):
            return None
        keys, item_of_row = np.unique(held_items, return_inverse=True)
        sums = np.bincount(item_of_row, held_labels)
        counts = np.bincount(item_of_row)
    mean = schema.targets[0].mean
    means = (sums + _PRIOR_ROWS * mean) / (counts + _PRIOR_ROWS)
    return np.asarray(np.append(means, mean)[KeyIndex(keys).find(items)])


def _held_out_labels(version: StoredVersion) -> tuple[np.ndarray, np.ndarray]:
    schema = version.schema  # it has the time formats of the training files
    join = version.data.joiner([*schema.label_columns, str(schema.item)])
    items = [np.empty(0, np.int64)]
    values = [np.empty(0)]
    for part in HELD_OUT:
        folder = version.folder / layout.held_out(part)
        for table in held_out_tables(folder) if schema.item and folder.exists() else ():
            frame = join(Frame.of(table, list(join.wanted)))
            main = labels(schema, frame)[:, 0]
            items.append(frame.role_keys(schema.item)[~np.isnan(main)])
            values.append(main[~np.isnan(main)])
    return np.concatenate(items), np.concatenate(values)
