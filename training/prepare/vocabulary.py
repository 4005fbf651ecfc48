"""Decides which ids get table rows. `recommender/store/vocabulary.py` reads the result."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from embeddings.keys import MISSING_KEY
from embeddings.tensorfile import save_tensors
from recommender.config.job import FeatureOptions
from recommender.store.vocabulary import Vocabulary
from training.prepare.stats import KeyCounts


def write_vocabulary(
    path: Path,
    counts: Mapping[str, KeyCounts],
    options: Mapping[str, FeatureOptions],
    parent: Vocabulary | None,
) -> None:
    """Both mappings are by table. A parent's ids all keep a row, and its counts are added in."""
    tensors = {}
    for table, table_options in options.items():
        parent_keys = np.empty(0, np.int64)
        if parent:
            row_keys = parent.keys(table)
            has_id = row_keys != MISSING_KEY
            parent_keys = row_keys[has_id]
            counts[table].add(parent_keys, parent.counts(table)[has_id])
        keys, totals = counts[table].totals()
        by_count = np.argsort(-totals, kind="stable")
        has_row = _gets_row(keys, totals, by_count, np.isin(keys, parent_keys), table_options)

        rows = by_count[has_row[by_count]]
        # Good-Turing: unseen ids will come about as often as ids that were seen once did.
        fallback_count = totals[~has_row].sum() + (totals[has_row] == 1).sum()
        tensors[f"keys/{table}"] = np.append(MISSING_KEY, keys[rows])
        tensors[f"counts/{table}"] = np.append(fallback_count, totals[rows])
    path.parent.mkdir(exist_ok=True)
    save_tensors(path, tensors)


def _gets_row(
    keys: np.ndarray,
    totals: np.ndarray,
    by_count: np.ndarray,
    is_inherited: np.ndarray,
    options: FeatureOptions,
) -> np.ndarray:
    """bool [keys]"""
    is_newcomer = (totals >= options.min_count) & (keys != MISSING_KEY) & ~is_inherited
    if options.max_rows is not None:
        room = max(0, options.max_rows - int(is_inherited.sum()))
        newcomers = by_count[is_newcomer[by_count]]
        is_newcomer[newcomers[room:]] = False
    gets_row: np.ndarray = is_newcomer | is_inherited
    return gets_row


def write_parent_rows(path: Path, new: Vocabulary, old: Vocabulary, tables: list[str]) -> None:
    """For a warm start: each row's place in the parent's table, or -1."""
    save_tensors(path, {table: new.rows_in(old, table) for table in tables})
