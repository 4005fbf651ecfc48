"""Runs a job on Ray: either an embedded instance on this machine, or an existing cluster."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.tasks import HERE, Tasks
from training.executors.on_ray.embedded import EmbeddedRay
from training.fit.run import TrainingRun
from training.job_folder import JobFolder
from training.machine import Machine, hardware_for, threads_a_worker
from training.workspace import CopiedWorkspace, Workspace

_MOST_THREADS = 8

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


class RayExecutor:
    """The `Executor` of a job that has several workers, or runs in a cluster.

    Ray reads its settings as it is imported, so it is imported only after `connect`.
    """

    name = "ray"

    def __init__(self, folder: JobFolder, embedded: bool) -> None:
        self._folder = folder
        self._embedded = embedded
        self._exits = ExitStack()
        self._is_connected = False
        self._nodes_with_unusable_gpus: list[str] = []

    def __enter__(self) -> "RayExecutor":
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def connect(self) -> None:
        if self._is_connected:
            return
        self._is_connected = True
        os.environ.update(RAY_SETTINGS)
        if self._embedded:
            self._exits.enter_context(EmbeddedRay(self._folder))
            return
        import ray

        self._exits.callback(ray.shutdown)
        ray.init(address="auto", logging_level=logging.WARNING)
        self._exits.callback(_drop_blobs_on_nodes, self._folder.workspace)

    def hardware(self, spec: JobSpec) -> Hardware:
        if self._embedded:
            return hardware_for(spec, [Machine.here()])
        self.connect()
        from training.executors.on_ray.nodes import ClusterNodes

        nodes = ClusterNodes()
        hardware = nodes.hardware(spec)
        self._nodes_with_unusable_gpus = nodes.with_unusable_gpus
        return hardware

    @contextmanager
    def tasks(self, partitions: int, in_threads: bool = False) -> Iterator[Tasks]:
        """Yield Ray tasks, or run in this process if the log has only one partition.

        One partition takes less time to process than a Ray task takes to import its libraries.
        """
        if partitions == 1:
            yield HERE
            return
        self.connect()
        from training.executors.on_ray.tasks import RayTasks

        yield RayTasks(self._folder.workspace)

    def fit(self, run: TrainingRun) -> None:
        self.connect()
        from training.executors.on_ray.launch import launch

        cores = 1  # in a cluster a worker has one CPU to itself; an embedded job has the machine
        if self._embedded:
            cores = min(_MOST_THREADS, Machine.here().cpus // run.hardware.workers)
        launch(run, threads_a_worker(cores), self._embedded, self._nodes_with_unusable_gpus)


def _drop_blobs_on_nodes(workspace: Workspace) -> None:
    """Delete the job's cached blobs from every node, because they contain user data.

    A node that misses this call deletes them when it next trims its cache.
    """
    if isinstance(workspace, CopiedWorkspace):
        from training.executors.on_ray.nodes import on_each_node

        on_each_node(partial(shutil.rmtree, workspace.cached, ignore_errors=True))


@contextmanager
def cluster_tasks(workspace: Workspace) -> Iterator[Tasks]:
    """Connect to the Ray cluster that this machine has joined, and yield its `Tasks`.

    This never starts Ray.
    """
    os.environ.update(RAY_SETTINGS)
    import ray

    from training.executors.on_ray.tasks import RayTasks

    try:
        # Keep workers' logs off standard output, which may carry the command's result.
        ray.init(address="auto", logging_level=logging.WARNING, log_to_driver=False)
    except ConnectionError:
        raise InputError("this machine is not in a running Ray cluster.", "--cluster") from None
    try:
        yield RayTasks(workspace)
    finally:
        _drop_blobs_on_nodes(workspace)
        ray.shutdown()
