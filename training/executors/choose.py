"""Decides whether a job needs Ray."""

from recommender.config.job import JobSpec
from training.executors.executor import Executor
from training.executors.in_process import InProcessExecutor
from training.executors.on_ray.executor import RayExecutor
from training.job_folder import JobFolder
from training.machine import Machine, hardware_for, threads_a_worker


def executor_for(spec: JobSpec, folder: JobFolder, in_cluster: bool) -> Executor:
    """Return the job's executor: Ray in a cluster or for several workers, else in-process.

    Starting Ray takes longer than most jobs take to train, and a single worker does not need it.
    """
    if in_cluster:
        return RayExecutor(folder, embedded=False)
    machine = Machine.here()
    if hardware_for(spec, [machine]).workers > 1:
        return RayExecutor(folder, embedded=True)
    return InProcessExecutor(folder, threads_a_worker(machine.cpus))
