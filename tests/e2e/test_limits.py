"""Slow and endless requests, and too many, against a server on loopback."""

import json
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support.processes import serving, wait_for

pytestmark = pytest.mark.alone

PREDICT = b"POST /v1/models/clicks/predict HTTP/1.1\r\nHost: localhost\r\n"
UPLOAD = b"PUT /v1/data/slow.csv HTTP/1.1\r\nHost: localhost\r\n"
# The command, with limits that a test can reach quickly.
IMPATIENT = """#!{python}
from service.api import connections, middleware, processes
from service.cli.main import main

connections.PAUSE_SECONDS, connections.BODY_SECONDS = 2, 4
middleware.MAX_BUFFERED_BYTES = 4 << 20
processes.MAX_CONNECTIONS = 300
main()
"""


@pytest.fixture(scope="module")
def impatient(served_home, tmp_path_factory):
    program = tmp_path_factory.mktemp("impatient") / "shardrec"
    program.write_text(IMPATIENT.format(python=sys.executable))
    program.chmod(0o755)
    with serving(served_home, program=program) as server:
        yield server


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=90)
    connection.sendall(sent)
    return connection


@contextmanager
def connections(server, count, sent):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with ExitStack() as stack:
        yield [stack.enter_context(connect(server, sent)) for _ in range(count)]


def length(size):
    return b"Content-Length: %d\r\n\r\n" % size


def answers_newcomers(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        replies = http.get("/healthz"), http.post("/v1/models/clicks/predict", json={"rows": [{}]})
    return [reply.status_code for reply in replies] == [200, 200]


def test_half_sent_bodies_hold_up_nobody(server):
    with connections(server, 2100, PREDICT + length(100) + b"{"):
        assert answers_newcomers(server)


def test_no_deadline_is_past_a_minute():
    from service.api.connections import BODY_SECONDS, PAUSE_SECONDS

    assert PAUSE_SECONDS < BODY_SECONDS < 60


def test_a_request_that_stalls_is_ended(impatient, served_home):
    stalled = [
        b"",
        PREDICT,
        PREDICT + length(100) + b"{",
        PREDICT + b"Transfer-Encoding: chunked\r\n\r\n5\r\nab",
        UPLOAD + length(100) + b"a,b",
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\nGET /heal",
    ]
    for connection in [connect(impatient, sent) for sent in stalled]:
        with connection:
            received = connection.makefile("rb").read()
        assert b"HTTP/1.1 408" in received and b"application/problem+json" in received
    wait_for(lambda: not list(served_home.data.glob(".upload-*")))


def trickle(server, start):
    """A byte every half second, for longer than a body may take. Returns the first reply."""
    with connect(server, start) as connection:
        connection.settimeout(0.5)
        for _ in range(60):
            with suppress(TimeoutError):
                return connection.recv(100)
            connection.sendall(b"x")


def test_a_trickle_is_ended_too_unless_it_is_an_upload(impatient):
    starts = [PREDICT + b"X-Slow: ", PREDICT + length(100), UPLOAD + length(12)]
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(trickle, [impatient] * 3, starts)
    assert [reply.split()[1] for reply in replies] == [b"408", b"408", b"201"]


def test_a_reply_that_nobody_reads_is_dropped(impatient):
    body = json.dumps({"feature": "tags", "bags": [[1] * 10_000] * 100}).encode()
    request = PREDICT.replace(b"predict", b"lookup") + length(len(body)) + body
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", impatient.http.base_url.port))
        connection.sendall(request)
        assert connection.recv(12) == b"HTTP/1.1 200"
        port, process = connection.getsockname()[1], psutil.Process(impatient.process.pid)
        wait_for(lambda: all(each.raddr[1:] != (port,) for each in process.net_connections()), 60)


def test_past_the_most_connections_the_most_silent_one_gives_way(impatient):
    with connections(impatient, 310, PREDICT) as (first, *_):
        assert answers_newcomers(impatient)
        assert first.recv(100).split()[1] in (b"503", b"408")


def test_buffered_bodies_have_a_limit_in_all_that_small_requests_do_not_feel(impatient):
    part = PREDICT + length(4 << 20) + b" " * (3 << 20)
    with connections(impatient, 2, part) as both:
        assert answers_newcomers(impatient)
        assert sorted(each.recv(100).split()[1] for each in both) == [b"408", b"503"]
    padded = b'{"rows": []}' + b" " * (3 << 20)
    wait_for(lambda: impatient.http.post("/v1/models/clicks/predict", content=padded).is_success)


@pytest.mark.parametrize(
    "start",
    [
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX-Long: ",
        b"GET /",
        PREDICT + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX-Trailer: ",
    ],
    ids=["header", "path", "trailer"],
)
def test_a_head_without_end_is_cut_off(server, start):
    with connect(server, start) as connection, pytest.raises(ConnectionError):
        for _ in range(64):
            connection.sendall(b"x" * (1 << 20))


def test_a_path_that_needs_no_key_takes_no_large_body(server):
    with connect(
        server, b"POST /healthz HTTP/1.1\r\nHost: localhost\r\n" + length(1 << 20)
    ) as connection:
        assert connection.recv(100).split()[1] == b"413"


def answers_when_sent_ahead(server, count):
    """How many of `count` requests, sent all at once, are answered before the connection ends."""
    probe, last = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n", b"Connection: close\r\n\r\n"
    received = b""
    # A socket that is closed with bytes unread ends in a reset, and timing decides if any are.
    with connect(server) as connection, suppress(ConnectionError):
        connection.sendall((probe + b"\r\n") * (count - 1) + probe + last)
        while block := connection.recv(1 << 16):
            received += block
    return received.count(b"HTTP/1.1 200")


def test_some_requests_may_be_sent_ahead(server):
    assert answers_when_sent_ahead(server, 32) == 32


@pytest.mark.parametrize("count", [1000, 20_000], ids=["in one read", "in several"])
def test_too_many_requests_sent_ahead_end_the_connection(server, count):
    assert answers_when_sent_ahead(server, count) < count
    assert answers_newcomers(server)


def test_the_limit_on_a_head_leaves_the_body_out(server):
    body = {"rows": [{"unused": "x" * 100_000}]}
    server.call("POST", "models/clicks/predict", body, headers={"Cookie": "x" * 60_000})
    server.call("GET", "models", status=431, headers={"Cookie": "x" * 70_000})
