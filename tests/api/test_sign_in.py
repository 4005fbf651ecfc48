"""Visitors in files, events and requests, and what a sign-in does with them."""

import shutil
import time

import pandas as pd
import pytest

from tests.support import orders, shop
from tests.support.drafts import draft_of
from tests.support.live import Live
from tests.support.site import CASES, files_that_hold
from training.ingest import run as ingest

A, B, C, D = orders.SKUS[:4]
WITH_VISITORS = orders.JOB | {"visitor": "browser"}


def histories(site, *users):
    """Return what the running server has, once a process that starts now is seen to agree."""
    site.send()
    started = Live(site.home, "shop")
    reasons = [
        site.ask("shop", "recommend", user=user, k=1000, exclude_seen=True) for user in users
    ]
    unseen = [{item["id"] for item in each["items"]} for each in reasons]
    seen = [started.served_history(user) for user in users]
    assert [set(orders.SKUS) - each for each in unseen] == list(map(set, seen))
    return seen


def with_browsers(site, *rows):
    """Each row is a browser, a customer or None, and an item. They are a minute apart."""
    added = pd.DataFrame(rows, columns=["browser", "customer", "sku"])
    added["ordered_at"] = orders.LAST_DAY - pd.to_timedelta(len(rows) - added.index, "min")
    site.write("orders.csv", pd.concat([site.read("orders.csv"), added]))


def test_a_visitor_s_history_joins_the_account_and_a_shared_device_joins_no_two(store, site):
    site.send({"visitor": "v", "item": A, "id": "1"})
    assert not site.ask("shop", "recommend", visitor="v")["fallback"]
    assert site.history("v") == [A] and histories(site, "v", "visitor:v") == [[], [A]]
    before = time.time()
    site.ask("shop", "users/first/merge", 204, visitor="v")
    assert site.send({"visitor": "v", "item": A, "id": "1"})["duplicates"] == 1
    site.send(
        {"visitor": "v", "item": B, "time": before}, {"visitor": "v", "user": "guest", "item": C}
    )
    assert histories(site, "first", "visitor:v") == [[A, B], [C]]

    site.send({"visitor": "v", "user": "second", "item": D})
    assert histories(site, "first", "second", "visitor:v") == [[A, B], [C, D], []]
    assert (site.history("first"), site.history("second")) == ([A, B], [C, D])
    assert site.ask("shop", "recommend", visitor="v")["fallback"]
    site.train(shop.but(orders.JOB, data={"events": True}, promote="always"))
    assert histories(site, "first", "second", "visitor:v") == [[A, B], [C, D], []]


def test_one_batch_is_read_in_the_order_of_its_times(site):
    people = [{}, {"user": "first"}, {}, {"user": "second"}, {}]
    events = [
        {"visitor": "v", "item": sku, "time": 1.7e9 + n} | people[n]
        for n, sku in enumerate(orders.SKUS[:5])
    ]
    site.send(*reversed(events))
    assert histories(site, "first", "second", "visitor:v") == [[A, B], [C, D], ["23000"]]
    assert site.ask("shop", "events", 422, events=[{"item": A}])["field"] == "events[0].user"
    site.ask("shop", "users/guest/merge", 422, visitor="v")
    site.call("DELETE", "models/shop/users/first/merge", status=405)
    site.call("DELETE", "models/shop/users/first%2Fmerge", status=204)


@pytest.mark.parametrize("changes", [{}, {"time": None, "basket": None}])
def test_a_history_that_a_version_stores_for_a_visitor_joins_too(site, changes):
    with_browsers(site, ("v", None, A), ("v", None, B))
    site.train(WITH_VISITORS | changes | {"promote": "always"})
    popular = site.ask("shop", "popular", k=50, window="all")["items"]
    site.ask("shop", "users/first/merge", 204, visitor="v")
    site.ask("shop", "users/second/merge", 204, visitor="v")
    first, *others = histories(site, "first", "second", "visitor:v")
    assert sorted(first) == sorted(site.history("first")) == [A, B] and others == [[], []]
    assert site.ask("shop", "popular", k=50, window="all")["items"] == popular
    site.call("DELETE", "models/shop/users/first", status=204)
    assert histories(site, "first", "second", "visitor:v") == [[], [], []]


def test_a_warm_start_moves_what_it_inherits_of_a_visitor(site, monkeypatch):
    monkeypatch.setattr(ingest, "partition_count", lambda inputs: 7)
    with_browsers(site, ("v", None, A))
    job = WITH_VISITORS | {
        "model": {"type": "two_tower", "dim": 8},
        "train": {"epochs": 1},
        "promote": "always",
    }
    site.home.train(job)
    later = site.read("later-orders.csv").assign(browser=None)
    later.loc[0, ["browser", "customer", "sku"]] = ["v", "first", B]
    site.write("later.csv", later)
    site.home.train(shop.but(job, data={"train": "later.csv"}, train={"warm_start": "live"}))
    served = Live(site.home, "shop")
    assert (served.served_history("first"), served.served_history("visitor:v")) == ([A, B], [])


def test_erasure_covers_the_account_and_its_visitors(store, site):
    rows = [
        ("filed-one", None, A),
        ("filed-one", "first", B),
        ("filed-one", None, C),
        ("live-one", None, D),
    ]
    with_browsers(site, *rows)
    site.send(
        {"visitor": "live-one", "item": A}, {"visitor": "live-one", "user": "first", "item": B}
    )
    site.send({"visitor": "live-one", "item": C})
    site.ask("shop", "popular", visitor="live-one")
    site.call("DELETE", "users/first", status=204)
    assert site.call("GET", "models/shop/online")["versions"][0]["users"] == 0
    site.train(shop.but(WITH_VISITORS, data={"events": True}, promote="always"))
    assert histories(site, "first", "visitor:live-one", "visitor:filed-one") == [[], [], []]
    for id in ("live-one", "filed-one"):
        assert (
            files_that_hold(
                id, site.home.path / "models/shop/2", *site.home.path.glob("live.sqlite*")
            )
            == []
        )


def test_erasure_finds_a_visitor_whom_only_the_files_link_to_the_account(site):
    with_browsers(site, ("filed-one", "first", A))
    site.send({"visitor": "filed-one", "item": B})
    site.train(WITH_VISITORS)
    site.call("DELETE", "models/shop/users/first", status=204)
    assert files_that_hold("filed-one", *site.home.path.glob("live.sqlite*")) == []


def test_erasing_one_person_of_a_shared_device_spares_the_other(site):
    with_browsers(site, ("v", None, A), ("w", None, B), ("x", None, C), ("17850", None, D))
    site.train(WITH_VISITORS)
    for visitor, users in (("v", ["first", "erased"]), ("w", ["erased", "second"])):
        for user in users:
            site.ask("shop", f"users/{user}/merge", 204, visitor=visitor)
    for erased in ("erased", "x", "17850"):
        site.call("DELETE", f"users/{erased}", status=204)
    site.ask("shop", "users/third/merge", 204, visitor="x")
    for _ in range(2):
        assert histories(site, "first", "second", "third", "visitor:17850") == [[A], [], [], [D]]
        site.train(WITH_VISITORS | {"promote": "always"})
    assert site.call("GET", "users/17850")["id"] == "visitor:17850"


def test_a_sign_in_outlives_the_events_that_are_dropped_for_their_age(site):
    with_browsers(site, ("v", None, A))
    site.send({"visitor": "v", "user": "first", "item": B})
    Live(site.home, "shop").log.drop_events("shop", time.time() + 1)
    site.train(WITH_VISITORS)
    assert Live(site.home, "shop").served_history("first") == [A]


def test_in_files_a_shared_device_gives_only_its_first_rows_to_an_account(site):
    with_browsers(
        site,
        ("v", None, A),
        ("v", "first", B),
        ("v", None, C),
        ("v", "second", D),
        ("17850", None, A),
    )
    site.train(WITH_VISITORS)
    assert histories(site, "first", "second", "visitor:v", "visitor:17850") == [
        [A, B],
        [D],
        [C],
        [A],
    ]
    audience = site.ask("shop", "audience", items=[A], k=1000)["users"]
    assert not any(user["id"].startswith("visitor:") for user in audience)


def test_init_drafts_the_visitor_and_every_row_is_used(empty_site):
    site = empty_site
    shutil.copy(CASES / "anonymous-then-login/tracks.csv", site.home.data)
    job = draft_of(site.home, "tracks.csv").job
    assert (job["user"], job["visitor"]) == ("user_id", "anonymous_id")
    assert site.home.train(job | {"model": {"type": "linear"}}).rows.filtered == 0
    assert (len(site.history("u7", "tracks")), len(site.history("a-005", "tracks"))) == (6, 11)


def test_a_person_keeps_their_version_across_sign_in(site):
    site.train(orders.JOB | {"promote": "never"})
    site.call("PUT", "models/shop/traffic", {"shares": {"1": 0.5, "2": 0.5}})

    def versions(**prefixes):
        people = [{key: f"{prefix}{n}" for key, prefix in prefixes.items()} for n in range(30)]
        return [site.ask("shop", "popular", **person)["version"] for person in people]

    before = versions(visitor="v")
    assert set(before) == {1, 2} and versions(user="u", visitor="v") == before
    site.ask(
        "shop", "segment", batch=[{"userId": f"u{n}", "anonymousId": f"v{n}"} for n in range(30)]
    )
    assert versions(user="u") == before
    assert sum(each["users"] for each in site.call("GET", "models/shop/online")["versions"]) == 30


def test_segment_s_payloads_are_events_and_sign_ins(site):
    listed = site.ask("shop", "popular", visitor="v")["list"]
    viewed = {"product_id": "507f", "sku": A, "price": 3, "position": "top"}
    bought = [{"product_id": B, "price": "2.5", "quantity": 2, "list": listed}, {"sku": C}]
    bought.append({"product_id": B, "sku": "large", "price": 4})
    batch = [
        {"type": "page", "anonymousId": "v", "properties": {"url": "/"}},
        {"type": "track", "anonymousId": "v", "event": "Product Viewed", "properties": viewed},
        {
            "anonymousId": "v",
            "event": "Product List Filtered",
            "properties": {"products": [{"sku": D}]},
        },
        {"type": "identify", "anonymousId": "v", "userId": "first", "traits": {"plan": "gold"}},
    ]
    reply = site.ask("shop", "segment", batch=batch, context={"library": {}})
    assert (reply["accepted"], reply["ignored"], reply["unknown_items"]) == (2, 1, [])
    order = {
        "userId": "first",
        "event": "Order Completed",
        "messageId": "m",
        "properties": {"products": bought},
    }
    assert [site.ask("shop", "segment", **order)["duplicates"] for _ in range(2)] == [0, 2]
    assert histories(site, "first") == [[A, B, C]]
    assert site.call("GET", "models/shop/online")["versions"][0]["values"][0]["total"] == 9
    late = site.ask("shop", "segment", 422, batch=[batch[0], order | {"timestamp": "soon"}])
    assert late["field"] == "batch[1].timestamp"
    assert (
        site.ask("shop", "segment", 422, events=[{"user": "first", "item": A}])["field"] == "userId"
    )
