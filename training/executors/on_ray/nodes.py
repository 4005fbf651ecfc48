"""Finds the resources of a Ray cluster's nodes, and asks an autoscaler for more when needed."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from training.machine import Machine, NoRoomError, as_offered, hardware_for, sharing_hosts

PROBE_SECONDS = 60
WAIT_SECONDS = 30  # for nodes to join, or for an autoscaler to start launching some
_WAIT_FOR_LAUNCH_SECONDS = 15 * 60


class ClusterNodes:
    """The cluster's nodes that have CPUs. Each is probed once, by a task that runs on it."""

    def __init__(self) -> None:
        self._probed: dict[str, Machine | None] = {}
        self.with_unusable_gpus: list[str] = []
        """Ids of nodes with unusable GPUs. Ray counts those GPUs, and would put workers there."""

    def hardware(self, spec: JobSpec) -> Hardware:
        """Return the job's hardware, waiting for nodes to join if there are too few.

        Raise NoRoomError after 30 seconds in which no node is launching, or after 15 minutes in
        all. Ray itself would wait for ever.
        """
        started = time.monotonic()
        last_launching = started
        demand = None
        with ExitStack() as stack:
            while True:
                try:
                    return hardware_for(spec, self.machines(), in_cluster=True)
                except NoRoomError as error:
                    now = time.monotonic()
                    if _is_launching_nodes():
                        last_launching = now
                    has_waited = now - last_launching > WAIT_SECONDS
                    if has_waited or now - started > _WAIT_FOR_LAUNCH_SECONDS:
                        raise
                    if demand is None:
                        # An autoscaler acts on a pending placement group. Unlike
                        # `request_resources`, the group belongs to this job and ends with it.
                        print(f"Waiting for nodes: {error}", flush=True)
                        demand = ray.util.placement_group([{error.resource: 1}] * error.workers)
                        stack.callback(ray.util.remove_placement_group, demand)
                time.sleep(1)

    def machines(self) -> list[Machine]:
        offered = {
            node["NodeID"]: node["Resources"]
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        }
        self._probe([id for id in offered if id not in self._probed])
        machines = {id: as_offered(offered[id], self._probed[id]) for id in offered}
        self.with_unusable_gpus = [id for id in offered if machines[id].gpu_problem]
        return sharing_hosts(list(machines.values()))

    def _probe(self, ids: list[str]) -> None:
        # The task asks for no resources: other jobs may hold them all.
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(Machine.here)
        replies = {
            id: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(id, False)).remote()
            for id in ids
        }
        deadline = time.monotonic() + PROBE_SECONDS
        for id, reply in replies.items():
            try:
                self._probed[id] = ray.get(reply, timeout=max(0, deadline - time.monotonic()))
            except ray.exceptions.RayError as error:
                print(f"Node {id} could not be examined: {type(error).__name__}.", flush=True)
                ray.cancel(reply, force=True)
                self._probed[id] = None


def on_each_node(work: Callable[[], object]) -> None:
    """Run `work` on every node that has CPUs, and wait up to 20 seconds. Ignore failures."""
    task = ray.remote(num_cpus=0, max_retries=0)(lambda: work())
    placed = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False))
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    if placed:
        ray.wait([each.remote() for each in placed], num_returns=len(placed), timeout=20)


def _is_launching_nodes() -> bool:
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_launches or status.pending_nodes)
