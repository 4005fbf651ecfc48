"""Trains in the job's own process: one rank, with the same trainer that Ray's workers run."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.tasks import HERE, Tasks
from training.executors.on_ray.executor import RayExecutor
from training.executors.threads import FreeCores, ThreadTasks
from training.fit.run import TrainingRun
from training.job_folder import JobFolder
from training.machine import Machine, hardware_for

if TYPE_CHECKING:
    from training.fit.trainer import Trainer

# Only a log of this size takes much longer to prepare than Ray takes to start.
_PARTITIONS_WORTH_RAY = 16
_MANY_WEIGHTS = 10**7  # with fewer, a full garbage collection is not worth its time


class InProcessExecutor:
    """The `Executor` of a job that has one worker on this machine."""

    name = "process"

    def __init__(self, folder: JobFolder, threads: int) -> None:
        self._folder = folder
        self._cores = FreeCores(threads)

    def __enter__(self) -> "InProcessExecutor":
        return self

    def __exit__(self, *exception: object) -> None:
        """Do nothing: each stage releases its own resources."""

    def hardware(self, spec: JobSpec) -> Hardware:
        return hardware_for(spec, [Machine.here()])

    @contextmanager
    def tasks(self, partitions: int, in_threads: bool = False) -> Iterator[Tasks]:
        if self._cores.most == 1 or partitions < _PARTITIONS_WORTH_RAY:
            yield ThreadTasks(self._cores) if in_threads else HERE
            return
        with RayExecutor(self._folder, embedded=True) as ray, ray.tasks(partitions) as tasks:
            yield tasks

    def fit(self, run: TrainingRun) -> None:
        trainer = trainer_here(run, self._cores.most)
        print(f"Training in process {os.getpid()}, on {trainer.worker.device}.", flush=True)
        trainer.fit(before_step=self._cores.use)
        del trainer
        if (
            sum(rows * dim for rows, dim in run.folder.prepared.table_shapes.values())
            > _MANY_WEIGHTS
        ):
            gc.collect()  # its modules hold cycles, and the next stages need the tables' memory


def trainer_here(run: TrainingRun, threads: int) -> "Trainer":
    """Return a `Trainer` for a single-worker run in this process."""
    logging.disable(logging.INFO)  # FBGEMM lists every library and argument
    with collector_paused():
        import torch

        from training.fit.trainer import Trainer

    torch.set_num_threads(threads)
    device = torch.device("cpu")
    if run.hardware.device == "cuda":
        device = torch.device("cuda", 0)
        torch.cuda.set_device(device)
    join_group_of_one(run.hardware.device)
    return Trainer(run, device)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection while torch is imported.

    Collections find nothing there, and take a fifth of the import time.
    """
    if "torchrec" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def join_group_of_one(device: str) -> None:
    """Initialise the one-rank process group that TorchRec requires, once per process."""
    import torch.distributed as dist

    if dist.is_initialized():
        return
    # Even a single rank listens on a socket, so bind it to loopback.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
