"""What each scope, each limit of a key, and a token can and cannot do."""

import json
import re
import time

import pytest

from service.api import tokens
from tests.support import orders
from tests.support.jobs import copy_of
from tests.support.site import IN_STOCK, files_that_hold, site_of

SHOP = "https://shop.example"
LISTS = {
    f"post /{verb}" for verb in ("recommend", "similar", "together", "popular", "search", "page")
}
PREDICT = {"post /predict", "post /explain", "post /lookup"}
EVENTS = {"post /events", "post /segment", "post /users/{id}/merge"}
TOKENS = {"post /v1/tokens"}
JOBS = {
    *("get /v1/jobs", "post /v1/jobs", "get /v1/jobs/{id}", "get /v1/jobs/{id}/logs"),
    *("get /v1/jobs/{id}/job-file", "post /v1/jobs/{id}/cancel", "post /v1/jobs/{id}/resume"),
    *("get /v1/data", "put /v1/data/{path}", "post /v1/drafts", "post /v1/samples"),
    *("post /v1/job-files", "get /v1/models", "get /v1/model-summaries", "get ", "put /live"),
    *("post /export", "post /evaluate", "post /rollback", "get /online"),
    *(
        f"{method} /{route}"
        for method in ("get", "put", "delete")
        for route in ("schedule", "traffic")
    ),
    *("get /versions/{n}", "delete /versions/{n}", "get /versions/{n}/job-file"),
    "get /drift",
}


@pytest.fixture
def site(tmp_path, first_day, monkeypatch):
    for name in ("ADMIN", "API", "EVENTS"):
        monkeypatch.setenv(f"SHARDREC_{name}_KEY", name.lower())
    with site_of(copy_of(tmp_path, first_day)) as site:
        yield site.using("admin")


def token_for(site, key=None, origin=SHOP, **person):
    key = key or site.key("lists", "events", fields=["title"], origins=[SHOP])["key"]
    token = site.using(key).call("POST", "tokens", {"model": "shop", **person})["token"]
    return site.using(token, Origin=origin)


def opened(site, caller, model="absent"):
    """Return the routes that let the caller in. No model or job has the names that are sent."""
    routes = set()
    for path, operations in site.http.get("/openapi.json").json()["paths"].items():
        address = re.sub("{.*?}", "7", path.replace("{name}", model))
        for method in operations if path.startswith(("/v1", "/metrics")) else ():
            status = caller.http.request(method, address, content=b"[").status_code
            if status != 403:
                assert status not in (401, 429)
                routes.add(f"{method} {path.removeprefix('/v1/models/{name}')}")
    return routes


def test_each_scope_opens_its_routes_and_no_other(site, monkeypatch):
    expected = {
        "lists": LISTS | TOKENS,
        "predict": PREDICT,
        "events": EVENTS | TOKENS,
        "catalogue": {
            "get /items",
            "get /item-values",
            "get /items/{id}",
            "patch /items",
            "patch /users",
        },
        "jobs": JOBS,
        "admin": opened(site, site),
    }
    for scope, routes in expected.items():
        assert opened(site, site.using(site.key(scope)["key"])) == routes, scope
    assert opened(site, site.using("api")) == LISTS | PREDICT | TOKENS | {"get /metrics"}
    assert opened(site, site.using("events")) == LISTS | PREDICT | TOKENS | EVENTS

    monkeypatch.setattr(tokens, "MOST_CALLS_AT_ONCE", 1000)
    assert opened(site, token_for(site, user=7, visitor="v"), "shop") == LISTS | EVENTS
    assert opened(site, token_for(site, "api", "http://localhost", user=7), "shop") == LISTS
    assert opened(site, token_for(site, user=7), "other") == set()


def test_a_key_is_shown_once_stored_hashed_and_revoked_with_its_tokens(store, site):
    made = site.key("lists", origins=["HTTPS://Shop.example:443/"])
    key = made.pop("key")
    assert site.call("GET", "keys") == {"keys": [made]} and made["origins"] == [SHOP]
    assert files_that_hold(key, site.home.path) == []
    site.store("home")
    browser = token_for(site, key, visitor="v")
    assert site.using(key).listed() and browser.listed(k=3, scenario="home")
    site.call("DELETE", f"keys/{made['id']}", status=204)
    site.using(key).ask("shop", "popular", 401)
    browser.ask("shop", "popular", 401, scenario="home")
    site.call("DELETE", f"keys/{made['id']}", status=404)
    for bad in (
        {"origins": ["*"]},
        {"origins": [f"{SHOP}/path"]},
        {"scopes": ["jobs"], "fields": []},
    ):
        site.call("POST", "keys", {"name": "bad", "scopes": ["lists"]} | bad, 422)


def test_a_key_for_one_model_reads_only_that_model_s_data(site):
    team = site.using(site.key("jobs", models=["shop"])["key"])
    team.call("POST", "samples", {"path": "orders.csv"})
    assert team.run(orders.JOB)["state"] == "succeeded"
    for path in ("later-orders.csv", "*.csv", "shop/../later-orders.csv"):
        job = orders.JOB | {"data": {"train": path}}
        for route in ("samples", "drafts", "models/shop/evaluate"):
            team.call("POST", route, {"path": path}, 403)
        team.call("POST", "jobs", job, 403)
        team.call("PUT", "models/shop/schedule", {"cron": "0 3 * * *", "job": job}, 403)
    team.call("GET", "data", status=403)


def test_a_key_for_one_model_sees_no_other(site):
    theirs = site.run(orders.JOB | {"name": "other"})
    team = site.using(site.key("admin", models=["shop"])["key"])
    assert team.listed() and team.call("GET", "jobs")["jobs"] == []
    for route in ("models", "model-summaries"):
        assert [each["name"] for each in team.call("GET", route)["models"]] == ["shop"]
    for route in (
        f"jobs/{theirs['id']}",
        f"jobs/{theirs['id']}/logs",
        "models/other",
        "keys",
        "users/17850",
    ):
        team.call("GET", route, status=403)
    team.ask("other", "popular", 403)
    team.ask("shop", "recommend", 403, rerank="other")
    team.store("sly", status=403, rerank="other")
    team.call("POST", "jobs", orders.JOB | {"name": "other"}, 403)
    team.call("POST", "tokens", {"model": "other", "user": "1"}, 403)
    for path, status in (
        ("orders.csv", 403),
        ("shop/%2E%2E/orders.csv", 403),
        ("shop/new.csv", 201),
    ):
        assert (
            team.http.put(f"/v1/data/{path}?replace=true", content=b"a\n1\n").status_code == status
        )


@pytest.mark.parametrize("is_token", [False, True])
def test_an_unlisted_field_shows_in_no_reply_filter_search_or_error(site, is_token):
    site.change("22423", margin=41.25, supplier="Zanzibar Imports")
    unmatched = {"column": "supplier", "not_in": ["Acme"]}
    site.store(
        "home",
        filter=[IN_STOCK, unmatched],
        fields=["title", "margin"],
        because=True,
        maximize="margin",
    )
    key = site.key("lists", "catalogue", fields=["title", "colour"], origins=[SHOP])["key"]
    caller = token_for(site, key, user="17850") if is_token else site.using(key)
    replies = [caller.ask("shop", "recommend", scenario="home", user="17850")]
    assert {(*item["fields"], item["score"]) for item in replies[0]["items"]} == {("title", 0)}

    for column in ("margin", "no-such"):
        test = {"column": column, "at_least": 1}
        for probe in (
            {"fields": [column]},
            {"filter": {"any": [test]}},
            {"max_per": {column: 1}},
            {"maximize": column},
            {"boost": [{"filter": test, "factor": 2}]},
        ):
            refusal = caller.ask("shop", "popular", 403, scenario="home", **probe)
            assert "may not" in refusal["detail"]
    replies.append(caller.ask("shop", "popular", 422, scenario="home", fields=["colour"]))
    replies.append(caller.ask("shop", "search", scenario="home", query="zanzibar"))
    assert replies[-1]["items"] == [] and site.listed("search", query="zanzibar") == ["22423"]
    site.change("22423", margin="secret")
    replies.append(caller.ask("shop", "popular", scenario="home"))
    if not is_token:
        replies.append(caller.ask("shop", "recommend", 422, context={"margi": 1}))
        replies += [
            caller.call("GET", f"models/shop/items{end}") for end in ("/22423", "", "?q=zanzibar")
        ]
        assert replies[-1]["items"] == []
    assert not re.search(
        "margin|supplier|stock|price|Acme|Zanzibar|secret|41.25", json.dumps(replies)
    )


def test_a_token_gets_only_its_own_lists_through_scenarios(site):
    site.store("home", fields=["title"])
    browser = token_for(site, user="17850", visitor="v")
    own = browser.listed("recommend", k=9, scenario="home")
    assert own == site.listed("recommend", k=9, user="17850")
    for field, body in {
        "scenario": {"scenario": None},
        "user": {"user": "17851"},
        "visitor": {"visitor": "w"},
        "context": {"context": {"customer": "17851"}},
        "preview": {"preview": True},
        "exclude_seen": {"exclude_seen": False},
        "k": {"k": 101},
        "filter": {"filter": {"column": "title", "in": ["a"], "separator": "x"}},
    }.items():
        assert (
            browser.ask("shop", "recommend", 403, **{"scenario": "home"} | body)["field"] == field
        )
    site.store("default", because=True, exclude=["unreleased"])
    browser.ask("shop", "recommend", 403, scenario="default")
    site.call("PATCH", "models/shop/items", {"items": [{"id": "22423", "hidden": True}]})
    alike = browser.ask("shop", "similar", scenario="home", item="22423")
    assert alike["unknown"] == [] and "fields" not in alike["items"][0]["because"]
    browser.call("POST", "models/shop/recommend?version=1", {"scenario": "home"}, 403)
    browser.ask("shop", "page", 403, widgets=[{"scenario": "home"}, {"verb": "popular"}])
    assert "home" not in browser.ask("shop", "recommend", 404, scenario="hom")["detail"].replace(
        "'hom'", ""
    )
    browser.ask("shop", "recommend", 413, scenario="home", exclude=list(range(50_000)))

    # A browser chooses its visitor's id, and may choose a customer's.
    assert token_for(site, visitor="17850").ask("shop", "recommend", scenario="home")["fallback"]
    unlisted = token_for(site, "admin", "http://localhost", user="17850")
    assert "fields" not in unlisted.ask("shop", "recommend", scenario="home")["items"][0]


def test_a_token_sends_only_its_own_events(site):
    site.store("home")
    browser = token_for(site, user="new", visitor="v")
    own = browser.ask("shop", "popular", scenario="home")["list"]
    others = site.ask("shop", "popular", user="17851")["list"]
    events = [{"item": "22423", "type": "click", "list": own}, {"item": "spam"}]
    reply = browser.ask(
        "shop", "events", events=[*events, {"item": "22697", "type": "cart", "list": others}]
    )
    assert (reply["accepted"], reply["unknown_items"]) == (2, ["spam"])
    assert site.history("new") == ["22423", "22697"]
    (version,) = site.call("GET", "models/shop/online")["versions"]
    assert [each["type"] for each in version["events"]] == ["click"]

    for bad in ({"user": "17851"}, {"visitor": "w"}, {"context": {"price": 0}}):
        browser.ask("shop", "events", 403, events=[{"item": "22423"} | bad])
    browser.ask("shop", "events", 403, events=[{"item": "22423"}] * 101)
    browser.ask("shop", "users/17851/merge", 403, visitor="v")
    browser.ask("shop", "users/new/merge", 403, visitor="w")
    token_for(site, visitor="v").ask("shop", "users/17851/merge", 403, visitor="v")
    assert browser.ask("shop", "segment", 403, userId="17851", anonymousId="v")["field"] == "userId"


def test_a_token_needs_its_origin_its_signature_and_its_time(site):
    site.store("home")
    site.key("lists", origins=["https://other.example"])
    browser, route = token_for(site, visitor="v", seconds=2), "/v1/models/shop/popular"
    token = browser.http.headers["Authorization"].removeprefix("Bearer ")

    def outcome(token, origin):
        reply = site.using(token, Origin=origin).http.post(route, json={"scenario": "home"})
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert outcome(token, SHOP) == (200, SHOP)
    assert outcome(token, "https://other.example")[0] == 403
    assert outcome(token, "https://evil.example") == (403, None)
    assert outcome("admin", SHOP) == (200, None), "a page cannot read a key's replies"
    head, _, signature = token.split(".")
    claims = token_for(site, user="17850").http.headers["Authorization"].split(".")[1]
    assert outcome(f"{head}.{claims}.{signature}", SHOP) == (401, SHOP)
    for origin, status in ((SHOP, 204), ("https://evil.example", 401)):
        asking = site.using("", Origin=origin, **{"Access-Control-Request-Method": "POST"})
        assert asking.http.options(route).status_code == status
    time.sleep(3)
    assert outcome(token, SHOP) == (401, SHOP)


def test_a_person_s_calls_are_limited_whatever_their_token(site, monkeypatch):
    monkeypatch.setattr(tokens, "CALLS_A_SECOND", 0.001)
    monkeypatch.setattr(tokens, "MOST_CALLS_AT_ONCE", 3)
    site.store("home")
    for status in (200, 200, 200, 429):
        token_for(site, visitor="v").ask("shop", "popular", status, scenario="home")
    token_for(site, visitor="w").ask("shop", "popular", scenario="home")
    token_for(site, visitor="x").ask("shop", "page", 429, widgets=[{"scenario": "home"}] * 4)
