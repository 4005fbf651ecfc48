"""What machines have, and what that leaves each of a job's workers."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from embeddings.gpus import usable_gpus
from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.errors import InputError
from training.settings import check_device, default_workers

# What a worker needs beside its tables and a large step: libraries, shards, a usual step.
_RESERVED_BYTES, _USABLE = 700 << 20, 0.8
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory_bytes: int
    gpus: int = 0
    gpu_bytes: int = 0
    gpu_problem: str | None = None
    """Why cards that it has are not among its `gpus`."""
    shared_host: str | None = None
    """The host's boot id, when no limit sets this machine's memory apart from the host's."""

    @staticmethod
    def here() -> "Machine":
        """Within a container's limits."""
        cpus, host_memory = len(os.sched_getaffinity(0)), psutil.virtual_memory()
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
            cpus = min(cpus, math.ceil(quota / period))
        limit = host_memory.total
        for path in _MEMORY_LIMITS:
            with contextlib.suppress(OSError, ValueError):
                limit = min(limit, int(Path(path).read_text()))
        shared_host = None
        if limit == host_memory.total:
            with contextlib.suppress(OSError):
                shared_host = Path("/proc/sys/kernel/random/boot_id").read_text()
        gpus = usable_gpus()
        memory = min(limit, host_memory.available)
        return Machine(cpus, memory, gpus.count, gpus.memory_bytes, gpus.problem, shared_host)


class NoRoomError(InputError):
    """More nodes would help: the job needs `workers` of `resource`, which is CPU or GPU."""

    def __init__(self, message: str, field: str, workers: int = 1, resource: str = "CPU") -> None:
        super().__init__(message, field)
        self.workers, self.resource = workers, resource


def hardware_for(spec: JobSpec, machines: Sequence[Machine]) -> Hardware:
    device = spec.train.device
    with_gpus = [machine for machine in machines if machine.gpus]
    gpu_problem = next((own.gpu_problem for own in machines if own.gpu_problem), None)
    if device == "cuda" and not with_gpus:
        message = f"no GPU can be used: {gpu_problem or 'none was found'}."
        if gpu_problem:
            raise InputError(message, "train.device")
        raise NoRoomError(message, "train.device", spec.train.workers or 1, "GPU")
    cuda = device != "cpu" and bool(with_gpus)
    machines = with_gpus if cuda else machines
    places = [machine.gpus if cuda else machine.cpus for machine in machines]
    room = sum(places)
    workers = spec.train.workers or default_workers(room, cuda)
    if workers > room:
        unit = "GPU" if cuda else "CPU"
        message = f"{workers} workers need {workers} {unit}s, but the cluster has {room}."
        raise NoRoomError(message, "train.workers", workers, unit)
    check_device(spec, "cuda" if cuda else "cpu")

    # Ray spreads the workers as evenly as the machines allow: none gets more than `most`.
    most = next(n for n in count(1) if sum(min(n, own) for own in places) >= workers)
    shares = (
        machine.memory_bytes / min(most, own) for machine, own in zip(machines, places, strict=True)
    )
    memory = min(shares) * _USABLE
    note = None
    if gpu_problem and device != "cpu":
        outcome = "Some GPUs are left out" if cuda else "Training is on CPU"
        note = f"{outcome}: {gpu_problem}."
    return Hardware(
        workers,
        "cuda" if cuda else "cpu",
        memory_bytes=int(max(memory - _RESERVED_BYTES, memory / 4)),
        gpu_bytes=int(min(machine.gpu_bytes for machine in machines) * _USABLE) if cuda else 0,
        workers_per_host=most if workers % most == 0 else 1,
        note=note,
    )
