"""What a job makes of the machines that it is given, and whether it needs Ray."""

import pytest

from recommender.config.loader import parse_job
from recommender.errors import InputError
from tests.support import shop
from training.executors.choose import executor_for
from training.machine import Machine, as_offered, hardware_for, sharing_hosts

GB = 10**9
OFFERED = {"CPU": 8, "memory": 64 * GB, "GPU": 2}
USABLE = Machine(8, 64 * GB, 2, 40 * GB)


def hardware(machines, **train):
    return hardware_for(parse_job(shop.but(shop.CLICKS, train=train)), machines, in_cluster=True)


def test_by_default_a_job_in_a_cluster_takes_every_card_or_two_cpus():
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


@pytest.mark.parametrize(
    ("machine", "train", "in_cluster", "executor"),
    [
        (Machine(16, 64 * GB), {}, False, "process"),
        (Machine(16, 64 * GB), {"workers": 1}, False, "process"),
        (Machine(16, 64 * GB), {"workers": 2}, False, "ray"),
        (Machine(16, 64 * GB, 1, 40 * GB), {}, False, "process"),
        (USABLE, {}, False, "ray"),
        (USABLE, {"device": "cpu"}, False, "process"),
        (Machine(16, 64 * GB), {"workers": 1}, True, "ray"),
    ],
)
def test_only_several_workers_or_a_cluster_need_ray(
    monkeypatch, home, machine, train, in_cluster, executor
):
    monkeypatch.setattr(Machine, "here", lambda: machine)
    spec = parse_job(shop.but(shop.CLICKS, train=train))
    assert executor_for(spec, home.new_folder(), in_cluster).name == executor
