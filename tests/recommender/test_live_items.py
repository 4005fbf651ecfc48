"""What changes to items, and to users' fields, do to a served version."""

import numpy as np
import pandas as pd
import pytest

from embeddings.bags import Bags
from embeddings.serve.patched import PatchedVectors
from embeddings.serve.topk import QuantizedVectors, l2_normalize
from recommender.errors import NotFoundError
from recommender.inference.lists import selection
from recommender.inference.query import ItemQuery
from service.live.records import RecordChange
from tests.support import shop
from tests.support.live import Live

MODELS = ["next", "buys", "clicks"]


@pytest.mark.parametrize("few_hidden", [0, 2000])
@pytest.mark.parametrize("name", MODELS)
def test_a_hidden_item_is_in_no_list(shop_home, monkeypatch, name, few_hidden):
    monkeypatch.setattr(selection, "_FEW_HIDDEN", few_hidden)
    live = Live(shop_home, name)
    ranker = shop_home.load("stars").predictor

    def lists():
        replies = [live.recommend(user) for user in ("u1", "nobody")]
        replies += [live.similar(item) for item in ("i1", "nothing")]
        replies.append(live.recommend("u1", reranker=ranker))
        replies.append(live.recommend("u1", filter=[{"column": "price", "at_most": 99}]))
        replies.append(live.recommend("u1", candidates=[f"i{n}" for n in range(99)]))
        in_bulk = live.model.recommender.for_users(["u1", "nobody"], ItemQuery(10))
        return [reply.ids for reply in replies] + in_bulk.ids_by_user

    before = lists()
    hidden = {id for ids in before for id in ids[:2]}
    live.change("item", *({"id": id, "hidden": True} for id in hidden))
    live.item(min(hidden), price=2)  # says nothing of `hidden`
    assert all(len(ids) == 10 and hidden.isdisjoint(ids) for ids in lists())
    price = 1.5 + int(min(hidden)[1:])
    live.item(min(hidden), price=price)
    live.change("item", *({"id": id, "hidden": False} for id in hidden))
    assert [ids[:3] for ids in lists()] == [ids[:3] for ids in before]


@pytest.mark.parametrize("name", MODELS)
def test_filters_and_fields_follow_each_change(shop_home, name):
    live = Live(shop_home, name)

    def passing(**condition):
        return set(live.recommend("u1", exclude_seen=False, k=500, filter=[condition]).ids)

    assert passing(column="price", at_most=3) == {"i0", "i1"}
    assert live.item("i7", Price=2.5, in_stock=False) == ["in_stock"]
    assert passing(column="price", at_most=3) == {"i0", "i1", "i7"}
    live.item("i0", price=None, tags=["a|b", 7])
    live.item("fresh", price="1", stock="many")
    assert passing(column="price", at_most=3) == {"fresh", "i1", "i7"}
    assert passing(column="tags", **{"in": ["a|b"]}) == {"i0"}
    assert passing(column="in_stock", **{"in": [False]}) == {"i7"}
    assert passing(column="stock", at_least=1) == set()
    assert live.fields("i0", "price", "title") == {"price": None, "title": "<b>Item</b> 0"}
    assert live.fields("fresh", "price", "title") == {"price": "1", "title": None}


@pytest.mark.parametrize("name", MODELS)
def test_an_item_is_scored_by_its_live_features(shop_home, name):
    live = Live(shop_home, name)
    live.recommend("u1")  # a ranking model has now looked up its items
    described = {"tags": "g2|t3", "price": 9}
    expected = [live.predict(user="u2", item=id, **described).scores[0] for id in ("fresh", "i1")]
    for id, score in zip(("fresh", "i1"), expected, strict=True):
        live.item(id, **described)
        assert live.predict(user="u2", item=id).scores[0] == pytest.approx(score, abs=1e-4)
        if name != "next":  # a blend's scores are its ranker's
            listed = live.recommend("u2", exclude_seen=False, candidates=[id])
            assert listed.scores[0] == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize("name", ["next", "buys"])
def test_a_new_item_is_placed_among_its_like(shop_home, name):
    live = Live(shop_home, name)
    for group in range(shop.GROUPS):
        live.item(f"n{group}", tags=f"g{group}|t1", price=50)
    new = [f"n{group}" for group in range(shop.GROUPS)]
    for group, id in enumerate(new):
        assert live.recommend(f"u{group}", candidates=new).ids[0] == id
        live.had(f"v{group}", id)
        for reply in (live.similar(id, k=3), live.recommend(f"v{group}", k=3)):
            assert not reply.fallback and {shop.group(each) for each in reply.ids} == {group}


def test_similar_finds_a_new_item_by_its_words_and_its_vector(here):
    shop.walks().to_csv(here.data / "walks.csv", index=False)
    images = np.random.default_rng(0).normal(size=(shop.ITEMS, 8)).round(3).tolist()
    items = pd.DataFrame({"item": [f"i{n}" for n in range(shop.ITEMS)], "image": images})
    items.assign(title=[f"w{n} mug" for n in range(shop.ITEMS)]).to_csv(here.data / "items.csv")
    job = shop.NEXT | {"features": {"title": "text", "image": "vector"}}
    here.train(shop.but(job, data={"joins": shop.SIDES[:1]}, train={"epochs": 1}))
    live = Live(here, "next")
    live.item("by words", title="W17 plate")
    live.item("by image", image=images[30])
    live.item("one", title="unheard")
    live.item("other", title="unheard of")
    for item, expected in [("i17", "by words"), ("i30", "by image"), ("one", "other")]:
        assert expected in live.similar(item).ids
        assert live.similar(expected).ids[0] == item
    live.item("by words", title="w99")
    assert live.similar("by words").ids[0] == "i99" and "by words" not in live.similar("i17").ids


def test_another_model_reranks_a_new_item_by_its_live_fields(shop_home):
    live = Live(shop_home, "next")
    ranker = shop_home.load("clicks").predictor
    live.item("fresh", tags="g1|t1", price=50)
    reply = live.recommend("u1", reranker=ranker, candidates=["fresh"])
    row = {"user": "u1", "item": "fresh"}
    described, bare = ranker.predict([row | {"tags": "g1|t1", "price": 50}, row]).scores
    assert reply.scores == [pytest.approx(described)] and described != bare


def test_a_linear_model_lists_a_new_item_and_hides_an_old_one(home):
    home.train(shop.BUYS | {"model": {"type": "linear"}, "features": {}, "train": {}})
    live = Live(home, "buys")
    first = live.recommend("u1").ids[0]
    live.change("item", {"id": first, "hidden": True}, {"id": "fresh", "fields": {"price": 1}})
    live.had("u1", "fresh")
    ids = live.recommend("u1", k=500, exclude_seen=False).ids
    assert "fresh" in ids and first not in ids and live.similar("fresh").fallback


def test_a_value_that_only_another_version_could_read_is_missing(shop_home):
    live = Live(shop_home, "clicks")
    live.log.change("clicks", "item", [RecordChange("i1", {"price": "dear"})])
    live.follow()
    assert live.predict(user="u1", item="i1").unknown[0].count("price") == 1


@pytest.mark.parametrize("name", MODELS)
def test_a_user_s_fields_stand_for_the_side_table_s(shop_home, name):
    live = Live(shop_home, name)
    expected = [live.predict(user=user, item="i1", city="c4") for user in ("u1", "new")]
    changes = [{"id": user, "fields": {"city": "c4", "tier": 2}} for user in ("u1", "new")]
    assert live.change("user", *changes) == ["tier"]
    assert [live.predict(user=user, item="i1") for user in ("u1", "new")] == expected
    assert live.predict(user="u1", item="i1", city="c2") != expected[0]
    assert not live.recommend("new").fallback
    assert live.profile("new").fields == {"city": "c4", "tier": "2"}


def test_items_are_found_by_id_and_by_words_as_they_are_now(shop_home):
    live = Live(shop_home, "next")
    live.item("i15", hidden=True, title="Théière 100% (blue)")
    live.item("fresh", title="Blue MUG")
    finder = live.model.item_finder()

    def found(text, limit=20):
        return [item.id for item in finder.search(text, limit)]

    assert found("i16")[0] == "i16" and set(found("i16")[1:]) == {f"i16{n}" for n in range(8)}
    assert found("blue") == ["i15", "fresh"] and found("mug BLUE") == ["fresh"]
    assert found("THÉIÈRE") == found("theiere") == ["i15"] and found(".*") == found("%") == []
    assert "i15" not in found("item 15") and len(found("", 7)) == 7
    assert finder.get("i15").hidden and finder.get("i15").fields["price"] == "16.5"
    with pytest.raises(NotFoundError):
        finder.get("i999")


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("has_index", [False, True])
def test_patched_vectors_are_searched_as_the_whole_would_be(cosine, has_index):
    random = np.random.default_rng(0)
    whole = random.normal(size=(3000, 8)).astype(np.float32)
    queries = random.normal(size=(3, 8)).astype(np.float32)
    vectors = QuantizedVectors(whole[:2900].copy().view(np.uint8), 32)
    if has_index:
        vectors.add_index(queries, cosine)
    for positions in (np.r_[5:400, 2900:2950], np.r_[300:500, 2940:3000]):
        whole[positions] = random.normal(size=(len(positions), 8))
        vectors = PatchedVectors(vectors, positions, whole[positions])
    np.testing.assert_array_equal(vectors.at(np.arange(3000)), whole)
    scores = queries @ (l2_normalize(whole) if cosine else whole).T
    excluded = Bags.of(np.argsort(-scores)[:, :2].tolist())
    scores[excluded.owners, excluded.ids] = -np.inf
    for allowed in (np.arange(3000), np.arange(0, 3000, 3), np.arange(2950, 3000)):
        tops, _ = vectors.search(
            queries, 5, excluded, None if len(allowed) == 3000 else allowed, cosine
        )
        np.testing.assert_array_equal(tops, allowed[np.argsort(-scores[:, allowed])[:, :5]])
