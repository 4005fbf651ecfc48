"""Schemathesis against the running server."""

import subprocess
import sys
from pathlib import Path

from tests.support.processes import free_port, serving

CONFIG = """
[parameters]
name = "buys"
n = 1
column = "tags"
scenario = "home"

# These routes would refuse `buys`, which has no label, before they did anything.
[[operations]]
include-path-regex = "/(drift|explain)$"
parameters = { name = "clicks" }

[checks]
# A body may fit the schema and still name a file, column or version that is not there.
positive_data_acceptance.enabled = false
# 413 is a refusal too, but not on the default list.
negative_data_rejection.expected-statuses = [400, 401, 403, 404, 405, 409, 413, 422, 429]
"""


def test_no_500_and_no_departure_from_the_document(copied, tmp_path):
    copied.data = tmp_path / "uploads"
    copied.data.mkdir()
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    # With a cluster that is not there, accepted jobs wait, and so also fill the queue.
    cluster = f"--ray-address=http://127.0.0.1:{free_port()}"
    with serving(copied, cluster, SHARDREC_ADMIN_KEY="key") as server:
        run = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--seed=1",
        ]
        options = [
            "--max-examples=25",
            "--phases=coverage,fuzzing",
            "--header=Authorization: Bearer key",
            "--no-color",
        ]
        done = subprocess.run(
            [*run, *options, "--suppress-health-check=all"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, "\n".join(line[:300] for line in done.stdout.splitlines())
        operations = sum(map(len, server.http.get("/openapi.json").json()["paths"].values()))
        assert f"Tested: {operations}\n" in done.stdout
        while (reply := server.http.post("/v1/models/buys/export")).status_code == 202:
            pass
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "30")
    assert '"status":500' not in server.log.read_text()
