import json

import pytest

from tests.support import shop
from tests.support.compose import Compose, need_namespaces
from tests.support.image import ENCODER
from tests.support.processes import SLOW_AGENTS, wait_for

pytestmark = pytest.mark.alone

JOB = shop.but(
    shop.CLICKS, train={"workers": 2, "epochs": 2, "batch_size": 32, "checkpoint_seconds": 0.3}
)


@pytest.fixture
def cluster(tmp_path, image):
    need_namespaces()
    with Compose(tmp_path, image=image) as compose:
        # Ray counts a card here that FBGEMM cannot use.
        worker = compose.containers["ray-worker-1"]
        compose.containers["ray-worker-1"] = worker | {
            "command": [*worker["command"], "--num-gpus=1"]
        }
        # And this node is as slow to start as on a busy host.
        (tmp_path / "token").mkdir()
        (tmp_path / "token/sitecustomize.py").write_text(SLOW_AGENTS)
        slow = worker["environment"] | {"PYTHONPATH": "/token"}
        compose.containers["ray-worker-2"] = worker | {"environment": slow}
        compose.up()
        yield compose


def test_a_job_outlives_a_host_and_the_head_and_is_served_by_the_replica(cluster, data):
    admin, caller = ((cluster.folder / "keys" / name).read_text() for name in ("admin", "api"))

    def api(method, route, **options):
        return (
            cluster.call(method, f"api:8000/v1/{route}", admin, **options).raise_for_status().json()
        )

    def job_when(*states):
        return wait_for(lambda: (job := api("GET", f"jobs/{id}"))["state"] in states and job, 300)

    assert cluster.call("GET", "ray-head:8265/api/jobs/", None).status_code == 401
    assert cluster.call("GET", "api:8000/v1/jobs", caller).status_code == 403
    for name in ("log.csv", "items.csv", "users.csv"):
        api("PUT", f"data/{name}", content=(data / name).read_bytes())

    id = api("POST", "jobs", json=JOB)["id"]
    wait_for(lambda: api("GET", f"jobs/{id}")["progress"]["stage"] == "launching")
    for name in ("ray-head", "ray-worker-1", "ray-worker-2"):  # a raylet ends soon after its head
        cluster.kill(name)
    assert "Ray head was lost" in job_when("failed")["error"]
    for name in ("ray-head", "ray-worker-1", "ray-worker-2"):
        cluster.start(name)
        cluster.wait_until_healthy(name)

    def hosts_with_cpus():
        cluster.restart_the_stopped()
        token = (cluster.folder / "token/ray").read_text()
        reply = cluster.call("GET", "ray-head:8265/api/v0/nodes", token)
        nodes = reply.json()["data"]["result"]["result"] if reply.is_success else []
        return sum(n["state"] == "ALIVE" and "CPU" in n["resources_total"] for n in nodes)

    wait_for(lambda: hosts_with_cpus() == 2)
    api("POST", f"jobs/{id}/resume")
    wait_for(lambda: list(cluster.folder.glob("data/home/jobs/*/checkpoints/step-*")))
    cluster.kill("ray-worker-2")
    cluster.start("ray-worker-2")
    job = job_when("succeeded", "failed")
    assert job["error"] is None and job["result"]["training"]["restarts"] >= 1
    assert any(note.startswith("Training is on CPU: ") for note in job["result"]["notes"])
    starts = (cluster.folder / "data/home/jobs" / id / "starts.jsonl").read_text().splitlines()
    assert set(json.loads(starts[0])["hosts"]) == {
        cluster.addresses[f"ray-worker-{n}"] for n in (1, 2)
    }

    rows = {"rows": [{"user": "u1", "item": item} for item in ("i1", "i2")]}
    reply = cluster.call(
        "POST", "inference:8000/v1/models/clicks/predict", caller, json=rows
    ).json()
    assert reply["version"] == 1 and reply["scores"][0] > 0.5 > reply["scores"][1]

    def listed():
        route = "inference:8000/v1/models/clicks/recommend"
        reply = cluster.call("POST", route, caller, json={"user": "u1"}).json()
        return [item["id"] for item in reply["items"]]

    bought, sold_out, *others = listed()
    shop_key = (cluster.folder / "keys/events").read_text()
    events = {"events": [{"user": "u1", "item": bought}]}
    sent = cluster.call("POST", "api:8000/v1/models/clicks/events", shop_key, json=events)
    assert sent.json()["accepted"] == 1
    api("PATCH", "models/clicks/items", json={"items": [{"id": sold_out, "hidden": True}]})
    wait_for(lambda: listed()[:8] == others)
    wait_for(lambda: api("GET", "models/clicks/online")["versions"][0]["users"] == 1)
    assert not (cluster.folder / "data/home/live.sqlite").exists()


def test_the_image_has_its_text_encoder_and_a_replica_cannot_write(tmp_path, image):
    if image is None:
        pytest.skip("`make test-image` runs this")
    with Compose(tmp_path, image=image) as compose:
        code = (
            "from recommender.features.sentences import hub_revision, sentence_model;"
            f"model = sentence_model({ENCODER!r}, hub_revision({ENCODER!r}, ''), '');"
            "assert model.encode(['a red mug'])[0].shape == (384,)"
        )
        assert compose.run("api", ["python", "-c", code]).wait() == 0
        assert compose.run("api", ["sh", "-c", "test $(id -u) = 1000 && touch /data/a"]).wait() == 0
        assert compose.run("inference", ["touch", "/data/b"]).wait() != 0
