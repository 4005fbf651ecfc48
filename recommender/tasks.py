"""Runs the tasks of a job's stages. `RayTasks` runs the same functions on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from operator import call
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

MOST_TASKS = 32
"""Of a stage whose results are each as large as a catalogue, and are then added up."""


class Tasks:
    """Runs them in this process, one after another.

    A task must be picklable and safe to run twice. It leaves anything large in the job's folder,
    and returns a small result. `stage` names the work in the job's log.
    """

    slots = 1
    """How many tasks can run at once. No result may depend on it."""

    def stream(
        self, stage: str, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> Iterator[Value]:
        """Yield the results in order. Tasks that have not begun are dropped when the loop ends."""
        return map(function, items)

    def map(
        self, stage: str, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> list[Value]:
        return list(self.stream(stage, function, items))

    def run(self, stage: str, function: Callable[[], Value]) -> Value:
        """Run work that cannot be divided as one task."""
        return self.map(stage, call, [function])[0]

    def __reduce__(self) -> tuple[object, ...]:
        """A task that is handed this object runs its own subtasks in place."""
        return Tasks, ()


HERE = Tasks()


def in_shares(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Cut the items into at most so many runs of about equal length, one for each task."""
    count = min(len(items), most)
    return [
        items[len(items) * share // count : len(items) * (share + 1) // count]
        for share in range(count)
    ]
