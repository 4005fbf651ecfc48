"""What a job makes of the machines that it is given, and what it says when workers fail."""

import pytest
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from recommender.config.loader import parse_job
from recommender.errors import InputError
from tests.support import shop
from training.executors.on_ray.launch import describe_failure
from training.executors.on_ray.nodes import as_offered, sharing_hosts
from training.machine import Machine, hardware_for

GB = 10**9
OFFERED = {"CPU": 8, "memory": 64 * GB, "GPU": 2}
USABLE = Machine(8, 64 * GB, 2, 40 * GB)
CUDA_ERROR = """Traceback (most recent call last):
  File "trainer.py", line 9, in step
torch.AcceleratorError: CUDA error: an illegal memory access was encountered
CUDA kernel errors might be asynchronously reported at some other API call.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""


def hardware(machines, **train):
    return hardware_for(parse_job(shop.but(shop.CLICKS, train=train)), machines)


def test_by_default_a_job_takes_every_card_or_two_cpus():
    assert (hardware([USABLE] * 3).workers, hardware([USABLE] * 3, device="cpu").workers) == (6, 2)


@pytest.mark.parametrize(
    ("probed", "problem"),
    [
        (Machine(8, 64 * GB, gpu_problem="the CPU build is installed"), "the CPU build"),
        (Machine(8, 64 * GB), "the driver shows none"),
        (None, "did not answer"),
    ],
)
def test_cards_that_ray_counts_and_the_node_cannot_use(probed, problem):
    node = as_offered(OFFERED, probed)
    alone, beside = hardware([node]), hardware([node, as_offered(OFFERED, USABLE)])
    assert (alone.device, beside.device, beside.workers) == ("cpu", "cuda", 2)
    assert problem in alone.note and problem in beside.note
    assert hardware([node], device="cpu").note is None
    with pytest.raises(InputError, match=f"train.device: no GPU can be used: .*{problem}"):
        hardware([node], device="cuda")


def test_memory_is_shared_among_as_many_workers_as_the_fullest_host_gets():
    large, small = Machine(64, 800 * GB, 8, 80 * GB), Machine(8, 800 * GB, 1, 80 * GB)
    assert hardware([large, small]).memory_bytes == hardware([large]).memory_bytes


def test_containers_of_one_host_share_its_memory_unless_they_have_limits():
    probes = [Machine(8, 60 * GB, shared_host=host) for host in ("a", "a", "a", "b", None, None)]
    machines = sharing_hosts([as_offered(OFFERED, probed) for probed in probes])
    assert [machine.memory_bytes / GB for machine in machines] == [20, 20, 20, 60, 64, 64]


def test_a_workers_failure_is_told_by_its_cause():
    peer = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"
    error = WorkerGroupError("", {0: Exception(peer), 1: Exception(CUDA_ERROR)})
    assert describe_failure(error).endswith("CUDA error: an illegal memory access was encountered")


def test_only_a_lack_of_room_is_called_that():
    assert "no room" in describe_failure(ControllerError(WorkerGroupStartupTimeoutError(2)))
    other = describe_failure(ControllerError(PermissionError("cannot write /data/home")))
    assert other.endswith("cannot write /data/home") and "no room" not in other
