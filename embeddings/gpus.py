"""Finds which of this machine's GPUs FBGEMM can use.

It queries the driver directly, because torch takes seconds to import and raises on an old driver.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from embeddings.install import FBGEMM_VERSION, fbgemm_build, nvidia_driver

# FBGEMM's wheel links CUDA 13, which came with driver 580.
_MIN_CUDA_VERSION = 13_000  # as the driver gives it: 1000 * major + 10 * minor
_MIN_DRIVER_VERSION = 580

# From cuda.h.
_CUDA_ERROR_NO_DEVICE = 100
_ATTRIBUTE_CAPABILITY_MAJOR = 75
_ATTRIBUTE_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Card:
    """A GPU as its driver describes it."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int

    @property
    def has_kernels(self) -> bool:
        """Whether FBGEMM's wheel has code for this card.

        The wheel holds code for sm_80, sm_90a and sm_100a, and no PTX to compile for others. sm_80
        code runs on every 8.x card. Code with the suffix `a` runs only on that exact capability.
        """
        major, _ = self.capability
        return major == 8 or self.capability in ((9, 0), (10, 0))


@dataclass(frozen=True)
class UsableGpus:
    """The cards that training can use: all that are visible, or none."""

    count: int = 0
    memory_bytes: int = 0
    """The memory of the smallest card."""
    problem: str | None = None
    """The reason why the visible cards cannot be used."""


class _DriverError(Exception):
    """A driver call returned the error code `status`."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def usable_gpus() -> UsableGpus:
    driver = nvidia_driver()
    if driver is None:
        return UsableGpus()
    try:
        cards = _cards(driver)
        cuda_version = _query_int(driver.cuDriverGetVersion)
    except _DriverError as error:
        if error.status == _CUDA_ERROR_NO_DEVICE:
            return UsableGpus()
        return UsableGpus(problem=f"the NVIDIA driver fails with CUDA error {error.status}")
    if not cards:
        return UsableGpus()
    problem = _problem(cards, cuda_version)
    if problem:
        return UsableGpus(problem=problem)
    return UsableGpus(len(cards), min(card.memory_bytes for card in cards))


def _problem(cards: list[Card], cuda_version: int) -> str | None:
    """Return why FBGEMM cannot run on these cards, or None if it can."""
    unsupported = [card for card in cards if not card.has_kernels]
    if unsupported:
        card = unsupported[0]
        major, minor = card.capability
        problem = (
            f"FBGEMM {FBGEMM_VERSION} has no code for the {card.name}, of compute capability "
            f"{major}.{minor}; it needs 8.x, 9.0 or 10.0"
        )
        if len(unsupported) < len(cards):
            problem += ". Hide that card with CUDA_VISIBLE_DEVICES to use the others"
        return problem
    if cuda_version < _MIN_CUDA_VERSION:
        version_text = f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"
        return (
            f"the NVIDIA driver is for CUDA {version_text}; "
            f"FBGEMM needs driver {_MIN_DRIVER_VERSION} or later"
        )
    _, variant = fbgemm_build() or (None, None)
    if variant != "cuda":
        return "FBGEMM's CPU build is installed; for GPUs, install from requirements/cuda.txt"
    return None


def _cards(driver: ctypes.CDLL) -> list[Card]:
    _check(driver.cuInit(0))
    cards = []
    for number in range(_query_int(driver.cuDeviceGetCount)):
        device = _query_int(driver.cuDeviceGet, number)
        major = _query_int(driver.cuDeviceGetAttribute, _ATTRIBUTE_CAPABILITY_MAJOR, device)
        minor = _query_int(driver.cuDeviceGetAttribute, _ATTRIBUTE_CAPABILITY_MINOR, device)
        name = ctypes.create_string_buffer(256)
        _check(driver.cuDeviceGetName(name, len(name), device))
        memory = ctypes.c_size_t()
        _check(driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device))
        cards.append(Card(name.value.decode(errors="replace"), (major, minor), memory.value))
    return cards


def _query_int(function: Callable[..., int], *arguments: int) -> int:
    """Call a driver function that writes an int through its first argument, and return that int."""
    answer = ctypes.c_int()
    _check(function(ctypes.byref(answer), *arguments))
    return answer.value


def _check(status: int) -> None:
    if status:
        raise _DriverError(status)
