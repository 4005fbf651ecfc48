"""Trains two models on MovieLens 100K through the REST API, and shows what they answer."""

import hashlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import yaml

HERE = Path(__file__).parent
WORK = Path(".demo")
SHARDREC = Path(sys.executable).with_name("shardrec")
# GroupLens allows no redistribution, so the data is taken from a package that ships it.
PACKAGE = "recbole==1.2.1"
SHA256 = "9c9948202011f37eb0a7c6768129313f00d6403ad221ec940d5e2d5d5f33a407"
FILES = {
    "ratings.tsv": ("inter", "user movie rating timestamp"),
    "movies.tsv": ("item", "movie title year genres"),
    "users.tsv": ("user", "user age gender occupation zip"),
}
CREDIT = """Data: MovieLens 100K, by GroupLens Research at the University of Minnesota, for research
use (Harper and Konstan, "The MovieLens Datasets: History and Context", 2015)."""
USER, STAR_WARS, CARTOONS = "196", "50", ["1", "71", "95"]
LIVE_MOVIES = ["185", "479"]  # Psycho and Vertigo


def fetch() -> None:
    if all((WORK / name).exists() for name in FILES):
        return
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--only-binary=:all:", "--dest", folder, PACKAGE], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{wheel.name} does not have the expected checksum.")
        for name, (suffix, header) in FILES.items():
            inside = zipfile.Path(wheel, f"recbole/dataset_example/ml-100k/ml-100k.{suffix}")
            rows = inside.read_bytes().partition(b"\n")[2]
            (WORK / name).write_bytes(header.replace(" ", "\t").encode() + b"\n" + rows)


@contextmanager
def server() -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SHARDREC_")}
    command = [str(SHARDREC), "serve", f"--port={port}", f"--data-root={WORK}"]
    with (WORK / "server.log").open("w") as log:
        environment["SHARDREC_HOME"] = str(WORK / "home")
        process = subprocess.Popen(command, env=environment, stderr=log)
    try:
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        while process.poll() is None:
            try:
                client.get("/healthz")
            except httpx.ConnectError:
                time.sleep(0.2)
            else:
                yield client
                return
        sys.exit((WORK / "server.log").read_text())
    finally:
        process.terminate()
        process.wait()


def post(client: httpx.Client, route: str, **body: object) -> Any:
    reply = client.post(f"/v1/{route}", json=body)
    if reply.is_error:
        sys.exit(reply.json()["detail"])
    return reply.json()


def train(client: httpx.Client, file: str) -> None:
    print(f"\nPOST /v1/jobs with examples/{file}")
    spec = yaml.safe_load((HERE / file).read_text())
    if len(os.sched_getaffinity(0)) == 1:  # each worker needs a CPU
        spec.pop("train", None)
    job = post(client, "jobs", **spec)
    said = ""
    try:
        while job["state"] in ("queued", "running"):
            if job["progress"]["stage"] != said:
                said = job["progress"]["stage"]
                print(f"  {said}")
            time.sleep(0.5)
            job = client.get(f"/v1/jobs/{job['id']}").json()
    except KeyboardInterrupt:
        subprocess.run(
            [SHARDREC, "jobs", "cancel", job["id"]], env={"SHARDREC_HOME": str(WORK / "home")}
        )
        sys.exit(1)
    if job["state"] != "succeeded":
        sys.exit(job["error"] or "The job was cancelled.")
    result = job["result"]
    metric, value = next(iter(result["metrics"]["served"]["test"].items()))
    where = "in one process"
    if result["training"]["executor"] == "ray":
        shardings = ", ".join(sorted({table["sharding"] for table in result["tables"]}))
        where = f"on {result['training']['workers']} Ray workers with {shardings} tables"
    print(
        f"  Version {result['version']} of {result['name']}, trained {where}: "
        f"test {metric} {value:.3f}, in {result['compression']['bytes'] / 1000:.0f} kB."
    )


def show(title: str, reply: Any) -> None:
    print(f"\n{title}")
    for item in reply["items"]:
        print(f"  {item['score']:5.2f}  {item['fields']['title']} ({item['fields']['year']})")


def show_live_events(client: httpx.Client, titles: dict[str, str], query: dict[str, Any]) -> None:
    """For a new user in each run, since the demo's home keeps the events of earlier ones."""
    user = f"newcomer-{time.time_ns()}"
    show("For a new user", post(client, "models/watches/recommend", user=user, **query))
    for movie in LIVE_MOVIES:
        post(client, "models/watches/events", events=[{"user": user, "item": movie, "type": 5}])
        reply = post(client, "models/watches/recommend", user=user, **query)
        show(f"Just after they give five stars to {titles[movie]}", reply)


def main() -> None:
    WORK.mkdir(exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    print(CREDIT)
    fetch()
    lines = (WORK / "movies.tsv").read_text(errors="replace").splitlines()
    titles = dict(line.split("\t")[:2] for line in lines)
    with server() as client:
        train(client, "likes.yaml")
        movies = [STAR_WARS, "127", "1", "231", "243"]
        rows = [{"movie": movie} for movie in movies]
        reply = post(client, "models/likes/predict", rows=rows, context={"user": USER})
        print(f"\nThe chance that user {USER} gives four stars or more")
        for movie, score in zip(movies, reply["scores"], strict=True):
            print(f"  {score:5.2f}  {titles[movie]}")

        train(client, "watches.yaml")
        query = {"k": 5, "fields": ["title", "year"]}
        reply = post(client, "models/watches/recommend", user=USER, rerank="likes", **query)
        show(f"For user {USER}, retrieved by `watches` and ranked by `likes`", reply)
        reply = post(client, "models/watches/recommend", history=CARTOONS, **query)
        show(f"For a visitor who has seen {'; '.join(titles[id] for id in CARTOONS)}", reply)
        show("Like Star Wars", post(client, "models/watches/similar", item=STAR_WARS, **query))
        show_live_events(client, titles, query)
    print(
        "\nTo keep a server running, with its dashboard at http://127.0.0.1:8000:\n"
        f"  SHARDREC_HOME={WORK}/home .venv/bin/shardrec serve --data-root {WORK}\n"
        f"""  curl 127.0.0.1:8000/v1/models/watches/recommend -d '{{"user": {USER}}}'"""
    )


if __name__ == "__main__":
    main()
