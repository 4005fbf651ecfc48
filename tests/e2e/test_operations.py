import json
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from recommender.store import layout
from tests.support.jobs import Home
from tests.support.processes import command, serving, wait_for

KEYS = {"SHARDREC_ADMIN_KEY": "admin", "SHARDREC_API_KEY": "caller"}
BODY = {"rows": [{"user": "u1", "item": "i1"}, {"user": "u2", "item": "i150"}]}


@pytest.fixture(scope="module")
def own_home(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("operations")
    shutil.copytree(trained.path / "models/clicks", folder / "home/models/clicks")
    return Home(folder / "home", trained.data)


@pytest.fixture(scope="module")
def api(own_home):
    with serving(own_home, **KEYS) as running:
        yield running


@pytest.fixture(scope="module")
def replica(own_home):
    with serving(own_home, "--role=inference", "--workers=2", **KEYS) as running:
        yield running


def test_keys(api):
    for key, inference, admin in (
        ("admin", 200, 200),
        ("caller", 200, 403),
        ("wrong", 401, 401),
        ("", 401, 401),
    ):
        headers = {"Authorization": f"Bearer {key}".strip(), "Host": "example.test"}
        api.call("POST", "models/clicks/predict", BODY, inference, headers=headers)
        api.call("GET", "jobs", status=admin, headers=headers)
        assert api.http.get("/metrics", headers=headers).status_code == inference
        assert api.http.get("/readyz", headers=headers).status_code == 200
    api.call(
        "PUT", "data/models/clicks/predict", status=403, headers={"Authorization": "Bearer caller"}
    )


def test_without_a_key_only_loopback_is_bound(home):
    assert "SHARDREC_ADMIN_KEY" in command(home, "serve", "--host=0.0.0.0", status=2).stderr


def test_twenty_promotions_and_rollbacks_under_load(api, replica):
    expected = {
        n: api.call("POST", f"models/clicks/predict?version={n}", BODY)["scores"] for n in (1, 2)
    }
    assert expected[1] != pytest.approx(expected[2], abs=1e-4)
    stop = threading.Event()

    def load(server):
        seen = set()
        for _ in range(20_000):
            reply = server.ask("clicks", "predict", **BODY)
            assert reply["scores"] == pytest.approx(expected[reply["version"]], abs=1e-5)
            seen.add(reply["version"])
            if stop.is_set():
                break
        return seen

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load, server) for server in (api, replica) * 2]
        try:
            for _ in range(20):
                for call, live in (
                    (("PUT", "models/clicks/live", {"version": 2}), 2),
                    (("POST", "models/clicks/rollback"), 1),
                ):
                    assert (
                        api.call(*call)["live"]
                        == api.ask("clicks", "predict", **BODY)["version"]
                        == live
                    )
                    wait_for(
                        lambda live=live: (
                            replica.ask("clicks", "predict", **BODY)["version"] == live
                        )
                    )
        finally:
            stop.set()
        assert [load.result() for load in loads] == [{1, 2}] * 4


def test_workers_map_one_copy_of_the_model_and_a_replica_changes_nothing(replica, own_home):
    tables = str(own_home.component("clicks") / layout.TABLES)
    children = psutil.Process(replica.process.pid).children()
    wait_for(
        lambda: (
            sum(
                "r--s" in line and tables in line
                for c in children
                for line in Path(f"/proc/{c.pid}/maps").read_text().splitlines()
            )
            >= 2
        )
    )
    replica.call("POST", "jobs", {}, 404)
    replica.call("PUT", "models/clicks/live", {"version": 1}, 404)


def test_a_damaged_version_is_refused_while_the_old_one_serves(api, replica, own_home):
    number = own_home.export("clicks", promote=False).version
    tables = own_home.component("clicks", number) / layout.TABLES
    tables.unlink()
    tables.write_bytes(b"junk")
    assert "checksum" in api.call("PUT", "models/clicks/live", {"version": number}, 409)["detail"]
    pointer = own_home.registry.pointer("clicks")
    pointer.write_text(json.dumps({"version": number, "before": [1]}))
    for server in (api, replica):
        wait_for(
            lambda server=server: (
                'shardrec_model_refused{model="clicks"} 1' in server.http.get("/metrics").text
            )
        )
        assert server.ask("clicks", "predict", **BODY)["version"] == 1
    with serving(own_home, "--role=inference", ready="/healthz") as late:
        assert "checksum" in late.ask("clicks", "predict", 503, **BODY)["detail"]
        wait_for(lambda: "No live model" in late.http.get("/readyz").text)
        assert api.call("POST", "models/clicks/rollback")["live"] == 1
        wait_for(lambda: late.http.get("/readyz").is_success)
    api.call("DELETE", "models/clicks/versions/1", status=409)
    api.call("DELETE", f"models/clicks/versions/{number}", status=204)


def test_shutdown_answers_the_request_in_hand(own_home):
    body = json.dumps(BODY).encode()
    with (
        serving(own_home, "--role=inference") as server,
        socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection,
    ):
        head = "POST /v1/models/clicks/predict HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
        connection.sendall(head.encode())
        assert b"100 Continue" in connection.recv(100)
        server.process.terminate()
        wait_for(lambda: "Shutting down" in server.log.read_text())
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/readyz", trust_env=False)
        connection.sendall(body)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("role", "unwanted"),
    [("all", {"ray", "torchrec"}), ("inference", {"ray", "torchrec", "training"})],
)
def test_a_server_imports_neither_ray_nor_torchrec_and_a_replica_no_training(
    copied, role, unwanted
):
    """Python lists each import on standard error, from the command to the last request."""
    with serving(copied, f"--role={role}", PYTHONPROFILEIMPORTTIME="1") as server:
        for name in ("clicks", "buys"):
            server.ask(name, "explain", rows=[{"user": "u1"}])
            server.ask(name, "recommend", user="u1", rerank="stars")
        for route in ("/v1/models", "/metrics", "/openapi.json"):
            assert server.http.get(route).is_success
    packages = set(re.findall(r"^import time:.*\| +(\w+)", server.log.read_text(), re.MULTILINE))
    assert "fbgemm_gpu" in packages and not unwanted & packages
