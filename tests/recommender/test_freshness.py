"""New items, links that move, availability, fatigue and exploration."""

import time
from collections import Counter
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest

from embeddings.keys import keys_of
from recommender.errors import InputError
from recommender.inference.lists.users import UserReader
from recommender.inference.query import Boost, FrequencyCap, ItemQuery, Pin, UserQuery
from tests.support import news, shop
from tests.support.jobs import with_models_of
from tests.support.live import LATER, Live, query

BARE = {"name": "bare", "task": "retrieval", "user": "user", "item": "item", "time": "at"}
BARE |= {"data": {"train": "walks.csv"}, "model": {"dim": 8}, "train": {"epochs": 1}}
DAY = FrequencyCap(views=3, seconds=86400)


def all_lists(live, user="u1", **selection):
    asked, lists = query(k=500, viewer=user, **selection), live.model.recommender
    replies = [
        lists.similar("i4", asked),
        lists.together(["i4"], asked),
        lists.popular(None, asked),
        lists.popular("7d", asked),
    ]
    replies.append(live.recommend(user, exclude_seen=False, k=500, **selection))
    return [set(each.ids) for each in replies]


def show(live, user, item, times=1, seconds_ago=0):
    moments = time.time() - seconds_ago - np.arange(times)
    live.events(
        [{"user": user, "item": item, "type": "impression", "time": at} for at in moments.tolist()]
    )


@pytest.fixture
def live(shop_home):
    return Live(shop_home, "next")


def test_without_an_item_table_an_event_adds_its_item_and_links_it(home):
    home.train(BARE)
    live = Live(home, "bare")
    for reader in range(40):
        live.had(f"v{reader}", "i5", "story", time=LATER + 10 * reader)
    live.had("one", "returned", type="refund")
    for each in (live, Live(home, "bare")):
        assert "story" in each.recommend().ids[:2] and "returned" not in each.recommend(k=500).ids
        assert "story" in each.recommend(history=["i5"], k=5).ids
        assert each.similar("story").ids[0] == "i5"
        assert each.model.recommender.together(["story"], ItemQuery()).ids[0] == "i5"


def test_what_is_bought_together_moves_with_live_events_and_with_erasures(live):
    def together():
        return live.model.recommender.together(["i5"], ItemQuery(3)).ids

    before = together()
    live.had("robot", *["i5", "i90"] * 100)
    assert "i90" not in together()
    for buyer in range(30):
        live.had(f"v{buyer}", "i5", "i90")
    assert together()[0] == "i90"
    for user in ["robot", *(f"v{buyer}" for buyer in range(30))]:
        live.forget(user)
    assert together() == before


def test_availability_holds_in_every_list_and_changes_with_the_clock(live, monkeypatch):
    now = time.time()
    live.change(
        "item",
        {"id": "i8", "available_from": now + 600},
        {"id": "i12", "available_until": now + 600},
    )
    selections = [
        {},
        {"filter": [{"column": "price", "at_least": 1}]},
        {"candidates": ["i8", "i12"]},
    ]
    selections += [{"pin": [Pin("i8", 1), Pin("i12", 2)]}, {"explore": 1}]
    for later, listed in ((0, "i12"), (601, "i8")):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        for selection in selections:
            assert all(ids & {"i8", "i12"} == {listed} for ids in all_lists(live, **selection))
        (batch,) = live.model.recommender.for_users(["new"], ItemQuery(500)).ids_by_user
        assert {"i8", "i12"} & set(batch) == {listed}
    live.change("item", {"id": "i12", "available_until": None})
    assert "i12" in live.recommend(k=500).ids


def test_item_time_comes_from_the_table_or_a_live_field_and_must_be_readable(newsroom, tmp_path):
    live = Live(with_models_of(tmp_path, newsroom), "news")
    live.item("story", published_at="2023-11-17T00:00:00Z")
    data = live.model.served.data
    appeared = data.item_times.appeared[data.catalogue.find(keys_of([0, "story"]))]
    assert appeared.tolist() == [news.small_site().published[0], 1_700_179_200]
    with pytest.raises(InputError, match="published_at"):
        live.item("story", published_at="soon")


@pytest.mark.parametrize("name", ["next", "buys", "clicks"])
def test_an_impression_is_no_positive_and_marks_nothing_as_seen(shop_home, name):
    live = Live(shop_home, name)
    first, popular = live.recommend("u1").ids[0], live.recommend().ids
    for user in ["u1", *(f"v{n}" for n in range(50))]:
        live.had(user, first, "i163", type="impression")
    assert first in live.recommend("u1", k=50).ids
    assert live.recommend().ids == popular
    assert live.recommend("v1").fallback or name == "clicks"  # which learns from negatives


def test_a_frequency_cap_rests_an_ignored_item_in_every_list_of_that_user(live):
    show(live, "u1", "i8", 3)
    show(live, "u1", "i12", 2)
    show(live, "u1", "i16", 5, seconds_ago=86400)
    show(live, "u1", "i20", 5, seconds_ago=60)
    live.events([{"user": "u1", "item": "i20"}])
    items = {"i8", "i12", "i16", "i20"}
    for ids in all_lists(live, frequency_caps=[DAY], pin=[Pin("i8", 1)]):
        assert items - ids == {"i8"}
    assert all(
        items <= ids for ids in [*all_lists(live), *all_lists(live, "u2", frequency_caps=[DAY])]
    )
    ours, theirs = live.model.recommender.for_users(
        ["u1", "u2"], ItemQuery(500, frequency_caps=[DAY])
    ).ids_by_user
    assert "i8" not in ours and ("i8" in theirs or "i8" in live.served_history("u2"))


def test_a_cap_goes_by_the_log_s_time_only_while_an_old_log_is_sent(live):
    live.had("u1", "i8", "i8", "i8", type="impression")
    assert "i8" not in live.recommend("u1", exclude_seen=False, k=500, frequency_caps=[DAY]).ids
    show(live, "u1", "i8", 3, seconds_ago=2 * 86400)
    assert "i8" in live.recommend("u1", exclude_seen=False, k=500, frequency_caps=[DAY]).ids


def test_the_ranker_learns_that_an_ignored_article_is_less_likely_to_be_read(newsroom, tmp_path):
    live, now = Live(with_models_of(tmp_path, newsroom), "news"), news.START + 48 * news.HOUR
    drops = []
    for reader in range(20):
        before = live.recommend(reader)
        if not before.fallback:
            live.had(reader, *before.ids[:1] * 4, type="impression", time=now)
            drops.append(
                before.scores[0] - live.recommend(reader, candidates=before.ids[:1]).scores[0]
            )
    assert np.median(drops) > 0.3


def explored(reply):
    return [id for id, why in zip(reply.ids, reply.because, strict=True) if why.source == "explore"]


@pytest.mark.parametrize("name", ["next", "buys", "clicks"])
def test_explore_gives_its_share_of_places_to_the_least_known_items(shop_home, name):
    live = Live(shop_home, name)
    assert not explored(live.recommend("u1", because=True))
    picks = [explored(live.recommend(f"u{n}", explore=0.1, because=True)) for n in range(80)]
    assert {len(each) for each in picks} == {1}
    unknown = Counter(id for (id,) in picks if int(id[1:]) >= shop.ITEMS)
    assert unknown.total() > 60 and len(unknown) == 8
    assert (
        25
        < sum(
            len(explored(live.recommend(f"u{n}", k=5, explore=0.1, because=True)))
            for n in range(80)
        )
        < 55
    )


def test_explore_moves_on_from_what_is_ignored_and_prefers_what_is_chosen(live):
    for item, clicks in (("i160", 0), ("i161", 4)):
        live.events(
            [
                {"user": f"v{n}", "item": item, "type": "impression", "time": LATER}
                for n in range(20)
            ]
        )
        live.events([{"user": f"v{n}", "item": item, "time": LATER + 1} for n in range(clicks)])
    candidates = ["i160", "i161"]
    picks = Counter(
        live.recommend(f"u{n}", k=1, explore=1, candidates=candidates).ids[0] for n in range(100)
    )
    assert picks["i161"] > 80 and picks["i160"]
    assert "i160" not in explored(live.recommend("v9", k=50, explore=1, because=True))


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_explore_keeps_every_rule_and_its_pages_join_up(live, share):
    live.item("i160", hidden=True)
    lowered = query([{"column": "item", "in": ["i162"]}]).filter
    rules = {
        "filter": [{"column": "price", "at_most": 167}],
        "exclude": ["i161"],
        "max_per": {"tags": 12},
    }
    rules |= {
        "pin": [Pin("i163", 2)],
        "boost": [Boost(lowered, 0)],
        "diversity": 0.2,
        "explore": share,
    }
    whole = live.recommend("u1", k=30, because=True, fields=["tags"], **rules)
    assert len(set(whole.ids)) == 30 and whole.ids[1] == "i163"
    assert abs(len(explored(whole)) - 29 * share) < 1
    assert not {"i160", "i161", "i162", "i166", "i167", *live.served_history("u1")} & set(whole.ids)
    assert (
        max(Counter(tag for each in whole.fields for tag in each["tags"].split("|")).values()) <= 12
    )
    pages = [
        live.recommend("u1", k=k, offset=offset, **rules).ids
        for offset, k in ((0, 7), (7, 3), (10, 20))
    ]
    assert [id for page in pages for id in page] == whole.ids


def test_context_is_remembered_and_a_cold_start_user_gets_what_is_popular_in_theirs(here):
    log = shop.walks()
    log.assign(region=[f"r{shop.group(user)}" for user in log.user]).to_csv(here.data / "walks.csv")
    here.train(BARE | {"features": {"region": {"type": "id", "of": "context"}}})
    live = Live(here, "bare")
    for group in range(shop.GROUPS):
        listed = live.recommend("stranger", context={"region": f"r{group}"}).ids
        assert set(map(shop.group, listed)) == {group}

    def region_of(user, **context):
        asked = UserQuery(user, context=context)
        users = UserReader(live.model.predictor, None).read([user], asked, np.empty(0, np.int64))
        return users.batch.context.bags["region"].ids.tolist()

    assert region_of("u1") == keys_of(["r1"]).tolist()
    live.had("u1", "i5", context={"Region": "r2"})
    live.had("u1", "i9", time=LATER + 5)
    assert region_of("u1") == keys_of(["r2"]).tolist() != region_of("u1", region="r3")
    live.events(
        [
            {"user": f"v{n}", "item": "i7", "time": LATER, "context": {"region": "moon"}}
            for n in range(9)
        ]
    )
    assert live.recommend("stranger", context={"region": "moon"}).ids[0] == "i7"


def test_a_repeat_purchase_is_listed_when_it_is_due(here):
    random = np.random.default_rng(0)
    rows = []
    for user in range(150):
        for item in random.choice(30, 4, replace=False).tolist():
            interval = 6 + item % 3 * 4
            rows += [
                (user, item, 1_700_000_000 + 86400 * day)
                for day in range(random.integers(interval), 100, interval)
            ]
    pd.DataFrame(rows, columns=["user", "item", "at"]).to_csv(here.data / "walks.csv")
    replay = here.train(BARE | {"repeats": True}).replay["valid"].metrics
    assert replay["served"]["ndcg@10"] > replay["own_items"]["ndcg@10"] + 0.1


def test_on_a_site_where_lists_decide_what_is_read_it_beats_the_simple_rules(newsroom, tmp_path):
    live, site = Live(with_models_of(tmp_path, newsroom), "news"), news.small_site()

    def call(method, route, **body):
        if route == "recommend":
            return {"items": [{"id": id} for id in live.recommend(**body).ids]}
        return (
            live.events(body["events"])
            if route == "events"
            else live.change("item", *body["items"])
        )

    rules = (news.most_read, news.newest_first, news.newest_in_sections)
    best = max(sum(deepcopy(site).run(rule, 16)) for rule in rules)
    since, policy = site.now, news.Served(call, explore=0.1)
    assert sum(site.run(policy, 16, server=policy)) > best
    assert site.shown_in_first_hour(since) >= 0.9
