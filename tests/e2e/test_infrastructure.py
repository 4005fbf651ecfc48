"""Behind nginx, and before PgBouncer."""

import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psycopg
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from tests.support import shop
from tests.support.browser import chromium, sign_in, watched_page
from tests.support.jobs import Home, copy_of
from tests.support.postgres import AS_OWNER
from tests.support.processes import REPOSITORY, command, free_port, need, serving, wait_for

JOB = shop.but(shop.BUYS, train={"epochs": 1})
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors warn;
events {{}}
http {{
  access_log off;
  {temporary}
  server {{ listen 127.0.0.1:{port}; include {folder}/location; }}
}}
"""
PGBOUNCER = """
[databases]
* = host=127.0.0.1 port={url.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 10
server_round_robin = 1
"""


@contextmanager
def listening(port, arguments, **options):
    def answers():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        assert process.poll() is None

    with subprocess.Popen(arguments, **options) as process:
        try:
            wait_for(answers)
            yield
        finally:
            process.kill()


def test_the_manual_s_nginx_serves_the_pages_and_the_commands_under_a_prefix(trained, tmp_path):
    home, port = copy_of(tmp_path, trained), free_port()
    manual = (REPOSITORY / "docs/deployment.md").read_text()
    location = manual.partition("```nginx\n")[2].partition("```")[0]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        NGINX.format(folder=tmp_path, port=port, temporary=temporary)
    )
    url = f"http://127.0.0.1:{port}/recs"
    with serving(home, SHARDREC_ADMIN_KEY="key") as server:
        (tmp_path / "location").write_text(location.replace("http://127.0.0.1:8000", server.url))
        nginx = [need("nginx"), "-c", tmp_path / "nginx.conf", "-e", tmp_path / "errors"]
        with listening(port, nginx), chromium() as browser:
            with watched_page(browser, url) as page:
                page.goto(f"{url}/docs")
                operation = page.locator("#operations-operations-healthz_healthz_get")
                operation.get_by_role("button").first.click()
                operation.get_by_role("button", name="Try it out").click()
                operation.get_by_role("button", name="Execute").click()
                expect(operation.locator(".request-url")).to_contain_text(f"{url}/healthz")
                expect(operation.locator(".live-responses-table")).to_contain_text('"ok"')
                page.goto(f"{url}/")
                sign_in(page, "key")
                expect(page.get_by_role("link", name="clicks").first).to_be_visible()
            keys = {"SHARDREC_ADMIN_KEY": "key", "SHARDREC_TARGET_KEY": "key"}
            command(home, "models", "copy", "buys", 1, "--server", url, "--to", url, **keys)
            sent = httpx.put(
                f"{url}/v1/data/large.csv",
                content=bytes(20 << 20),
                headers={"Authorization": "Bearer key"},
                trust_env=False,
            )
            assert sent.json()["bytes"] == 20 << 20
    assert (tmp_path / "errors").read_text() == ""


def test_a_connection_may_be_idle_for_longer_than_a_load_balancer_keeps_it(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        for pause in (0, 62):
            time.sleep(pause)
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            reply = b""
            while b"}" not in reply:
                reply += connection.recv(1000) or pytest.fail("it was closed")
            assert reply.startswith(b"HTTP/1.1 200")


def test_two_servers_share_a_queue_through_transaction_pooling(trained, tmp_path, bucket):
    url, port = sa.make_url(bucket["SHARDREC_DATABASE_URL"]), free_port()
    pooled = bucket | {"SHARDREC_DATABASE_URL": url.set(port=port).render_as_string(False)}
    first, second = copy_of(tmp_path, trained), Home(tmp_path / "second", tmp_path)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "users").write_text(f'"{url.username}" "{url.password}"')
        Path(folder, "settings").write_text(PGBOUNCER.format(url=url, port=port))
        with listening(port, [*AS_OWNER, need("pgbouncer"), "--quiet", "settings"], cwd=folder):
            command(first, "migrate", "--data-root=.", **pooled)
            with serving(first, **pooled) as one, serving(second, **pooled) as other:
                job = one.call("POST", "models/clicks/export", {"bits": 8, "keep": 1}, 202)

                def work(step):
                    server = (one, other)[step % 2]
                    server.ask("clicks", "events", events=[{"user": "new", "item": f"i{step}"}])
                    server.call("PUT", "models/clicks/live", {"version": 1 + step % 2})
                    return server.call(
                        "POST", "jobs", JOB, 202, headers={"Idempotency-Key": "once"}
                    )["id"]

                with ThreadPoolExecutor(4) as pool:
                    assert len(set(pool.map(work, range(40)))) == 1
                assert len(other.call("GET", "models/clicks/users/new")["history"]) == 40
                assert other.job_when(job["id"], "succeeded", "failed")["result"]["version"] == 3
                command(second, "backup", tmp_path / "backup", **pooled)
                for each in other.call("GET", "jobs")["jobs"]:
                    other.job_when(each["id"], "succeeded")
    for server in (one, other):
        assert '"level":"error"' not in server.log.read_text()
        assert "cannot be used" not in server.log.read_text()


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_is_not_unicode_is_refused_by_name(home, postgres, encoding):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0")
    wrong = f"{url.rpartition('/')[0]}/{encoding.lower()}"
    for arguments in (["serve", "--role=inference"], ["jobs", "list"]):
        refusal = command(home, *arguments, status=1, SHARDREC_DATABASE_URL=wrong).stderr
        assert f"has the encoding {encoding}" in refusal
