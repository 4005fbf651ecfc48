"""Object storage, SQL and drafts, through the real command and the real server."""

import io
import os

import pandas as pd
import psycopg
import pytest
import yaml

from tests.support import shop
from tests.support.processes import command, serving


def test_a_server_drafts_and_trains_from_a_bucket_and_a_database(here, s3, postgres, monkeypatch):
    address = postgres.new_database()
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", address)
    with psycopg.connect(address) as writer:
        writer.execute(
            "CREATE TABLE items AS SELECT 'i' || n AS item, n % 4 AS brand "
            "FROM generate_series(0, 159) n"
        )
    for folder in ("open", "open-not"):
        s3.put(f"s3://shop/{folder}/log.csv", shop.walks().to_csv(index=False).encode())
    items = {"sql": "SELECT * FROM items", "connection": "shop"}

    with serving(here, "--allow-url", "s3://shop/open") as server:
        refusal = server.call("POST", "drafts", {"path": "s3://shop/open-not/"}, 422)
        assert refusal["field"] == "path" and "--allow-url" in refusal["detail"]
        assert "outside" in server.call("POST", "drafts", {"path": "../*"}, 422)["detail"]
        mistyped = {"path": "s3://shop/open/", "user": "usr"}
        assert server.call("POST", "drafts", mistyped, 422)["field"] == "user"

        draft = server.call("POST", "drafts", {"path": ["s3://shop/open/", items]})
        assert (draft["job"]["time"], draft["job"]["features"]) == ("at", {"brand": "id"})
        assert "data.joins: 100% of the rows find their key" in draft["notes"]
        job = draft["job"] | {"model": {"type": "linear"}, "features": {}}
        server.call("POST", "jobs", shop.but(job, data={"train": "s3://shop/open-not"}), 422)
        done = server.job_when(server.call("POST", "jobs", job, 202)["id"], "succeeded", "failed")
        assert done["result"]["checks"]["joins"][0]["match_rate"] == 1
        assert len(server.ask("open", "recommend", user="u1", fields=["brand"])["items"]) == 10

    secrets = [s3.secret, psycopg.conninfo.conninfo_to_dict(address)["password"]]
    for path in filter(os.path.isfile, here.data.rglob("*")):
        assert not any(secret.encode() in path.read_bytes() for secret in secrets), path
    assert not list(here.path.rglob("shardrec-data-*"))


def test_init_and_predict_read_a_bucket_and_write_to_it(trained, s3):
    rows = shop.log(300)
    s3.put("s3://shop/new/rows.parquet", rows.to_parquet())
    job = yaml.safe_load(command(trained, "init", "s3://shop/new/").stdout)
    assert (job["data"]["train"], job["label"]) == ("s3://shop/new/", "click")
    command(
        trained, "predict", "clicks", "s3://shop/new/*.parquet", "--output", "s3://shop/out.csv"
    )
    scored = pd.read_csv(io.BytesIO(s3.get("s3://shop/out.csv")))
    expected = trained.load("clicks").predictor.predict(rows.to_dict("records")).scores
    assert scored.score.tolist() == pytest.approx(expected, abs=1e-6)
