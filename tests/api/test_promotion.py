"""A broken export or a worse model does not go live, and a sound one does."""

import numpy as np
import pandas as pd
import pytest

from tests.support import orders, shop
from tests.support.processes import command

JOB = orders.JOB
CLICKS = {
    "name": "clicks",
    "task": "binary",
    "label": "click",
    "user": "user",
    "item": "item",
    "data": {"train": "log.csv"},
    "train": {"epochs": 3},
}
# A model of `linear` takes no `train` settings, so a warm start needs a network.
WARM = JOB | {
    "model": {"type": "two_tower", "dim": 8},
    "train": {"epochs": 1, "warm_start": "auto"},
}


def with_later_orders(site):
    return pd.concat([site.read("orders.csv"), site.read("later-orders.csv")])


def assert_held(site, result, words):
    assert not result["promoted"] and words in " ".join(result["held"]), result["held"]
    assert site.call("GET", f"models/{result['name']}")["live"] < result["version"]


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("orders.csv", lambda rows: rows[: len(rows) // 50], "rows with a user and an item"),
        ("orders.csv", lambda rows: rows[: len(rows) * 9 // 10], "ends earlier"),
        ("orders.csv", lambda rows: rows[rows.customer < "17930"], "users"),
        ("products.csv", lambda rows: rows[:6], "find their 'sku'"),
        ("products.csv", lambda rows: rows.assign(stock=""), "a value for 'stock'"),
        ("products.csv", lambda rows: rows.assign(stock="#N/A"), "a value for 'stock'"),
        ("products.csv", lambda rows: rows.assign(stock=0), "a value for 'stock'"),
        ("products.csv", lambda rows: rows.drop(columns="stock"), "a value for 'stock'"),
    ],
    ids=[
        "first 2%",
        "stale",
        "half the users",
        "5% of products",
        "blank stock",
        "#N/A",
        "all 0",
        "no stock",
    ],
)
def test_a_broken_export_is_held(site, file, damage, words):
    site.write(file, damage(site.read(file)))
    assert_held(site, site.train(JOB), words)


def test_an_old_copy_of_the_item_table_is_held(site):
    site.write("products.csv", site.read("products.csv"), age=30 * 86400)
    assert_held(site, site.train(JOB), "30 days older")


def test_one_order_with_a_wrong_date_does_not_hold_the_repaired_export(site):
    rows = site.read("orders.csv")
    misdated = rows[:12].assign(
        order_no="x", customer="17850", sku=orders.SKUS[:12], ordered_at="2012-12-01"
    )
    for export in (pd.concat([rows, misdated]), rows):
        site.write("orders.csv", export)
        assert site.train(JOB)["promoted"]


@pytest.mark.slow
def test_a_version_with_a_leak_does_not_hold_its_repair(empty_site):
    empty_site.write("log.csv", shop.log(3000).assign(paid=lambda rows: rows.click * 9.5))
    empty_site.train(shop.but(CLICKS, features={"paid": "number"}, data={"allow": "leak"}))
    assert empty_site.train(CLICKS)["promoted"]


@pytest.mark.slow
def test_a_quiet_day_without_a_rare_label_stops_no_warm_start(empty_site):
    job = shop.but(CLICKS, train={"warm_start": "auto"})
    empty_site.write("log.csv", shop.log(3000).assign(click=lambda rows: rows.index % 100 == 0))
    empty_site.train(job)
    empty_site.write("log.csv", shop.log(300, seed=1).assign(click=False))
    assert empty_site.train(job)["parent"] == 1
    empty_site.write("log.csv", shop.log(3000, seed=1).assign(click=False))
    assert "constant_label" in empty_site.run(job)["error"]


def test_a_hold_shows_everywhere_and_the_repaired_export_goes_live(site):
    whole = with_later_orders(site)
    site.write("orders.csv", whole[:150])
    printed = command(site.home, "train", site.home.job_file(JOB)).stdout
    assert printed.startswith("shop, version 2, held") and "models promote shop 2" in printed
    assert 'shardrec_model_held{model="shop"} 1' in site.http.get("/metrics").text
    assert site.train(JOB | {"promote": "always"})["held"] == []

    site.write("orders.csv", whole)
    result = site.train(JOB | {"promote": "if_better"})
    assert result["promoted"] and result["held"] == []
    assert 'shardrec_model_held{model="shop"} 0' in site.http.get("/metrics").text


def test_a_sound_retraining_is_compared_on_rows_that_neither_has_learnt(site):
    same = site.train(JOB)
    assert same["promoted"] and same["against_live"]["gain"] == 0
    site.write("orders.csv", with_later_orders(site))
    assert site.train(JOB)["promoted"]


@pytest.mark.slow
def test_a_warm_start_may_have_new_rows_only_but_not_old_rows_only(empty_site):
    site = empty_site
    orders.write(site.home.data)
    site.train(WARM)
    whole = site.read("orders.csv")
    site.write("orders.csv", whole[: len(whole) // 50])
    assert_held(site, site.train(WARM), "rows in its files")
    day = site.read("later-orders.csv")[:130]
    large_order = day[:120].assign(customer="17850", sku=orders.SKUS)
    site.write("orders.csv", pd.concat([day, large_order]))
    result = site.train(WARM)
    assert result["promoted"] and result["checks"]["placeholders"] == []

    site.write("products.csv", site.read("products.csv").assign(sku=lambda rows: "p" + rows.sku))
    assert "min_match: 0" in site.run(WARM)["error"]


@pytest.mark.slow
def test_a_worse_model_on_the_same_data_is_held_with_one_verdict(site):
    result = site.train(JOB | {"model": {"type": "two_tower"}, "train": {"epochs": 1, "lr": 0}})
    assert_held(site, result, "on the same validation rows")
    assert_held(site, result, "loses to the simple rule")
    assert (
        result["against_live"]["verdict"]
        == result["against_baseline"]["valid"]["verdict"]
        == "worse"
    )


def test_if_better_needs_evidence_for_another_job(site):
    job = shop.but(JOB, data={"split": {"valid": 0.0002}}, promote="if_better")
    assert_held(site, site.train(job), "Too few validation rows")


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"time": "at"}], ids=["random", "by time"])
def test_a_ranking_model_is_compared_too(empty_site, more):
    site = empty_site
    job = CLICKS | more | {"train": {"epochs": 6, "batch_size": 128}}
    log = shop.log(13_000)
    site.write("log.csv", log[:12_500])
    site.train(job)
    site.write("log.csv", log)
    untrained = site.train(job | {"train": {"epochs": 1, "lr": 0, "dense_lr": 0}})
    assert_held(site, untrained, "on the same validation rows")
    assert site.train(job)["promoted"]


@pytest.mark.parametrize(
    ("finding", "changes", "features", "words"),
    [
        ("leak", {"paid": lambda rows: rows.click * 9.5}, {"paid": "number"}, "'paid' alone"),
        ("constant_label", {"click": 0}, {}, "every training label is 0"),
        ("unique_items", {"item": np.arange(3000)}, {}, "unique in nearly every row"),
        (
            "rounded_ids",
            {
                "user": lambda rows: rows.user.where(
                    rows.index % 9 > 0, [f"4.{n:05}E+12" for n in rows.index]
                )
            },
            {},
            "spreadsheet",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_sure_sign_of_a_broken_export_stops_the_job(
    empty_site, finding, changes, features, words
):
    empty_site.write("log.csv", shop.log(3000).assign(**changes))
    job = CLICKS | {"features": features}
    ended = empty_site.run(job)
    assert ended["bad_input"] and words in ended["error"]
    assert f"`data.allow: [{finding}]`" in ended["error"]
    assert empty_site.home.prepared(shop.but(job, data={"allow": [finding]})).rows.train > 2000


@pytest.mark.parametrize("placeholder", ["Guest", "0", "walk-in"])
def test_a_placeholder_is_no_user(site, placeholder):
    rows = site.read("orders.csv")
    guests = pd.concat([rows, rows[::2]]).assign(customer=placeholder)
    guests["ordered_at"] = pd.to_datetime(guests.ordered_at) + pd.to_timedelta(
        np.arange(len(guests)), "ms"
    )
    site.write("orders.csv", pd.concat([rows, guests.astype(str)]))
    result = site.train(JOB)
    assert result["checks"]["placeholders"] == [placeholder] and result["promoted"]
    site.send({"user": placeholder, "item": "22423"})
    assert site.ask("shop", "recommend", user=placeholder)["fallback"]
