"""The linear model's solver, against the textbook's dense formulas."""

import tracemalloc
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from embeddings.bags import Bags
from embeddings.tensorfile import save_tensors
from recommender.data.rows import EncodedRows, no_numbers
from recommender.features.schema import EventSettings
from recommender.inference.query import ItemQuery, UserQuery
from recommender.log.event_log import EventLog
from recommender.log.histories import Events, Histories
from recommender.models.linear import compress, equations, solver
from recommender.models.linear.serving import (
    SEQUENCES,
    SETS,
    LinearChoices,
    LinearRetriever,
    LinearWeights,
    Query,
)
from recommender.models.protocols import UserBatch
from recommender.models.sources import PopularityOrder
from recommender.models.sparse_rows import as_item_matrix
from recommender.models.sparse_scores import SparseScores
from recommender.tasks import HERE
from tests.support import shop

ITEMS = 40
LINEAR = shop.NEXT | {"model": {"type": "linear"}, "features": {}, "train": {}}


@pytest.fixture
def users(monkeypatch):
    monkeypatch.setattr(solver, "_LEAST_WEIGHT", 0)
    random = np.random.default_rng(0)
    return [random.choice(ITEMS, random.integers(1, 9), replace=False) for _ in range(200)]


@pytest.fixture
def equations_of(tmp_path, monkeypatch):
    """Sums the equations of these users' items, in several blocks and by several tasks."""

    def summed(users, matrix, neighbours):
        bags = Bags.of(users)
        monkeypatch.setattr("recommender.log.histories._ENTRIES_AT_ONCE", len(bags.ids) // 3)
        monkeypatch.setattr(equations, "_TERMS_A_TASK", len(bags.ids))
        stored = {
            "users": np.arange(len(users)),
            "offsets": bags.offsets,
            "items": bags.ids.astype(np.int32),
            "parts": np.zeros(len(bags.ids), np.uint8),
        }
        save_tensors(path := tmp_path / uuid.uuid4().hex, stored)
        items = SimpleNamespace(keys=np.arange(bags.ids.max() + 1))
        log = EventLog(EventSettings(), Histories(path), items)
        inputs = SimpleNamespace(tasks=HERE, log=log, scratch=tmp_path)
        return equations.sum_equations(inputs, matrix, 0, neighbours).load()

    return summed


@pytest.mark.parametrize("dense_advantage", [0, 10**6])
def test_sets_give_ease(users, equations_of, monkeypatch, dense_advantage):
    monkeypatch.setattr(equations, "_DENSE_ADVANTAGE", dense_advantage)
    monkeypatch.setattr(equations, "_DENSE_USERS", 64)
    matrix = np.array([np.isin(np.arange(ITEMS), items) for items in users], float)
    inverse = np.linalg.inv(matrix.T @ matrix + 5 * np.eye(ITEMS))
    weights = solver.solve(equations_of(users, SETS, ITEMS), 5, ITEMS)
    np.testing.assert_allclose(
        weights.toarray(), np.eye(ITEMS) - inverse / inverse.diagonal(), atol=1e-5
    )


def test_sequences_give_the_ridge(users, equations_of):
    inputs = []
    for items in users:
        for event in range(len(items)):
            inputs.append(np.bincount(items[:event], np.arange(event, 0, -1.0) ** -0.8, ITEMS))
    inputs = np.array(inputs)
    targets = np.eye(ITEMS)[np.concatenate(users)]
    exact = np.linalg.solve(inputs.T @ inputs + 5 * np.eye(ITEMS), inputs.T @ targets)
    weights = solver.solve(equations_of(users, SEQUENCES, ITEMS), 5, ITEMS)
    np.testing.assert_allclose(weights.toarray(), exact, atol=1e-5)


def test_the_rows_beyond_the_head_are_those_of_the_whole_product(users, equations_of, monkeypatch):
    monkeypatch.setattr(equations, "DENSE_ITEMS", 5)
    matrix = np.array([np.isin(np.arange(ITEMS), items) for items in users], float)
    gram = matrix.T @ matrix
    summed = equations_of(users, SETS, ITEMS)
    np.testing.assert_allclose(summed.cross.toarray() + np.diag(summed.diagonal), gram)
    np.testing.assert_allclose(summed.head_gram, gram[np.ix_(summed.head, summed.head)])


def test_a_large_catalogue_needs_no_dense_matrix(equations_of, monkeypatch):
    monkeypatch.setattr(equations, "DENSE_ITEMS", 100)
    walks = [np.arange(start, start + 5) for start in range(20_000)]
    tracemalloc.start()
    weights = solver.solve(equations_of(walks, SEQUENCES, 3), 1, 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(walks) ** 2 / 10 and np.diff(weights.indptr).max() == 3
    assert (weights.argmax(axis=1)[:20_000] == np.arange(1, 20_001)).all()


def test_it_finds_the_next_item_and_fills_a_list_with_popular_ones(home):
    result = home.train(LINEAR)
    assert result.main_value("served", "test") > 0.8 and result.training.epochs == 0
    recommender = home.load("next").recommender
    assert recommender.recommend(UserQuery(history=["i81", "i5"]), ItemQuery(1)).ids == ["i9"]
    everything = recommender.recommend(UserQuery(history=["i5"]), ItemQuery(1000))
    assert len(set(everything.ids)) == shop.ITEMS + 7
    assert everything.scores == sorted(everything.scores, reverse=True)
    assert set(recommender.similar("i9", ItemQuery(2)).ids) <= {"i1", "i5", "i13", "i17"}
    assert recommender.similar("i163", ItemQuery()).fallback


POSITIONS = st.lists(st.integers(0, 19), max_size=30).map(lambda ids: np.array(ids, np.int64))


@pytest.mark.parametrize(
    "query",
    [
        Query(matrix=SETS),
        Query(matrix=SETS, half_life_seconds=50),
        Query(matrix=SEQUENCES, half_life_events=0.4),
    ],
)
@pytest.mark.parametrize("allowed", [None, np.arange(0, ITEMS, 3), np.arange(0)])
def test_many_users_at_once_get_what_each_gets_alone(users, equations_of, query, allowed):
    counts = np.bincount(np.concatenate(users))
    matrix = as_item_matrix(solver.solve(equations_of(users, SETS, 5), 10, 5))
    weights = LinearWeights(LinearChoices(l2={}, queries=[query]), {query.matrix: matrix})
    retriever = LinearRetriever(weights, PopularityOrder(counts))
    had = Bags.of([[], *([*items, items[0]] for items in users)])
    strengths, ages = np.random.default_rng(0).uniform(1, 99, (2, len(had.ids)))
    batch = UserBatch(
        EncodedRows(len(had), {}, no_numbers(len(had))),
        Events(Bags(had.ids, had.offsets, strengths), ages),
    )

    at_once, scores = retriever.retrieve(batch, 10, had, allowed)
    for user in range(len(had)):
        alone = retriever.retrieve(batch.one(user), 10, had.slice(user, user + 1), allowed)
        assert alone[0].tolist() == [at_once[user].tolist()]
        assert alone[1].tolist() == [scores[user].tolist()]


@given(POSITIONS, POSITIONS, st.none() | POSITIONS.map(np.unique), st.integers(1, 25))
def test_sparse_scores_and_popularity_choose_as_a_dense_sort_does(items, excluded, allowed, count):
    terms = np.random.default_rng(0).normal(size=len(items))
    dense = np.bincount(items, terms, 20)
    scores = SparseScores.of_terms(20, Bags.one(items), [terms])
    np.testing.assert_allclose(scores.at(Bags.one(np.arange(20)))[0], dense, atol=1e-6)

    open_items = np.setdiff1d(np.arange(20) if allowed is None else allowed, excluded)
    best = open_items[np.argsort(-dense[open_items], kind="stable")][:count]
    assert PopularityOrder(dense).best(count, excluded, allowed).tolist() == best.tolist()
    (each,) = PopularityOrder(dense).best_of_each(count, Bags.one(excluded), allowed)
    assert each[each >= 0].tolist() == best.tolist()
    (top,), (top_scores,) = scores.top(count, Bags.one(excluded), allowed)
    assert top[top >= 0].tolist() == best[dense[best] > 0].tolist()
    np.testing.assert_allclose(top_scores[top >= 0], dense[top[top >= 0]], atol=1e-6)


def test_pruning_keeps_each_item_s_largest_weights_and_those_of_popular_items():
    dense = np.random.default_rng(0).standard_normal((ITEMS, ITEMS), np.float32)
    matrix, counts = as_item_matrix(sparse.csr_array(dense)), np.where(np.arange(ITEMS) < 5, 1e6, 1)
    pruned = compress.pruned(matrix, compress.saliencies(matrix, counts, 3), 0.18)
    lengths = np.diff(pruned.offsets)
    assert lengths.sum() == pytest.approx(0.18 * ITEMS**2, abs=1)
    assert lengths[:5].min() > 25 and (lengths[5:] == 3).all()
    assert set(pruned.rows(np.array([9])).ids) == set(np.argsort(-dense[9])[:3])

    rounded = compress.quantized(matrix).rows(np.arange(ITEMS)).weights.reshape(dense.shape)
    assert (abs(rounded - dense) <= abs(dense).max(axis=1, keepdims=True) / 253).all()


def test_export_settings_apply_to_its_weights(home, monkeypatch):
    monkeypatch.setattr("recommender.models.closed_form._FEW_WEIGHTS", 100)
    monkeypatch.setattr("recommender.models.closed_form.LEAST_JUDGING_USERS", 100)
    whole, rounded, within, careless = (
        home.train(LINEAR | {"export": export})
        for export in ({"bits": 32, "keep": 1}, {"keep": 1}, {}, {"max_drop": 1})
    )
    sizes = [each.served_bytes["linear"] for each in (whole, rounded, within, careless)]
    assert 0.5 * sizes[0] > sizes[1] >= sizes[2] >= sizes[3] and sizes[3] < 0.7 * sizes[1]
    best = whole.main_value("served", "valid")
    assert within.main_value("served", "valid") == pytest.approx(best, abs=0.005)
