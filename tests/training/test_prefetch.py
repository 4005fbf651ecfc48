"""The order in which UVM prefetches and lookups are queued, with stand-ins for CUDA's streams."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import torch
from torchrec import KeyedJaggedTensor

from embeddings.train import sharded
from tests.support import shop
from tests.support.jobs import CPU
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer


class Stream:
    """Counts the fills that are queued on it, or that it has been told to wait for."""

    fills = awaited = 0

    def record_event(self):
        return self.fills

    def wait_event(self, fills):
        self.awaited = max(self.awaited, fills)

    def wait_stream(self, other):
        self.wait_event(other.fills)


def test_a_lookup_waits_for_its_own_fill_and_not_for_the_next_batchs(home, monkeypatch):
    side, compute = Stream(), Stream()
    monkeypatch.setattr(sharded, "_needs_no_exchange", lambda *_: False)  # as on CUDA
    (trainer,) = on_ranks(1, Trainer, home.prepare(shop.CLICKS), CPU)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: compute)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(KeyedJaggedTensor, "record_stream", lambda *_: None)

    def prefetch(ids, forward_stream, ctx):
        assert forward_stream is compute
        side.fills += 1

    (group,) = trainer.tables._groups
    group.plans = {
        name: replace(plan, kernel="fused_uvm_caching") for name, plan in group.plans.items()
    }
    group.module.prefetch = prefetch

    batches = islice(trainer.objective.batches(0, 0), 2)
    first, second = (trainer.tables.stage(batch.bags, batch.size) for batch in batches)
    trainer.tables.lookup(first)
    assert (side.fills, compute.awaited) == (2, 1)
    trainer.tables.lookup(second)
    assert compute.awaited == 2
