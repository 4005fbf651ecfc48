"""An A/B test through a server and a replica, and evaluation as a job."""

import json
import shutil

import numpy as np

from tests.support import shop
from tests.support.processes import command, serving, wait_for

KEYS = {"SHARDREC_ADMIN_KEY": "admin", "SHARDREC_API_KEY": "api"}
USERS = [f"u{n}" for n in range(160)]


def test_an_a_b_test_finds_the_better_version(shop_home, store):
    shutil.copytree(shop_home.registry.folder("buys"), shop_home.registry.root / "buys" / "2")
    random = np.random.default_rng(0)
    with serving(shop_home, **KEYS) as api:

        def online(name="buys"):
            return api.call("GET", f"models/{name}/online")

        with serving(shop_home, "--role=inference") as replica:
            for name in ("buys", "clicks"):
                api.call("PUT", f"models/{name}/traffic", {"shares": {"1": 0.5, "2": 0.5}})
            replica.call("PUT", "models/buys/traffic", {"shares": {"1": 1}}, 405)

            def scored_by(server, name):
                rows = [[{"user": user}] for user in USERS[:12]]
                return [server.ask(name, "predict", rows=each)["version"] for each in rows]

            for name in ("buys", "clicks"):
                assert set(scored_by(api, name)) == {1, 2}
                wait_for(lambda name=name: scored_by(replica, name) == scored_by(api, name))

            events = []
            for user in USERS:
                replies = [
                    api.ask("buys", "similar", user=user, item="i1"),
                    api.ask("buys", "popular", user=user),
                    replica.ask("buys", "together", user=user, items=["i1"]),
                    replica.ask("buys", "recommend", user=user, rerank="clicks"),
                ]
                (version,) = {reply["version"] for reply in replies}
                events += [
                    {"user": user, "item": "i1", "type": "click", "list": reply["list"]}
                    for reply in replies
                    if random.random() < (0.1, 0.3)[version - 1]
                ]
        # The replica has written its last counts on its way out.
        assert api.ask("buys", "events", events=events)["unknown_lists"] == []
        results = online()
        assert sum(each["lists"] for each in results["versions"]) == 4 * len(USERS)
        assert sum(each["users"] for each in results["versions"]) == len(USERS)
        assert sum(each["events"][0]["lists"] for each in results["versions"]) == len(events)
        assert [each["verdict"] for each in results["comparisons"]] == ["higher"]

        of_other_lists = api.ask("clicks", "events", events=events)["unknown_lists"]
        reranked = online("clicks")["versions"]
        assert of_other_lists and sum(each["lists"] for each in reranked) == len(USERS)
        assert all(each["events"][0]["lists"] for each in reranked)

        def status(method, route, body=None):
            headers = {"Authorization": "Bearer api"}
            route = f"/v1/models/buys/{route}"
            return api.http.request(method, route, json=body, headers=headers).status_code

        assert (status("POST", "popular", {}), status("POST", "together", {"items": []})) == (
            200,
            200,
        )
        assert {status("GET", "online"), status("GET", "traffic"), status("POST", "evaluate")} == {
            403
        }

        shown = command(shop_home, "models", "show", "buys").stdout
        assert "are split: 50% to version 1, 50% to version 2." in shown
        api.call("DELETE", "models/buys/versions/2", status=409)
        api.call("DELETE", "models/buys/traffic", status=204)
        assert api.call("GET", "models/buys/traffic")["shares"] == {"1": 1}
        ended = api.call("GET", f"models/buys/online?split={results['split']['id']}")
        assert ended["comparisons"] == results["comparisons"]


def test_versions_of_a_split_may_have_different_columns(copied, tmp_path):
    shop.log().assign(device="phone").to_csv(tmp_path / "log.csv", index=False)
    job = {"data": {"train": str(tmp_path / "log.csv")}, "features": {"device": "id"}}
    copied.train(shop.CLICKS | job | {"promote": "never", "train": {"epochs": 1}})
    with serving(copied) as server:
        split = server.call("PUT", "models/clicks/traffic", {"shares": {"1": 0.5, "3": 0.5}})
        assert "Version 3 has no column 'title'" in split["notes"][0]
        context = {"device": "phone", "price": None}
        users = {
            server.ask("clicks", "predict", context=context, rows=[{"user": user}])["version"]: user
            for user in USERS[:12]
        }
        for version, user in users.items():
            asked = {"user": user, "context": {"device": "phone"}}
            assert server.ask("clicks", "recommend", **asked)["version"] == version
            assert server.ask("buys", "recommend", rerank="clicks", **asked)["items"]
            server.ask("clicks", "recommend", 422, user=user, context={"devcie": "phone"})
        refusal = server.ask("clicks", "popular", 422, user=users[3], fields=["title"])
        assert refusal["detail"].endswith("(Version 3)")


def test_evaluation_is_a_job_that_keeps_to_the_data_root(server, served_home):
    shop.log(500, seed=5).to_csv(served_home.data / "later.csv", index=False)
    assert server.ask("clicks", "evaluate", 422, path="../home/jobs.sqlite")["field"] == "path"
    server.ask("clicks", "evaluate", 404, path="later.csv", versions=[99])
    flags = ["--version=2", "--version=1", "--server", server.url, "--json"]
    job = json.loads(command(served_home, "evaluate", "clicks", "later.csv", *flags).stdout)
    assert (job["kind"], job["result"]) == ("evaluate", None)
    second, first, *_ = job["evaluation"]["contenders"]
    assert (second["version"], second["difference"]) == (2, None)
    assert first["difference"] == first["metrics"]["auc"] - second["metrics"]["auc"]


def test_a_request_file_gives_the_route_s_lists(server, served_home, tmp_path):
    request = {
        "k": 3,
        "offset": 1,
        "rerank": "clicks",
        "fields": ["price", "item"],
        "because": True,
    }
    request |= {"filter": {"column": "price", "at_most": 90}, "pin": [{"id": "x", "position": 1}]}
    file = tmp_path / "request.json"
    file.write_text(json.dumps(request), "utf-16")
    output = tmp_path / "all.jsonl"
    flags = ["--all-users", "--request", file, "--output", output]
    assert "lacks 1 item" in command(served_home, "recommend", "buys", *flags).stderr
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert len(rows) == 3 * shop.USERS
    rows = [row for row in rows if row["user"] == "u1"]
    items = server.ask("buys", "recommend", user="u1", **request)["items"]
    assert [(row["rank"], row["item_item"], row["price"], row["because_item"]) for row in rows] == [
        (rank, item["id"], item["fields"]["price"], item["because"]["item"])
        for rank, item in enumerate(items, 2)
    ]

    file.write_text('{"max_pr": {"tags": 1}}')
    refusal = command(served_home, "recommend", "buys", *flags, status=2).stderr
    assert "request.json, max_pr: is not a known key. Did you mean 'max_per'?" in refusal
