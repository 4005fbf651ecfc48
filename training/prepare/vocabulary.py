"""Which ids get rows. Row 0 is the fallback, and the others go by falling count."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from embeddings.keys import MISSING_KEY, KeyIndex
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.job import FeatureOptions
from training.prepare.stats import KeyCounts


class Vocabulary:
    def __init__(self, path: Path) -> None:
        self._file = TensorFile(path)

    def keys(self, table: str) -> np.ndarray:
        return self._file[f"keys/{table}"]

    def counts(self, table: str) -> np.ndarray:
        """The fallback's is how often it should expect to be read."""
        return self._file[f"counts/{table}"]


def write_vocabulary(
    path: Path,
    counts: Mapping[str, KeyCounts],
    options: Mapping[str, FeatureOptions],
    parent: Vocabulary | None,
) -> None:
    tensors = {}
    for table, own in options.items():
        if parent:
            counts[table].add(parent.keys(table)[1:], parent.counts(table)[1:])
        keys, totals = counts[table].totals()
        stays = (totals >= own.min_count) & (keys != MISSING_KEY)
        known = np.isin(keys, parent.keys(table)[1:]) if parent else np.zeros(len(keys), bool)
        by_count = np.argsort(-totals, kind="stable")
        if own.max_rows is not None:
            newcomers = by_count[(stays & ~known)[by_count]]
            stays[newcomers[max(0, own.max_rows - int(known.sum())) :]] = False
        stays |= known
        rows = by_count[stays[by_count]]
        # Good-Turing: unseen ids will come about as often as ids that were seen once did.
        fallback = totals[~stays].sum() + (totals[stays] == 1).sum()
        tensors[f"keys/{table}"] = np.append(MISSING_KEY, keys[rows])
        tensors[f"counts/{table}"] = np.append(fallback, totals[rows])
    path.parent.mkdir(exist_ok=True)
    save_tensors(path, tensors)


def write_sources(path: Path, new: Vocabulary, old: Vocabulary, tables: list[str]) -> None:
    """For a warm start: each row's place in the parent's table, or -1."""
    save_tensors(path, {t: KeyIndex(old.keys(t)).find(new.keys(t)) for t in tables})
