"""The `auto` model, its report, and the requests on which a model could answer with nonsense."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from embeddings.bags import Bags
from recommender.config.filters import Condition
from recommender.inference.explain import explain
from recommender.inference.query import ItemQuery, UserQuery
from recommender.log.histories import Events
from recommender.models.blend.ranker import FOLDS
from recommender.models.blend.ranker_fit import CandidateTable, fit_ranker
from recommender.models.protocols import UserBatch
from recommender.models.simple_rules import OwnItems
from recommender.models.sources import PopularityOrder, SourceRetriever
from service.cli import show
from tests.support import shop
from tests.support.jobs import Home

KINDS = ("tea", "tools", "toys")
PLAIN = {
    "name": "m",
    "task": "retrieval",
    "data": {"train": "log.csv"},
    "user": "user",
    "item": "item",
}


def test_the_report_has_each_source_the_rules_and_standard_errors(blended, capsys):
    result = blended.registry.version("next", 1)
    others = {"sequence", "linear", "content", "popularity", "recent_popularity"}
    assert set(result.metrics) == set(result.standard_errors) == {"served", "fp32", *others}
    for part in ("valid", "test"):
        best = max(result.main_value(name, part) for name in others)
        assert 0 < result.standard_errors["served"][part] < 0.03
        assert result.main_value("served", part) > best - 0.02 > 0.7
    show.version(result, as_json=False)
    assert "IN THE BLEND" in capsys.readouterr().out


def test_selections_rerank_and_batches_work_on_it(blended, trained):
    recommender = blended.load("next").recommender
    visitor = UserQuery(history=["i81", "i85", "i1", "i5"])
    plain = recommender.recommend(visitor, ItemQuery(5))
    assert plain.ids[0] == "i9" and not plain.fallback
    without = recommender.recommend(visitor, ItemQuery(4, exclude=["i9"]))
    assert (without.ids, without.scores) == (
        plain.ids[1:],
        pytest.approx(plain.scores[1:], abs=1e-4),
    )
    dear = ItemQuery(1000, filter=[Condition(column="price", at_least=150)])
    assert sorted(recommender.recommend(visitor, dear).ids) == [f"i{n}" for n in range(149, 168)]
    assert recommender.recommend(visitor, ItemQuery(candidates=["i5"])).ids == []
    assert (
        recommender.recommend(visitor, ItemQuery(), trained.load("stars").predictor).scores[-1]
        > 105
    )

    users = ["u1", "u2", "u3"]
    one_by_one = [recommender.recommend(UserQuery(user), ItemQuery(3)).ids for user in users]
    assert recommender.for_users(users, ItemQuery(3)).ids_by_user == one_by_one
    assert {shop.group(id) for id in recommender.similar("i9", ItemQuery(5)).ids} == {1}


def test_the_ranker_of_a_fold_has_not_seen_its_users():
    random = np.random.default_rng(0)
    rows = Bags.ranges(np.arange(60) * 5, np.full(60, 5))
    signals = random.normal(size=(300, 3)).astype(np.float32)
    folds = np.arange(60) % FOLDS
    table = CandidateTable(rows, signals, signals[:, 0] > 1, np.zeros(300, bool), folds)
    flipped = replace(table, is_wanted=table.is_wanted ^ (folds[rows.owners] == 1))
    one, other = (fit_ranker(each, np.zeros(3, np.float32), 60) for each in (table, flipped))
    np.testing.assert_allclose(one.scores(signals, 1), other.scores(signals, 1), atol=1e-5)
    assert np.abs(one.scores(signals, 0) - other.scores(signals, 0)).max() > 0.1
    assert np.corrcoef(one.scores(signals), signals[:, 0])[0, 1] > 0.9


@pytest.mark.slow
def test_one_version_serves_repeats_and_trends_and_drops_a_source_that_adds_nothing(here):
    """Each day a user buys their staple, or that week's hit. An item's colour says nothing."""
    random = np.random.default_rng(0)
    user, day = np.divmod(np.arange(1500 * 14), 14)
    item = np.where(random.random(len(user)) < 0.7, user % 300, 300 + (day > 11) * 10)
    log = pd.DataFrame({"user": user, "item": item, "at": 1_700_000_000 + day * 86400 + user})
    log.assign(colour=item * 7 % 11).to_csv(here.data / "log.csv", index=False)
    job = PLAIN | {"time": "at", "repeats": True, "features": {"colour": "id"}}
    result = here.train(job | {"model": {"dim": 8, "blocks": 1}, "train": {"epochs": 1}})

    served, own, recent, popular = (
        result.main_value(name, "valid")
        for name in ("served", "own_items", "recent_popularity", "popularity")
    )
    assert served > own > recent > popular
    assert result.segments["new_items"]["valid"].metric > 0.5
    used = {source.name: source.used for source in result.sources}
    assert used["own"] and not used["content"]

    recommend = here.load("m").recommender.recommend
    assert recommend(UserQuery(7), ItemQuery(1)).ids == ["7"]
    assert recommend(UserQuery(history=[7, 7], exclude_seen=True), ItemQuery(1)).ids[0] >= "310"
    stranger = recommend(UserQuery("nobody"), ItemQuery(1))
    assert stranger.fallback and stranger.ids == ["310"]


def test_the_numbers_in_order_matter_only_within_a_user(here):
    """Else a request's `history`, which has no such numbers, would look like no trained user."""
    log = shop.walks(length=6)
    log["step"] = log.groupby("user").cumcount()
    job = PLAIN | {"order": "step", "model": {"dim": 8, "blocks": 1}, "train": {"epochs": 1}}
    replies = []
    for shifts in (0, log.user.str[1:].astype(int) * 10_000):
        log.assign(step=log.step + shifts).to_csv(here.data / "log.csv", index=False)
        here.train(job)
        recommend = here.load("m").recommender.recommend
        users = [UserQuery("u7"), UserQuery(history=["i1", "i5"])]
        replies.append([recommend(user, ItemQuery()) for user in users])
    assert replies[0] == replies[1]


def test_content_goes_by_the_feature_that_a_users_items_share(here):
    """Everyone keeps to one brand, in any colour and size. Item 0 is new."""
    random = np.random.default_rng(0)
    items = pd.DataFrame({"item": range(400), "brand": np.arange(400) % 40})
    items["colour"] = random.integers(20, size=400)
    items["size"] = items.colour
    items.to_csv(here.data / "items.csv", index=False)
    user = np.arange(300).repeat(4)
    log = pd.DataFrame({"user": user, "item": user % 40 + 40 * random.integers(1, 10, len(user))})
    log.to_csv(here.data / "log.csv", index=False)
    job = shop.but(PLAIN, data={"joins": [{"path": "items.csv", "key": "item"}]})
    features = dict.fromkeys(["brand", "colour", "size"], "id")
    here.train(job | {"features": features, "model": {"dim": 8}, "train": {"epochs": 1}})

    reply = here.load("m").recommender.recommend(UserQuery(history=[0]), ItemQuery(9))
    assert sorted(map(int, reply.ids)) == list(range(40, 400, 40))


def test_of_the_items_of_one_order_the_more_popular_comes_first():
    own = OwnItems(PopularityOrder(np.array([1.0, 9.0, 5.0, 99.0])), [60.0], by_events=False)
    order = Events(Bags.of([[0, 1, 2]]), ages=np.zeros(3))
    retriever = SourceRetriever(own, PopularityOrder(np.zeros(4)))
    top, _ = retriever.retrieve(UserBatch(None, order), 3, Bags.of([[]]), None)
    assert top.tolist() == [[1, 2, 0]]


def test_a_model_that_loses_to_a_rule_says_so_and_strangers_are_counted_apart(here):
    random = np.random.default_rng(0)
    item = np.where(np.arange(3000) < 2650, random.integers(100, size=3000), 100)
    user = np.append(random.integers(600, size=2900), 1000 + np.arange(100))
    log = pd.DataFrame({"user": user, "item": item, "at": 1_700_000_000 + np.arange(3000) * 60})
    log.to_csv(here.data / "log.csv", index=False)
    result = here.train(PLAIN | {"time": "at", "model": {"type": "linear", "neighbours": 20}})
    assert any("simple rule" in note and "is the better choice" in note for note in result.notes)
    assert result.segments["strangers"]["valid"].users >= 100
    assert 0 < result.segments["short_history"]["valid"].users < 200


@pytest.fixture(scope="module", params=["auto", "two_tower"])
def store(request, tmp_path_factory):
    """Users buy one kind of item. The last three users, and the last four items, are in no row."""
    folder = tmp_path_factory.mktemp("store")
    random = np.random.default_rng(0)
    items = {"item": range(64), "kind": [KINDS[n % 3] for n in range(63)] + [None]}
    items["labels"] = [f"{KINDS[n % 3]}|{'sale' if n % 2 else 'gift'}" for n in range(64)]
    pd.DataFrame(items).to_csv(folder / "items.csv", index=False)
    users = {"user": range(153), "segment": [KINDS[n % 3] for n in range(153)]}
    pd.DataFrame(users).to_csv(folder / "users.csv", index=False)
    rows = [(user, 3 * n + user % 3, 5) for user in range(150) for n in random.choice(20, 6, False)]
    rows += [(0, item, 1) for item in range(0, 30, 3) if (0, item, 5) not in rows]
    pd.DataFrame(rows, columns=["user", "item", "stars"]).to_csv(folder / "log.csv", index=False)

    home = Home(folder / "home", folder)
    joins = [{"path": "items.csv", "key": "item"}, {"path": "users.csv", "key": "user"}]
    job = shop.but(PLAIN, data={"joins": joins}, model={"type": request.param}, train={"epochs": 2})
    event = {"column": "stars", "weights": {"1": -1, "5": 1}}
    home.train(job | {"features": {"kind": "id", "segment": "id"}, "event": event})
    return home.load("m").recommender


def kinds(reply):
    assert not reply.fallback
    return {KINDS[int(id) % 3] for id in reply.ids}


def test_a_user_who_is_known_only_by_their_segment_gets_its_items(store):
    for number, kind in enumerate(KINDS):
        for user in (UserQuery(150 + number), UserQuery(context={"segment": kind})):
            assert kinds(store.recommend(user, ItemQuery(5))) == {kind}
    assert store.recommend(UserQuery(context={"segment": "never seen"}), ItemQuery()).fallback


def test_an_item_that_nobody_has_had_leads_to_items_like_it(store):
    assert kinds(store.recommend(UserQuery(history=[61]), ItemQuery(5))) == {"tools"}
    assert kinds(store.similar(61, ItemQuery(5))) == {"tools"}


def test_an_item_of_which_nothing_is_known_gets_flagged_popular_items(store):
    assert store.similar(63, ItemQuery()).fallback
    assert store.recommend(UserQuery(history=[63]), ItemQuery()).fallback


def test_a_disliked_item_is_not_recommended(store):
    ids = store.recommend(UserQuery(0), ItemQuery(100)).ids
    assert ids and not set(ids) & set(map(str, range(0, 30, 3)))


def test_a_filter_tests_the_members_of_any_column_that_it_has_a_separator_for(store):
    no_sale = Condition(column="labels", not_in=["sale"], separator="|")
    ids = store.recommend(UserQuery(), ItemQuery(100, filter=[no_sale])).ids
    assert sorted(map(int, ids)) == list(range(0, 64, 2))


def test_items_with_one_row_do_not_crowd_out_the_similar_ones(here):
    log = shop.log().query("click == 1")[["user", "item"]]
    rare = pd.DataFrame({"user": [f"u{n * 4 % 240 + 1}" for n in range(200)], "item": range(200)})
    pd.concat([log, rare]).to_csv(here.data / "log.csv", index=False)
    here.train(PLAIN | {"model": {"type": "two_tower", "dim": 8}, "train": {"epochs": 2}})
    assert all(id[0] == "i" for id in here.load("m").recommender.similar("i5", ItemQuery()).ids)


def test_a_pruned_id_is_told_from_one_that_was_never_seen(copied):
    copied.export("buys", bits=8, keep=0)
    rows = [{"user": "u1", "item": "i1"}, {"user": "new", "item": "i1", "city": "c1"}]
    prediction = copied.load("buys").predictor.predict(rows)
    assert (prediction.pruned, prediction.unknown) == ([["user"], []], [[], ["user"]])


def test_a_regression_stays_within_the_labels_that_it_has_seen(trained):
    predictor = trained.load("stars").predictor
    rows = [{"user": "u1", "item": {"vector": [size] * 16}} for size in (-50, 50)]
    explanation = explain(predictor, rows)
    stars = shop.log().stars
    assert all(stars.min() - 1e-3 <= score <= stars.max() + 1e-3 for score in explanation.scores)
    assert set(explanation.scores) & set(predictor.schema.targets[0].range)
    sums = [sum(shares.values()) + explanation.baseline for shares in explanation.contributions]
    assert sums == pytest.approx(explanation.scores, abs=1e-2)
