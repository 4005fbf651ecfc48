"""Runs the tasks of a job's stages. `RayTasks` runs the same functions on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from operator import call
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

MOST_TASKS = 32
"""The task limit for a stage that sums its tasks' results, each as large as the catalogue."""


class Tasks:
    """Runs tasks in this process, one after another.

    A task must be picklable and safe to run twice. It writes anything large to the job's folder,
    and returns a small result. `stage` names the work in the job's log.
    """

    slots = 1
    """How many tasks can run at once. No result may depend on it."""

    def stream(
        self, stage: str, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> Iterator[Value]:
        """Yield the results in order. If the caller stops early, unstarted tasks are dropped."""
        return map(function, items)

    def map(
        self, stage: str, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> list[Value]:
        return list(self.stream(stage, function, items))

    def run(self, stage: str, function: Callable[[], Value]) -> Value:
        """Run indivisible work as a single task."""
        return self.map(stage, call, [function])[0]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a plain `Tasks`, so that a task runs its subtasks in its own process."""
        return Tasks, ()


HERE = Tasks()


def in_shares(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Split `items` into at most `most` consecutive runs of about equal length, one per task."""
    count = min(len(items), most)
    return [
        items[len(items) * share // count : len(items) * (share + 1) // count]
        for share in range(count)
    ]
