"""Stored requests, pages of several lists, cursors and conditions."""

import json
import shutil
import time
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from service.transfer.homes import backup, restore
from tests.support import orders
from tests.support.jobs import Home
from tests.support.processes import command, wait_for
from tests.support.site import CASES, IN_STOCK, site_of

SOLD_OUT = set(orders.SKUS[9::10])
TEA = {"column": "category", "in": ["tea"]}
VERBS = {
    "recommend": {"user": "17850"},
    "similar": {"item": "22423"},
    "together": {"items": ["22423"]},
    "popular": {},
    "search": {"query": "piece1"},
}


def test_default_applies_to_every_list_and_to_batch_output(store, site):
    assert all(SOLD_OUT & set(site.listed(verb, **body)) for verb, body in VERBS.items())
    site.store("default", filter=IN_STOCK, fields=["stock"], exclude_seen=False)
    for verb, body in VERBS.items():
        listed = site.ask("shop", verb, k=1000, **body)["items"]
        assert listed and {item["fields"]["stock"] for item in listed} == {"5"}
    site.store("tea", filter=TEA, k=3)
    site.send({"visitor": "v", "item": "22423"})
    (site.home.data / "request.json").write_text(json.dumps({"scenario": "tea"}))
    command(
        site.home,
        "recommend",
        "shop",
        "--all-users",
        "--request=request.json",
        "--output=lists.csv",
    )
    lists = site.read("lists.csv")
    assert set(lists.stock) == {"5"} and set(lists.item.map(orders.category)) == {"tea"}
    assert set(lists.groupby("user").size()) == {3} and set(lists.user) <= set(orders.CUSTOMERS)


def test_a_caller_narrows_a_scenario_and_cannot_loosen_it(site):
    site.store("default", filter=IN_STOCK)
    stored = {"filter": TEA, "exclude": ["22697"], "max_per": {"price": 1}, "exclude_seen": True}
    assert site.store("tea", **stored) == site.call("GET", "models/shop/scenarios/tea") == stored
    own = site.listed("recommend", user="17850", scenario="tea")
    loosening = {"filter": [], "exclude": [], "max_per": {"price": 99}, "exclude_seen": False}
    assert own and site.listed("recommend", user="17850", scenario="tea", **loosening) == own
    pinned = [{"id": id, "position": n} for n, id in enumerate(["22697", "23000", "23005"], 1)]
    assert site.listed("recommend", user="17850", scenario="tea", pin=pinned) == own
    cheap = site.ask(
        "shop",
        "popular",
        scenario="tea",
        filter={"column": "price", "at_most": 4},
        fields=["price"],
    )
    assert cheap["items"] and all(int(item["fields"]["price"]) <= 4 for item in cheap["items"])

    site.store("few", candidates=["22423", "22697"], frequency_cap={"views": 1, "per": "1h"})
    site.send({"user": "17850", "item": "22697", "type": "impression"})
    more = {"candidates": ["22423", "22697", "22698"], "frequency_cap": {"views": 9, "per": "1s"}}
    assert site.listed(user="17850", scenario="few", **more) == ["22423"]


@pytest.mark.parametrize(
    ("name", "body", "field"),
    [
        ("a", {"filter": {"column": "stok", "at_least": 1}}, "filter[0].column"),
        (
            "a",
            {"filter": {"any": [TEA, {"column": "x", "missing": True}]}},
            "filter[0].any[1].column",
        ),
        ("a", {"maximize": "title"}, "maximize"),
        ("a", {"window": "soon"}, "window"),
        ("a", {"rerank": "nothing"}, "rerank"),
        ("a", {"verb": "similar", "window": "1d"}, "window"),
        ("a", {"user": "17850"}, "user"),
        ("default", {"verb": "popular"}, "verb"),
        ("a b", {}, "scenario"),
    ],
)
def test_a_scenario_that_would_fail_is_not_stored(site, name, body, field):
    assert site.store(name, status=422, **body)["field"] == field
    assert site.call("GET", "models/shop/scenarios") == {"scenarios": {}}


def test_a_scenario_has_its_verb_and_can_be_removed(site):
    site.store("teapots", verb="search", query="tea", k=2)
    assert len(site.ask("shop", "search", scenario="teapots")["items"]) == 2
    assert "is for `search`" in site.ask("shop", "popular", 422, scenario="teapots")["detail"]
    assert "'teapots'" in site.ask("shop", "search", 404, scenario="teapot")["detail"]
    assert site.ask("shop", "similar", 422)["field"] == "item"
    site.call("DELETE", "models/shop/scenarios/teapots", status=204)
    site.call("DELETE", "models/shop/scenarios/teapots", status=404)
    site.call("PUT", "models/nothing/scenarios/a", {}, 404)
    site.store("large", status=413, exclude=list(range(50_000)))


def test_a_replica_follows_scenarios_and_keys(store, site):
    with site_of(site.home, role="inference") as replica:
        assert SOLD_OUT & set(replica.listed())
        site.store("default", filter=IN_STOCK)
        wait_for(lambda: not SOLD_OUT & set(replica.listed()))
        site.store("tea", filter=TEA)
        key = site.key("lists")
        assert replica.using(key["key"]).listed(scenario="tea"), "neither needs a pause"
        replica.store("tea", status=405)
        site.call("DELETE", f"keys/{key['id']}", status=204)
        route = "/v1/models/shop/popular"
        wait_for(lambda: replica.using(key["key"]).http.post(route, json={}).status_code == 401)


def test_a_backup_has_scenarios_keys_tokens_and_sign_ins(store, site, tmp_path, monkeypatch):
    site.store("tea", filter=TEA, k=3)
    key = site.key("lists")["key"]
    token = site.using(key).call("POST", "tokens", {"model": "shop", "user": "first"})["token"]
    site.send({"visitor": "v", "user": "first", "item": "22423"})
    backup(site.home.state, tmp_path / "backup", None)
    monkeypatch.delenv("SHARDREC_DATABASE_URL", raising=False)
    home = Home(tmp_path / "restored", site.home.data)
    restore(tmp_path / "backup", home.state, None)
    with site_of(home) as restored:
        assert len(restored.using(token).ask("shop", "recommend", scenario="tea")["items"]) == 3
        restored.send({"visitor": "v", "item": "22697"})
        restored.call("DELETE", "users/first", status=204)
        restored.call("GET", "users/v", status=404)


def test_a_page_has_no_item_twice_and_its_lists_are_counted_by_scenario(store, site):
    site.store("home", k=8)
    site.store("best", verb="popular", k=8)
    widgets = [{"scenario": "home"}, {"scenario": "best"}, {"verb": "similar", "item": "22423"}, {}]
    lists = site.ask("shop", "page", user="17850", widgets=widgets)["widgets"]
    ids = [item["id"] for each in lists for item in each["items"]]
    assert len(ids) == len(set(ids)) == 36
    site.send(
        {
            "user": "17850",
            "item": ids[9],
            "type": "purchase",
            "list": lists[1]["list"],
            "value": 7.5,
        }
    )
    online = site.call("GET", "models/shop/online")
    assert online["versions"][0]["lists"] == 4
    best, home = (each["versions"][0] for each in online["scenarios"])
    assert (best["lists"], best["events"][0]["rate"], best["values"][0]["per_user"]) == (1, 1, 7.5)
    assert (home["lists"], home["events"], home["values"]) == (1, [], [])

    bad = [{}, {"fields": ["colour"]}]
    assert site.ask("shop", "page", 422, widgets=bad)["field"] == "widgets[1].fields[0]"
    assert site.ask("shop", "page", 422, widgets=[{"item": "1"}])["field"] == "widgets[0].item"
    assert site.ask("shop", "page", 422, widgets=[{}] * 21)["field"] == "widgets"


def test_events_on_the_first_page_make_a_cursor_skip_nothing(empty_site):
    site, case = empty_site, CASES / "paging-after-events"
    shutil.copytree(case, site.home.data, dirs_exist_ok=True)
    job = yaml.safe_load((case / "job.yaml").read_text())
    site.home.train(job | {"model": {"type": "linear"}, "features": {}})
    asked = {"user": "u3", "k": 5, "exclude_seen": True}
    first = site.ask("shop", "recommend", **asked)
    shown = [item["id"] for item in first["items"]]
    site.send(*({"user": "u3", "item": id} for id in shown[:2]))
    second = site.listed("recommend", **asked, cursor=first["next"])
    assert second == site.listed("recommend", **asked, exclude=shown)
    assert second != site.listed("recommend", **asked, offset=5)

    assert site.ask("shop", "recommend", k=1000)["next"] is None
    for more, field in (({"cursor": first["next"][:-3]}, "cursor"), ({"offset": 5}, "offset")):
        assert (
            site.ask("shop", "recommend", 422, **{"cursor": first["next"]} | more)["field"] == field
        )


def test_conditions_take_any_missing_and_relative_times(site):
    now = datetime.now(UTC)
    for id, hours in (("22423", -100), ("22697", -1), ("22698", 30)):
        site.change(id, added=(now + timedelta(hours=hours)).isoformat())
    site.change("22699", added=[])

    def passing(*conditions):
        return set(site.listed(filter=list(conditions), candidates=[*orders.SKUS[:5]]))

    blank = {"column": "added", "missing": True}
    assert passing(blank) == {"22699", "23000"}
    assert passing(blank | {"missing": False}) == {"22423", "22697", "22698"}
    assert passing({"column": "added", "at_least": "now-48h", "at_most": "now"}) == {"22697"}
    assert passing({"any": [blank, {"column": "added", "at_least": "now+1d"}]}, TEA) == {
        "22698",
        "22699",
    }
    site.change("23000", added=time.time() + 1.5)
    wait_for(lambda: "23000" in passing({"column": "added", "at_most": "now"}))

    for bad in (
        blank | {"at_least": 1},
        {"any": []},
        {"any": [{"any": [TEA]}]},
        [{"any": [TEA] * 60}] * 2,
        {"column": "added", "at_most": "now-2y"},
    ):
        assert site.ask("shop", "popular", 422, filter=bad)["field"].startswith("filter")


def test_a_job_s_filter_takes_them_too(site):
    rows = site.read("orders.csv")
    rows["note"] = [None, "gift", "test"] * (len(rows) // 3) + [None] * (len(rows) % 3)
    site.write("noted.csv", rows)
    either = {"any": [{"column": "note", "missing": True}, {"column": "note", "in": ["gift"]}]}
    data = {"train": "noted.csv", "filter": [either, {"column": "ordered_at", "at_most": "now"}]}
    assert site.home.train(orders.JOB | {"data": data}).rows.filtered == len(rows) // 3


def test_a_version_without_a_column_that_a_scenario_reads_gets_no_traffic(site):
    products = site.read("products.csv")
    site.write("products.csv", products.assign(offer=products.sku.where(products.index < 3)))
    site.train(orders.JOB)
    site.change("22423", badge="new")
    either = {"any": [{"column": "Offer", "missing": False}]}
    site.store("home", boost=[{"filter": either, "factor": 2}], fields=["badge"], exclude=[2**70])
    site.write("products.csv", products)
    reason = "It has no column 'offer', which the scenario 'home' reads."
    assert site.train(orders.JOB | {"promote": "always"})["held"] == [reason]

    refusals = [
        site.call("PUT", "models/shop/live", {"version": 3}, 409)["detail"],
        site.call("PUT", "models/shop/traffic", {"shares": {2: 0.5, 3: 0.5}}, 409)["detail"],
        site.call("POST", "models/shop/rollback", status=409)["detail"],
        command(site.home, "models", "promote", "shop", 3, status=2).stderr,
        command(site.home, "models", "rollback", "shop", status=2).stderr,
    ]
    assert all(reason in each for each in refusals), refusals
    assert site.ask("shop", "popular", scenario="home")["version"] == 2

    site.change("22423", offer="yes")
    site.call("PUT", "models/shop/live", {"version": 3})
    assert site.ask("shop", "popular", scenario="home")["version"] == 3
