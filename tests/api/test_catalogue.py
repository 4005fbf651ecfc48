"""What may be listed, and with which values: between files, live writes and versions."""

import shutil
import time

import pandas as pd
import pytest

from tests.support import orders, shop
from tests.support.site import CASES, IN_STOCK

JOB = orders.JOB


def stock(site, id="22423", version=""):
    return site.call("GET", f"models/shop/items/{id}{version}")["fields"]["stock"]


def with_stock(site, count, id="22423"):
    products = site.read("products.csv")
    return products.assign(stock=products.stock.where(products.sku != id, str(count)))


def test_a_trial_changes_nothing_that_is_served_and_a_rollback_undoes_a_promotion(site):
    changes = [{"id": sku, "fields": {"stock": 3}} for sku in orders.SKUS]
    site.call("PATCH", "models/shop/items", {"items": changes})
    site.write("products.csv", site.read("products.csv").assign(stock=""))
    assert site.train(JOB | {"promote": "never"})["held"] == []
    assert len(site.listed(filter=IN_STOCK)) == len(orders.SKUS)

    site.call("PUT", "models/shop/live", {"version": 2})
    assert site.listed(filter=IN_STOCK) == []
    site.call("POST", "models/shop/rollback")
    assert len(site.listed(filter=IN_STOCK)) == len(orders.SKUS)


def test_between_a_file_and_a_live_write_the_newer_wins(store, site):
    site.write("products.csv", with_stock(site, 2))
    site.change("22423", stock=0)
    site.train(JOB)
    assert stock(site) == "0" and "22423" not in site.listed(filter=IN_STOCK)

    site.write("products.csv", site.read("products.csv"))  # the same value, exported later
    site.train(JOB)
    assert (stock(site), stock(site, version="?version=2")) == ("2", "0")
    site.change("22423", stock=7)
    assert stock(site) == "7"


def test_a_row_may_give_its_own_age(site):
    for id in ("22423", "22697"):
        site.change(id, stock=0)
    products = site.read("products.csv").assign(changed="2020-01-01T00:00:00Z")
    products.loc[products.sku == "22697", "changed"] = pd.Timestamp(
        time.time() + 0.01, unit="s", tz="UTC"
    ).isoformat()
    site.write("products.csv", products)
    site.train(shop.but(JOB, data={"joins": [JOB["data"]["joins"][0] | {"updated": "changed"}]}))
    assert (stock(site), stock(site, "22697")) == ("0", "5")


def test_what_the_item_table_lacks_is_in_no_list(site):
    site.change("22423", stock=9)
    site.write("products.csv", site.read("products.csv")[1:])
    site.train(JOB)
    pin = [{"id": "22423", "position": 1}]
    for verb, body in {
        "popular": {"pin": pin},
        "recommend": {"user": "17850", "candidates": ["22423"]},
        "similar": {"item": "22697"},
        "together": {"items": ["22697"]},
    }.items():
        assert "22423" not in site.listed(verb, **body)
    assert site.call("GET", "models/shop/items/22423")["unlisted"]

    assert site.change("22697", stock=1)["new_items"] == []
    assert [site.change(id, stock=1)["new_items"] for id in ("22423", "2242")] == [
        ["22423"],
        ["2242"],
    ]
    assert {"22423", "2242"} <= set(site.listed())

    site.write("products.csv", site.read("products.csv"))
    site.train(JOB)
    assert not {"22423", "2242"} & set(site.listed())
    site.train(JOB | {"catalogue": "all"})
    assert "22423" in site.listed()


@pytest.mark.slow
def test_a_warm_start_does_not_keep_a_removed_product(empty_site):
    site = empty_site
    shutil.copytree(CASES / "warm-keeps-removed", site.home.data, dirs_exist_ok=True)
    job = JOB | {"basket": None, "model": {"dim": 8}, "train": {"warm_start": "auto", "epochs": 1}}
    site.train(job)
    site.write("products.csv", site.read("products.csv").query("sku != 'p30'"))
    assert site.train(job)["parent"] == 1
    assert len(site.listed(filter=IN_STOCK)) == 39 and "p30" not in site.listed()


def test_init_lists_all_items_where_the_table_is_incomplete_and_not_where_it_has_delisted(site):
    def drafted():
        return site.call("POST", "drafts", {"path": ["orders.csv", "products.csv"]})["job"]

    rows, products = site.read("orders.csv"), site.read("products.csv")
    site.write("products.csv", products[20:])
    assert drafted()["catalogue"] == "all"
    is_old = rows.index < len(rows) // 2
    site.write("orders.csv", rows[is_old | rows.sku.isin(products.sku[20:])])
    assert "catalogue" not in drafted() and drafted()["data"]["joins"]


@pytest.fixture
def typed(empty_site):
    """Its products have truth values, lists and dates. `in_stock` is an id feature."""
    shutil.copytree(CASES / "boolean-filter", empty_site.home.data, dirs_exist_ok=True)
    job = JOB | {"basket": None, "features": {"in_stock": "id"}, "model": {"type": "two_tower"}}
    empty_site.home.train(job | {"train": {"epochs": 1, "refit": False}})
    return empty_site


def test_truth_values_and_dates_are_read_as_their_column_has_them(typed):
    def passing(column, **test):
        return sorted(int(id[1:]) for id in typed.listed(filter={"column": column, **test}))

    even = list(range(0, 40, 2))
    assert passing("in_stock", not_in=[False]) == passing("in_stock", **{"in": [True]}) == even
    typed.change("p0", in_stock=False)
    assert passing("in_stock", not_in=["FALSE"]) == even[1:]
    assert passing("available_from", at_most="2026-10-20") == list(range(7))
    assert passing("sale_ends", at_most="2026-10-04") == [0, 1]


def test_a_later_live_value_decides_the_form_of_its_column(site):
    ends_late = {"column": "ends", "at_least": "2026-11-01"}
    site.change("22423", ends="05/12/2026")
    assert site.listed(filter=ends_late) == []
    site.change("22697", ends="31/12/2026")
    assert set(site.listed(filter=ends_late)) == {"22423", "22697"}


def test_a_list_is_tested_by_its_members(site):
    products = site.read("products.csv")
    genres = [f"comedy|g{n}" if n % 3 else f"g{n}" for n in range(len(products))]
    site.write("products.csv", products.assign(genres=genres, markets=["GB|DE", "FR"] * 60))
    site.train(JOB)
    site.change("22697", markets=["DE", "AT"], sizes=[38, 42])
    germany = {"column": "markets", "in": ["DE"]}
    german = {*products.sku[::2], "22697"}
    assert set(site.listed(filter=germany)) == german
    assert not german & set(site.listed(filter={"column": "markets", "not_in": ["DE"]}))
    assert len(site.listed(filter={"column": "markets", "in": ["GB|DE"]})) == 60
    assert set(site.listed(k=10, boost=[{"filter": germany, "factor": 1000}])) <= german
    assert site.listed(filter={"column": "sizes", "at_least": 40}) == ["22697"]

    capped = site.ask("shop", "popular", max_per={"genres": 2}, fields=["genres"])["items"]
    assert sum("comedy" in item["fields"]["genres"] for item in capped) == 2 and len(capped) == 10

    reply = site.ask("shop", "popular", filter={"column": "Markets", "in": ["DE", "Germany"]})
    assert reply["unmatched"] == {"markets": ["Germany"]}
    site.change("22423", markets="Germany")
    assert not site.ask("shop", "popular", filter={"column": "markets", "in": ["Germany"]})[
        "unmatched"
    ]
