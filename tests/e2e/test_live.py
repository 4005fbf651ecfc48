"""Live data through real servers, on both stores."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx

from tests.support import shop
from tests.support.jobs import make_due
from tests.support.live import LATER
from tests.support.processes import command, serving, wait_for

KEYS = {"SHARDREC_ADMIN_KEY": "admin", "SHARDREC_API_KEY": "api", "SHARDREC_EVENTS_KEY": "events"}


def ids(server, model="next", **body):
    return [item["id"] for item in server.ask(model, "recommend", **body)["items"]]


def history(server, user, model="next"):
    return [each["item"] for each in server.call("GET", f"models/{model}/users/{user}")["history"]]


def patch(server, *items, model="next", status=200):
    return server.call("PATCH", f"models/{model}/items", {"items": items}, status)


def metric(server, series):
    lines = server.http.get("/metrics").text.splitlines()
    (value,) = [line.split()[-1] for line in lines if line.startswith(f"shardrec_{series} ")]
    return float(value)


def test_a_shop_s_day_reaches_the_replica_and_the_command_line(shop_home, store):
    with serving(shop_home, **KEYS) as api, serving(shop_home, "--role=inference") as replica:
        for number in range(20):  # the process that took an event has it at the next call
            event = {"user": f"v{number}", "item": "i5", "time": LATER, "id": number}
            assert api.ask("next", "events", events=[event, event]) == {
                "accepted": 1,
                "duplicates": 1,
                "erased": 0,
                "unknown_items": [],
                "unknown_types": [],
                "unknown_lists": [],
            }
            assert ids(api, user=f"v{number}")[0] == "i9"
        fresh = {"id": "a/b c", "fields": {"title": "Blue mug", "tags": ["g1"], "stock": 3}}
        taken = patch(api, fresh, {"id": "i9", "hidden": True})
        assert taken == {"accepted": 2, "new_fields": ["stock"], "new_items": ["a/b c"]}
        api.call("PATCH", "models/next/users", {"users": [{"id": "v1", "fields": {"city": "c1"}}]})
        api.call("DELETE", "models/next/users/u1", status=204)

        wait_for(lambda: replica.ask("next", "recommend", user="u1")["fallback"])
        for server in (api, replica):
            assert "i9" not in ids(server, user="v1", k=500)
            assert ids(server, user="v1", filter={"column": "stock", "at_least": 1}) == ["a/b c"]
            assert server.call("GET", "models/next/items/a%2Fb%20c")["fields"]["stock"] == "3"
            (found,) = server.call("GET", "models/next/items?q=MUG")["items"]
            assert (found["id"], found["hidden"]) == ("a/b c", False)
            assert server.call("GET", "models/next/users/v1")["fields"] == {"city": "c1"}
            server.call("GET", "models/next/users/u1", status=404)
            assert metric(server, 'overlay_events{model="next"}') == 20
            assert metric(server, 'overlay_items{model="next"}') == 2
            assert 0 <= metric(server, 'live_lag_seconds{model="next"}') < float("inf")
        assert metric(api, 'events_total{model="next",outcome="duplicate"}') == 20
        replica.ask("next", "events", 404, events=[])
        patch(replica, status=405)

        def status(key, method, route, body=None):
            headers = {"Authorization": f"Bearer {key}"}
            return api.http.request(method, route, json=body, headers=headers).status_code

        calls = [
            ("POST", "/v1/models/next/events", {"events": []}),
            ("POST", "/v1/models/next/recommend", {}),
            ("PATCH", "/v1/models/next/items", {"items": []}),
            ("GET", "/v1/models/next/users/events"),
            ("GET", "/metrics"),
        ]
        assert [status("events", *call) for call in calls] == [200, 200, 403, 403, 403]
        assert [status("api", *call) for call in calls] == [403, 200, 403, 403, 200]
        assert "Did you mean 'next'" in api.ask("nxet", "events", 404, events=[])["detail"]
        assert api.ask("next", "events", 422, events=[event] * 10_001)["field"] == "events"
        assert api.ask("next", "events", 422, events=[event | {"at": 1}])["field"] == "events[0].at"

    rows = command(shop_home, "recommend", "next", "--all-users").stdout.splitlines()[1:]
    users, _, items, _ = map(set, zip(*(row.split(",") for row in rows), strict=True))
    assert "v1" in users and "u1" not in users and "i9" not in items


class Stream:
    """Sends each batch until it is acknowledged, to whichever server is up."""

    def __init__(self, server):
        self.url = server.url
        self.acknowledged = []
        self.refusals = 0
        self.stop = threading.Event()

    def run(self):
        with httpx.Client(trust_env=False, timeout=60) as http:
            for _ in range(20_000):
                if self.stop.is_set():
                    return
                batch = len(self.acknowledged)
                # With no times, only their ids keep a second sending from counting.
                events = [
                    {"user": f"v{batch}", "item": f"i{n}", "id": f"{batch} {n}"} for n in range(20)
                ]
                try:
                    reply = http.post(f"{self.url}/v1/models/next/events", json={"events": events})
                    assert reply.status_code in (200, 503)
                    is_taken = reply.is_success
                except httpx.TransportError:
                    is_taken = False
                if is_taken:
                    self.acknowledged.append(batch)
                else:
                    self.refusals += 1
                    self.stop.wait(0.05)

    def await_more(self):
        count = len(self.acknowledged)
        wait_for(lambda: len(self.acknowledged) > count + 20)


def test_no_acknowledged_event_is_lost_or_doubled_by_a_crash(shop_home, store, request):
    with ExitStack() as stack:
        server = stack.enter_context(serving(shop_home))
        patch(server, {"id": "i9", "hidden": True}, model="clicks")
        stream = Stream(server)
        sending = stack.enter_context(ThreadPoolExecutor(1)).submit(stream.run)
        stack.callback(stream.stop.set)
        stream.await_more()
        server.process.kill()
        server = stack.enter_context(serving(shop_home))
        stream.url = server.url
        stream.await_more()

        if store == "postgresql":
            postgres = request.getfixturevalue("postgres")
            postgres.crash()
            try:
                wait_for(lambda: metric(server, "live_database_up") == 0)
                assert not server.ask("next", "recommend", user="v1")["fallback"]
                assert server.http.get("/readyz").is_success
                assert "cannot be used" in patch(server, {"id": "i1"}, status=503)["detail"]
                server.call("PUT", "models/clicks/live", {"version": 2}, 503)
                assert ids(server, "clicks", candidates=["i9"]) == []
                started_blind = stack.enter_context(serving(shop_home, ready="/healthz"))
                started_blind.ask("next", "recommend", 503, user="u1")
                assert started_blind.http.get("/readyz").status_code == 503
            finally:
                postgres.start()
            stream.await_more()
            wait_for(lambda: started_blind.http.get("/readyz").is_success)
            assert ids(started_blind, "clicks", candidates=["i9"]) == []

        stream.stop.set()
        sending.result()
        assert stream.refusals
        wait_for(
            lambda: metric(server, 'overlay_events{model="next"}') >= 20 * len(stream.acknowledged)
        )
        assert metric(server, 'overlay_events{model="next"}') == 20 * len(stream.acknowledged)
        for batch in stream.acknowledged[:: 1 + len(stream.acknowledged) // 200]:
            assert history(server, f"v{batch}") == [f"i{n}" for n in range(20)]


def test_a_schedule_retrains_once_and_no_switch_of_version_changes_stock_or_history(shop_home):
    job = shop.but(shop.NEXT, data={"events": True}, train={"warm_start": "auto", "epochs": 1})
    schedule = {"cron": "0 3 1 1 *", "timezone": "Europe/Paris", "job": job | {"keep_versions": 1}}

    def state(server):
        item = server.call("GET", "models/next/items/i9")
        seen = set(ids(server, user="u1", k=500, exclude_seen=False)) - set(
            ids(server, user="u1", k=500)
        )
        return (
            item["hidden"],
            item["fields"],
            history(server, "u1"),
            seen,
            ids(server, candidates=["i9"]),
        )

    with serving(shop_home, "--workers=2") as server:
        server.ask("next", "events", events=[{"user": "u1", "item": "i160", "time": LATER}])
        patch(server, {"id": "i9", "hidden": True, "fields": {"price": 0}})
        before = wait_for(lambda: (now := state(server))[0] and "i160" in now[3] and now)
        server.call("PUT", "models/next/schedule", schedule)

        server.ask("later", "events", 404, events=[])
        later = job | {"name": "later", "event": {"column": "wait", "weights": {"1": 1}}}
        server.call("PUT", "models/later/schedule", schedule | {"job": later})
        refusal = server.ask("later", "events", 422, events=[{"user": 1, "item": 2}])
        assert refusal["field"] == "events[0].type"
        assert server.ask("later", "events", events=[{"user": 1, "item": 2, "type": 1}])["accepted"]
        server.call("DELETE", "models/later/schedule", status=204)

        make_due(shop_home, "next")  # as if it had been down for years
        id = wait_for(lambda: server.call("GET", "models/next/schedule")["last_job"])
        result = server.job_when(id, "succeeded", "failed")["result"]
        assert (result["version"], result["parent"]) == (2, 1)
        assert len(server.call("GET", "jobs")["jobs"]) == 1

        wait_for(lambda: server.ask("next", "recommend")["version"] == 2)
        assert state(server) == before
        assert server.call("POST", "models/next/rollback")["live"] == 1
        assert state(server) == before
        assert not (shop_home.path / "jobs" / id / "live").exists()
