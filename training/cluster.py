"""Ray: an embedded one that keeps to this machine, or the cluster that the job runs in."""

import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from embeddings.tables import Hardware
from recommender.errors import InputError
from recommender.spec import JobSpec
from training.machine import Machine, hardware_for
from training.prepare.scan import Scan
from training.prepare.stages import Files, scan_here
from training.prepare.tally import Tally

RAY_SCRATCH = "ray-scratch"  # in a job's folder: a link to the embedded Ray's own folder
_PARALLEL_FILES, _PARALLEL_BYTES = 8, 32 << 20
_WAIT_FOR_NODES_SECONDS = 30
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # The watcher polls the cloud's metadata address.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}


def offline_environment(home: Path) -> dict[str, str]:
    """Ray's head asks three cloud metadata addresses at start, unless HOME has this file."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}


def embedded_environment(home: Path) -> dict[str, str]:
    """Ray reads some of these as it is imported."""
    return offline_environment(home) | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on 127.0.0.1
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # a lost head never comes back here
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class Cluster(ExitStack):
    """Connects on first need, so that bad data is refused before Ray starts."""

    def __init__(self, folder: Path, embedded: bool) -> None:
        super().__init__()
        self._folder, self.embedded, self._connected = folder, embedded, False

    def connect(self) -> None:
        if self._connected:
            return
        self._connected = True
        os.environ.update(RAY_SETTINGS)
        if self.embedded:
            self._start_embedded()
            return
        import ray

        self.callback(ray.shutdown)
        ray.init(address="auto", logging_level=logging.WARNING)

    def _start_embedded(self) -> None:
        # Ray's sockets need a short path, which a job's folder may not have.
        short = len(tempfile.gettempdir()) < 20
        scratch = Path(tempfile.mkdtemp(prefix="shardrec-", dir=None if short else "/tmp"))
        self.callback(remove_ray_scratch, self._folder)
        remove_ray_scratch(self._folder)
        (self._folder / RAY_SCRATCH).symlink_to(scratch)
        os.environ.setdefault("SHARDREC_REAL_HOME", os.path.expanduser("~"))
        os.environ.update(embedded_environment(scratch / "home"))
        import ray

        self.callback(ray.shutdown)
        machine = Machine.here()
        ray.init(
            address="local",
            num_cpus=machine.cpus,
            num_gpus=machine.gpus,
            include_dashboard=False,
            object_store_memory=256 << 20,
            logging_level=logging.WARNING,
            _temp_dir=str(scratch),
        )

    def hardware(self, spec: JobSpec) -> Hardware:
        """Ray would wait for ever for workers that it has no room for."""
        if self.embedded:
            return hardware_for(spec, [Machine.here()])
        self.connect()
        deadline = time.monotonic() + _WAIT_FOR_NODES_SECONDS
        while True:
            try:
                return hardware_for(spec, _machines())
            except InputError as error:
                if error.field != "train.workers" or time.monotonic() > deadline:
                    raise
            time.sleep(1)

    def scan(self, scan: Scan, files: Files) -> Iterator[Tally]:
        """Many files are shared out among Ray tasks."""
        size = sum(source.file.state.size for _, source in files)
        if len(files) < _PARALLEL_FILES or size < _PARALLEL_BYTES:
            yield from scan_here(scan, files)
            return
        self.connect()
        import ray

        count = max(1, min(len(files), int(ray.cluster_resources().get("CPU", 1))))
        print(f"Reading {len(files)} files in {count} Ray tasks.", flush=True)
        task = ray.remote(max_calls=1)(_scan_task)  # an idle worker would keep its memory
        for reply in [task.remote(scan, str(n), files[n::count]) for n in range(count)]:
            result = ray.get(reply)
            if isinstance(result, InputError):
                raise result
            yield result


def _scan_task(scan: Scan, name: str, files: Files) -> Tally | InputError:
    try:
        return scan(name, files)
    except InputError as error:
        return error  # raised, Ray would wrap it in a traceback


def _machines() -> list[Machine]:
    import ray

    nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1]
    machines = []
    for node in nodes:
        resources, gpu_bytes = node["Resources"], 0
        if gpus := int(resources.get("GPU", 0)):
            there = {f"node:{node['NodeManagerAddress']}": 0.001}
            probe = ray.remote(num_cpus=0, num_gpus=0.01, resources=there)(Machine.here)
            gpu_bytes = ray.get(probe.remote()).gpu_bytes
        machines.append(Machine(int(resources["CPU"]), int(resources["memory"]), gpus, gpu_bytes))
    return machines


def remove_ray_scratch(folder: Path) -> None:
    link = folder / RAY_SCRATCH
    if link.is_symlink():
        if link.readlink().name.startswith("shardrec-"):
            shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()
