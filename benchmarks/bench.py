"""Shared benchmark helpers that run shardrec commands, peer scripts and servers."""

import compileall
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks import protocols

SHARDREC = str(Path(sys.executable).with_name("shardrec"))
PEERS = Path(__file__).parent / "peers"
RELEASE = "cb74713"
Json = dict[str, Any]
# Importing `service` sets these. They are removed, so each measured program uses its own defaults.
_OUR_SETTINGS = ("GOMP_SPINCOUNT", "OPENBLAS_THREAD_TIMEOUT")
# RecTools allocates and frees large tensors at each step. Without this it takes 1.7 times as long.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 * 10**9)}


def spread(values: Sequence[float]) -> Json:
    return {"mean": float(np.mean(values)), "min": float(min(values)), "max": float(max(values))}


def spreads(rounds: Sequence[dict[str, float]]) -> Json:
    return {name: spread([each[name] for each in rounds]) for name in rounds[0]}


@dataclass
class Watch:
    """Samples the memory and CPU use of a process and its descendants."""

    pid: int
    anonymous_bytes: int = 0
    """The peak anonymous memory of any one process."""
    total_bytes: int = 0
    """The peak anonymous memory of all processes together."""
    workers: dict[int, int] = field(default_factory=dict)
    """The peak anonymous memory of each Ray training worker, by process id."""
    major_faults: dict[int, int] = field(default_factory=dict)
    resident_bytes: int = 0
    """The peak resident memory of any one process, including memory-mapped files."""
    cpu_seconds: dict[int, float] = field(default_factory=dict)
    """The CPU time of each process as of its last sample, by process id."""
    job_pid: int | None = None
    """The id of the job's main process."""

    def run(self) -> None:
        with suppress(psutil.Error):
            root = psutil.Process(self.pid)
            while root.is_running():
                sizes = [self._look(process) for process in (root, *root.children(recursive=True))]
                self.anonymous_bytes = max(self.anonymous_bytes, *sizes)
                self.total_bytes = max(self.total_bytes, sum(sizes))
                time.sleep(0.25)

    def _look(self, process: psutil.Process) -> int:
        with suppress(OSError, IndexError, psutil.Error):
            stat = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
            self.major_faults[process.pid] = int(stat[9])
            self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
            if "service.jobs.runner" in process.cmdline():
                self.job_pid = self.job_pid or process.pid
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
            self.resident_bytes = max(self.resident_bytes, peak)
            size = int(status.split("RssAnon:")[1].split()[0]) * 1024
            if "TrainWorker" in "".join(process.cmdline()[:1]):
                self.workers[process.pid] = max(size, self.workers.get(process.pid, 0))
            return size
        return 0


def watch(pid: int) -> Watch:
    threading.Thread(target=(watcher := Watch(pid)).run, daemon=True).start()
    return watcher


def _plain_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OUR_SETTINGS}


@dataclass
class Trained:
    result: Json
    stages: dict[str, float]
    """Seconds from the command's start to each stage, and to `end`."""
    memory: Watch | None

    def metric(self, model: str = "served", part: str = "test") -> float:
        return float(next(iter(self.result["metrics"][model][part].values())))

    @property
    def speed(self) -> float:
        return float(self.result["training"]["rows_per_second"])


@dataclass
class Bench:
    data: Path
    work: Path
    peers_python: str
    rectools_python: str
    """A separate interpreter, because RecTools needs an older NumPy than the other peers."""
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def environment(self) -> dict[str, str]:
        return _plain_environment() | {"SHARDREC_HOME": str(self.work / "home")} | self.variables

    def of_release(self) -> "Bench":
        """Return a bench with its own home that runs the code of the git commit `RELEASE`."""
        work = self.work / "home" / RELEASE
        source = work / "source"
        if not source.exists():
            (work / "home").mkdir(parents=True)
            command = ["git", "-C", str(PEERS.parents[1]), "archive", RELEASE]
            archive = subprocess.run(command, capture_output=True, check=True).stdout
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(source, filter="data")
            compileall.compile_dir(source, quiet=2)
        return replace(self, work=work, variables={"PYTHONPATH": f"{source}:{source / 'client'}"})

    def serving(self, *options: str) -> AbstractContextManager[tuple[str, int]]:
        return self.server(SHARDREC, "serve", *options)

    def with_copy_of(self, result: Json, label: str, **variables: str) -> "Bench":
        """Return a bench with its own home, which has only this model and no live data."""
        work = self.work / label
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(self.folder(result).parent, work / "home" / "models" / result["name"])
        return replace(self, work=work, variables=variables)

    def splits(self, protocol: str) -> list[Path]:
        return protocols.prepare(protocol, self.data, self.work)

    def folder(self, result: Json) -> Path:
        return self.work / "home" / "models" / str(result["name"]) / str(result["version"])

    def train(self, job: Json, watched: bool = False, **environment: str) -> Trained:
        return self._run(["train", self.job_file(job)], watched, environment)

    def train_once(self, job: Json) -> Json:
        """Return a job's result, training it only if no job of that name has run in this home."""
        note = self.work / "home" / f"{job['name']}.json"
        if not note.exists():
            note.write_text(json.dumps(self.train(job).result))
        return dict(json.loads(note.read_text()))

    def export(self, result: Json, **settings: object) -> Trained:
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        return self._run(["export", result["name"], f"--version={result['version']}", *flags])

    def job_file(self, job: Json) -> str:
        (path := self.work / "job.json").write_text(json.dumps(job, default=str))
        return str(path)

    def watched(self, command: list[str]) -> tuple[float, Watch]:
        """Run a command, and return its duration in seconds and its memory and CPU use."""
        started = time.monotonic()
        with subprocess.Popen(command, env=self.environment, stdout=subprocess.DEVNULL) as process:
            watcher = watch(process.pid)
        if process.returncode:
            raise RuntimeError(f"{command} failed.")
        return time.monotonic() - started, watcher

    def _run(
        self, arguments: list[str], watched: bool = False, more: Json | None = None
    ) -> Trained:
        stages, started = {}, time.monotonic()
        with (self.work / "reply.json").open("w+") as reply:
            command, environment = [SHARDREC, *arguments, "--json"], self.environment | (more or {})
            with subprocess.Popen(
                command, env=environment, stdout=reply, stderr=subprocess.PIPE, text=True
            ) as process:
                memory = watch(process.pid) if watched else None
                for line in process.stderr or ():
                    stages[line.strip()] = time.monotonic() - started
            if process.returncode:
                raise RuntimeError("\n".join(stages))
            reply.seek(0)
            return Trained(
                json.load(reply)["result"], stages | {"end": time.monotonic() - started}, memory
            )

    def peer(self, script: str, *arguments: object, python: str | None = None) -> Json:
        command = [python or self.peers_python, str(PEERS / script), *map(str, arguments)]
        environment = _plain_environment() | (_KEEP_FREED_MEMORY if python else {})
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=self.work, env=environment
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-3000:])
        return dict(json.loads(done.stdout.splitlines()[-1]))

    @contextmanager
    def server(self, *command: str, ready: str = "/readyz") -> Iterator[tuple[str, int]]:
        """Run a server on a free port, passed as `--port`, and yield its URL and process id."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
        with (self.work / "server.log").open("w") as log:
            process = subprocess.Popen(
                [*command, f"--port={port}"], env=self.environment, stdout=log, stderr=log
            )
        try:
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    if httpx.get(url + ready, trust_env=False).is_success:
                        break
                time.sleep(0.2)
            yield url, process.pid
        finally:
            process.terminate()
            process.wait()
