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


class RayTasks(Tasks):
    """The `Tasks` of a process that is connected to Ray."""

    def __init__(self) -> None:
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
        calls = ray.data.from_items(
            [{"item": pickle.dumps(item)} for item in items], override_num_blocks=len(items)
        )
        hosts: Counter[str] = Counter()
        # Pickled here, so that only a task pays for opening the files that the function names.
        rows = calls.map(partial(_call, pickle.dumps(function))).iter_rows()
        try:
            for row in rows:
                hosts[row["host"]] += 1
                result, error = pickle.loads(row["outcome"])
                if error:
                    raise error
                yield result
        finally:
            places = ", ".join(f"{count} on {host}" for host, count in sorted(hosts.items()))
            print(f"Tasks of {stage}: {places}.", file=sys.stderr, flush=True)


def _call(function: bytes, row: dict[str, Any]) -> dict[str, Any]:
    """An error is returned. Raised, Ray would wrap it, and its message would become a traceback."""
    begin_work()
    outcome: tuple[object, Exception | None]
    try:
        outcome = (pickle.loads(function)(pickle.loads(row["item"])), None)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = (None, error)
    return {"outcome": pickle.dumps(outcome), "host": ray.util.get_node_ip_address()}
