"""Two API servers, replicas and a Ray cluster that share only SeaweedFS and PostgreSQL.

The tests share one cluster, and each leaves it whole.
"""

import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support import s3, shop
from tests.support.compose import SERVICES, Compose, need_namespaces
from tests.support.jobs import Home
from tests.support.processes import need, wait_for

pytestmark = pytest.mark.alone

ADMIN = "admin-key"
BUCKET = {
    "SHARDREC_HOME": "/data/home",
    "SHARDREC_STORAGE_URL": "s3://shop/home",
    "AWS_ENDPOINT_URL": "http://store:8333",
    "AWS_ACCESS_KEY_ID": "shardrec",
    "AWS_SECRET_ACCESS_KEY": "store-key",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
DATABASE = {"SHARDREC_DATABASE_URL": "postgresql://shardrec:database-key@database/postgres"}
RAY = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "ray-key"}
SHARDED = shop.but(
    shop.CLICKS,
    features={"user": {"type": "id", "sharding": "row_wise"}},
    train={"workers": 2, "epochs": 2, "batch_size": 64, "checkpoint_seconds": 1},
)
MAKE_BUCKET = "import boto3; boto3.client('s3').create_bucket(Bucket='shop')"
IN_BULK = """
python -m service.node ray --address=ray-head:6379 --num-cpus=0 --object-store-memory=268435456 &
until python -m service.node probe raylet; do sleep 1; done
printf 'user,item\\nu1,i1\\nu2,i7\\n' >pairs.csv
for flag in "" --cluster; do
  shardrec recommend next --all-users $flag --output lists$flag.csv
  shardrec predict next pairs.csv $flag --output scores$flag.csv
done
for name in lists scores; do test -s $name.csv && cmp $name.csv $name--cluster.csv; done
"""


def services(store_folder):
    """Those of docker-compose.yml, without their volumes. Ray's workers do not get the database."""

    def like(name, environment, **changes):
        service = {key: value for key, value in SERVICES[name].items() if key != "volumes"}
        needs = {key: value for key, value in service["depends_on"].items() if key != "secrets"}
        return service | {"environment": environment, "depends_on": needs} | changes

    server = BUCKET | DATABASE | {"SHARDREC_ADMIN_KEY": ADMIN}
    return {
        "store": {
            "command": s3.server_command(store_folder, BUCKET["AWS_SECRET_ACCESS_KEY"], "store"),
            "environment": BUCKET,
            "healthcheck": {"test": ["CMD", "python", "-c", MAKE_BUCKET]},
        },
        "database": like(
            "database", {"POSTGRES_USER": "shardrec", "POSTGRES_PASSWORD": "database-key"}
        ),
        "ray-head": like("ray-head", BUCKET | DATABASE | RAY),
        "ray-worker": like("ray-worker", BUCKET | RAY),
        "api": like("api", server | RAY, deploy={"replicas": 2}),
        "inference": like("inference", server, deploy={"replicas": 2}),
    }


class Cluster(Compose):
    def api(self, method, route, server="api-2", **options):
        reply = self.call(method, f"{server}:8000/v1/{route}", ADMIN, **options)
        assert reply.is_success, reply.text
        return reply.json() if "json" in reply.headers["content-type"] else reply.text

    def ended(self, id):
        def has_ended():
            self.restart_the_stopped()
            return (job := self.api("GET", f"jobs/{id}"))["ended"] and job

        job = wait_for(has_ended, 900)
        assert job["error"] is None, self.api("GET", f"jobs/{id}/logs")
        return job["result"]

    def listed(self, server, user="u1"):
        reply = self.api("POST", "models/clicks/recommend", server, json={"user": user})
        return reply["version"], [item["id"] for item in reply["items"]]

    def connect(self):
        url = DATABASE["SHARDREC_DATABASE_URL"].replace(
            "@database", f"@{self.addresses['database']}"
        )
        return self.as_client(lambda: psycopg.connect(url))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, image, data):
    """It has version 1 of `clicks`, from an upload. The second replica has not been started."""
    need_namespaces()
    need("weed")
    with (
        tempfile.TemporaryDirectory() as store,
        Cluster(tmp_path_factory.mktemp("cluster"), services(Path(store)), image) as cluster,
    ):
        cluster.start("store")
        cluster.wait_until_healthy("store")
        cluster.up(but=["store", "inference-2"])
        for name in ("log.csv", "items.csv", "users.csv"):
            cluster.api("PUT", f"data/{name}", "api-1", content=(data / name).read_bytes())
        quick = shop.but(SHARDED, train={"epochs": 1, "batch_size": 512, "refit": True})
        cluster.ended(cluster.api("POST", "jobs", json=quick)["id"])
        wait_for(lambda: cluster.api("GET", "model-summaries", "inference-1")["models"])
        yield cluster


@contextmanager
def shop_at_work(cluster):
    """Every call to the replica must succeed, and every event that was acknowledged must stay."""
    stop = threading.Event()
    user = f"visitor-{time.time()}"

    def work():
        sent = 0
        while not stop.wait(0.5):
            assert len(cluster.listed("inference-1")[1]) == 10
            events = [{"user": user, "item": f"i{sent % 150}", "id": sent}]
            sent += cluster.api("POST", "models/clicks/events", json={"events": events})["accepted"]
        return sent

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield
        finally:
            stop.set()
    history = cluster.api("GET", f"models/clicks/users/{user}", "inference-1")["history"]
    assert len(history) == working.result() > 0
    print(f"{working.result()} lists and as many events, with no failure.")


def test_a_sharded_job_outlives_its_server_a_node_and_the_store(cluster):
    first = cluster.api("GET", "models/clicks/versions/1")
    (users,) = [table for table in first["tables"] if table["name"] == "user"]
    workers = {cluster.addresses[f"ray-worker-{n}"] for n in (1, 2)}
    assert users["sharding"] == "row_wise"
    assert {shard["host"] for shard in users["shards"]} == workers

    def progress():
        return cluster.api("GET", f"jobs/{id}")["progress"]

    with shop_at_work(cluster), cluster.connect() as database:
        id = cluster.api("POST", "jobs", "api-1", json=SHARDED | {"promote": "always"})["id"]
        wait_for(lambda: progress()["stage"] == "training")
        cluster.kill("api-1")
        wait_for(lambda: progress()["epoch"] == 2)
        cluster.kill("ray-worker-2")
        cluster.start("ray-worker-2")

        # The publish is held up at its first step, until the store is gone.
        wait_for(lambda: progress()["stage"] == "exporting", 600)
        database.execute("LOCK shardrec_versions IN SHARE MODE")
        wait_for(lambda: database.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
        cluster.set_link("store", "down")
        database.commit()
        wait_for(
            lambda: (
                cluster.api("GET", f"jobs/{id}")["state"] != "running"
                or _has_reported(database, id)
            ),
            600,
        )
        assert cluster.api("GET", "model-summaries")["models"][0]["versions"] == [1]
        cluster.set_link("store", "up")

        result = cluster.ended(id)
        assert result["version"] == 2 and result["training"]["restarts"] >= 1
        wait_for(lambda: cluster.listed("inference-1")[0] == 2)
    assert [job["id"] for job in cluster.api("GET", "jobs")["jobs"]].count(id) == 1

    _, (bought, sold_out, *others) = cluster.listed("inference-1")
    cluster.api("POST", "models/clicks/events", json={"events": [{"user": "u1", "item": bought}]})
    cluster.api("PATCH", "models/clicks/items", json={"items": [{"id": sold_out, "hidden": True}]})
    wait_for(lambda: cluster.listed("inference-1")[1][:8] == others)

    assert not cluster.own_folder("inference-2").exists()
    cluster.start("inference-2")
    cluster.wait_until_healthy("inference-2")
    assert cluster.listed("inference-2") == cluster.listed("inference-1")
    for node in ("ray-head", "ray-worker-1", "ray-worker-2"):  # no user's rows stay behind
        assert not list(cluster.own_folder(node).glob("data/home/cache/blobs/*/[!.]*"))


def _has_reported(database, id):
    query = "SELECT FROM shardrec_jobs WHERE id = %s AND outcome IS NOT NULL"
    with database.transaction():
        return database.execute(query, [id]).rowcount


def test_both_nodes_run_the_stages_and_losing_them_all_costs_only_time(cluster, tmp_path):
    here = Home(tmp_path / "home", tmp_path)
    # The unused column gives a small log the size of five partitions.
    file = here.data / "walks.csv"
    shop.walks(length=5, users=5000).assign(unused="x" * 1000).to_csv(file, index=False)
    cluster.api("PUT", "data/walks.csv", content=file.read_bytes())
    job = shop.but(shop.NEXT, train={"workers": 2, "epochs": 1, "refit": False})
    job |= {"data": {"train": "walks.csv"}, "features": {}, "export": {"bits": 8, "keep": 1}}

    def log():
        return cluster.api("GET", f"jobs/{id}/logs")

    with shop_at_work(cluster):
        id = cluster.api("POST", "jobs", json=job)["id"]
        wait_for(lambda: "Tasks of count" in log())
        cluster.kill("ray-worker-1")  # with the only local copy of its partitions
        cluster.start("ray-worker-1")
        wait_for(lambda: cluster.api("GET", f"jobs/{id}")["progress"]["stage"] == "launching", 600)
        for name in ("ray-head", "ray-worker-1", "ray-worker-2"):
            cluster.kill(name)
        metrics = cluster.ended(id)["metrics"]
    for name, alone in here.train(job).metrics.items():
        assert metrics[name]["valid"] == pytest.approx(alone["valid"], abs=2e-3)
    shared = re.findall(r"Tasks of (.+): \d+ on .+, \d+ on", log())
    assert {"ingest", "count", "compress", "fit linear", "ranker examples", "evaluate"} <= set(
        shared
    )
    assert shared.count("ingest") == 1  # the second attempt found the prepared data

    # As a container does, it sees only its own processes. Ray would else take it for the head.
    assert cluster.run("api-1", ["bash", "-ec", IN_BULK], own_processes=True).wait(300) == 0
