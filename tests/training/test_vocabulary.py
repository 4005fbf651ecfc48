"""Vocabularies that are reduced from partitions, against the same work done with a Counter."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from embeddings.keys import MISSING_KEY, keys_of
from embeddings.tensorfile import TensorFile
from recommender.data.rows import LabelledRows
from recommender.store import layout
from recommender.store.vocabulary import Vocabulary
from tests.support.jobs import in_many_partitions

TABLE = "../a 'table'"


def job_on(home, ids, train, **options):
    log = {TABLE: ids, "y": np.arange(len(ids)) % 2}
    pd.DataFrame(log).to_csv(home.data / "log.csv", index=False)
    data = {"train": "log.csv", "split": {"valid": 0}}
    job = {"name": "m", "task": "binary", "label": "y", "data": data, "train": train}
    return job | {"features": {TABLE: options}}


@pytest.mark.parametrize(("min_count", "max_rows"), [(1, None), (3, None), (1, 260), (2, 5)])
def test_a_vocabulary_has_the_most_frequent_ids_and_its_parents(
    here, monkeypatch, min_count, max_rows
):
    in_many_partitions(monkeypatch)
    old_ids, ids = np.random.default_rng(0).zipf(1.2, (2, 1500)).astype(str)
    ids[::50] = ""
    here.train(job_on(here, old_ids, {"epochs": 1}, max_rows=200))
    parent = Vocabulary(here.component("m") / layout.VOCABULARY)
    limits = {"min_count": min_count} | ({"max_rows": max_rows} if max_rows else {})
    prepared = here.prepare(job_on(here, ids, {"warm_start": 1}, **limits)).folder.prepared
    new = Vocabulary(prepared.vocabulary_file)

    keys = keys_of(ids.tolist())
    inherited = dict(zip(parent.keys(TABLE)[1:], parent.counts(TABLE)[1:], strict=True))
    totals = Counter(keys) + Counter(inherited)
    ranked = sorted(totals.keys() - {MISSING_KEY}, key=lambda key: (-totals[key], key))
    newcomers = [key for key in ranked if key not in inherited and totals[key] >= min_count]
    kept = {*inherited, *newcomers[: max_rows and max(0, max_rows - len(inherited))]}
    wanted = [key for key in ranked if key in kept]
    fallback = sum(count for key, count in totals.items() if key not in kept or count == 1)
    assert new.keys(TABLE).tolist() == [MISSING_KEY, *wanted]
    assert new.counts(TABLE).tolist() == [fallback, *(totals[key] for key in wanted)]
    examples = LabelledRows.load(prepared.shard_file("train", 0)).bags[TABLE].ids
    assert Counter(new.keys(TABLE)[examples]) == Counter(
        key if key in kept else MISSING_KEY for key in keys
    )
    assert (
        TensorFile(prepared.parent_rows_file)[TABLE].tolist() == new.rows_in(parent, TABLE).tolist()
    )
