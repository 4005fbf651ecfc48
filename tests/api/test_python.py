"""`import shardrec`, `shardrec vectors` and MLflow. Their jobs run in processes of their own."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardrec
from shardrec.jobs import _with_files
from tests.support import shop
from tests.support.live import Live
from tests.support.processes import command
from tests.support.site import site_of

LINEAR = {
    "name": "m",
    "task": "retrieval",
    "user": "user",
    "item": "item",
    "model": {"type": "linear"},
}


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_importing_it_loads_no_library_and_every_name_resolves(tmp_path):
    code = "import sys; before = {*sys.modules}; import shardrec; print(*{*sys.modules} - before)"
    loaded = {name.split(".")[0] for name in python(code, tmp_path).stdout.split()}
    assert loaded - sys.stdlib_module_names == {"shardrec"}
    assert all(callable(getattr(shardrec, name)) for name in dir(shardrec))


@pytest.mark.parametrize("path", ["training.py", "embeddings/__init__.py"])
def test_a_users_module_that_hides_a_package_is_named(tmp_path, path):
    (tmp_path / "service").mkdir()  # a folder of data hides nothing
    assert python("import shardrec", tmp_path).returncode == 0
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("raise SystemExit('it was run')")
    message = f"{tmp_path / path.split('/')[0]} hides the package"
    assert message in python("import shardrec", tmp_path).stderr


def test_each_kind_of_frame_becomes_the_same_file(tmp_path):
    columns = {"user": ["7", "A7", None], "price": [1.5, 2.0, 3.0]}
    frames = [
        pd.DataFrame(columns, index=[9, 5, 7]),
        pd.DataFrame(columns).set_index("user"),
        pd.DataFrame(columns | {"user": [7, "A7", None]}),
        pd.DataFrame(columns).astype({"user": "category"}),
        pl.DataFrame(columns),
        pl.DataFrame(columns).cast({"user": pl.Categorical}).lazy(),
        pa.table(columns),
    ]
    for path in _with_files({"data": {"train": frames}}, tmp_path, "")["data"]["train"]:
        assert pl.read_parquet(path).to_dict(as_series=False) == columns
    binned = pd.DataFrame({7: pd.cut([1.5], [0, 2])})
    assert pl.read_parquet(_with_files(binned, tmp_path, "a")).to_dicts() == [{"7": "(0, 2]"}]
    for frame, message in (
        (pd.DataFrame({"a": [1, {}]}), "cannot be read"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "has two columns named 'a'"),
        (pd.DataFrame(), "has no columns"),
    ):
        with pytest.raises(shardrec.InputError, match=f"data.train: this data frame {message}"):
            _with_files({"data": {"train": frame}}, tmp_path, "")


def test_a_frame_is_trained_on_logged_to_mlflow_and_not_left_behind(here, monkeypatch, capfd):
    tracking = f"sqlite:///{here.data}/mlflow.db"
    monkeypatch.chdir(here.data)
    monkeypatch.setattr("tempfile.tempdir", str(here.data))
    variables = {"SHARDREC_HOME": here.path, "MLFLOW_TRACKING_URI": tracking}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, str(value))
    items = pl.DataFrame({"item": ["i0", "i4"], "title": ["Zero", "Four"]})
    job = shop.BUYS | {
        "data": {"joins": [{"path": items, "key": "item", "min_match": 0}]},
        "features": {},
    }
    from mlflow import MlflowClient

    client = MlflowClient(tracking)
    experiment = client.create_experiment("buys", str(here.data / "artifacts"))

    result = shardrec.train(job, data=shop.log().query("click == 1"))
    assert (result.version, result.promoted) == (1, True) and "Epoch 3" in capfd.readouterr().err
    reply = shardrec.load("buys").similar("i0", fields=["title"])
    assert [item["fields"] for item in reply["items"]] == [{"title": "Four"}]
    assert not list(here.data.glob("shardrec-frames-*"))

    (run,) = client.search_runs([experiment])
    assert (run.info.status, run.data.params["model.dim"]) == ("FINISHED", "16")
    assert run.data.metrics["served.valid.ndcg_at_10"] == result.main_value("served", "valid")
    curve = client.get_metric_history(run.info.run_id, "curve.loss")
    assert [point.value for point in curve] == [point.loss for point in result.training.curve]
    (logged,) = (here.data / "artifacts").rglob("result.json")
    assert not {"checks", "notes"} & set(json.loads(logged.read_text()))


def test_mistakes_are_raised_and_a_dead_tracking_server_fails_no_job(here, monkeypatch):
    monkeypatch.setenv("SHARDREC_HOME", str(here.path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://name:secret@127.0.0.1:1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    log = shop.log(2000)
    with pytest.raises(shardrec.InputError, match="has no column 'user'. Did you mean 'users'"):
        shardrec.train(LINEAR, data=log.rename(columns={"user": "users"}))
    with pytest.raises(shardrec.InputError, match="There is no model"):
        shardrec.load("m")

    result = shardrec.train(here.job_file(LINEAR), data=log)
    printed = command(here, "jobs", "logs", result.job).stdout
    assert "Logging to MLflow failed" in printed and "secret" not in printed
    with pytest.raises(shardrec.InputError, match="m has no vectors"):
        shardrec.load("m").vectors("items")


def test_each_verb_gives_the_servers_reply(shop_home, monkeypatch):
    calls = [
        ("clicks", "predict", {"rows": [{"item": "i1"}, {"item": 7}], "context": {"user": "u1"}}),
        ("clicks", "explain", {"rows": [{"item": "i1", "user": "u1"}]}),
        ("clicks", "lookup", {"feature": "item", "bags": [["i1", "new"]]}),
        ("next", "recommend", {"user": "u1", "k": 4, "because": True, "rerank": "clicks"}),
        ("next", "recommend", {"visitor": "v", "scenario": "cheap"}),
        ("next", "similar", {"item": "i3", "fields": ["title"]}),
        ("next", "together", {"items": ["i3", "gone"]}),
        ("next", "popular", {"window": "3d", "k": 2}),
        ("next", "search", {"query": "item 12", "user": "u2"}),
        ("next", "page", {"user": "u1", "widgets": [{"k": 2}, {"verb": "popular"}]}),
        ("next", "audience", {"items": ["i3"], "k": 3}),
    ]
    with site_of(shop_home) as site:
        site.send({"visitor": "v", "item": "i8"}, model="next")
        cheap = {"filter": [{"column": "price", "at_most": 30}]}
        site.call("PUT", "models/next/scenarios/cheap", cheap)
        monkeypatch.setenv("SHARDREC_HOME", str(shop_home.path))
        for name, verb, body in calls:
            preview = {} if name == "clicks" or verb == "audience" else {"preview": True}
            served = site.ask(name, verb, **body, **preview)
            assert rounded(getattr(shardrec.load(name), verb)(**body)) == rounded(served)

    model = shardrec.load("clicks")
    rows = shop.log()[["user", "item", "wait"]].astype({"wait": object})
    assert model.predict(rows)["scores"][-1] == pytest.approx(
        model.predict(rows[-1:].set_index("item"))["scores"][0]
    )
    rows.loc[11_000, "wait"] = "long"
    with pytest.raises(shardrec.InputError, match=r"rows\[11000\].wait"):
        model.predict(rows)
    with pytest.raises(shardrec.InputError, match="Did you mean 'filter'"):
        model.recommend(filters=[])


def rounded(reply):
    return json.loads(json.dumps(reply), parse_float=lambda text: round(float(text), 4))


def test_written_vectors_give_the_models_scores_and_lack_the_erased_and_hidden(
    copied, tmp_path, monkeypatch
):
    live = Live(copied, "buys")
    live.forget("u3")
    live.item("i3", hidden=True)
    command(copied, "vectors", "buys", "--of=items", "--output", tmp_path / "items.parquet")
    items = pd.read_parquet(tmp_path / "items.parquet").set_index("id").vector
    monkeypatch.setenv("SHARDREC_HOME", os.fspath(copied.path))
    users = shardrec.load("buys").vectors("users").to_pandas().set_index("id").vector
    assert (len(users), len(items)) == (shop.USERS - 1, shop.ITEMS + 7)
    assert "u3" not in users and "i3" not in items
    listed = live.recommend("u1")
    assert np.stack(items[listed.ids]) @ users["u1"] == pytest.approx(listed.scores, abs=1e-4)

    for of, count in (("users", shop.USERS), ("items", shop.ITEMS + 8)):
        assert shardrec.load("clicks").vectors(of).num_rows == count
    refusal = command(copied, "vectors", "buys", "--of=items", "--output=a.csv", status=2)
    assert "must end in .parquet" in refusal.stderr


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"dimm": 8}},
        {"model": {"type": "dnc"}},
        {"features": {"price": {"type": "number", "dim": 8}}},
        {"features": {"price": "nmber"}},
        {"features": {"a": {"table": "t", "dim": 8}, "b": {"table": "t", "dim": 4}}},
        {"features": {"User": "id"}},
        {"label": None},
    ],
)
def test_job_files_and_jobs_refuse_alike(empty_site, changes):
    job = shop.CLICKS | changes
    refusal = empty_site.call("POST", "jobs", job, 422)
    for body in ({"job": job}, {"text": json.dumps(job)}):
        assert empty_site.call("POST", "job-files", body, 422)["detail"] == refusal["detail"]
