"""Runs a function on each rank of a real gloo process group, without Ray."""

import logging
import multiprocessing
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from training.executors.in_process import join_group_of_one

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["training.fit.trainer", "pandas", "pytest"])


def on_ranks(count, function, *arguments, apart=False):
    """What each rank returned. A single rank runs in this process, unless `apart`."""
    if count == 1 and not apart:
        join_group_of_one("cpu")
        return [function(*arguments)]
    replies = _CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as folder:
        task = (count, f"{folder}/store", function, arguments, replies)
        processes = [_CONTEXT.Process(target=_rank, args=(n, *task)) for n in range(count)]
        for process in processes:
            process.start()
        try:
            results = {}
            for _ in processes:
                rank, failure, results[rank] = replies.get(timeout=180)
                assert not failure, failure
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(count)]


def _rank(rank, count, store, function, arguments, replies):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(rank)  # whatever leans on this will differ between ranks
    try:
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), count, rank)
        result = function(*arguments)
        dist.barrier()
        replies.put((rank, None, result))
    except Exception:
        replies.put((rank, traceback.format_exc(), None))
