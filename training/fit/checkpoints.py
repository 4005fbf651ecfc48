"""Saves and loads checkpoints. Each worker writes its shards, and any sharding can load them."""

import uuid

from embeddings.tensorfile import TensorFile
from embeddings.train.fill import initialize, restore, set_last_columns
from embeddings.train.sharded import ShardedTables
from embeddings.train.weights import StoredWeights, save_shards
from recommender.files import sync
from recommender.models.neural.fixed_weights import FixedWeights
from recommender.store import layout
from training.fit.checkpoint_files import (
    DENSE_STATE,
    NETWORK,
    STATE,
    CheckpointState,
    best_checkpoint,
    latest_state,
    open_checkpoint,
    read_state,
    tables_file,
)
from training.fit.context import Worker
from training.fit.dense import DenseOptimizer
from training.fit.schedule import refit_start
from training.job_folder import JobFolder
from training.parent import ParentVersion


def save(
    worker: Worker, state: CheckpointState, tables: ShardedTables, dense: DenseOptimizer
) -> None:
    """Save a checkpoint. One rename publishes it, after every worker has written its part."""
    folder = worker.run.folder
    # Use a new name each time. An NFS client caches which folder a name refers to, and would write
    # into the previous checkpoint.
    partial = folder.partial_checkpoint(worker.from_leader(uuid.uuid4().hex))
    partial.mkdir(parents=True, exist_ok=True)

    tables.flush()
    shards = [shard for shard in tables.shards if worker.is_leader or not shard.replica]
    save_shards(tables_file(partial, worker.rank), shards)
    parts = worker.all_gather(folder.workspace.hand_over(tables_file(partial, worker.rank)))
    if not worker.is_leader:
        return

    dense.save(partial / NETWORK, partial / DENSE_STATE)
    (partial / STATE).write_text(state.model_dump_json())
    for name in (NETWORK, DENSE_STATE, STATE):
        sync(partial / name)
    for rank, part in enumerate(parts):
        folder.workspace.take_over(tables_file(partial, rank), part)
    checkpoint = partial.rename(folder.checkpoint(state.total_steps, state.epoch))
    sync(folder.checkpoints)
    folder.drop_checkpoints(but={checkpoint.name, state.best or checkpoint.name})
    folder.workspace.save()


def load(worker: Worker, tables: ShardedTables, dense: DenseOptimizer) -> CheckpointState:
    """Load the starting weights, and return the training state.

    They come from the latest checkpoint, else from the first fit (in a refit) or the parent (in a
    warm start), else from random initialisation.
    """
    run = worker.run
    # Hosts may briefly see different listings of a shared folder, so the leader chooses for all.
    latest = worker.from_leader(run.folder.latest_checkpoint())
    if latest:
        stored = open_checkpoint(latest, worker.prepared.table_shapes)
        for shard in tables.shards:
            restore(shard, stored)
        dense.load(latest / NETWORK, latest / DENSE_STATE)
        state = read_state(latest)
        if run.is_past_trial and state.ended_by == "trial":
            state.ended_by, state.finished, state.resumed_after_trial = None, False, True
        return state

    initialize(tables.shards, run.spec.train.seed, worker.hyperparameters.initial_scale)
    state = CheckpointState()
    if run.folder.is_refit:
        state = _start_refit(worker, tables, dense)
    elif run.parent:
        _warm_start(worker, ParentVersion(run.parent), tables, dense)
    if worker.family.has_fixed_weights:
        _set_fixed_weights(worker, tables, dense)
    return state


def _set_fixed_weights(worker: Worker, tables: ShardedTables, dense: DenseOptimizer) -> None:
    fixed = FixedWeights(worker.prepared.fixed_weights_file)
    dense.set_buffers(fixed.buffers)
    family = worker.family
    dims = {slot.table: slot.dim for slot in family.slots if family.fixed_columns(slot)}
    for shard in tables.shards:
        table = shard.piece.table
        if table in dims:
            set_last_columns(shard, fixed.table_columns[table], dims[table])


def _warm_start(
    worker: Worker, parent: ParentVersion, tables: ShardedTables, dense: DenseOptimizer
) -> None:
    dims = worker.family.table_dims
    shapes = {table: (len(parent.vocabulary.keys(table)), dim) for table, dim in dims.items()}
    folder = parent.component_folder
    stored = StoredWeights([folder / layout.WEIGHTS], shapes)
    _restore_known_rows(worker, tables, stored)
    dense.load(folder / layout.NETWORK, folder / layout.DENSE_STATE)


def _start_refit(worker: Worker, tables: ShardedTables, dense: DenseOptimizer) -> CheckpointState:
    first_fit = JobFolder(worker.run.folder.path)
    best, last_state = worker.from_leader((best_checkpoint(first_fit), latest_state(first_fit)))
    _restore_known_rows(worker, tables, open_checkpoint(best, first_fit.prepared.table_shapes))
    dense.load(best / NETWORK, best / DENSE_STATE)
    return refit_start(read_state(best), last_state, worker.hyperparameters.lr_decay)


def _restore_known_rows(worker: Worker, tables: ShardedTables, stored: StoredWeights) -> None:
    """Copy the rows of known ids from stored weights that have a different vocabulary."""
    stored_rows = TensorFile(worker.prepared.parent_rows_file)
    for shard in tables.shards:
        restore(shard, stored, stored_rows[shard.piece.table])
