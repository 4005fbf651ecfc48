"""Huge and wasteful bodies, against a server on loopback."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.support.processes import serving, wait_for

pytestmark = pytest.mark.alone


def peak_growth(server, call):
    """The bytes by which the server's resident memory rose at most, and what `call` returned."""
    process = Path(f"/proc/{server.process.pid}")

    def peak():
        return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    (process / "clear_refs").write_text("5")
    before = peak()
    result = call()
    return peak() - before, result


@pytest.mark.parametrize(
    ("route", "make_body", "field"),
    [
        ("buys/recommend", lambda: {"candidates": [[]] * 200_000}, "candidates[0]"),
        ("buys/recommend", lambda: {f"k{n}": 1 for n in range(200_000)}, "k0"),
        ("buys/recommend", lambda: {"filter": {"column": "a", "in": [[]] * 200_000}}, "filter"),
        ("buys/recommend", lambda: {"filter": {"column": "a", "in": [1] * 200_001}}, "filter"),
        ("buys/recommend", lambda: {"filter": [{"x" * 1_000_000: 1}]}, "filter[0]"),
        ("buys/recommend", lambda: {"exclude": [[]] * 1_000_000}, "body"),
        ("clicks/lookup", lambda: {"feature": "tags", "bags": [[{}] * 500] * 500}, "bags[0][0]"),
        ("clicks/predict", lambda: {"rows": [{"x" * 1_000_000: 1}]}, "rows[0].xxx"),
    ],
)
def test_a_body_full_of_mistakes_gets_one_short_error(server, route, make_body, field):
    growth, reply = peak_growth(
        server, lambda: server.call("POST", f"models/{route}", make_body(), 422)
    )
    assert reply["field"].startswith(field) and len(json.dumps(reply)) < 1500
    assert growth < 100 << 20


def json_bodies(server):
    """The method, the route and the body's keys, of each operation that takes JSON."""
    document = server.http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if content:
                schema = content["schema"].get("anyOf", [content["schema"]])[0]
                if "$ref" in schema:
                    schema = document["components"]["schemas"][schema["$ref"].split("/")[-1]]
                route = path.format(name="buys", scenario="home", id="u1")
                yield method, route, list(schema["properties"])


def test_every_key_of_every_route_refuses_a_mass_of_mistakes_in_brief(server):
    many_keys = json.dumps({f"k{n}": [] for n in range(20_000)})
    values = [many_keys, json.dumps([[[]]] * 20_000), json.dumps([{"x" * 100_000: 1}])]
    operations = list(json_bodies(server))
    assert len(operations) >= 19

    def send(method, route, keys):
        bodies = [many_keys, *(f'{{"{key}": {value}}}' for key in keys for value in values)]
        refusals = {413, 422} if "/scenarios/" in route else {422}  # a scenario may be 128 KiB
        for body in bodies:
            reply = server.http.request(method, route, content=body)
            assert reply.status_code in refusals and len(reply.text) < 1500, (route, body[:40])

    for operation in operations:
        growth, _ = peak_growth(server, partial(send, *operation))
        assert growth < 30 << 20, operation


def test_the_largest_live_batches_and_lists_take_little_memory(copied):
    items = [f"i{n % 160}" for n in range(10_000)]
    changes = [{"id": f"new{n}", "fields": {"note": "x" * 500}} for n in range(10_000)]
    rules = {"k": 1000, "offset": 10_000, "diversity": 1, "because": True, "fields": ["note"] * 100}
    viewed = [
        {"type": "track", "event": "Product Viewed", "userId": f"s{n}", "anonymousId": f"a{n}"}
        | {"properties": {"product_id": item}}
        for n, item in enumerate(items)
    ]
    calls = [
        ("POST", "events", {"events": [{"user": "u1", "item": item} for item in items]}),
        ("PATCH", "items", {"items": changes}),
        ("PATCH", "users", {"users": changes}),
        ("POST", "recommend", {"user": "u1", "history": items, **rules}),
        ("POST", "together", {"items": items, **rules}),
        ("POST", "popular", {"window": "all", **rules}),
        ("GET", "items?limit=100&q=" + "x " * 90, None),
        ("GET", "users/u1", None),
        ("GET", "users?limit=1000&q=xxx", None),
        ("GET", "item-values?limit=1000&column=note", None),
        ("GET", "items?hidden=false&limit=1000", None),
        ("PUT", "scenarios/deep", {"exclude": items, **rules}),
        ("POST", "search", {"user": "u1", "query": "x " * 90, "history": items, **rules}),
        ("POST", "recommend", {"user": "u1", "explore": 1, "maximize": "price", **rules}),
        ("POST", "page", {"user": "u1", "widgets": [{"k": 1000, "fields": ["note"]}] * 20}),
        ("POST", "audience", {"items": items[:1000], "k": 100_000}),
        ("POST", "segment", {"batch": viewed}),
        ("GET", "online", None),
    ]
    with serving(copied) as server:
        server.ask("buys", "recommend", user="u1")
        for method, route, body in calls:
            growth, _ = peak_growth(
                server, partial(server.call, method, f"models/buys/{route}", body)
            )
            assert growth < 200 << 20, route
            if route == "items":
                wait_for(lambda: server.http.get("/v1/models/buys/items/new9999").is_success)


def test_large_requests_wait_their_turn_unparsed(server):
    body = json.dumps({"rows": [{"tags": ["ab"] * 10_000}] * 19}, separators=(",", ":"))

    def send_many():
        with ThreadPoolExecutor(30) as pool:
            sent = [
                pool.submit(server.http.post, "/v1/models/clicks/predict", content=body)
                for _ in range(30)
            ]
        return {reply.result().status_code for reply in sent}

    growth, statuses = peak_growth(server, send_many)
    assert statuses == {200} and growth < 5 * 30 * len(body)


def test_probes_and_small_requests_are_answered_beside_a_huge_one(server):
    """No wait comes near the time that the huge request takes in the same run."""
    bags = [[True] * 10_000] * 280  # 14 MB of the ids that take longest to validate
    body = json.dumps({"feature": "tags", "bags": bags}, separators=(",", ":"))
    waits = []
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.http.post, "/v1/models/clicks/lookup", content=body)
        while not huge.done():
            start = time.monotonic()
            assert server.http.get("/healthz").is_success
            server.ask("buys", "recommend", user="u1")
            waits.append(time.monotonic() - start)
    assert huge.result().is_success and max(waits) < sum(waits) / 7
