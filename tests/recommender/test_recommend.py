import numpy as np
import pandas as pd
import pytest

from recommender.config.filters import Condition
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from tests.support import shop

CHEAP = [Condition(column="price", at_most=40)]


@pytest.fixture(scope="module", params=["buys", "clicks"])
def model(request, trained):
    return trained.load(request.param)


def test_a_user_gets_unseen_items_of_their_taste_with_the_scores_of_predict(model):
    reply = model.recommender.recommend(UserQuery("u6"), ItemQuery(5, fields=["title"]))
    log = shop.log().query("user == 'u6' and click == 1")
    assert [shop.group(id) for id in reply.ids] == [2] * 5 and not reply.fallback
    assert not set(reply.ids) & set(log.item)
    assert reply.fields == [{"title": f"<b>Item</b> {id[1:]}"} for id in reply.ids]
    predicted = model.predictor.predict([{"item": id} for id in reply.ids], {"user": "u6"})
    np.testing.assert_allclose(reply.scores, predicted.scores, atol=1e-4)


@pytest.mark.parametrize("job", [shop.BUYS, shop.CLICKS], ids=["retrieval", "binary"])
def test_ten_items_three_seen(here, job):
    rows = [("a", item, item % 2) for item in range(3)] + [
        ("b", item, item % 2) for item in range(10)
    ]
    pd.DataFrame(rows, columns=["user", "item", "click"]).to_csv(here.data / "log.csv", index=False)
    here.train(job | {"name": "m", "data": {"train": "log.csv"}, "features": {}})
    recommend = here.load("m").recommender.recommend
    seen = {"0", "1", "2"} if job is shop.BUYS else {"1"}  # the others were only shown
    for k, count in ((5, 5), (20, 10 - len(seen))):
        ids = recommend(UserQuery("a"), ItemQuery(k)).ids
        assert len(set(ids) - seen) == len(ids) == count
    assert len(recommend(UserQuery("a", exclude_seen=False), ItemQuery(20)).ids) == 10


def test_an_unknown_user_gets_popular_items_with_exclusions_and_filter_applied(model):
    log = shop.log().query("click == 1")
    counts = log.drop_duplicates(["user", "item"])["item"].value_counts()
    cheap = counts[[f"i{n}" for n in range(39)]].sort_values(ascending=False)
    reply = model.recommender.recommend(
        UserQuery("nobody"), ItemQuery(5, cheap.index[:2].tolist(), filter=CHEAP)
    )
    assert reply.fallback and set(reply.ids) <= set(cheap.index[2:])
    assert cheap[reply.ids].tolist() == cheap[2:7].tolist()


def test_candidates_and_filters_apply_before_the_cut(model):
    tagged = [Condition.model_validate({"column": "TAGS", "in": ["g3"]})]
    wishes = ItemQuery(10, ["i3"], [f"i{n}" for n in (0, 3, 7, 7, 11, 43, 999)], [*CHEAP, *tagged])
    assert sorted(model.recommender.recommend(UserQuery("u0", exclude_seen=False), wishes).ids) == [
        "i11",
        "i7",
    ]


def test_a_wrong_column_is_named(model):
    with pytest.raises(InputError, match=r"fields\[0\]: .*Did you mean 'title'"):
        model.recommender.recommend(UserQuery("u0"), ItemQuery(fields=["titel"]))


def test_similar_items_share_a_taste(model):
    reply = model.recommender.similar("i5", ItemQuery(5))
    assert "i5" not in reply.ids and {shop.group(id) for id in reply.ids} == {1}
    assert model.recommender.similar("never", ItemQuery(5)).fallback


def test_a_basket_alone_gets_real_recommendations(trained):
    reply = trained.load("buys").recommender.recommend(
        UserQuery(history=["i3", "i7", "never"]), ItemQuery()
    )
    assert not reply.fallback and {shop.group(id) for id in reply.ids} == {3}
    assert not {"i3", "i7"} & set(reply.ids)


def test_an_item_known_only_from_its_side_table_is_placed_by_its_features(trained):
    new = [f"i{n}" for n in range(shop.ITEMS, shop.ITEMS + 8)]
    reply = trained.load("buys").recommender.recommend(
        UserQuery("u1"), ItemQuery(2, candidates=new)
    )
    assert sorted(reply.ids) == ["i161", "i165"]


def test_pruning_every_row_leaves_the_catalogue_whole(copied):
    result = copied.export("buys", bits=8, keep=0)
    reply = copied.load("buys").recommender.similar("i5", ItemQuery(1000))
    assert result.tables[0].kept == 1 and len(reply.ids) == shop.ITEMS + 7
    assert {shop.group(id) for id in reply.ids[:10]} == {1}


def test_rerank_orders_retrieved_items_by_the_ranker(trained):
    ranker, visitor = trained.load("stars").predictor, UserQuery("u2", context={"wait": 3})
    reply = trained.load("buys").recommender.recommend(visitor, ItemQuery(), ranker)
    expected = ranker.predict([{"item": id} for id in reply.ids], {"user": "u2", "wait": 3}).scores
    np.testing.assert_allclose(reply.scores, expected, rtol=1e-5)
    assert reply.scores == sorted(reply.scores, reverse=True) and reply.scores[-1] > 110


def test_context_cannot_describe_the_item(model):
    with pytest.raises(InputError, match="context.price: describes the item"):
        model.recommender.recommend(UserQuery("u6", context={"price": 1}), ItemQuery())


def test_a_pruned_item_with_no_features_has_popular_neighbours(home):
    home.train(shop.CLICKS | {"features": {}, "export": {"keep": 0}, "train": {"epochs": 1}})
    assert home.load("clicks").recommender.similar("i1", ItemQuery()).fallback
