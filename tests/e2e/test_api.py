import io
import json
import socket

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import shop
from tests.support.processes import command, serving, wait_for


@pytest.mark.parametrize("name", ["clicks", "stars", "buys"])
def test_http_and_the_command_give_the_same_scores(server, served_home, name):
    rows = shop.log(300, seed=5, users=300)
    rows.to_csv(served_home.data / "new.csv", index=False, sep=";", decimal=",")
    written = pd.read_csv(io.StringIO(command(served_home, "predict", name, "new.csv").stdout))
    assert list(written) == [*rows, "score"] and written.user.equals(rows.user)
    reply = server.ask(name, "predict", rows=rows.to_dict("records"))
    np.testing.assert_allclose(reply["scores"], written.score, atol=1e-5, rtol=1e-6)
    assert ["user" in names for names in reply["unknown"]] == [
        int(u[1:]) >= shop.USERS for u in rows.user
    ]


def test_each_inference_route_has_the_promised_shape(server):
    reply = server.ask(
        "clicks",
        "lookup",
        feature="tags",
        bags=[["g1", 7], []],
        weights=[[1, 0.5], []],
        pooling="sum",
    )
    assert (reply["version"], np.shape(reply["vectors"]), reply["found"]) == (
        1,
        (2, 16),
        [[True, False], []],
    )
    reply = server.ask(
        "buys",
        "recommend",
        user="u1",
        k=3,
        fields=["price"],
        filter=[{"column": "price", "at_least": 99}],
        rerank="stars",
    )
    assert " ".join(reply) == "version items fallback unknown unmatched next list rerank_version"
    assert len(reply["items"]) == 3
    assert all(float(item["fields"]["price"]) >= 99 for item in reply["items"])
    assert list(server.ask("buys", "similar", item="i1", k=1)["items"][0]) == ["id", "score"]
    assert list(server.ask("clicks", "explain", rows=[{"user": "u1"}])) == [
        "version",
        "scores",
        "baseline",
        "contributions",
    ]
    assert server.call("POST", "models/clicks/predict?version=2", {"rows": []}) == {
        "version": 2,
        "scores": [],
        "unknown": [],
        "pruned": [],
    }


def test_the_recommend_command_equals_the_route(server, served_home):
    command(served_home, "recommend", "buys", "--all-users", "-k", 3, "--output", "all.parquet")
    everyone = pd.read_parquet(served_home.data / "all.parquet")
    assert list(everyone) == ["user", "rank", "item", "score"] and len(everyone) == 3 * shop.USERS
    reply = server.ask("buys", "recommend", user="u7", k=3)
    assert everyone.query("user == 'u7'").item.tolist() == [item["id"] for item in reply["items"]]


@pytest.mark.parametrize(
    ("route", "body", "status", "field"),
    [
        ("models/click/predict", {"rows": []}, 404, None),
        ("models/clicks/predict?version=9", {"rows": []}, 404, None),
        ("models/clicks/predict?version=x", {"rows": []}, 422, "version"),
        ("models/clicks/predict", {"row": []}, 422, "row"),
        ("models/clicks/predict", {"rows": [{"nope": 1}]}, 422, "rows[0].nope"),
        ("models/clicks/predict", {"rows": [{}], "context": {"wait": "x"}}, 422, "context.wait"),
        ("models/clicks/predict", {"rows": [{}] * 10_001}, 422, "rows"),
        ("models/clicks/lookup", {"feature": "wait", "bags": []}, 422, "feature"),
        ("models/clicks/lookup", {"feature": "tags", "bags": [[1] * 10_001]}, 422, "bags[0]"),
        (
            "models/clicks/lookup",
            {"feature": "tags", "bags": [[1]], "weights": [[]]},
            422,
            "weights",
        ),
        ("models/buys/recommend", {"k": 1001}, 422, "k"),
        ("models/buys/recommend", {"rerank": "buys"}, 422, "rerank"),
        (
            "models/buys/recommend",
            {"user": "u1", "filter": [{"column": "title", "at_least": 1}]},
            422,
            "filter",
        ),
        ("jobs", shop.but(shop.CLICKS, train={"epochs": 0}), 422, "train.epochs"),
        ("jobs", shop.but(shop.CLICKS, data={"train": "../home/jobs.sqlite"}), 422, "data.train"),
        ("jobs", shop.but(shop.CLICKS, user='x"; DROP TABLE jobs; $(id)'), 422, "user"),
        ("jobs/nope/cancel", None, 404, None),
        ("models/clicks/export", {"bits": 3}, 422, "bits"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_problem_that_names_the_field(server, route, body, status, field):
    reply = server.call("POST", route, body, status)
    assert (reply["status"], reply.get("field")) == (status, field)


@pytest.mark.parametrize("route", ["models/clicks/predict", "jobs"])
@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"\xff", b"[" * 100_000, b'{"rows": [{"user": "\\ud800"}]}', b'{"rows": NaN}'],
    ids=len,
)
def test_a_body_that_is_not_json(server, route, raw):
    assert server.call("POST", route, status=422, content=raw)["detail"]


def test_an_integer_past_64_bits_stays_whole(here):
    large = 123456789012345678901234567890  # as a float, it would equal its neighbours
    log = pd.DataFrame({"user": "a", "item": [str(large), str(large + 1), "7"]})
    log.to_csv(here.data / "log.csv", index=False)
    here.train(shop.BUYS | {"data": {"train": "log.csv", "split": {"valid": 0}}, "features": {}})
    with serving(here) as server:
        reply = server.ask("buys", "lookup", feature="item", bags=[[large, large + 1, large + 2]])
        assert reply["found"] == [[True, True, False]]
        similar = server.ask("buys", "similar", item=large, exclude=[7])
        assert [item["id"] for item in similar["items"]] == [str(large + 1)]
        assert not similar["fallback"]


@pytest.mark.parametrize(
    ("route", "size"),
    [("POST /v1/models/clicks/predict", 17 << 20), ("PUT /v1/data/big", 101 << 30)],
)
def test_a_large_body_is_refused_before_it_is_sent(server, route, size):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_without_a_length_is_refused_too(server):
    server.call(
        "POST", "models/clicks/predict", status=413, content=(bytes(1 << 20) for _ in range(17))
    )


def test_uploads_stay_in_the_data_root_and_appear_whole(server, served_home, tmp_path):
    assert server.call("PUT", "data/days/1.csv", status=201, content=b"a,b\n") == {
        "path": "days/1.csv",
        "bytes": 4,
    }
    (served_home.data / "link").symlink_to(tmp_path)
    for path in (
        "link/x.csv",
        "%2E%2E/x.csv",
        "/tmp/x.csv",
        "days",
        "days/1.csv/x",
        "a%00",
        ".shardrec/x",
    ):
        server.call("PUT", f"data/{path}", status=422, content=b"x")
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            b"PUT /v1/data/days/1.csv HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf"
        )
        wait_for(lambda: len(list((served_home.data / "days").iterdir())) == 2)
    wait_for(lambda: len(list((served_home.data / "days").iterdir())) == 1)
    assert (served_home.data / "days/1.csv").read_bytes() == b"a,b\n" and not list(
        tmp_path.iterdir()
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost.example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
    ],
)
def test_without_a_key_foreign_pages_are_refused(server, headers):
    server.call("GET", "models", status=403, headers=headers)
    server.call("GET", "models", headers={"Origin": server.url})


def test_metrics_and_logs(server):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            (s.name, *sorted(s.labels.values())): s.value
            for family in families
            for s in family.samples
        }

    before = samples()
    reply = server.http.post(
        "/v1/models/stars/predict",
        json={"rows": [{"user": "new"}, {"user": "u1"}]},
        headers={"X-Request-ID": "mine"},
    )
    grown = {key: value - before.get(key, 0) for key, value in samples().items()}
    route = "/v1/models/{name}/predict"
    assert (
        grown["shardrec_rows_total", "stars"] == 2
        and grown["shardrec_unknown_total", "stars", "user"] == 1
    )
    assert (
        grown["shardrec_requests_total", route, "200"]
        == grown["shardrec_request_seconds_count", route]
        == 1
    )
    assert before["shardrec_model_bytes", "stars"] > 0 and ("shardrec_jobs", "queued") in before
    entries = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert reply.headers["x-request-id"] == "mine"
    assert [entry["status"] for entry in entries if entry.get("request_id") == "mine"] == [200]
