"""What recorded events do to a served version."""

import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embeddings.keys import keys_of
from recommender.errors import NotFoundError
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery
from recommender.log.identity import EventKeys
from recommender.log.live_events import EventArrays, LiveEvents
from recommender.models.sources import PopularityOrder
from service.live.users import all_users, search
from tests.support import shop
from tests.support.live import LATER, Live

MODELS = ["next", "buys", "clicks"]


def test_a_stranger_is_known_from_their_first_event_and_follows_their_last(shop_home):
    live = Live(shop_home, "next")
    assert live.recommend("new").fallback
    live.had("new", "i5")
    assert not live.recommend("new").fallback
    assert live.recommend("new").ids[0] == shop.follower("i5")
    live.had("new", "i42", "i46", time=LATER + 10)
    assert live.recommend("new").ids[0] == shop.follower("i46")


@pytest.mark.parametrize("name", MODELS)
def test_an_item_that_was_had_is_seen(shop_home, name):
    live = Live(shop_home, name)
    first = live.recommend("u1").ids[0]
    live.had("u1", first)
    assert first not in live.recommend("u1", k=200).ids
    assert first in live.recommend("u1", k=200, exclude_seen=False).ids
    assert (
        first not in live.model.recommender.for_users(["u2", "u1"], ItemQuery(200)).ids_by_user[1]
    )


def test_live_events_are_read_as_a_request_s_history_is(shop_home):
    live = Live(shop_home, "buys")
    before = live.predict(user="new", item="i7").scores
    live.had("new", "i3", "i11", "i3")
    assert live.recommend("new") == live.recommend(history=["i3", "i11"])
    assert live.predict(user="new", item="i7").scores > before


@pytest.mark.parametrize("name", MODELS)
def test_what_sells_now_becomes_popular(shop_home, name):
    live = Live(shop_home, name)
    assert "i163" not in live.recommend().ids
    live.events([{"user": f"v{n}", "item": "i163", "time": LATER} for n in range(200)])
    assert live.recommend().ids[0] == "i163"


def test_older_sales_fade(shop_home):
    live = Live(shop_home, "next")
    for day, item, count in [(0, "i161", 400), (9, "i162", 300)]:
        at = LATER + day * 86400
        live.events([{"user": f"v{n}", "item": item, "time": at} for n in range(count)])
    assert live.recommend().ids[0] == "i162"


def test_one_event_long_after_the_files_does_not_age_everyone_else(shop_home):
    live = Live(shop_home, "next")
    before = [live.recommend(user, k=2).ids for user in ("u1", "u2")]
    live.events([{"user": "new", "item": "i160"}])
    assert [live.recommend(user, k=2).ids for user in ("u1", "u2")] == before
    ages = live.model.served.data.log.histories(keys_of(["u1"])).events.ages
    assert ages[-1] < 3600 and ages[0] - ages[-1] == 13 * 86400


def test_late_events_take_their_place_in_time_and_future_ones_happen_now(shop_home):
    live = Live(shop_home, "next")
    stored = live.served_history("u1")
    live.had("u1", "i160", time=LATER + 5)
    live.had("u1", "i161", time=LATER)
    live.had("u1", "i162", time=1_700_000_000 + 86400 // 2)
    live.had("u1", "i163", time=4_000_000_000)
    expected = [stored[0], "i162", *stored[1:], "i161", "i160", "i163"]
    assert live.served_history("u1") == live.history("u1") == expected
    assert live.log.events_of("next", "u1", 0, 1)[0].time == pytest.approx(time.time(), abs=600)


def test_an_event_counts_once_whether_it_is_retried_or_also_in_the_files(shop_home):
    live = Live(shop_home, "next")
    stored = live.served_history("u1")
    in_the_files = shop.walks().query("user == 'u1'").rename(columns={"at": "time"})
    live.events(in_the_files[["user", "item", "time"]].to_dict("records"))
    for _ in range(2):
        live.had("u1", "i160")
        taken = live.events([{"user": "u1", "item": "i161", "id": 7}] * 2)
    assert (taken.accepted, taken.duplicates) == (0, 2)
    assert live.served_history("u1") == live.history("u1") == [*stored, "i160", "i161"]
    assert live.cursor.size.events == 2


def test_events_of_an_unknown_item_count_once_it_is_added(shop_home):
    live = Live(shop_home, "next")
    taken = live.events([{"user": f"v{n}", "item": "fresh", "time": LATER} for n in range(200)])
    assert (taken.accepted, taken.unknown_items) == (200, ["fresh"])
    assert "fresh" not in live.recommend(k=500).ids and live.served_history("v1") == []
    live.item("fresh")
    assert live.recommend().ids[0] == "fresh" and live.served_history("v1") == ["fresh"]


def test_types_weigh_as_in_the_job(here):
    log = shop.walks()
    log.assign(kind=np.where(log.index % 5, "view", "buy")).to_csv(here.data / "log.csv")
    event = {"column": "kind", "weights": {"view": 1, "buy": 7, "dislike": -1}}
    job = {"name": "typed", "task": "retrieval", "user": "user", "item": "item", "time": "at"}
    here.train(job | {"data": {"train": "log.csv"}, "event": event, "model": {"type": "linear"}})
    live = Live(here, "typed")
    for number, kind in enumerate(["view", "buy", "dislike", "wish"]):
        taken = live.had("new", f"i{number}", time=LATER + number, type=kind)
    assert (taken.accepted, taken.unknown_types) == (1, ["wish"])
    history = live.model.served.data.log.histories(keys_of(["new"]))
    assert live.served_history("new") == ["i0", "i1", "i2"]
    assert history.events.items.weights.tolist() == [1, 3]
    assert [entry["type"] for entry in live.profile("new").history][-2:] == ["dislike", "wish"]


@pytest.mark.parametrize("name", MODELS)
def test_a_process_that_starts_later_gives_the_same_answers(shop_home, name):
    live = Live(shop_home, name)
    random = np.random.default_rng(0)
    for step in range(30):
        items = [f"i{n}" for n in random.integers(172, size=5)]
        live.had(f"u{random.integers(235, 245)}", *items, time=LATER + int(random.integers(9999)))
        if step % 10 == 5:
            live.forget(f"u{235 + step // 5}")
            live.item(f"i{168 + step // 10}")
            live.item(f"i{step}", hidden=True)
    later = Live(shop_home, name)
    for user in [None, *(f"u{n}" for n in range(235, 245))]:
        ours, theirs = live.recommend(user), later.recommend(user)
        assert ours.ids == theirs.ids and ours.scores == pytest.approx(theirs.scores, abs=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_forgotten_user_is_a_stranger_to_every_route(shop_home, name):
    live = Live(shop_home, name)
    live.had("u1", "i160")
    live.change("user", {"id": "u1", "fields": {"city": "c3"}})
    live.forget("u1")
    for each in (live, Live(shop_home, name)):
        stranger = replace(each.recommend("nobody"), unknown=["u1"])
        assert each.recommend("u1") == stranger and stranger.fallback
        assert each.predict(user="u1", item="i5") == each.predict(user="nobody", item="i5")
        assert look_up(each.model.served, "user", [["u1", "u2"]]).found == [[False, True]]
        assert not each.recommend("u2").fallback
        with pytest.raises(NotFoundError):
            each.profile("u1")
    assert "u1" not in next(all_users(live.log, live.model, 1000))
    live.events([{"user": "u1", "item": "i6"}])
    assert live.served_history("u1") == live.history("u1") == ["i6"]
    assert list(all_users(live.log, live.model, 1000))[-1] == ["u1"]


def test_past_its_bound_the_overlay_keeps_the_newest_events(shop_home, monkeypatch):
    monkeypatch.setenv("SHARDREC_OVERLAY_EVENTS", "100")
    live = Live(shop_home, "next")
    live.item("i9", hidden=True)
    for number in range(12):
        assert live.cursor.size.full == (number > 10)
        live.had(f"v{number}", *(f"i{n}" for n in range(10)))
    for each in (live, Live(shop_home, "next")):
        assert each.cursor.size.full and 90 <= each.cursor.size.events <= 100
        assert each.recommend("v0").fallback and not each.recommend("v11").fallback
        assert "i9" not in each.recommend(k=500).ids
        assert len(each.history("v0")) == 10  # the log has them still


@given(st.lists(st.lists(st.integers(0, 5), max_size=20), max_size=12), st.integers(0, 5))
def test_the_runs_find_what_a_plain_list_would(batches, erased):
    events = LiveEvents()
    plain = []
    for batch in batches:
        users = np.array(batch, np.int64)
        serials = len(plain) + np.arange(len(users))
        keys = EventKeys(users, users, serials * 1.0, users)
        arrived = EventArrays.of(serials, keys, np.ones(len(users)), users, users[:, None])
        events = events.with_events(arrived)
        plain += batch
    half = len(plain) // 2
    events.remove(np.array([erased]), lambda some: some.serials < half)
    owners, found = events.of_users(np.arange(6))
    for user in range(6):
        expected = [n for n, each in enumerate(plain) if each == user]
        expected = [n for n in expected if user != erased or n >= half]
        assert found.serials[owners == user].tolist() == expected


def test_popularity_that_is_sorted_in_part_has_the_order_of_a_whole_sort():
    counts = np.random.default_rng(0).poisson(30, 20_000)
    order = PopularityOrder(counts)
    for count in (10, 5000, 30_000):
        expected = np.argsort(-counts, kind="stable")[:count]
        np.testing.assert_array_equal(order.best(count, np.empty(0, int), None), expected)


def test_users_are_found_by_a_part_of_their_id(shop_home, store):
    live = Live(shop_home, "next")
    for user in ("Menu23", "100%", "3"):
        live.had(user, "i1")
    live.forget("u231")

    def found(text, limit=20):
        return [user.id for user in search(live.log, live.model, text, limit)]

    assert found("U23") == ["u23", "u230", *(f"u23{n}" for n in range(2, 10)), "Menu23"]
    assert found("3", limit=2) == ["3", "u103"] and found("%") == ["100%"]
    assert search(live.log, live.model, "", 1)[0].fields == {"city": "c0"}
