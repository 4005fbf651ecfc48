"""Jobs with the default settings, which train in their own process and never import Ray."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support import shop
from tests.support.processes import SHARDREC, command, environment, wait_for
from training.job_folder import JobFolder

LONG = shop.but(shop.CLICKS, train={"epochs": 4, "batch_size": 16, "checkpoint_seconds": 0.2})


@pytest.fixture
def without_ray(tmp_path):
    (tmp_path / "site/ray").mkdir(parents=True)
    (tmp_path / "site/ray/__init__.py").write_text("raise SystemExit('Ray was imported')")
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_a_default_job_trains_fused_tables_in_one_process(home, without_ray):
    printed = command(home, "train", home.job_file(shop.BUYS), **without_ray).stdout
    result = home.registry.version("buys", 1)
    assert "in one process" in printed
    assert (result.training.executor, result.training.workers) == ("process", 1)
    assert {table.kernel for table in result.tables} == {"fused"}
    assert result.main_value("served", "test") > 3 * result.main_value("popularity", "test")


def test_after_ctrl_c_and_after_a_kill_it_resumes_to_the_undisturbed_result(home, without_ray):
    def start(*arguments):
        options = {"env": environment(home, **without_ray), "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([SHARDREC, *arguments], **options)

    first = start("train", home.job_file(LONG))
    saved = wait_for(lambda: list(home.path.glob("jobs/*/checkpoints/step-*")))
    folder = JobFolder(saved[0].parents[1])
    sockets = psutil.Process(folder.started_pid()).net_connections()
    assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    first.send_signal(signal.SIGINT)
    assert "was cancelled" in first.communicate()[1]

    stopped_at = folder.latest_checkpoint()
    second = start("jobs", "resume", folder.id)
    wait_for(lambda: folder.latest_checkpoint() not in (None, stopped_at))
    os.kill(folder.started_pid(), signal.SIGKILL)
    assert "killed" in second.communicate()[1]

    done = command(home, "jobs", "resume", folder.id, "--json", **without_ray)
    result = json.loads(done.stdout)["result"]
    undisturbed = home.train(LONG).metrics["fp32"]["test"]
    assert result["training"]["restarts"] == 2
    assert result["metrics"]["fp32"]["test"]["auc"] == pytest.approx(undisturbed["auc"], abs=1e-4)
