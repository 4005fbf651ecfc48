"""The commands that need no Ray."""

import json
import os
import shutil

import pandas as pd
import pytest

from tests.support import shop
from tests.support.processes import command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "none.yaml"], "Cannot read the job file"),
        (["export", "clickz"], "Did you mean 'clicks'?"),
        (["export", "clicks", "--bits", "3"], "bits: should be"),
        (["jobs", "show", "x"], "There is no job 'x'"),
        (["models", "delete", "clicks", "1"], "is live"),
        (["recommend", "buys"], "--user ID or --all-users"),
    ],
)
def test_bad_input_is_one_line_and_status_2(copied, arguments, message):
    done = command(copied, *arguments, status=2)
    assert message in done.stderr and done.stderr.count("\n") == 1 and not done.stdout


def test_a_bad_row_fails_the_job_before_ray_and_leaves_nothing(here):
    (here.data / "log.csv").write_text("u,y\na,1\nb,2\n")
    job = {"name": "m", "task": "binary", "data": {"train": "log.csv"}, "label": "y", "user": "u"}
    done = command(here, "train", here.job_file(job), "--json", status=2)
    assert "log.csv, line 3, column 'y'" in json.loads(done.stdout)["error"]
    assert not [*here.path.glob("jobs/*/*/"), *here.path.glob("models/*/*")]


def test_more_workers_than_cpus(here, data):
    job = shop.but(
        shop.CLICKS | {"data": {"train": str(data / "log.csv")}, "features": {}},
        train={"workers": 4000},
    )
    assert (
        "4000 workers need 4000 CPUs" in command(here, "train", here.job_file(job), status=2).stderr
    )


def test_plan_for_gpus_that_are_not_here(home):
    job = home.job_file(
        shop.but(
            shop.CLICKS, features={"user": {"placement": "cached"}}, train={"optimizer": "adam"}
        )
    )
    plan = json.loads(command(home, "plan", job, "--gpus", 4, "--gpu-memory", 16, "--json").stdout)
    assert (plan["workers"], [t["kernel"] for t in plan["tables"][:2]]) == (
        4,
        ["fused_uvm_caching", "fused"],
    )
    assert not home.path.exists()


def test_export_and_manage_versions(copied):
    assert (
        "smaller than fp32"
        in command(copied, "export", "clicks", "--bits=2", "--keep=0.5", "--promote").stdout
    )
    assert json.loads(command(copied, "models", "rollback", "clicks", "--json").stdout)["live"] == 1
    assert "live" in command(copied, "models", "promote", "clicks", 3).stdout.splitlines()[3]
    assert len(command(copied, "models", "delete", "clicks", 1).stdout.splitlines()) == 3
    assert command(copied, "models", "list").stdout.splitlines()[2].split() == ["clicks", "3", "2"]
    id = command(copied, "jobs", "list").stdout.splitlines()[1].split()[0]
    assert "Published version 3" in command(copied, "jobs", "logs", id).stdout


def test_the_same_commands_through_a_server(server, served_home):
    for arguments in (
        ["models", "list"],
        ["models", "show", "buys", "--version=1"],
        ["jobs", "list"],
    ):
        local, remote = (
            command(served_home, *arguments, "--json", *more).stdout
            for more in ([], ["--server", server.url])
        )
        assert local == remote
    assert (
        "no model" in command(served_home, "export", "x", "--server", server.url, status=2).stderr
    )


def test_predict_keeps_an_earlier_output_when_a_row_is_bad(trained, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("user,item,wait,score\nu1,i1,2,x\n")
    command(trained, "predict", "clicks", rows, "--output", out := tmp_path / "out.parquet")
    rows.write_text("user,item,wait\nu1,i1,2\nu1,i1,soon\n")
    assert (
        "line 3, column 'wait'"
        in command(trained, "predict", "clicks", rows, "--output", out, status=2).stderr
    )
    assert list(pd.read_parquet(out)) == ["user", "item", "wait", "input_score", "score"]
    assert sorted(os.listdir(tmp_path)) == ["out.parquet", "rows.csv"]


def test_the_wrong_fbgemm_build_stops_the_first_command_with_its_repair(here):
    assert "FAIL" not in command(here, "doctor").stdout
    if shutil.which("nvidia-smi"):
        pytest.skip("with a driver, the CUDA build is not wrong")
    (docs := here.data / "site/fbgemm_gpu/docs").mkdir(parents=True)
    (docs.parent / "__init__.py").write_text("raise OSError('libcuda.so.1')")
    (docs / "target.default.json.py").write_text('{"version": "1.8.0", "variant": "cuda"}')
    line = command(here, "serve", status=1, PYTHONPATH=str(here.data / "site")).stderr
    assert (
        line.endswith("--force-reinstall --no-deps fbgemm-gpu-cpu==1.8.0\n")
        and line.count("\n") == 1
    )
    assert line in command(here, "doctor", status=1, PYTHONPATH=str(here.data / "site")).stdout


def test_scoring_scored_rows_loses_no_column_and_json_is_the_rest_reply(copied, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("user,item,input_score,score\nnew,i1,a,b\n")
    (link := tmp_path / "link.csv").symlink_to(target := tmp_path / "out.csv")
    command(copied, "predict", "clicks", rows, "--output", link)
    (row,) = pd.read_csv(target).to_dict("records")
    assert (row["input_score"], row["input_input_score"]) == ("a", "b")
    reply = json.loads(command(copied, "predict", "clicks", rows, "--json").stdout)
    assert reply["scores"] == pytest.approx([row["score"]]) and "user" in reply["unknown"][0]


def test_predict_reads_the_code_page_that_its_job_named_and_utf_8_too(here):
    log = pd.DataFrame({"drink": ["чай", "кофе"] * 500, "y": [1, 0] * 500})
    log.to_csv(here.data / "cp1251.csv", encoding="cp1251")
    log.to_csv(here.data / "utf-8.csv")
    data = {"train": "cp1251.csv", "format": {"encoding": "cp1251"}, "allow": "leak"}
    here.train(
        {"name": "m", "task": "binary", "label": "y", "features": {"drink": "id"}, "data": data}
    )
    for name in ("cp1251.csv", "utf-8.csv"):
        reply = json.loads(command(here, "predict", "m", name, "--json").stdout)
        assert reply["scores"][0] > 0.5 > reply["scores"][1] and not any(reply["unknown"])


def test_plan_for_data_that_is_not_here(here):
    job = here.job_file(shop.but(shop.CLICKS, features={"user": {"placement": "memory"}}))
    ids = [f"--ids={each}" for each in ("user=5000000", "item=1000", "tags=50", "city=9")]
    plan = json.loads(command(here, "plan", job, "--rows", 10**9, *ids, "--json").stdout)
    rows = {table["name"]: table["rows"] for table in plan["tables"]}
    assert (plan["rows"]["train"], rows["user"], rows["item"]) == (10**9, 5_000_001, 1001)
    assert "'city' too" in command(here, "plan", job, "--rows", 9, *ids[:3], status=2).stderr
