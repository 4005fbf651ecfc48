"""The private Ray instance that a single-machine job starts. It listens only on loopback."""

import logging
import os
import secrets
import tempfile
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from recommender.errors import ShardrecError
from training.executors.on_ray.start import agent_logs, patient_start
from training.failures import main_line
from training.job_folder import RAY_SCRATCH_PREFIX, JobFolder
from training.machine import Machine

_STARTS = 3
_TOKEN = secrets.token_hex(32)  # a process keeps the first token that Ray has read in it


def offline_environment(home: Path) -> dict[str, str]:
    """Return environment variables that keep Ray from contacting outside addresses.

    At start, Ray's head queries three cloud metadata addresses unless HOME contains
    `ray_bootstrap_config.yaml`. So this also writes that file into `home`.
    """
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}


def embedded_environment(home: Path) -> dict[str, str]:
    """Return the embedded Ray's environment variables. Ray reads some of them on import."""
    return offline_environment(home) | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on 127.0.0.1
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # a lost head never comes back here
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


class EmbeddedRay:
    """A local Ray that runs for the length of a `with` block. Enter it before Ray is imported."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._is_stopping = False

    def __enter__(self) -> None:
        # Ray's sockets need a short path, which a job's folder may not have.
        parent = None if len(tempfile.gettempdir()) < 20 else "/tmp"
        scratch = Path(tempfile.mkdtemp(prefix=RAY_SCRATCH_PREFIX, dir=parent))
        self._folder.link_ray_scratch(scratch)
        os.environ.setdefault("SHARDREC_REAL_HOME", os.path.expanduser("~"))
        os.environ.update(embedded_environment(scratch / "home"))
        try:
            self._start(scratch)
        except BaseException:
            self.__exit__()
            raise
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                name = child.name()
                if name in ("gcs_server", "raylet"):
                    threading.Thread(
                        target=self._watch, args=(child.pid, name), daemon=True
                    ).start()

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        try:
            _shut_down()
        finally:
            self._folder.drop_ray_scratch()

    def _start(self, scratch: Path) -> None:
        """Start Ray, trying up to 3 times."""
        others = set(psutil.Process().children(recursive=True))
        for attempt in range(1, _STARTS + 1):
            try:
                return _init(scratch)
            except Exception as error:  # a time-out is a plain Exception
                print(f"Ray did not start ({attempt} of {_STARTS}): {main_line(str(error))}")
                print(agent_logs(scratch), end="")
                _shut_down()
                # `ray.shutdown` does not stop the processes of a node that never came up.
                for process in set(psutil.Process().children(recursive=True)) - others:
                    with suppress(psutil.Error):
                        process.kill()
        raise ShardrecError(
            f"Ray did not start in {_STARTS} tries, perhaps because the machine is too busy. "
            "The job's log has its reasons, and the job can be resumed."
        )

    def _watch(self, pid: int, name: str) -> None:
        """Wait for a Ray process to exit, and record it if that was unexpected.

        Ray's C++ code kills the job's process soon afterwards, so this is the only record of why.
        """
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if not self._is_stopping:
            self._folder.note_lost_ray(name)


def _init(scratch: Path) -> None:
    machine = Machine.here()
    # Cluster nodes do not get this long wait: one that fails to join should exit and be restarted.
    os.environ.setdefault("RAY_raylet_start_wait_time_s", "120")
    with patient_start():
        import ray

        ray.init(
            address="local",
            num_cpus=machine.cpus,
            num_gpus=machine.gpus,
            include_dashboard=False,
            object_store_memory=256 << 20,
            logging_level=logging.WARNING,
            _temp_dir=str(scratch),
        )


def _shut_down() -> None:
    import ray

    ray.shutdown()


def begin_work() -> None:
    """Set up a Ray worker. Call it first: it restores the user's HOME, with its cached models."""
    if "SHARDREC_REAL_HOME" in os.environ:
        os.environ["HOME"] = os.environ["SHARDREC_REAL_HOME"]
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # mapped files
