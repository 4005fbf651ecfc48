"""A shop that uses only the REST API, of a server in the test's own process."""

import json
import os
import time
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace

import pandas as pd
from fastapi.testclient import TestClient

from service.api.app import create
from service.api.config import ServerConfig
from tests.support.jobs import Home
from tests.support.processes import REPOSITORY, Server, wait_for

CASES = REPOSITORY / "tests/fixtures/cases"
IN_STOCK = {"column": "stock", "at_least": 1}


@dataclass
class Site(Server):
    home: Home

    def run(self, job):
        """Return the job once it has ended. It runs in a process of its own, as always."""
        return self.finished(self.call("POST", "jobs", job, 202))

    def finished(self, job):
        return self.job_when(job["id"], "succeeded", "failed")

    def train(self, job):
        """Return the result, once any promotion shows."""
        ended = self.run(job)
        assert ended["state"] == "succeeded", ended["error"]
        result = ended["result"]
        if result["promoted"] and result["item"]:
            route = f"/v1/models/{job['name']}/items?limit=1"
            wait_for(lambda: self.http.get(route).json().get("version") == result["version"])
        return result

    def listed(self, verb="popular", model="shop", k=1000, **body):
        return [item["id"] for item in self.ask(model, verb, k=k, **body)["items"]]

    def change(self, id, model="shop", **fields):
        return self.call(
            "PATCH", f"models/{model}/items", {"items": [{"id": id, "fields": fields}]}
        )

    def send(self, *events, model="shop"):
        reply = self.ask(model, "events", events=list(events))
        self.call("PATCH", f"models/{model}/items", {"items": []})  # it waits for the log to apply
        return reply

    def store(self, scenario, status=200, **body):
        return self.call("PUT", f"models/shop/scenarios/{scenario}", body, status)

    def key(self, *scopes, **limits):
        return self.call("POST", "keys", {"name": "test", "scopes": scopes, **limits}, 201)

    def using(self, key, **headers):
        """Return the same site for the holder of a key or a token."""
        http = copy(self.http)
        http.headers = {"Authorization": f"Bearer {key}", **headers}
        return replace(self, http=http)

    def history(self, user, model="shop"):
        return [
            each["item"] for each in self.call("GET", f"models/{model}/users/{user}")["history"]
        ]

    def read(self, name):
        return pd.read_csv(self.home.data / name, dtype=str)

    def write(self, name, frame, age=0):
        """`age` is in seconds."""
        time.sleep(0.02)  # a file's clock is coarser than the log's
        frame.to_csv(self.home.data / name, index=False)
        if age:
            os.utime(self.home.data / name, (time.time() - age,) * 2)


@contextmanager
def site_of(home, role="all"):
    home.path.mkdir(parents=True, exist_ok=True)
    app = create(ServerConfig(home=home.path, data_root=home.data, role=role))
    with TestClient(app, base_url="http://localhost") as http:
        yield Site(None, "http://localhost", http, None, home)


def files_that_hold(text, *paths):
    files = [file for path in paths for file in [path, *path.rglob("*")] if file.is_file()]
    return [file.name for file in files if text in content_of(file)]


def content_of(file):
    if file.suffix == ".parquet":
        return json.dumps(pd.read_parquet(file).astype(str).to_dict("list"))
    return file.read_bytes().decode("latin-1")
