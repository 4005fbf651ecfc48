"""Which of this machine's GPUs FBGEMM can use.

The driver is asked directly. torch would take seconds to import, and raises on an old driver.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from embeddings.install import FBGEMM_VERSION, fbgemm_build, nvidia_driver

_LEAST_CUDA, _LEAST_DRIVER = 13_000, 580  # the wheel links CUDA 13
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Card:
    """A GPU as its driver describes it."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int

    @property
    def has_kernels(self) -> bool:
        """The wheel holds code for sm_80, sm_90a and sm_100a, and no PTX to compile for others.

        sm_80 code runs on every 8.x card. Code with an `a` runs on its own capability alone.
        """
        return self.capability[0] == 8 or self.capability in ((9, 0), (10, 0))


@dataclass(frozen=True)
class UsableGpus:
    """The cards that training can use: all that are visible, or none."""

    count: int = 0
    memory_bytes: int = 0
    """Of the smallest."""
    problem: str | None = None
    """Why cards that are there cannot be used."""


class _DriverError(Exception):
    """A call of the driver has failed, with this status."""


def usable_gpus() -> UsableGpus:
    driver = nvidia_driver()
    if driver is None:
        return UsableGpus()
    try:
        cards = _cards(driver)
        cuda_version = _integer(driver.cuDriverGetVersion)
    except _DriverError as error:
        (status,) = error.args
        if status == _NO_DEVICE:
            return UsableGpus()
        return UsableGpus(problem=f"the NVIDIA driver fails with CUDA error {status}")
    if not cards:
        return UsableGpus()
    if problem := _problem(cards, cuda_version):
        return UsableGpus(problem=problem)
    return UsableGpus(len(cards), min(card.memory_bytes for card in cards))


def _problem(cards: list[Card], cuda_version: int) -> str | None:
    if unfit := [card for card in cards if not card.has_kernels]:
        major, minor = unfit[0].capability
        problem = (
            f"FBGEMM {FBGEMM_VERSION} has no code for the {unfit[0].name}, of compute capability "
            f"{major}.{minor}; it needs 8.x, 9.0 or 10.0"
        )
        if len(unfit) < len(cards):
            problem += ". Hide that card with CUDA_VISIBLE_DEVICES to use the others"
        return problem
    if cuda_version < _LEAST_CUDA:
        found = f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"
        return (
            f"the NVIDIA driver is for CUDA {found}; FBGEMM needs driver {_LEAST_DRIVER} or later"
        )
    build = fbgemm_build()
    if build is None or build[1] != "cuda":
        return "FBGEMM's CPU build is installed; for GPUs, install from requirements/cuda.txt"
    return None


def _cards(driver: ctypes.CDLL) -> list[Card]:
    _check(driver.cuInit(0))
    cards = []
    for number in range(_integer(driver.cuDeviceGetCount)):
        device = _integer(driver.cuDeviceGet, number)
        major = _integer(driver.cuDeviceGetAttribute, _CAPABILITY_MAJOR, device)
        minor = _integer(driver.cuDeviceGetAttribute, _CAPABILITY_MINOR, device)
        name = ctypes.create_string_buffer(256)
        _check(driver.cuDeviceGetName(name, len(name), device))
        memory = ctypes.c_size_t()
        _check(driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device))
        cards.append(Card(name.value.decode(errors="replace"), (major, minor), memory.value))
    return cards


def _integer(function: Callable[..., int], *arguments: int) -> int:
    """Calls a function of the driver that writes its answer through its first argument."""
    answer = ctypes.c_int()
    _check(function(ctypes.byref(answer), *arguments))
    return answer.value


def _check(status: int) -> None:
    if status:
        raise _DriverError(status)
