import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.support import shop
from tests.support.compose import Compose
from tests.support.jobs import Home
from tests.support.postgres import program
from tests.support.processes import REPOSITORY, SLOW_AGENTS, need, wait_for

pytestmark = pytest.mark.alone

JOB = shop.but(
    shop.CLICKS, train={"workers": 2, "epochs": 2, "batch_size": 32, "checkpoint_seconds": 0.3}
)
IN_BULK = """
python -m service.node ray --address=ray-head:6379 --num-cpus=0 --object-store-memory=268435456 &
until python -m service.node probe raylet; do sleep 1; done
for flag in "" --cluster; do
  shardrec recommend next --all-users $flag --output lists$flag.csv
  shardrec predict next data/files/walks.csv $flag --output scores$flag.csv
done
"""


def test_the_compose_files_are_valid_and_publish_only_our_ports_on_loopback():
    plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    program = ["docker", "compose"] if plugin else [need("docker-compose")]
    files = ["-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml", "--profile", "monitoring"]
    done = subprocess.run(
        [*program, *files, "config", "--format=json"],
        cwd=REPOSITORY,
        capture_output=True,
        check=True,
    )
    services = json.loads(done.stdout)["services"]
    ports = {
        (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert ports == {(name, "127.0.0.1") for name in ("api", "inference", "prometheus")}
    assert services["ray-worker"]["build"]["args"] == {"VARIANT": "cuda"}
    built = [service["image"] for service in services.values() if "build" in service]
    assert sorted(built) == ["shardrec:cpu", "shardrec:cuda"]  # each by one service alone
    ours = [service for service in services.values() if service["image"] in built]
    assert {service["pull_policy"] for service in ours} == {"never"}


def test_the_kuberay_manifest_names_the_ray_that_is_pinned():
    documents = yaml.safe_load_all((REPOSITORY / "deploy/kuberay.yaml").read_text())
    (version,) = [
        document["spec"]["rayVersion"] for document in documents if document["kind"] == "RayCluster"
    ]
    assert f"ray=={version}" in (REPOSITORY / "requirements/cpu.txt").read_text().split()


def test_the_kuberay_manifest_gives_the_shared_volume_to_our_user():
    documents = yaml.safe_load_all((REPOSITORY / "deploy/kuberay.yaml").read_text())
    pods = [
        document["spec"]["template"]["spec"]
        for document in documents
        if document["kind"] == "Deployment"
    ]
    (container,) = [container for pod in pods for container in pod.get("initContainers", [])]
    assert container["securityContext"] == {"runAsUser": 0, "runAsNonRoot": False}
    assert (
        f"chown 1000:1000 {container['volumeMounts'][0]['mountPath']}" in container["command"][-1]
    )


@pytest.fixture
def cluster(tmp_path):
    need("ip")
    need(program("initdb") or "initdb")
    if subprocess.run(
        ["unshare", "--net", "--mount", "--uts", "true"], capture_output=True
    ).returncode:
        pytest.skip("network namespaces need root")
    with Compose(tmp_path) as compose:
        # Ray counts a card here that FBGEMM cannot use.
        worker = compose.containers["ray-worker-1"]
        compose.containers["ray-worker-1"] = worker | {
            "command": [*worker["command"], "--num-gpus=1"]
        }
        # And this node is as slow to start as on a busy host.
        (tmp_path / "slow").mkdir()
        (tmp_path / "slow/sitecustomize.py").write_text(SLOW_AGENTS)
        slow = worker["environment"] | {"PYTHONPATH": str(tmp_path / "slow")}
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


def test_both_nodes_run_the_stages_and_losing_one_costs_only_time(cluster, tmp_path_factory):
    here = Home(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("data"))
    admin = (cluster.folder / "keys/admin").read_text()

    def api(method, route, **options):
        reply = cluster.call(method, f"api:8000/v1/{route}", admin, **options)
        return reply.raise_for_status().json()

    def ended(id):
        return wait_for(lambda: (now := api("GET", f"jobs/{id}"))["ended"] and now, 600)

    # The unused column gives a small log the size of five partitions.
    file = here.data / "walks.csv"
    shop.walks(length=5, users=5000).assign(unused="x" * 1000).to_csv(file, index=False)
    api("PUT", "data/walks.csv", content=file.read_bytes())
    job = shop.but(shop.NEXT, train={"workers": 2, "epochs": 1, "refit": False})
    job |= {"data": {"train": "walks.csv"}, "features": {}, "export": {"bits": 8, "keep": 1}}
    jobs = cluster.folder / "data/home/jobs"

    id = api("POST", "jobs", json=job)["id"]
    metrics = ended(id)["result"]["metrics"]
    for name, alone in here.train(job).metrics.items():
        assert metrics[name]["valid"] == pytest.approx(alone["valid"], abs=2e-3)
    shared = re.findall(r"Tasks of (.+): \d+ on .+, \d+ on", (jobs / id / "log").read_text())
    stages = {
        "ingest",
        "count",
        "examples",
        "compress",
        "fit linear",
        "ranker examples",
        "evaluate",
    }
    assert set(shared) >= stages

    # As a container does, it sees only its own processes. Ray would else take it for the head.
    own_processes = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert cluster.run("api", [*own_processes, "sh", "-ec", IN_BULK]).wait(300) == 0
    for name in ("lists", "scores"):
        spread, alone = (cluster.folder / f"{name}{flag}.csv" for flag in ("--cluster", ""))
        assert spread.read_text() == alone.read_text()
    id = api("POST", "jobs", json=job | {"name": "again"})["id"]
    prepared = jobs / id / "prepared"
    wait_for(lambda: list(prepared.glob("work/log-*/rows/empty.parquet")))
    cluster.kill("ray-worker-1")
    assert not (prepared / "prepared.json").exists()
    wait_for((prepared / "prepared.json").exists)
    api("POST", f"jobs/{id}/cancel")
    undisturbed = here.prepare(job | {"name": "again"}).folder.prepared.path
    for path in undisturbed.rglob("*.safetensors"):
        assert (prepared / path.relative_to(undisturbed)).read_bytes() == path.read_bytes()
