"""A least-recently-used cache."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class RecentValues(Generic[Value]):
    """An LRU cache that threads may share. At worst, two of them compute the same value.

    `functools.lru_cache` on a method would create a reference cycle that keeps a version in memory.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, Value] = {}

    def get(self, key: Hashable) -> Value | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        self._values.pop(key, None)
        self._values[key] = value
        if len(self._values) > self._size:
            for old in list(self._values)[: -self._size]:
                self._values.pop(old, None)

    def get_or_make(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self.get(key)
        if value is None:
            value = make()
        self.put(key, value)
        return value
