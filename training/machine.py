"""Measures the CPUs, GPUs and memory of machines, and divides them among a job's workers."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from embeddings.gpus import usable_gpus
from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.errors import InputError
from training.table_options import check_device

# Memory per worker for libraries, data shards and a typical training step. Embedding tables and
# unusually large steps are counted separately.
_RESERVED_BYTES = 700 << 20
_USABLE = 0.8
_CLUSTER_CPU_WORKERS = 2
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Machine:
    """The resources of one host or container that a job can use."""

    cpus: int
    memory_bytes: int
    gpus: int = 0
    gpu_bytes: int = 0
    gpu_problem: str | None = None
    """Why some of the machine's GPUs are unusable, and so not counted in `gpus`."""
    shared_host: str | None = None
    """The host's boot id, if no memory limit applies. Machines with the same id share memory."""

    @staticmethod
    def here() -> "Machine":
        """Return this machine's resources, capped by any container limits."""
        cpus = len(os.sched_getaffinity(0))
        host_memory = psutil.virtual_memory()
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
    """An error that more nodes would fix. The job needs `workers` of `resource`, CPU or GPU."""

    def __init__(self, message: str, field: str, workers: int = 1, resource: str = "CPU") -> None:
        super().__init__(message, field)
        self.workers = workers
        self.resource = resource


def default_workers(room: int, cuda: bool, in_cluster: bool) -> int:
    """Return the default number of workers, given `room` GPUs or CPUs.

    Each GPU gets a worker. On one machine's CPUs, a single multithreaded process is fastest.
    """
    if cuda:
        return max(1, room)
    if in_cluster:  # in a cluster, each worker has only one CPU
        return max(1, min(_CLUSTER_CPU_WORKERS, room))
    return 1


def threads_a_worker(cores: int) -> int:
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given) if given.isdecimal() else cores)


def hardware_for(spec: JobSpec, machines: Sequence[Machine], in_cluster: bool = False) -> Hardware:
    """Return the worker count, device and memory per worker for a job on these machines.

    Raise InputError if the job asks for more than the machines have.
    """
    gpu_problems = [machine.gpu_problem for machine in machines if machine.gpu_problem]
    gpu_problem = gpu_problems[0] if gpu_problems else None
    cuda = _uses_cuda(spec, machines, gpu_problem)
    if cuda:
        machines = [machine for machine in machines if machine.gpus]
    capacities = [machine.gpus if cuda else machine.cpus for machine in machines]
    room = sum(capacities)
    workers = spec.train.workers or default_workers(room, cuda, in_cluster)
    if workers > room:
        unit = "GPU" if cuda else "CPU"
        message = f"{workers} workers need {workers} {unit}s, but the cluster has {room}."
        raise NoRoomError(message, "train.workers", workers, unit)
    check_device(spec, "cuda" if cuda else "cpu")

    # Ray spreads the workers as evenly as the machines allow: none gets more than `most_a_host`.
    most_a_host = 1
    while sum(min(most_a_host, capacity) for capacity in capacities) < workers:
        most_a_host += 1
    memory = _USABLE * min(
        machine.memory_bytes / min(most_a_host, capacity)
        for machine, capacity in zip(machines, capacities, strict=True)
    )
    note = None
    if gpu_problem and spec.train.device != "cpu":
        outcome = "Some GPUs are left out" if cuda else "Training is on CPU"
        note = f"{outcome}: {gpu_problem}."
    return Hardware(
        workers,
        "cuda" if cuda else "cpu",
        memory_bytes=int(max(memory - _RESERVED_BYTES, memory / 4)),
        gpu_bytes=int(min(machine.gpu_bytes for machine in machines) * _USABLE) if cuda else 0,
        workers_per_host=most_a_host if workers % most_a_host == 0 else 1,
        note=note,
    )


def _uses_cuda(spec: JobSpec, machines: Sequence[Machine], gpu_problem: str | None) -> bool:
    has_gpus = any(machine.gpus for machine in machines)
    if spec.train.device == "cuda" and not has_gpus:
        message = f"no GPU can be used: {gpu_problem or 'none was found'}."
        if gpu_problem:
            raise InputError(message, "train.device")
        raise NoRoomError(message, "train.device", spec.train.workers or 1, "GPU")
    return has_gpus and spec.train.device != "cpu"


def as_offered(resources: Mapping[str, Any], probed: Machine | None) -> Machine:
    """Return the resources that Ray reports for a node, minus GPUs that the node cannot use."""
    machine = Machine(int(resources["CPU"]), int(resources["memory"]))
    if probed:
        memory_bytes = machine.memory_bytes
        if probed.shared_host:
            memory_bytes = min(memory_bytes, probed.memory_bytes)
        machine = replace(machine, memory_bytes=memory_bytes, shared_host=probed.shared_host)
    gpus = int(resources.get("GPU", 0))
    if not gpus:
        return machine
    if probed is None:
        return replace(machine, gpu_problem="a node did not answer when asked about its GPUs")
    if not probed.gpus:
        problem = probed.gpu_problem or "Ray counts GPUs on a node where the driver shows none"
        return replace(machine, gpu_problem=problem)
    return replace(machine, gpus=gpus, gpu_bytes=probed.gpu_bytes)


def sharing_hosts(machines: list[Machine]) -> list[Machine]:
    """Return the machines with each host's memory divided evenly among those that share it.

    A container without a memory limit reports all of its host's memory.
    """
    neighbours = Counter(machine.shared_host for machine in machines)
    return [
        replace(machine, memory_bytes=machine.memory_bytes // neighbours[machine.shared_host])
        if machine.shared_host
        else machine
        for machine in machines
    ]
