"""Which cards are used, by a stand-in for the driver that is built here, and by a real one."""

import ctypes
import re
import subprocess

import pytest
import torch

from embeddings import gpus
from embeddings.gpus import UsableGpus, usable_gpus
from embeddings.train.prefetch import PrefetchStream
from tests.support.processes import need

DRIVER = """
#include <stdio.h>
int status, version, count, capabilities[8];
int cuInit(unsigned flags) { return status; }
int cuDriverGetVersion(int *out) { *out = version; return 0; }
int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *out, int n) { *out = n; return 0; }
int cuDeviceGetName(char *out, int size, int n) { snprintf(out, size, "Card %d", n); return 0; }
int cuDeviceTotalMem_v2(size_t *out, int n) { *out = (size_t)(80 - n) << 30; return 0; }
int cuDeviceGetAttribute(int *out, int which, int n) {
    *out = which == 75 ? capabilities[n] / 10 : capabilities[n] % 10;
    return which != 75 && which != 76;
}
"""
needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(
        [need("cc"), "-shared", "-fPIC", "-xc", "-", "-o", path],
        input=DRIVER,
        text=True,
        check=True,
    )
    return ctypes.CDLL(path)


@pytest.fixture
def usable_with(library, monkeypatch):
    def ask(*capabilities, version=13_000, status=0, build="cuda"):
        for name, value in (("status", status), ("version", version), ("count", len(capabilities))):
            ctypes.c_int.in_dll(library, name).value = value
        (ctypes.c_int * 8).in_dll(library, "capabilities")[: len(capabilities)] = capabilities
        monkeypatch.setattr(gpus, "nvidia_driver", lambda: library)
        monkeypatch.setattr(gpus, "fbgemm_build", lambda: ("1.8.0", build))
        return usable_gpus()

    return ask


def test_cards_that_the_wheel_has_code_for_are_used(usable_with):
    assert usable_with(80, 86, 89, 90, 100) == UsableGpus(5, 76 << 30)
    assert usable_with() == usable_with(80, status=100) == UsableGpus()


@pytest.mark.parametrize(
    ("capabilities", "options", "problem"),
    [
        ([75], {}, "no code for the Card 0, of compute capability 7.5"),
        ([70], {"version": 11_040}, "capability 7.0"),
        ([103], {}, "capability 10.3"),
        ([120], {}, "capability 12.0"),
        ([80, 75], {}, "Card 1.*Hide that card with CUDA_VISIBLE_DEVICES"),
        ([80], {"version": 12_080}, "for CUDA 12.8; FBGEMM needs driver 580"),
        ([80], {"build": "cpu"}, "CPU build"),
        ([80], {"status": 803}, "CUDA error 803"),
    ],
)
def test_other_cards_are_not_and_the_reason_is_given(usable_with, capabilities, options, problem):
    result = usable_with(*capabilities, **options)
    assert result.count == 0 and re.search(problem, result.problem)


@needs_a_card
def test_the_real_driver_describes_its_cards_as_torch_does():
    described = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert gpus._cards(gpus.nvidia_driver()) == [
        gpus.Card(card.name, (card.major, card.minor), card.total_memory) for card in described
    ]


@needs_a_card
def test_a_batch_waits_for_its_own_cache_fill_and_not_for_the_next():
    device = torch.device("cuda", 0)
    prefetch, cache = PrefetchStream(device), torch.zeros(1, device=device)
    seen = cache.fill_(0).clone()
    torch.cuda._sleep(1)  # loading a kernel on first use would wait for every stream

    def slow_fill(*_):
        torch.cuda._sleep(1_000_000_000)
        cache.fill_(1)

    current = prefetch.start(slow_fill)
    following = prefetch.start(slow_fill)
    prefetch.wait_for(current)
    assert seen.copy_(cache).item() == 1 and not following.query()
