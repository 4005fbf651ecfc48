"""Saves and loads a run. Each worker writes its own shards, and any sharding can read them."""

import shutil

import torch.distributed as dist

from embeddings.fill import initialize, restore
from embeddings.sharded import ShardedTables
from embeddings.tensorfile import TensorFile
from embeddings.weights import StoredWeights, save_shards
from recommender import layout
from recommender.manifest import sync
from training.fit.dense import DenseOptimizer
from training.fit.run import DENSE_STATE, NETWORK, STATE, Run, State
from training.prepare.prepared import SOURCES


def checkpoint_name(state: State) -> str:
    # The end of an epoch comes after its last step, and so sorts later.
    return f"step-{state.total_steps:012}-{state.epoch:06}"


def save(run: Run, state: State, tables: ShardedTables, dense: DenseOptimizer) -> None:
    """A checkpoint appears by one rename, once every worker has written its part."""
    rank, partial = dist.get_rank(), run.checkpoints / "partial"
    if not rank:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    dist.barrier()
    tables.flush()
    own = [shard for shard in tables.shards if not (shard.replica and rank)]
    save_shards(partial / f"tables-{rank}.safetensors", own)
    dist.barrier()
    if not rank:
        dense.save(partial / NETWORK, partial / DENSE_STATE)
        (partial / STATE).write_text(state.model_dump_json())
        for name in (NETWORK, DENSE_STATE, STATE):
            sync(partial / name)
        partial.rename(run.checkpoints / checkpoint_name(state))
        sync(run.checkpoints)
        run.prune_checkpoints()


def load(run: Run, tables: ShardedTables, dense: DenseOptimizer, initial_scale: float) -> State:
    """From the latest checkpoint, else from the parent version, else from the seed."""
    if latest := run.latest():
        stored = StoredWeights(latest.glob("tables-*"))
        for shard in tables.shards:
            restore(shard, stored)
        dense.load(latest / NETWORK, latest / DENSE_STATE)
        return run.state()
    initialize(tables.shards, run.spec.train.seed, initial_scale)
    if run.parent:
        stored, sources = (
            StoredWeights([run.parent / layout.WEIGHTS]),
            TensorFile(run.prepared / SOURCES),
        )
        for shard in tables.shards:
            restore(shard, stored, sources[shard.piece.table])
        dense.load(run.parent / layout.NETWORK, run.parent / layout.DENSE_STATE)
    return State()
