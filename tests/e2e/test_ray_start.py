"""A real Ray, on loopback, that is slow to start or too small for the job."""

import os
import socket
import subprocess
import sys

from tests.support.processes import REPOSITORY, SLOW_AGENTS, free_port
from training.executors.on_ray.start import reserve_ports

FAILS_ONCE = """
import sys
from pathlib import Path

import psutil

from training.executors.on_ray.executor import RayExecutor
from training.job_folder import JobFolder


def fail_once(event, arguments):
    if event == "subprocess.Popen" and str(arguments[0]).endswith("/raylet") and not failed:
        failed.append(True)
        raise Exception("The current node timed out during startup.")


failed = []
sys.addaudithook(fail_once)
with RayExecutor(JobFolder(Path(sys.argv[1])), embedded=True) as executor:
    executor.connect()
    import ray

    task = ray.remote(runtime_env={"env_vars": {"NEEDS": "an agent"}})(lambda: "The task ran.")
    print(ray.get(task.remote()))
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    print("Heads:", sum(child.name() == "gcs_server" for child in children))
"""
BROKEN_AGENT = """
import os, pathlib, sys
mark = pathlib.Path(__file__).with_name("failed")
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv) and not mark.exists():
    mark.touch()
    print("The agent has a reason.", file=sys.stderr, flush=True)
    os._exit(1)
"""
# Ray aborts a driver that reaches a raylet just as it dies, so this one first sees it dead.
OUTLIVES_THE_RAYLET = """
import subprocess

failed = [True]
start = subprocess.Popen.__init__


def start_and_outlive(self, command, *arguments, **options):
    start(self, command, *arguments, **options)
    if str(command[0]).endswith("/raylet"):
        subprocess.Popen.__init__ = start
        self.wait(120)


subprocess.Popen.__init__ = start_and_outlive
"""
TOO_SMALL = """
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from recommender.config.loader import parse_job
from tests.support import shop
from training.executors.on_ray.executor import RayExecutor
from training.job_folder import JobFolder

folder = JobFolder(Path(sys.argv[1]))
with RayExecutor(folder, embedded=True) as executor, ThreadPoolExecutor(1) as pool:
    executor.connect()
    import ray
    from training.executors.on_ray import nodes

    def hardware(**train):
        return nodes.ClusterNodes().hardware(parse_job(shop.but(shop.CLICKS, train=train)))

    def demands():
        groups = ray.util.placement_group_table().values()
        return [list(group["bundles"].values()) for group in groups if group["state"] == "PENDING"]

    nodes.WAIT_SECONDS = 6
    for train, resource in (({"workers": 999}, "CPU"), ({"workers": 3, "device": "cuda"}, "GPU")):
        waiting = pool.submit(hardware, **train)
        while not ((asked := demands()) or waiting.done()):
            time.sleep(0.05)
        assert asked == [[{resource: 1}] * train["workers"]], waiting.result()
        print(waiting.exception())
        assert demands() == []

    nodes.PROBE_SECONDS = 0
    assert hardware(workers=1).workers == 1
"""


def run(script, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script, folder],
        env=os.environ | environment,
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_start_that_fails_is_made_again_and_slow_agents_are_waited_for(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENTS)
    printed = run(FAILS_ONCE, tmp_path, PYTHONPATH=str(tmp_path))
    assert "Ray did not start (1 of 3)" in printed and "(2 of 3)" not in printed
    assert "The task ran." in printed and "Heads: 1" in printed


def test_a_start_that_fails_shows_its_agent_s_log(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_AGENT)
    printed = run(
        FAILS_ONCE.replace("failed = []", OUTLIVES_THE_RAYLET),
        tmp_path,
        PYTHONPATH=str(tmp_path),
        RAY_raylet_start_wait_time_s="15",
    )
    assert "raylet.err: The agent has a reason" in printed and "The task ran." in printed


def test_a_job_asks_for_the_nodes_that_it_lacks_and_does_not_wait_for_ever(tmp_path):
    printed = run(TOO_SMALL, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "train.workers: 999 workers need 999 CPUs" in printed
    assert "train.device: no GPU can be used" in printed
    assert "could not be examined: GetTimeoutError" in printed


def test_the_kernel_gives_an_agents_port_to_no_one_else():
    ports = reserve_ports(4)
    assert len(set(ports)) == 4
    # Linux draws from about 7,000 ports, so these draws would meet one that is free.
    assert not {free_port() for _ in range(30_000)} & set(ports)
    for port in ports:
        with socket.create_server(("127.0.0.1", port)) as agent:
            socket.create_connection(agent.getsockname()).close()
