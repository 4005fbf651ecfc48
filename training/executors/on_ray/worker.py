"""What each Ray Train worker runs."""

import logging
import os
import socket
import warnings
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from recommender.errors import ShardrecError, UnavailableError
from recommender.files import is_disk_full
from training.executors.on_ray.embedded import begin_work
from training.fit.run import TrainingRun
from training.job_log import start_job_log

_PATIENCE = timedelta(minutes=30)  # a peer may take this long to write a checkpoint


def work(config: dict[str, Any]) -> None:
    begin_work()
    with config["visit"]() as workspace:
        run: TrainingRun = workspace.loads(config["run"])
        if run.folder.worker_failure() is None:
            _train(run, config["threads"])


def _train(run: TrainingRun, threads: int) -> None:
    logging.disable(logging.INFO)  # FBGEMM lists every library and argument
    # Import here: Ray's controller also loads this module, and the imports take seconds.
    import ray.train
    import torch
    import torch.distributed as dist

    from training.fit.trainer import Trainer

    start_job_log()
    _silence_torchrec()
    torch.set_num_threads(threads)
    address = ray.util.get_node_ip_address()
    device = torch.device("cpu")
    if run.hardware.device == "cuda":
        import ray.train.torch

        device = ray.train.torch.get_device()
        torch.cuda.set_device(device)
    rank = ray.train.get_context().get_world_rank()
    workers = ray.train.get_context().get_world_size()
    os.environ["LOCAL_WORLD_SIZE"] = str(run.hardware.workers_per_host or workers)
    print(f"Rank {rank} of {workers} is process {os.getpid()} on {address}.", flush=True)
    _name_interface(address)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=_store(rank, workers, address),
        rank=rank,
        world_size=workers,
        timeout=_PATIENCE,
    )
    _calm_gloo()
    try:
        Trainer(run, device, address).fit()
    except UnavailableError:
        raise  # a restart may help
    except ShardrecError as error:
        run.folder.set_worker_failure(str(error))
        raise  # otherwise the other ranks would keep waiting for this one
    except OSError as error:
        if is_disk_full(error):
            run.folder.set_worker_failure("")  # there may be no room for a reason
        raise
    dist.destroy_process_group()


def _silence_torchrec() -> None:
    """Keep out of the job's log the warnings that are meant for TorchRec's own developers."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # The first says that the job will fail unless a `TopologyFactory` is used, and it does not.
    for name in ("torchrec.distributed.planner.types", "torch.fx._symbolic_trace"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _store(rank: int, workers: int, address: str) -> Any:
    """Return torch's rendezvous store, listening only on rank 0's `address`.

    By default it listens on every interface, so it is handed a socket that is already bound.
    """
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero

    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, workers, timeout=_PATIENCE)
    listener = socket.create_server((address, 0), backlog=workers + 8)
    port = listener.getsockname()[1]
    broadcast_from_rank_zero((address, port))
    return dist.TCPStore(
        address, port, workers, True, _PATIENCE, master_listen_fd=listener.detach()
    )


def _calm_gloo() -> None:
    """Move gloo's threads to the SCHED_BATCH policy, so that they do not preempt other threads.

    gloo's poller spins on a lock, and stalls a step if it has preempted the lock's holder.
    """
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if "gloo" in (task / "comm").read_text():
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


def _name_interface(address: str) -> None:
    """Point gloo at the network interface that has `address`.

    By default gloo resolves the host name, which in a container may give the loopback address.
    """
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
