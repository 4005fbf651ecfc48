"""Both clients, against a server with a key."""

import io
import os
import pickle
import re
import subprocess
import sys
import uuid
import venv
from datetime import UTC, datetime
from importlib.metadata import distribution

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement

import shardrec_client as api
from shardrec_client import event_queue
from tests.support import orders, shop
from tests.support.clients import FaultyProxy, connected
from tests.support.jobs import copy_of
from tests.support.processes import REPOSITORY, free_port, serving, wait_for

KEY = "ключ"


@pytest.fixture(scope="module")
def site(tmp_path_factory, trained):
    return copy_of(tmp_path_factory.mktemp("client"), trained)


@pytest.fixture(scope="module")
def keyed_server(site):
    with serving(site, SHARDREC_ADMIN_KEY=KEY) as running:
        yield running


@pytest.fixture
def proxy(keyed_server):
    with FaultyProxy(keyed_server.url) as running:
        yield running


@pytest.fixture(params=["sync", "async"])
def kind(request):
    return request.param


@pytest.fixture
def client(kind, keyed_server):
    with connected(kind, keyed_server.url, KEY, timeout=120) as client:
        yield client


@pytest.fixture
def behind_proxy(kind, proxy):
    with connected(kind, proxy.url, KEY, timeout=120, retries=1) as client:
        yield client


def items_of(client, user):
    return [event["item"] for event in client.user("buys", user)["history"]]


def test_inference_answers_as_the_routes_do(client, keyed_server):
    def same(reply, model, verb, **body):
        assert reply | {"list": ""} == keyed_server.ask(model, verb, **body) | {"list": ""}

    same(client.recommend("buys", user="u1", k=np.int64(3)), "buys", "recommend", user="u1", k=3)
    same(client.similar("buys", "i1", exclude={"i5"}), "buys", "similar", item="i1", exclude=["i5"])
    same(client.together("buys", np.array(["i1"])), "buys", "together", items=["i1"])
    same(client.popular("buys", window="all"), "buys", "popular", window="all")
    rows = [{"user": "u1", "item": "i1"}]
    same(client.predict("clicks", rows), "clicks", "predict", rows=rows)
    frame = pd.DataFrame(rows).assign(wait=np.nan)
    same(client.predict("clicks", frame), "clicks", "predict", rows=rows)
    same(client.explain("clicks", rows), "clicks", "explain", rows=rows)
    same(client.lookup("buys", "item", [["i1"]]), "buys", "lookup", feature="item", bags=[["i1"]])
    assert client.predict("clicks", rows, version=2)["version"] == 2
    assert client.ready()["status"] == "ready" and "shardrec_" in client.metrics()


@pytest.mark.parametrize("id", ["a/b?c#d %2F é", "..", "007"])
def test_an_id_stays_whole_in_a_path(client, id):
    client.change_items("buys", [{"id": id, "fields": {"title": "Odd"}}])
    now = datetime.now(UTC)  # the other client has erased this user, and what they did before
    client.add_events("buys", [{"user": id, "item": id, "time": now}])
    assert client.item("buys", id)["fields"]["title"] == "Odd"
    assert [item["id"] for item in client.search_items("buys", ids=[id, "none"])["items"]] == [id]
    assert len(client.search_items("buys", ids=id)["items"]) == 1
    assert client.search_items("buys", ids=[])["items"] == []
    assert client.user("buys", id)["history"][0]["time"].startswith(f"{now:%Y-%m-%dT%H:%M}")
    client.forget_user("buys", id)
    with pytest.raises(api.NotFoundError):
        client.user("buys", id)


def test_errors_carry_the_problem(client, kind, keyed_server):
    with pytest.raises(api.InvalidRequestError) as caught:
        client.popular("buys", filter=[{"column": "prise", "at_most": 5}])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.field) == (422, "filter[0].column") and error.request_id
    assert str(error) == error.detail and "Did you mean 'price'?" in error.detail
    with pytest.raises(api.ConflictError, match="changed meanwhile"):
        client.promote("clicks", 2, revision="stale")
    with connected(kind, keyed_server.url, "wrong") as other, pytest.raises(api.AccessError):
        other.upload(bytes(5 << 20), "refused.csv")
    nowhere = connected(kind, f"user:secret@127.0.0.1:{free_port()}", retries=0)
    with nowhere as other, pytest.raises(api.UnreachableError, match="reach http://127.0.0.1"):
        other.models()


def test_files_and_frames_are_uploaded(client, site, tmp_path):
    (tmp_path / "my orders é.csv").write_bytes(os.urandom(3 << 20))
    assert client.upload(tmp_path / "my orders é.csv")["path"] == "my orders é.csv"
    assert (site.data / "my orders é.csv").read_bytes() == (
        tmp_path / "my orders é.csv"
    ).read_bytes()
    frame = pd.DataFrame({"sku": ["007", "é"], "price": [1.5, 2.5]})
    for given, path in ((frame, "frames/a.csv"), (frame.set_index("sku"), "frames/b.parquet")):
        client.upload(given, path)
        (table,) = client.sample(path)["tables"]
        assert [table["columns"], *table["rows"]] == [
            ["sku", "price"],
            ["007", "1.5"],
            ["é", "2.5"],
        ]
    with pytest.raises(ValueError, match=".csv or .parquet"):
        client.upload(frame, "a.xlsx")
    with pytest.raises(TypeError, match="data frame"):
        client.upload(io.BytesIO(), "a.csv")


def test_only_what_is_safe_is_sent_again(behind_proxy, client, proxy, site):
    user = uuid.uuid4().hex
    proxy.faults = ["502"]
    assert len(behind_proxy.recommend("buys", user="u1")["items"]) == 10
    proxy.faults = ["502"]
    assert behind_proxy.upload(b"a,b\n", "again.csv")["bytes"] == 4
    proxy.faults = ["lost"]
    reply = behind_proxy.add_events("buys", [{"user": user, "item": "i1", "id": user}])
    assert (reply["accepted"], reply["duplicates"]) == (0, 1)

    proxy.faults = ["lost"]
    with pytest.raises(api.UnreachableError):
        behind_proxy.add_events("buys", [{"user": user, "item": "i2"}])
    assert items_of(client, user) == ["i1", "i2"]
    for version in (1, 2, 1):
        site.registry.promote("clicks", version)
    proxy.faults = ["lost"]
    with pytest.raises(api.UnreachableError):
        behind_proxy.rollback("clicks")
    assert client.model("clicks")["live"] == 2
    client.rollback("clicks")

    proxy.faults = ["502"] * 3
    with pytest.raises(api.UnreachableError, match="answered 502"):
        behind_proxy.models()
    assert proxy.faults == ["502"]


def test_a_retry_sends_what_an_iterator_gave_the_first_time(behind_proxy, client, proxy):
    best, *others = (item["id"] for item in client.recommend("buys", user="u1")["items"])
    proxy.faults = ["502"]
    reply = behind_proxy.recommend("buys", user="u1", k=9, exclude=iter([best]))
    assert [item["id"] for item in reply["items"]] == others
    proxy.faults = ["502"]
    assert behind_proxy.change_items("buys", iter([{"id": best, "hidden": False}]))["accepted"] == 1


def test_a_call_that_times_out_is_not_sent_again(kind, proxy):
    proxy.faults = ["hang"]
    impatient = connected(kind, proxy.url, KEY, timeout=0.5)
    with impatient as client, pytest.raises(api.UnreachableError, match="in time"):
        client.models()
    assert proxy.requests <= 1


def test_a_job_is_queued_once_and_waited_for_through_an_outage(behind_proxy, client, proxy):
    before = client.jobs(limit=1)["total"]
    # The first job holds up the second, which so can be cancelled before it starts.
    first = client.export("stars")
    proxy.faults = ["lost"]
    job = behind_proxy.submit(shop.STARS)
    assert client.jobs(limit=1)["total"] == before + 2
    with pytest.raises(TimeoutError, match="goes on"):
        client.wait(job, timeout=0)
    client.cancel(job["id"])
    client.cancel(first["id"])
    proxy.faults = ["502"] * 3
    seen = []
    with pytest.raises(api.JobFailedError, match="cancelled") as caught:
        behind_proxy.wait(job["id"], on_progress=seen.append)
    assert caught.value.job == seen[-1] and not proxy.faults


def test_a_batcher_loses_nothing_and_counts_nothing_twice(behind_proxy, client, proxy):
    user = uuid.uuid4().hex
    refused = []
    batcher = behind_proxy.event_batcher(
        "buys", batch_size=4, seconds=0.05, on_refused=lambda *given: refused.append(given)
    )
    proxy.faults = ["lost", "502", "lost"]
    for number in range(10):
        batcher.add(user=user, item=f"i{number}", time="soon" if number == 5 else None)
    wait_for(lambda: refused)
    batcher.close()
    assert items_of(client, user) == [f"i{number}" for number in range(10) if number != 5]
    ((event, error),) = refused
    assert event["item"] == "i5" and error.field.endswith(".time")
    with pytest.raises(RuntimeError, match="closed"):
        batcher.add(user=user, item="i1")


def test_a_batcher_hands_back_what_it_cannot_send(behind_proxy, client, proxy, monkeypatch):
    monkeypatch.setattr(event_queue, "MAX_WAITING", 2)
    user = uuid.uuid4().hex
    proxy.faults = ["502"] * 100
    batcher = behind_proxy.event_batcher("buys", seconds=3600)
    with pytest.raises(TypeError, match="object"):
        batcher.add(user=user, item=object())
    batcher.add(user=user, item="i1")
    batcher.add(user=user, item="i2")
    with pytest.raises(api.UnreachableError):
        batcher.add(user=user, item="i3")
    with pytest.raises(api.UnsentEventsError) as caught:
        batcher.close()
    client.add_events("buys", caught.value.events)
    assert items_of(client, user) == ["i1", "i2"]


def test_closing_a_client_sends_its_batchers_events(kind, client, keyed_server):
    user = uuid.uuid4().hex
    with connected(kind, keyed_server.url, KEY, timeout=120) as other:
        batcher = other.event_batcher("buys", seconds=3600)
        with pytest.raises(ValueError, match="surrogate"):
            batcher.add(user="z\udce9", item="i1")
        batcher.add(user=user, item="i1", time=pd.NaT, type=float("nan"))
    assert items_of(client, user) == ["i1"]


def test_a_forked_process_has_its_own_connections_and_events(keyed_server):
    program = f"""
import os, sys, shardrec_client
client = shardrec_client.Client("{keyed_server.url}", "{KEY}", timeout=120, trust_env=False)
events = client.event_batcher("buys", seconds=3600)
events.add(user="forked", item="i1")
client.health()
is_child = os.fork() == 0
id = "i2" if is_child else "i3"
assert {{client.item("buys", id)["id"] for _ in range(100)}} == {{id}}
events.add(user="forked", item=id)
sys.exit(0 if is_child else os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    history = keyed_server.call("GET", "models/buys/users/forked")["history"]
    assert sorted(event["item"] for event in history) == ["i1", "i2", "i3"]


def link_requirements(requirements, packages):
    """Ours stand in for a download."""
    for requirement in map(Requirement, requirements or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            installed = distribution(requirement.name)
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(installed.locate_file(top))
            link_requirements(installed.requires, packages)


def test_the_readmes_example_needs_only_the_client(keyed_server, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [*install, "--no-deps", f"--target={packages}", REPOSITORY / "client"], check=True
    )
    (metadata,) = packages.glob("shardrec_client-*/METADATA")
    required = re.findall("Requires-Dist: (.*)", metadata.read_text())
    assert [Requirement(each).name for each in required] == ["httpx"]
    link_requirements(required, packages)

    (example,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)
    example = example.replace('"http://127.0.0.1:8000"', f'"{keyed_server.url}", "{KEY}"')
    orders.orders(300).to_csv(tmp_path / "orders.csv", index=False)
    done = subprocess.run(
        [python, "-I", "-c", example], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    listed = keyed_server.ask("orders", "recommend", user="17850", k=5)
    assert not listed["fallback"] and done.stdout.strip() == str(listed["items"])
    assert not list(packages.glob("torch*")) and (packages / "shardrec_client/py.typed").exists()
