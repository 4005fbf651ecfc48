import numpy as np
import pytest

from embeddings.bags import Bags
from embeddings.serve.topk import EXACT_LIMIT, QuantizedVectors, exact_top_k


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("topk"), np.random.default_rng(0)
    vectors = QuantizedVectors.quantized(
        folder / "a", random.standard_normal((EXACT_LIMIT * 2 + 9, 16), np.float32), 8, None
    )
    vectors.add_index(random.standard_normal((64, 16), np.float32), cosine=False)
    vectors.save(folder / "b")
    return QuantizedVectors.open(folder / "b")


def test_the_index_finds_the_top_for_new_queries_and_records_its_recall(indexed):
    queries = np.random.default_rng(1).standard_normal((50, 16), np.float32)
    top, _ = indexed.search(queries, 10, Bags.of([[]] * 50))
    truth = np.argsort(-queries @ indexed.at(np.arange(len(indexed))).T)[:, :10]
    assert np.mean([np.isin(a, b).mean() for a, b in zip(truth, top, strict=True)]) >= 0.95
    assert indexed.indexes["product"].depth.recall >= 0.95


@pytest.mark.parametrize("step", [1, 2, 1000])
def test_exclusions_and_filters_apply_before_the_cut(indexed, step):
    query, allowed = np.ones((1, 16), np.float32), np.arange(0, len(indexed), step)
    best = allowed[np.argsort(-indexed.at(allowed) @ query[0])]
    struck = best[: len(best) // 20]
    (top,), (scores,) = indexed.search(query, 20, Bags.of([struck]), allowed)
    assert len(set(top) & set(allowed) - set(struck)) == 20
    assert (np.diff(scores) <= 0).all()
    np.testing.assert_allclose(scores, indexed.at(top) @ query[0], rtol=1e-5)
    true_top = best[len(struck) :][:20]
    if len(allowed) <= EXACT_LIMIT:
        assert top.tolist() == true_top.tolist()
    else:
        assert np.isin(true_top, top).mean() >= 0.9


@pytest.mark.parametrize("k", [1, 5, 12, 40])
def test_one_query_gets_what_it_gets_in_a_batch(k):
    random = np.random.default_rng(k)
    positions = np.arange(0, 60, 2)
    vectors = random.standard_normal((30, 8), np.float32)
    blocks = [(positions[part], vectors[part]) for part in np.split(np.arange(30), [11, 27])]
    queries = random.standard_normal((4, 8), np.float32)
    excluded = Bags.of([[], [58, 3, 0, 0, 99], positions[2:], positions])
    tops, scores = exact_top_k(queries, blocks, k, excluded)
    assert (tops >= 0).sum(axis=1).tolist() == [min(k, left) for left in (30, 28, 2, 0)]
    for i in range(len(queries)):
        top, score = exact_top_k(queries[i : i + 1], blocks, k, excluded.slice(i, i + 1))
        assert top.tolist() == [tops[i].tolist()]
        np.testing.assert_allclose(score[0], scores[i], atol=1e-5)
