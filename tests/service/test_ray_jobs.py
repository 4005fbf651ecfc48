"""The queue against a Jobs API that refuses, hangs or is full. A real one is in tests/e2e."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from recommender.config.loader import parse_job
from service.jobs import launchers
from service.jobs.queue import JobQueue
from tests.support import shop
from tests.support.processes import wait_for
from training.read.paths import DataRoot


class JobsApi(BaseHTTPRequestHandler):
    def do_GET(self):
        head = self.server
        if self.path.startswith("/api/v0/nodes"):
            self.hang_if_told("nodes")
            nodes = [{"state": "ALIVE", "resources_total": head.resources}]
            self.reply(head.nodes_status, json.dumps({"data": {"result": {"result": nodes}}}))
        elif self.path.split("/")[-1] in head.accepted:
            self.reply(200, '{"status": "RUNNING"}')
        else:
            self.reply(404, "No such job")

    def do_POST(self):
        head, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        self.hang_if_told("submit")
        head.submissions += 1
        status = head.statuses.pop(0) if len(head.statuses) > 1 else head.statuses[0]
        if status == 200:
            head.accepted.add(json.loads(body)["submission_id"])
        self.reply(status, "Traceback (most recent call last):\n  ...\nValueError: not today\n")

    def hang_if_told(self, call):
        if self.server.hangs_on == call:
            self.server.is_hanging.set()
            self.server.released.wait(60)

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def head(monkeypatch):
    monkeypatch.setattr(launchers, "_RESUBMIT_SECONDS", 0, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), JobsApi) as server:
        server.resources, server.nodes_status, server.statuses = {"CPU": 4}, 200, [200]
        server.accepted, server.submissions, server.hangs_on = set(), 0, None
        server.is_hanging, server.released = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def jobs(home, head):
    return JobQueue(home.state, f"http://127.0.0.1:{head.server_port}")


@pytest.fixture
def submit(home, jobs):
    def submit(name="m", **train):
        return jobs.submit(
            parse_job(shop.but(shop.CLICKS, name=name, train=train)), DataRoot(home.data)
        ).id

    return submit


def after_a_while(jobs, id):
    for _ in range(10):
        jobs.advance()
    return jobs.get(id)


def test_a_cluster_that_refuses_our_token_fails_the_job(head, jobs, submit):
    head.nodes_status = 401
    assert "RAY_AUTH_TOKEN" in after_a_while(jobs, submit()).error


@pytest.mark.parametrize(("status", "submissions"), [(400, 1), (500, 5)])
def test_a_rejected_job_fails_with_rays_reason_and_can_be_resumed(
    head, jobs, submit, status, submissions
):
    head.statuses = [status]
    job = after_a_while(jobs, submit())
    assert (job.state, head.submissions) == ("failed", submissions)
    assert job.error.endswith(f"It answered {status}: ValueError: not today")
    head.statuses = [200]
    assert after_a_while(jobs, jobs.resume(job.id).id).state == "running"


def test_a_head_that_is_still_starting_is_given_time(head, jobs, submit):
    head.statuses = [500, 500, 200]
    assert (after_a_while(jobs, submit()).state, head.submissions) == ("running", 3)


@pytest.mark.parametrize("call", ["nodes", "submit"])
def test_a_head_that_hangs_holds_up_no_submit_or_cancel(head, jobs, submit, call):
    first, head.hangs_on = submit(), call
    with ThreadPoolExecutor(1) as pool:
        advancing = pool.submit(jobs.advance)
        wait_for(head.is_hanging.is_set)
        assert jobs.cancel(submit("other")).state == "cancelled"
        jobs.cancel(first)
        jobs.settle()
        assert not advancing.done()
        head.released.set()
    advancing.result()
    if call == "nodes":  # the cancel came first, so the job must not start after all
        assert (jobs.get(first).state, head.submissions) == ("cancelled", 0)


@pytest.mark.parametrize(
    ("resources", "trains", "started"),
    [
        ({"CPU": 4}, [{}, {}, {}], 2),
        ({"CPU": 4}, [{}, {"workers": 3}], 1),
        ({"CPU": 4}, [{"workers": 9}, {}], 1),
        ({"CPU": 64, "GPU": 4}, [{"workers": 2}] * 3, 2),
        ({"CPU": 64, "GPU": 4}, [{}, {"workers": 1}], 1),
        ({"CPU": 4, "GPU": 4}, [{}, {"device": "cpu", "workers": 4}], 2),
    ],
)
def test_jobs_start_while_there_is_room_of_the_kind_that_they_need(
    head, jobs, submit, resources, trains, started
):
    head.resources = resources
    ids = [submit(f"m{number}", **train) for number, train in enumerate(trains)]
    jobs.advance()
    assert [jobs.get(id).state == "running" for id in ids] == [n < started for n in range(len(ids))]
