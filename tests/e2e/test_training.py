"""Jobs on the embedded Ray. Each start takes half a minute, so each test checks a whole story."""

import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from service.jobs.queue import JobQueue
from tests.support import shop
from tests.support.jobs import Home
from tests.support.processes import (
    REPOSITORY,
    SHARDREC,
    command,
    environment,
    need,
    processes_of,
    serving,
    wait_for,
)

pytestmark = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="two workers need two CPUs"
)
LONG = shop.but(
    shop.CLICKS, train={"workers": 2, "epochs": 2, "batch_size": 32, "checkpoint_seconds": 0.3}
)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, data):
    return Home(tmp_path_factory.mktemp("undisturbed"), data).train(LONG).metrics["fp32"]["test"]


@pytest.fixture(autouse=True)
def nothing_is_left(home):
    yield
    try:
        wait_for(lambda: not processes_of(home), 30)
    finally:
        for process in processes_of(home):
            print("Left:", process, process.cmdline())
            process.kill()
    assert not list(home.path.glob("jobs/*/ray-scratch"))


def in_mid_epoch(home):
    """The job, once it has a checkpoint from inside an epoch."""
    saved = wait_for(lambda: list(home.path.glob("jobs/*/checkpoints/step-*-000000")))
    return saved[0].parents[1].name


def second_ranks(home, id):
    """The process of rank 1 in each start of the workers."""
    log = JobQueue(home.state).logs(id)
    return [int(pid) for pid in re.findall(r"Rank 1 of 2 is process (\d+)", log)]


def start(home, *arguments):
    options = {
        "env": environment(home),
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    return subprocess.Popen([SHARDREC, *arguments], **options)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment with the wheels of shardrec and of the example's plug-in."""
    folder = tmp_path_factory.mktemp("wheels")
    venv = folder / "venv"
    for project in (REPOSITORY, REPOSITORY / "examples/plugin"):
        build = [sys.executable, "-m", "build", "-nw", "-o", folder, project]
        subprocess.run(build, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The libraries are borrowed. The checkout is not: a .pth file inside a .pth folder is not read.
    (next(venv.glob("lib/*/site-packages")) / "libraries.pth").write_text(site.getsitepackages()[0])
    install = ["-m", "uv", "pip", "install", "--offline", "--no-deps", "--python", venv]
    subprocess.run(
        [sys.executable, *install, *folder.glob("*.whl")], check=True, capture_output=True
    )
    return venv


def test_a_plugin_beside_the_wheel_is_sharded_resumed_compressed_and_served(home, venv, tmp_path):
    example = REPOSITORY / "examples/plugin"
    assert len((example / "shardrec_autoint.py").read_text().splitlines()) < 40
    shutil.copy(example / "test_autoint.py", tmp_path)
    subprocess.run([venv / "bin/python", "-m", "pytest", "-q"], cwd=tmp_path, check=True)

    program = venv / "bin/shardrec"
    counts = {"seen": {"type": "count", "by": ["user", "city"], "window": "7d"}}
    job = shop.but(
        LONG, model={"type": "autoint"}, time="at", features=counts, train={"refit": False}
    )
    job |= {"tables": {"sharding": "row_wise"}, "export": {"bits": 4, "keep": 1}}
    with serving(home, program=program) as server:
        id = server.call("POST", "jobs", job, 202)["id"]
        in_mid_epoch(home)
        server.call("POST", f"jobs/{id}/cancel")
        assert server.job_when(id, "cancelled", "succeeded", "failed")["state"] == "cancelled"
        server.call("POST", f"jobs/{id}/resume")
        ended = server.job_when(id, "succeeded", "failed")
        assert (ended["error"], ended["note"]) == (None, None)

        result = ended["result"]
        assert [result["training"][key] for key in ("executor", "workers", "restarts")] == [
            "ray",
            2,
            1,
        ]
        tables = {
            (each["sharding"], len(each["shards"]), each["bits"]) for each in result["tables"]
        }
        assert tables == {("row_wise", 2, 4)}
        assert [each["package"] for each in result["plugins"]] == ["shardrec-autoint"]
        assert result["metrics"]["network"]["test"]["auc"] > 0.8
        rows = [{"user": "u1", "item": "i1"}, {"user": "u1", "item": "i2"}]
        liked, other = server.ask("clicks", "predict", rows=rows)["scores"]
        assert liked > 0.5 > other

    # The checkout's own environment lacks the plug-in.
    refusal = command(home, "recommend", "clicks", "--user=u1", status=1).stderr
    assert "'autoint'" in refusal and "Install the package shardrec-autoint 0.1.0" in refusal


def test_a_wheel_trains_and_serves_from_a_users_folder_and_stays_on_loopback(home, venv, tmp_path):
    strace = need("strace")
    job = home.job_file(shop.but(shop.CLICKS, train={"workers": 2}))
    for name in ("training", "service"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")

    traced = [strace, "-fqq", "--seccomp-bpf", "--trace=connect,bind", "-o", tmp_path / "calls"]
    done = subprocess.run(
        [*traced, venv / "bin/shardrec", "train", job, "--json"],
        cwd=tmp_path,
        env=environment(home),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)["result"]
    assert (result["training"]["executor"], result["training"]["workers"]) == ("ray", 2)
    assert result["metrics"]["served"]["test"]["auc"] > 0.9
    assert "Epoch 3" in done.stderr and "Ray" not in done.stderr
    calls = re.findall(
        r'(connect|bind)\(.*?htons\((\d+)\).*?"([\d.:a-f]+)"', (tmp_path / "calls").read_text()
    )
    outside = {call for call in calls if not re.fullmatch(r"(::ffff:)?127\.[\d.]+|::1", call[2])}
    assert calls and not {call for call in outside if call[0] == "connect" and call[1] != "53"}

    with serving(Home(home.path, tmp_path), program=venv / "bin/shardrec") as server:
        assert (
            server.ask("clicks", "predict", rows=[{"user": "u1", "item": "i1"}])["scores"][0] > 0.5
        )
        assert server.http.get("/dashboard/main.js").is_success


def test_a_killed_worker_costs_only_a_restart(home, undisturbed):
    process = start(home, "train", home.job_file(LONG), "--json")
    id = in_mid_epoch(home)
    pid = wait_for(lambda: second_ranks(home, id))[0]
    listening = {
        c.laddr.ip
        for p in processes_of(home)
        if "Train" in p.name()
        for c in p.net_connections()
        if c.status == "LISTEN"
    }
    os.kill(pid, signal.SIGKILL)
    result = json.loads(process.communicate()[0])["result"]
    assert result["training"]["restarts"] == 1
    assert result["metrics"]["fp32"]["test"]["auc"] == pytest.approx(undisturbed["auc"], abs=1e-4)
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.alone
def test_ctrl_c_then_a_lost_server_and_a_lost_head_and_the_job_still_ends_right(home, undisturbed):
    process = start(home, "train", home.job_file(LONG))
    id = in_mid_epoch(home)
    process.send_signal(signal.SIGINT)
    assert f"shardrec jobs resume {id}" in process.communicate()[1] and process.returncode == 1
    wait_for(lambda: not processes_of(home), 30)

    with serving(home) as server:
        assert server.call("POST", f"jobs/{id}/resume")["state"] == "queued"
        wait_for(
            lambda: (
                server.call("GET", f"jobs/{id}")["progress"]["stage"] == "training"
                and JobQueue(home.state).get(id).state == "running"
            )
        )
        # Ranks outlive their head by ten seconds, in which a quick machine would finish the job.
        rank = wait_for(lambda: second_ranks(home, id)[1:])[0]
        os.kill(rank, signal.SIGSTOP)
        server.process.kill()
        (head,) = [process for process in processes_of(home) if process.name() == "gcs_server"]
        head.kill()
    with serving(home) as server:
        error = server.job_when(id, "failed")["error"]
        for process in processes_of(home):
            if process.pid == rank:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        assert "gcs_server process was killed" in error and "resumed" in error
        server.call("POST", f"jobs/{id}/resume", {"workers": 1})
        server.job_when(id, "running")
        server.process.kill()
    with serving(home) as server:
        result = server.job_when(id, "succeeded", "failed")["result"]
        assert (result["version"], result["training"]["workers"]) == (1, 1)
        assert result["metrics"]["fp32"]["test"]["auc"] == pytest.approx(
            undisturbed["auc"], abs=1e-4
        )
        assert server.ask("clicks", "predict", rows=[{}])["version"] == 1
    assert not [path for path in (home.path / "jobs" / id).iterdir() if path.is_dir()]


def test_a_large_log_is_prepared_by_ray_tasks_and_a_nan_loss_fails_once(home, tmp_path):
    log = shop.log(8000).assign(unused="x" * 4500)
    log = log.assign(browser="of-" + log.user, user=log.user.where(log.index % 5 > 0))
    for number in range(8):
        log[number::8].to_csv(tmp_path / f"day{number}.csv", index=False)
    job = shop.but(
        shop.CLICKS,
        visitor="browser",
        data={"train": str(tmp_path / "day*.csv")},
        train={"workers": 2, "lr": 1e30, "dense_lr": 1e30},
    )
    failed = json.loads(command(home, "train", home.job_file(job), "--json", status=1).stdout)
    folder, logs = home.path / "jobs" / failed["id"], JobQueue(home.state).logs(failed["id"])
    assert failed["error"].startswith("The loss became") and home.registry.names() == []
    assert "Tasks of sign-ins: 6 on" in logs and "Tasks of ingest: 6 on" in logs
    assert len((folder / "starts.jsonl").read_text().splitlines()) == 1
    shard = "prepared/train/000000.safetensors"
    assert (folder / shard).read_bytes() == (home.prepare(job).folder.path / shard).read_bytes()
