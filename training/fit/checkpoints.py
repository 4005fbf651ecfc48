"""Saves and loads a run. Each worker writes its own shards, and any sharding can read them."""

import uuid
from pathlib import Path

import torch.distributed as dist

from embeddings.tensorfile import TensorFile
from embeddings.train.fill import initialize, restore
from embeddings.train.sharded import ShardedTables
from embeddings.train.weights import StoredWeights, save_shards
from recommender.store import layout
from recommender.store.manifest import sync
from training.fit.context import Setting
from training.fit.dense import DenseOptimizer
from training.fit.run import (
    DENSE_STATE,
    NETWORK,
    STATE,
    CheckpointState,
    open_checkpoint,
    read_state,
)
from training.prepare.prepared import SOURCES
from training.prepare.vocabulary import Vocabulary


def checkpoint_name(state: CheckpointState) -> str:
    # The end of an epoch comes after its last step, and so sorts later.
    return f"step-{state.total_steps:012}-{state.epoch:06}"


def save(
    setting: Setting, state: CheckpointState, tables: ShardedTables, dense: DenseOptimizer
) -> None:
    """A checkpoint appears by one rename, once every worker has written its part."""
    run, rank = setting.run, setting.rank
    # A new name each time. An NFS client remembers which folder a name stood for, and would
    # write into the checkpoint before this one.
    name = f"partial-{uuid.uuid4().hex}"
    if not rank:
        (run.checkpoints / name).mkdir(parents=True)
    partial = run.checkpoints / setting.gathered(name)[0]
    tables.flush()
    own = [shard for shard in tables.shards if not (shard.replica and rank)]
    save_shards(partial / f"tables-{rank}.safetensors", own)
    dist.barrier()
    if not rank:
        dense.save(partial / NETWORK, partial / DENSE_STATE)
        (partial / STATE).write_text(state.model_dump_json())
        for name in (NETWORK, DENSE_STATE, STATE):
            sync(partial / name)
        _require_every_part(partial, setting.workers)
        partial.rename(run.checkpoints / checkpoint_name(state))
        sync(run.checkpoints)
        run.prune_checkpoints()


def _require_every_part(partial: Path, workers: int) -> None:
    """Before the last good checkpoint is given up for this one."""
    for rank in range(workers):
        if not (partial / f"tables-{rank}.safetensors").is_file():
            raise OSError(f"Worker {rank} wrote its checkpoint where worker 0 cannot see it.")


def load(setting: Setting, tables: ShardedTables, dense: DenseOptimizer) -> CheckpointState:
    """From the latest checkpoint, else from the parent version, else from the seed."""
    run = setting.run
    # Hosts may list a shared folder differently for a while, so one worker's choice holds for all.
    if latest := setting.gathered(run.latest())[0]:
        stored = open_checkpoint(latest, setting.prepared.table_shapes)
        for shard in tables.shards:
            restore(shard, stored)
        dense.load(latest / NETWORK, latest / DENSE_STATE)
        return read_state(latest)
    initialize(tables.shards, run.spec.train.seed, setting.recipe.initial_scale)
    if run.parent:
        vocabulary = Vocabulary(run.parent / layout.VOCABULARY)
        dims = setting.schema.table_dims
        shapes = {table: (len(vocabulary.keys(table)), dim) for table, dim in dims.items()}
        stored = StoredWeights([run.parent / layout.WEIGHTS], shapes)
        sources = TensorFile(run.prepared / SOURCES)
        for shard in tables.shards:
            restore(shard, stored, sources[shard.piece.table])
        dense.load(run.parent / layout.NETWORK, run.parent / layout.DENSE_STATE)
    return CheckpointState()
