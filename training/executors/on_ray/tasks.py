"""Runs a stage's tasks with Ray Data, which spreads them over the nodes and reruns lost ones."""

import logging
import pickle
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ray
import ray.data

from recommender.tasks import Item, Tasks, Value
from training.executors.on_ray.embedded import begin_work
from training.workspace import Workspace


class RayTasks(Tasks):
    """The `Tasks` of a process that is connected to Ray."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 1)))
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)

    def stream(
        self, stage: str, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> Iterator[Value]:
        if not items:
            return
        workspace = self._workspace
        calls = ray.data.from_items(
            [{"item": workspace.dumps(item)} for item in items], override_num_blocks=len(items)
        )
        hosts: Counter[str] = Counter()
        # Pickle the function here, so that only a task unpickles it and opens the files that it
        # names.
        pickled = workspace.dumps(function)
        rows = calls.map(partial(_call, pickled, pickle.dumps(workspace.for_tasks()))).iter_rows()
        try:
            for row in rows:
                hosts[row["host"]] += 1
                changes, result, error = pickle.loads(row["outcome"])
                if error:
                    raise error
                workspace.add(changes)
                yield workspace.loads(result)
        finally:
            places = ", ".join(f"{count} on {host}" for host, count in sorted(hosts.items()))
            print(f"Tasks of {stage}: {places}.", file=sys.stderr, flush=True)


def _call(function: bytes, visit: bytes, row: dict[str, Any]) -> dict[str, Any]:
    """Run one task, and return its pickled (new files, result, error) and its host.

    An error is returned, not raised, because Ray would wrap it and turn its message into a
    traceback.
    """
    begin_work()
    outcome: tuple[object, bytes, Exception | None]
    try:
        with pickle.loads(visit)() as workspace:
            result = workspace.dumps(workspace.loads(function)(workspace.loads(row["item"])))
            outcome = (workspace.changes(), result, None)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = (None, b"", error)
    return {"outcome": pickle.dumps(outcome), "host": ray.util.get_node_ip_address()}
