"""`popular`, `together` and `because`, on orders with known right answers."""

import shutil
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.errors import InputError
from recommender.inference.lists import together
from recommender.inference.lists.popular import window_seconds
from recommender.inference.query import ItemQuery, UserQuery
from tests.support import orders, shop
from tests.support.jobs import Home
from tests.support.live import Live

ORDERS = orders.orders()
NEWEST = ORDERS.ordered_at.max()
AUTO = {"model": {"dim": 16}, "features": {"title": "text"}, "train": {"epochs": 1}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = orders.write(tmp_path_factory.mktemp("orders"))
    home = Home(folder / "home", folder)
    home.train(orders.JOB)
    home.train(orders.JOB | AUTO | {"name": "auto"})
    home.train(orders.JOB | {"name": "by-users", "basket": None})
    home.train(orders.JOB | {"name": "sets", "basket": None, "time": None})
    return home


@pytest.fixture
def home(stored, tmp_path):
    shutil.copytree(stored.path / "models", tmp_path / "models")
    return Home(tmp_path, stored.data)


def shares(lines, window):
    inside = lines[lines.ordered_at > lines.ordered_at.max() - pd.Timedelta(window)]
    return inside.drop_duplicates(["customer", "sku"]).sku.value_counts(normalize=True).to_dict()


def counted(reply):
    return {id: score for id, score in zip(reply.ids, reply.scores, strict=True) if score}


@pytest.mark.parametrize("name", ["shop", "auto"])
def test_a_window_counts_the_events_up_to_the_newest_stored_or_live(home, name):
    live = Live(home, name)
    lines = ORDERS
    for hours in (0, 1, 2, 30, 24 * 400):
        if hours:
            at = NEWEST + pd.Timedelta(hours=hours)
            sold = pd.DataFrame(
                {"customer": range(9), "sku": orders.SKUS[hours % 7], "ordered_at": at}
            )
            live.events([{"user": n, "item": sold.sku[0], "time": str(at)} for n in range(9)])
            lines = pd.concat([lines, sold])
        for window, length in (("3d", "3D"), ("36h", "36h"), ("1.5w", "252h")):
            reply = live.model.recommender.popular(window, ItemQuery(1000))
            assert counted(reply) == pytest.approx(shares(lines, length))
            assert reply.scores == sorted(reply.scores, reverse=True) and not reply.fallback
            assert len(reply.ids) == len(orders.SKUS)
    # One event a year later does not cost the old log its trend.
    assert orders.category(live.model.recommender.popular("3d", ItemQuery()).ids[1]) == "christmas"


@pytest.mark.parametrize("name", ["shop", "auto"])
def test_a_stranger_gets_what_is_popular_lately(home, name):
    live = Live(home, name)
    lately, ever = (live.model.recommender.popular(each, ItemQuery(4)) for each in (None, "all"))
    assert set(map(orders.category, lately.ids)) == {"christmas"}
    people = ORDERS.groupby("sku").customer.nunique()
    assert people[ever.ids].tolist() == people.nlargest(4).tolist() and ever.ids != lately.ids
    stranger = live.recommend("nobody", k=4)
    assert stranger.fallback and (stranger.ids, stranger.scores) == (lately.ids, lately.scores)

    live.events([{"user": n, "item": "22423", "time": str(NEWEST)} for n in range(300)])
    assert live.recommend("nobody").ids[0] == "22423"


def test_a_binary_model_counts_only_its_positive_rows(home, data):
    home.data = data
    home.train(shop.but(shop.CLICKS, time="at", features={}, train={"epochs": 1, "refit": False}))
    recommender = home.load("clicks").recommender
    log = shop.log()
    clicks = log[(log["at"] > log["at"].max() - 7 * 86400) & (log.click == 1)]
    expected = clicks.drop_duplicates(["user", "item"]).item.value_counts(normalize=True).to_dict()
    assert counted(recommender.popular("7d", ItemQuery(1000))) == pytest.approx(expected)
    assert set(map(shop.group, recommender.together(["i1"], ItemQuery()).ids)) == {1}


def test_a_window_needs_a_clock(stored):
    recommender = stored.load("sets").recommender
    assert recommender.popular("all", ItemQuery()) == recommender.popular(None, ItemQuery())
    with pytest.raises(InputError, match="window: needs a model whose job has `time`"):
        recommender.popular("7d", ItemQuery())


@given(st.one_of(st.text(max_size=8), st.text("0123456789.smhdw -e", max_size=24)))
def test_any_window_is_refused_or_a_length_of_time(text):
    with suppress(InputError):
        assert 0 < window_seconds(text) < 1e15


@pytest.mark.parametrize("name", ["shop", "by-users", "sets"])
def test_together_completes_a_set(stored, name):
    recommender = stored.load(name).recommender
    for first, second, third, fourth in orders.SETS[:5].tolist():
        reply = recommender.together([first, second], ItemQuery(2 if name != "sets" else 10))
        assert {third, fourth} <= set(reply.ids) and not reply.fallback


def test_together_follows_the_last_item_and_remembers_the_first(stored):
    (a, b, c, d), (e, *others) = orders.SETS[:2].tolist()
    reply = stored.load("shop").recommender.together([a, b, c, e], ItemQuery(4, because=True))
    assert [id for id in reply.ids if id != d] == others and d in reply.ids
    behind = {id: because.item for id, because in zip(reply.ids, reply.because, strict=True)}
    assert behind == {d: c} | dict.fromkeys(others, e)


def test_baskets_keep_apart_what_one_customer_bought_on_other_days(here):
    rows = [
        (f"{user}-{day}", user, item, day)
        for user in range(30)
        for day, items in enumerate([["tea", "cup"], ["spade", "seeds"]])
        for item in items
    ]
    pd.DataFrame(rows, columns=["order", "user", "item", "day"]).to_csv(here.data / "log.csv")
    job = {"task": "retrieval", "data": {"train": "log.csv"}, "user": "user", "item": "item"}
    job |= {"order": "day", "model": {"type": "linear"}}
    here.train(job | {"name": "baskets", "basket": "order"})
    here.train(job | {"name": "users"})
    linked = {
        name: set(counted(here.load(name).recommender.together(["cup"], ItemQuery())))
        for name in ("baskets", "users")
    }
    assert linked == {"baskets": {"tea"}, "users": {"tea", "spade", "seeds"}}


def test_of_a_long_log_only_the_newest_baskets_are_indexed(stored, monkeypatch):
    monkeypatch.setattr(together, "MAX_INDEXED_ENTRIES", 300)
    scores = counted(stored.load("shop").recommender.together(["23016"], ItemQuery(200)))
    recent = ORDERS.tail(330)
    assert {"23017", "23018"} <= set(scores)
    assert set(scores) <= set(
        recent[recent.order_no.isin(recent.order_no[recent.sku == "23016"])].sku
    )


def test_a_basket_of_new_items_goes_by_their_titles_and_one_of_unknown_items_by_popularity(home):
    live = Live(home, "auto")
    live.item("fresh", title="tea set0 piece9")
    reply = live.model.recommender.together(["fresh"], ItemQuery(3, because=True))
    assert set(reply.ids) <= set(orders.SETS[0]) and not reply.fallback
    assert {(each.source, each.item) for each in reply.because} == {("content", "fresh")}
    for basket in ([], ["unheard-of"]):
        assert live.model.recommender.together(basket, ItemQuery()).fallback


@pytest.mark.parametrize("name", ["shop", "auto"])
def test_because_names_the_item_that_leads_to_another(stored, name):
    recommender = stored.load(name).recommender
    asked = ItemQuery(6, fields=["title"], because=True)
    history = [orders.SETS[0][0], orders.SETS[1][0]]
    reply = recommender.recommend(UserQuery(history=history, exclude_seen=True), asked)
    reasons = dict(zip(reply.ids, reply.because, strict=True))
    of_sets = {id: first for first, *rest in orders.SETS[:2] for id in rest if id in reasons}
    assert len(of_sets) >= 3 and {id: reasons[id].item for id in of_sets} == of_sets
    for id in of_sets:
        assert reasons[id].source in ("linear", "content", "sequence")
        assert reasons[id].fields["title"].endswith("piece0")
    stranger = recommender.recommend(UserQuery("nobody"), asked).because
    assert {(each.source, each.item, each.fields) for each in stranger} == {("popular", None, None)}


def test_because_of_repeats_networks_and_rankers(stored, trained):
    def reasons(home, name, user):
        reply = home.load(name).recommender.recommend(UserQuery(user), ItemQuery(3, because=True))
        return list(zip(reply.ids, reply.because, strict=True))

    bought = set(ORDERS.sku[ORDERS.customer == "17850"])
    own = [(id, because) for id, because in reasons(stored, "auto", "17850") if id in bought]
    assert own and all((because.source, because.item) == ("own", id) for id, because in own)
    for id, because in reasons(trained, "buys", "u1"):
        assert (because.source, shop.group(because.item)) == ("two_tower", shop.group(id))
    assert {(each.source, each.item) for _, each in reasons(trained, "clicks", "u1")} == {
        ("ranking", None)
    }


def test_diversity_in_a_linear_model_spreads_a_list_over_sets(stored):
    def sets(diversity):
        asked = ItemQuery(6, diversity=diversity)
        ids = stored.load("shop").recommender.recommend(UserQuery("17850"), asked).ids
        return len({orders.SKUS.index(id) // 4 for id in ids})

    assert sets(0.8) == 6 > sets(0)
