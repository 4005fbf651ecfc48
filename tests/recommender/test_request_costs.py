"""What many rows have in common is held once, and scores as if each row had its own copy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from tests.support import shop
from tests.support.jobs import Home

LONG = [f"i{n}" for n in range(5000)]
ROWS = 1024
ONE_COPY_A_ROW = ROWS * len(LONG) * 8


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The user `bot` has a long history, and the item i0 has a long list of tags."""
    folder = tmp_path_factory.mktemp("costs")
    log = pd.concat([shop.log(2000), pd.DataFrame({"user": "bot", "item": LONG, "click": 1})])
    log.assign(past="i1|i2", share="1|2").to_csv(folder / "log.csv", index=False)
    items = {"item": ["i0", "i1"], "tags": ["|".join(LONG), "i1"]}
    pd.DataFrame(items).to_csv(folder / "items.csv", index=False)
    home = Home(folder / "home", folder)
    common = {
        "data": {"train": "log.csv", "joins": [{"path": "items.csv", "key": "item"}]},
        "features": {"tags": "ids", "past": {"type": "ids", "table": "item", "weights": "share"}},
        "train": {"epochs": 1},
    }
    for job in (shop.CLICKS, shop.BUYS):
        home.train(job | common)
    return home


def vector(value):
    return {"vector": [value] * 16}


CASES = {
    "a list in context": ([{}] * (ROWS - 1) + [{"tags": "i1"}], {"tags": LONG}),
    "a list as text": ([{"tags": "i1"}] + [{"item": "i1"}] * (ROWS - 1), {"tags": "|".join(LONG)}),
    "a weighted list": (
        [{}] * (ROWS - 1) + [{"past": "i1|i2", "share": "3|4"}],
        {"past": LONG, "share": [0.5] * len(LONG)},
    ),
    "a list beside vectors": ([{"tags": vector(n / ROWS)} for n in range(ROWS)], {"tags": LONG}),
    "a side table's list": ([{"item": "i0"}] * (ROWS - 1) + [{"item": "i1"}], None),
    "a history": ([{"user": "bot", "item": "i1"}] * (ROWS - 1) + [{"user": "u1"}], None),
    "a history in context": ([{"item": "i1"}] * (ROWS - 1) + [{"user": "u1"}], {"user": "bot"}),
}


@pytest.mark.parametrize("name", ["clicks", "buys"])
@pytest.mark.parametrize("case", CASES)
def test_a_long_bag_is_shared(home, name, case):
    predictor = home.load(name).warmed().predictor
    rows, context = CASES[case]
    tracemalloc.start()
    together = predictor.predict(rows, context)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ONE_COPY_A_ROW / 8

    for number in (0, 1, ROWS - 1):
        alone = predictor.predict([(context or {}) | rows[number]])
        np.testing.assert_allclose(together.scores[number], alone.scores, rtol=1e-4, atol=1e-6)
        assert [together.unknown[number]] == alone.unknown


def test_weights_that_do_not_fit_are_refused_before_they_are_copied(home):
    predictor = home.load("clicks").predictor
    tracemalloc.start()
    with pytest.raises(InputError, match="5000 weights for the 1 ids"):
        predictor.predict([{"past": "i1"}] * ROWS, {"share": [1] * len(LONG)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ONE_COPY_A_ROW / 8


@pytest.mark.parametrize("form", ["{}|", "'{}' "])
def test_the_limit_on_a_bag_holds_for_a_list_in_any_form(home, form):
    text = "[" + "".join(form.format(n) for n in range(10_001)) + "]"
    with pytest.raises(InputError, match="more than 10,000 values"):
        home.load("clicks").predictor.predict([{"tags": text}])


def test_reranking_gives_each_item_its_own_long_value(here, trained):
    log = shop.log(3000).assign(words=lambda log: (log.item + "|") * 40)
    log[log.item.str.len() < 4].to_csv(here.data / "log.csv", index=False)  # some stay unknown
    job = {"data": {"train": "log.csv"}, "features": {"words": "ids"}, "train": {"epochs": 1}}
    here.train(shop.CLICKS | job)
    ranker = here.load("clicks").predictor
    reply = trained.load("buys").recommender.recommend(UserQuery("u1"), ItemQuery(100), ranker)
    rows = [{"item": id, "words": f"{id}|" * 40 if len(id) < 4 else None} for id in reply.ids]
    assert reply.scores == pytest.approx(ranker.predict(rows, {"user": "u1"}).scores, abs=1e-5)
