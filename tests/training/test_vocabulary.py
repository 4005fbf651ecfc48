"""Vocabularies and users' ids that spill to disk, against the same work done in memory."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from embeddings.keys import MISSING_KEY, keys_of, mix
from embeddings.tensorfile import TensorFile
from recommender.config.job import FeatureOptions
from recommender.store.vocabulary import Vocabulary
from training.prepare.key_counts import KeyCounts
from training.prepare.user_ids import UserIds
from training.prepare.vocabulary import write_parent_rows, write_vocabulary

TABLE = "../a table"


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr("training.prepare.key_counts.KEYS_IN_MEMORY", 30)
    monkeypatch.setattr("training.prepare.user_ids.IDS_IN_MEMORY", 70)
    monkeypatch.setattr("training.prepare.external_sort.RUN_BYTES", 3000)
    monkeypatch.setattr("embeddings.tensorfile._CHUNK_VALUES", 200)


def written(folder, keys, parent=None, **options):
    """As two passes that a third adds up. The second is run twice, as Ray may."""
    folder.mkdir()
    counts = KeyCounts(folder, "all")
    for name, part, attempts in (("0", keys[:700], 1), ("1", keys[700:], 2)):
        for _ in range(attempts):
            of_pass = KeyCounts(folder, name)
            for chunk in np.array_split(part, 9):
                of_pass.add(TABLE, chunk)
        counts.absorb(of_pass)
    path = folder / "vocabulary"
    indexes = write_vocabulary(path, counts, {TABLE: FeatureOptions(**options)}, parent, folder)
    return Vocabulary(path), indexes


@pytest.mark.parametrize(("min_count", "max_rows"), [(1, None), (3, None), (1, 260), (2, 5)])
def test_a_spilt_vocabulary_has_the_most_frequent_ids_and_its_parents(
    tmp_path, min_count, max_rows
):
    random = np.random.default_rng(0)
    old_keys, keys = mix(random.zipf(1.2, (2, 1500))).view(np.int64)
    keys[::50] = MISSING_KEY
    parent, _ = written(tmp_path / "old", old_keys, max_rows=200)
    new, indexes = written(tmp_path / "new", keys, parent, min_count=min_count, max_rows=max_rows)

    inherited = dict(zip(parent.keys(TABLE)[1:], parent.counts(TABLE)[1:], strict=True))
    totals = Counter(keys) + Counter(inherited)
    ranked = sorted(totals.keys() - {MISSING_KEY}, key=lambda key: (-totals[key], key))
    newcomers = [key for key in ranked if key not in inherited and totals[key] >= min_count]
    kept = {*inherited, *newcomers[: max_rows and max(0, max_rows - len(inherited))]}
    wanted = [key for key in ranked if key in kept]
    fallback = sum(count for key, count in totals.items() if key not in kept or count == 1)
    assert new.keys(TABLE).tolist() == [MISSING_KEY, *wanted]
    assert new.counts(TABLE).tolist() == [fallback, *(totals[key] for key in wanted)]
    rows = [wanted.index(key) + 1 if key in kept else -1 for key in ranked]
    assert indexes[TABLE].find(np.array(ranked)).tolist() == rows

    write_parent_rows(tmp_path / "rows", new, indexes, parent)
    assert TensorFile(tmp_path / "rows")[TABLE].tolist() == new.rows_in(parent, TABLE).tolist()


def test_spilt_users_come_out_once_each_and_in_order(tmp_path):
    random = np.random.default_rng(0)
    ids = [
        f"{random.choice(list('aZé中￥😀'))}{number}" for number in random.integers(300, size=3000)
    ]
    users = UserIds(tmp_path / "runs", "all")
    for start in range(0, len(ids), 50):
        some = ids[start : start + 50]
        users.add(pa.table({"who": some, "key": keys_of(some)}))
    users.write(tmp_path / "users.parquet", "who")
    stored = pd.read_parquet(tmp_path / "users.parquet")
    assert len(list((tmp_path / "runs").iterdir())) > 10
    assert stored.who.tolist() == sorted(set(ids))
    assert stored.iloc[:, 1].tolist() == keys_of(stored.who.tolist()).tolist()
