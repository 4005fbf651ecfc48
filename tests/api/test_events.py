"""What an event counts for: its type, its sender, and a second delivery."""

import shutil

import pytest

from tests.support import orders, shop
from tests.support.site import CASES

JOB = orders.JOB
WITH_EVENTS = shop.but(JOB, data={"events": True}, promote="always")
SOON = "2011-12-09T00:10:00Z"


def shares(site, **body):
    return {
        item["id"]: item["score"] for item in site.ask("shop", "popular", k=1000, **body)["items"]
    }


def test_without_event_a_type_weighs_by_its_name_live_and_in_the_next_job(site):
    types = ["refund", "impression", "product_view", "purchase"]
    items = [f"new-{kind}" for kind in types]
    for item in items:
        site.change(item, stock=1)
    sent = zip(items, types, strict=True)
    site.send(
        *(
            {"user": n, "item": item, "type": kind, "time": SOON}
            for item, kind in sent
            for n in range(40)
        )
    )
    for _ in range(2):
        for window in (None, "7d"):
            refunded, shown, viewed, bought = map(shares(site, window=window).get, items)
            assert refunded == shown == 0 < 5 * viewed < bought
        assert items[1] in site.listed("recommend", user=1, exclude_seen=True)
        site.train(WITH_EVENTS)


@pytest.mark.parametrize("has_event", [False, True])
def test_a_returned_item_rests_until_it_is_chosen_again(site, has_event):
    job = WITH_EVENTS
    if has_event:
        site.write("orders.csv", site.read("orders.csv").assign(kind="purchase"))
        job = job | {
            "event": {"column": "kind", "weights": {"purchase": 10, "view": 1, "return": 0}}
        }
        site.train(job)
    first = site.listed("recommend", user="17850")[0]

    def send(kind):
        site.send({"user": "17850", "item": first, "type": kind})
        return first in site.listed("recommend", user="17850")

    assert not send("return") and not send("view")
    assert first in site.listed("recommend", user="17851")
    site.train(job)
    assert first not in site.listed("recommend", user="17850")
    assert send("purchase")


@pytest.mark.parametrize("model", ["linear", pytest.param("auto", marks=pytest.mark.slow)])
def test_one_visitor_makes_no_trend_in_a_file(empty_site, model):
    site = empty_site
    shutil.copytree(CASES / "one-bot", site.home.data, dirs_exist_ok=True)
    roles = {"user": "user_id", "item": "item_id", "time": "timestamp", "basket": None}
    site.train(JOB | roles | {"data": {"train": "events.csv"}, "model": {"type": model}})
    for window in (None, "7d", "all"):
        assert "p39" not in site.listed(k=3, window=window)
    assert "p39" not in site.listed("recommend", k=3, user="zz")


def test_one_visitor_makes_no_trend_live(site):
    last = site.listed()[-1]
    top = site.listed(k=5)
    for batch in range(3):
        times = (1_323_388_800 + 1000 * batch + n for n in range(1000))
        site.send(*({"user": "bot", "item": last, "time": time} for time in times))
    assert site.listed(k=5) == top and last not in site.listed(k=10, window="7d")


def test_buying_again_does_not_lower_a_heavier_vote(site):
    rows = site.read("orders.csv")
    site.write("orders.csv", rows.assign(quantity=rows.quantity.where(rows.sku != "22423", "24")))
    site.train(JOB | {"weight": "quantity", "promote": "always"})
    before = [shares(site, window=window)["22423"] for window in (None, "all")]
    buyers = rows[rows.sku == "22423"].customer.unique()
    site.send(*({"user": user, "item": "22423", "time": SOON} for user in buyers))
    assert shares(site)["22423"] > before[0]
    assert shares(site, window="all")["22423"] == pytest.approx(before[1])


def test_an_id_that_is_used_again_for_another_event_loses_nothing(store, site):
    event = {"user": "x1", "item": "22423", "id": "E1"}
    events = [event, event | {"user": "x2"}, event | {"item": "22697"}, event | {"type": "refund"}]
    first, again = site.send(*events), site.send(*events)
    assert (first["accepted"], again["accepted"], again["duplicates"]) == (4, 0, 4)
    assert len(site.call("GET", "models/shop/users/x2")["history"]) == 1
