"""What machines have, and what that leaves each of a job's workers."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from embeddings.install import fbgemm_build, has_nvidia_driver
from embeddings.tables import Hardware
from recommender.errors import InputError
from recommender.spec import JobSpec
from training.settings import check_device

# What a worker needs beside its tables: libraries, batches, activations.
_RESERVED_BYTES, _USABLE = 700 << 20, 0.8


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory_bytes: int
    gpus: int = 0
    gpu_bytes: int = 0

    @staticmethod
    def here() -> "Machine":
        """Within a container's limits."""
        cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
            cpus = min(cpus, math.ceil(quota / period))
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        if has_nvidia_driver() and (build := fbgemm_build()) and build[1] == "cuda":
            import torch

            if gpus := torch.cuda.device_count():
                return Machine(cpus, memory, gpus, torch.cuda.get_device_properties(0).total_memory)
        return Machine(cpus, memory)


def hardware_for(spec: JobSpec, machines: Sequence[Machine]) -> Hardware:
    with_gpus = [machine for machine in machines if machine.gpus]
    if spec.train.device == "cuda" and machines and not with_gpus:
        message = "no GPU was found that FBGEMM can use; `shardrec doctor` says why."
        raise InputError(message, "train.device")
    cuda = spec.train.device == "cuda" or (spec.train.device == "auto" and bool(with_gpus))
    machines = with_gpus if cuda else machines
    room = sum(machine.gpus if cuda else machine.cpus for machine in machines)
    workers = spec.train.workers or max(1, min(2, room))
    if workers > room:
        unit = "GPU" if cuda else "CPU"
        message = f"{workers} workers need {workers} {unit}s, but the cluster has {room}."
        raise InputError(message, "train.workers")
    check_device(spec, "cuda" if cuda else "cpu")
    per_host = math.ceil(workers / len(machines))
    memory = min(machine.memory_bytes for machine in machines) * _USABLE / per_host
    return Hardware(
        workers,
        "cuda" if cuda else "cpu",
        memory_bytes=int(max(memory - _RESERVED_BYTES, memory / 4)),
        gpu_bytes=int(min(machine.gpu_bytes for machine in machines) * _USABLE) if cuda else 0,
        workers_per_host=per_host if workers % per_host == 0 else 1,
    )
