"""Damage, crashes and careless uploads harm only what they touch."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

from recommender.store import layout
from tests.support import shop
from tests.support.jobs import Home
from tests.support.processes import command, serving, wait_for


def test_damage_stays_with_what_is_damaged(copied):
    with serving(copied) as server:
        assert server.call("GET", "model-summaries")["models"][1] == {
            "name": "clicks",
            "live": 1,
            "split": None,
            "versions": [1, 2],
            "damaged": {},
            "previous": None,
            "revision": copied.registry.model("clicks").revision,
        }
        copied.registry.pointer("clicks").write_text("junk")
        for route in ("models", "model-summaries"):
            buys, clicks, _ = server.call("GET", route)["models"]
            assert (buys["live"], clicks["live"], list(clicks["damaged"])) == (1, None, ["live"])
        assert "live pointer of clicks is damaged" in command(copied, "models", "list").stdout
        assert server.ask("clicks", "predict", rows=[])["version"] == 1

        (tables := copied.component("stars") / layout.TABLES).chmod(0o644)
        os.truncate(tables, 0)
        assert "checksum" in server.ask("stars", "predict", 503, rows=[{}])["detail"]
        assert "Version 1 of stars is damaged" in server.log.read_text()

        assert "shardrec_job_database_up 1" in server.http.get("/metrics").text
        (copied.path / "jobs.sqlite").write_bytes(b"junk" * 1000)
        text = server.http.get("/metrics").raise_for_status().text
        assert "shardrec_job_database_up 0" in text
        assert 'shardrec_model_version{model="buys"} 1' in text
        assert server.ask("buys", "recommend", user="u1")["items"]


def test_a_killed_server_leaves_no_worker_and_no_partial_upload(copied, tmp_path):
    copied.data = tmp_path / "data"
    copied.data.mkdir()
    half = b"PUT /v1/data/days/1.csv HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf"

    def partials():
        return set(copied.data.glob("days/.upload-*"))

    with serving(copied, "--workers=2") as server:
        address = ("127.0.0.1", server.http.base_url.port)
        workers = psutil.Process(server.process.pid).children()
        with socket.create_connection(address) as connection:
            connection.sendall(half)
            (partial,) = wait_for(partials)
            # What a crash leaves: a partial file that no process holds.
            (abandoned := partial.with_name(f".upload-{'0' * 32}")).touch()
            with serving(copied):
                wait_for(lambda: not abandoned.exists(), 30)
            assert partials() == {partial}
        server.process.kill()
        try:
            wait_for(lambda: not any(map(is_running, workers)), 60)
        finally:
            for worker in filter(is_running, workers):
                worker.kill()
    socket.create_server(address).close()


def change_times(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A server whose data root is a user's project, as it is by default."""
    folder = tmp_path_factory.mktemp("project") / "shop"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    for name in ("venv/bin/tool", "deploy", "app/__init__.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("as it was")
        (folder / name).chmod(0o755)
    (folder / ".env").write_text("PASSWORD=hunter2\n")
    (folder / "innocent.csv").symlink_to(".env")
    with serving(Home(folder.parent / "home", folder)) as server:
        yield folder, server


@pytest.mark.parametrize(
    "path",
    [
        "venv/bin/tool",
        "venv/bin/new",
        "venv/pyvenv.cfg",
        "deploy",
        "sitecustomize.py",
        "app/settings.json",
        "Makefile",
        "web/node_modules/left/index.json",
        "innocent.csv",
        "a/" * 1500 + "deep.csv",
    ],
    ids=lambda path: path[:20],
)
def test_an_upload_writes_no_program_environment_or_hidden_file(project, path):
    folder, server = project
    before = change_times(folder)
    assert server.call("PUT", f"data/{path}", status=422, content=b"x")["field"] == "path"
    assert change_times(folder) == before


@pytest.mark.parametrize("path", ["new.csv", "ml-100k/u.item", "logs/day=1/part-0000"])
def test_data_of_any_name_can_still_be_uploaded(project, path):
    folder, server = project
    server.call("PUT", f"data/{path}", status=201, content=b"a,b\n")
    assert (folder / path).read_bytes() == b"a,b\n"


def test_a_job_on_a_hidden_file_gives_nothing_of_it_away(project):
    job = shop.BUYS | {"data": {"train": ".env"}, "features": {}}
    reply = project[1].call("POST", "jobs", job, 422)
    assert "hidden" in reply["detail"] and "hunter2" not in reply["detail"]


@pytest.mark.parametrize("path", ["/", "/dashboard/index.html", "/dashboard/main.js"])
def test_the_dashboard_has_its_security_policy_by_any_path(project, path):
    assert "frame-ancestors 'none'" in project[1].http.get(path).headers["content-security-policy"]
