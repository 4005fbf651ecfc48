"""An upper bound on training speed: FBGEMM's fused tables and a DCNv2, on in-memory tensors."""

import time
from pathlib import Path

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from benchmarks.peers.log import read
from benchmarks.peers.network import Dcn
from recommender.models.ranking import networks
from recommender.models.ranking.shape import NetworkShape


def rows_per_second(folder: Path, our_network: bool, epochs: int = 2) -> float:
    """Time training on prebuilt batches, with no shuffling, dropout, decay or validation."""
    log = read(folder)
    train, batches = {k: torch.tensor(v) for k, v in log.parts["train"].items()}, []
    for rows in torch.arange(len(train["label"])).split(2048):
        bags = [train[name][rows].view(len(rows), -1) for name in log.sizes]
        lengths = torch.cat([torch.zeros(1).long(), *((bag > 0).sum(1) for bag in bags)])
        ids = torch.cat([bag[bag > 0] for bag in bags])
        batches.append((ids, lengths.cumsum(0), train["label"][rows].float()))
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(size, 16, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in log.sizes.values()],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
    )
    network: torch.nn.Module = Dcn(16 * len(log.sizes))
    numbers = []
    if our_network:
        shape = NetworkShape([16] * len(log.sizes), 0, [], 16, [128, 64], 1, False, 0, slice(0, 0))
        network = networks.Dcn(shape)
        numbers = [torch.zeros(0, 0)]
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    started = time.perf_counter()
    for ids, offsets, labels in batches * epochs:
        logits = network(tables(ids, offsets), *numbers).view(-1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return epochs * len(train["label"]) / (time.perf_counter() - started)
