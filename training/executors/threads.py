"""Limits a job's threads to the number of free cores on its machine.

Threads that synchronise at every operator are slower than a single thread as soon as one of them
has to share its core.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
from threadpoolctl import ThreadpoolController

from recommender.tasks import Item, Tasks, Value

_SAMPLE_SECONDS = 0.3
_MOST_TASKS = 4  # concurrent tasks. More would wait for the GIL, and each holds its own data.


class FreeCores:
    """Estimates how many cores other processes have recently left free."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._count = most
        self._sample = self._now()
        self._applied: tuple[int, bool] | None = None

    @staticmethod
    def _now() -> tuple[float, float]:
        """Return the current time, and the CPU seconds that other processes used on our cores."""
        times = psutil.cpu_times(percpu=True)
        ours = [times[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(times)]
        busy = sum(each.user + each.nice + each.system for each in ours)
        return time.monotonic(), busy - time.process_time()

    def count(self) -> int:
        then, before = self._sample
        if self.most > 1 and time.monotonic() - then > _SAMPLE_SECONDS:
            now, others = self._sample = self._now()
            free = len(os.sched_getaffinity(0)) - (others - before) / (now - then)
            self._count = min(self.most, max(1, round(free)))
        return self._count

    def use(self, threads: int | None = None) -> None:
        """Set the thread count of BLAS and torch. The default is the number of free cores."""
        threads = threads or self.count()
        torch = sys.modules.get("torch")  # a job without a network never loads it
        if self._applied != (threads, bool(torch)):
            self._applied = (threads, bool(torch))
            ThreadpoolController().limit(limits=threads, user_api="blas")
        if torch and torch.get_num_threads() != threads:  # a new trainer sets it too
            torch.set_num_threads(threads)


class ThreadTasks(Tasks):
    """Runs tasks side by side in this process. NumPy, torch and our kernels release the GIL."""

    def __init__(self, cores: FreeCores) -> None:
        self._cores = cores
        self._thread = threading.current_thread()
        self.slots = min(cores.most, _MOST_TASKS)

    def stream(
        self, stage: str, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> Iterator[Value]:
        if threading.current_thread() is not self._thread:  # a task's own subtasks
            yield from map(function, items)
            return
        free = self._cores.count()
        at_once = min(self.slots, len(items))
        if min(free, at_once) < 2:
            for item in items:
                self._cores.use()
                yield function(item)
            return
        # New threads inherit the BLAS and torch thread counts that were set last.
        self._cores.use(max(1, free // at_once))
        try:
            with ThreadPoolExecutor(at_once, stage) as pool:
                running: deque[Future[Value]] = deque()
                for item in items:
                    if len(running) == at_once:
                        yield running.popleft().result()
                    running.append(pool.submit(function, item))
                while running:
                    yield running.popleft().result()
        finally:
            self._cores.use()
