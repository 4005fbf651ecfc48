"""What every network must do at every width, on data with a known right answer."""

import numpy as np
import pytest

from embeddings.compress.quantize import BITS
from recommender.inference.explain import explain
from tests.support import shop
from tests.support.jobs import Home

pytestmark = pytest.mark.slow

JOBS = {
    network: shop.but(shop.CLICKS, model={"type": network}, features={"city": {"dim": 8}})
    for network in ("dcn", "dlrm", "deepfm")
} | {"regression": shop.STARS, "two_tower": shop.but(shop.BUYS, model={"layers": [16]})}
JOBS["sequence"] = shop.but(
    shop.SEQUENCE, data={"train": "log.csv", "filter": shop.BUYS["data"]["filter"]}
)
ROWS = [
    {"user": f"u{u}", "item": f"i{i}", "at": 1_700_000_000, "wait": 2}
    for u in range(8)
    for i in range(12)
]
LIKED = np.array([shop.group(row["user"]) == shop.group(row["item"]) for row in ROWS])


@pytest.fixture(scope="module", params=JOBS)
def stored(request, tmp_path_factory, data):
    home = Home(tmp_path_factory.mktemp("contract"), data)
    home.train(JOBS[request.param] | {"name": "m"})
    return home


@pytest.fixture(
    scope="module", params=[(bits, keep) for bits in BITS for keep in (1, 0.9)], ids=str
)
def model(request, stored):
    bits, keep = request.param
    result = stored.export("m", 1, bits=bits, keep=keep)
    for table in result.tables:
        assert table.bits == bits
        assert table.kept == (
            table.rows if table.rows < 100 else 1 + round((table.rows - 1) * keep)
        )
    return stored.load("m")


def test_liked_items_score_higher(model):
    scores = np.array(model.predictor.predict(ROWS).scores)
    assert (scores[LIKED, None] > scores[~LIKED]).mean() > 0.85


def test_a_row_scores_the_same_alone_and_from_context(model):
    predict = model.predictor.predict
    together = predict(ROWS[:12]).scores
    alone = [predict([row]).scores[0] for row in ROWS[:12]]
    shared = predict([{"item": row["item"]} for row in ROWS[:12]], ROWS[0]).scores
    np.testing.assert_allclose([alone, shared], [together] * 2, rtol=1e-5, atol=1e-5)


def test_strange_values_give_finite_scores(model):
    rows = [
        {},
        {"user": "new", "item": 2**70, "tags": []},
        *({"price": p} for p in (-5, "", "inf", 1e30)),
    ]
    result = model.predictor.predict(rows)
    assert np.isfinite(result.scores).all()
    assert {"user", "item", "tags"} <= set(result.unknown[1])


def test_contributions_add_up(model):
    explanation = explain(model.predictor, ROWS[:3])
    scores = np.array([*explanation.scores, explanation.baseline])
    scores = np.log(scores / (1 - scores)) if model.schema.task == "binary" else scores
    sums = [sum(shares.values()) for shares in explanation.contributions]
    np.testing.assert_allclose(sums, scores[:-1] - scores[-1], atol=1e-3)
