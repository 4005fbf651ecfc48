"""Per table, the Gauss-Newton matrix of the loss with respect to a looked-up vector."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.tables import Slot
from embeddings.tensorfile import save_tensors
from recommender.data.rows import EncodedRows
from recommender.inference.predict import Predictor
from recommender.store import layout
from recommender.store.catalogue import TRAIN_COUNT
from training.prepare.shards import shard_path
from training.prepare.vocabulary import Vocabulary

ITEM_VECTORS, USER_SAMPLE = "\x00item vectors", "\x00user sample"
_SAMPLE_ROWS, _SAMPLE_VISITS, _AT_ONCE = 65536, 8192, 2048


class _Sums:
    def __init__(self) -> None:
        self.matrices: defaultdict[str, np.ndarray | float] = defaultdict(float)

    def add(self, slots: list[Slot], rows: EncodedRows, gradients: Tensor) -> None:
        """`gradients` is [rows, pooled]. An id's row moves the pooled vector by its weight."""
        for slot, own in zip(slots, gradients.split([s.dim for s in slots], 1), strict=True):
            bags = rows.bags[slot.name]
            squares = np.bincount(bags.owners, bags.weights_or_ones**2, rows.size)
            values = own.double().numpy() * (squares**0.5 * slot.scale(bags.lengths))[:, None]
            self.matrices[slot.table] += values.T @ values


def record_curvature(predictor: Predictor, shards: Path, folder: Path) -> None:
    """Scaled so that a change e to a row that was read c times adds c * e'He / 2 to the loss."""
    schema, vocabulary = predictor.schema, Vocabulary(folder / layout.VOCABULARY)
    sums, count, users = _Sums(), 0, []
    retrieval = schema.task == "retrieval"
    for rows in _sample(shards, _SAMPLE_VISITS if retrieval else _SAMPLE_ROWS):
        keys = {
            slot.name: own.with_ids(vocabulary.keys(slot.table)[own.ids])
            for slot in schema.slots
            if (own := rows.bags.get(slot.name)) is not None
        }
        rows, count = EncodedRows(rows.size, keys, rows.arrays), count + rows.size
        if retrieval:
            users.append(_two_tower(predictor, rows, sums))
        elif schema.slots:
            _ranking(predictor, rows, sums)
    tensors = {
        table: np.asarray(matrix / count / max(1, vocabulary.counts(table).sum()))
        for table, matrix in sums.matrices.items()
    }
    if retrieval:
        vectors = np.concatenate(users)
        tensors[ITEM_VECTORS] = vectors.T.astype(np.float64) @ vectors / count
        tensors[USER_SAMPLE] = vectors[:256]
    save_tensors(folder / layout.CURVATURE, tensors)


def _sample(shards: Path, limit: int) -> Iterator[EncodedRows]:
    """The shards are shuffled, so the first rows are a fair sample."""
    rows = EncodedRows.load(shard_path(shards, 0)).slice(0, limit)
    return (rows.slice(start, start + _AT_ONCE) for start in range(0, rows.size, _AT_ONCE))


def _ranking(predictor: Predictor, rows: EncodedRows, sums: _Sums) -> None:
    inputs = predictor.pooler(predictor.bundle.tables, rows)
    outputs = predictor.bundle.network(inputs.pooled.requires_grad_(), inputs.numbers)
    (gradients,) = torch.autograd.grad(outputs.sum(), inputs.pooled)
    if predictor.schema.task == "binary":
        chance = outputs.detach().sigmoid()
        gradients *= (chance * (1 - chance)).sqrt()[:, None]
    sums.add(predictor.schema.slots, rows, gradients)


def _two_tower(predictor: Predictor, rows: EncodedRows, sums: _Sums) -> np.ndarray:
    """The softmax's curvature is the spread of the item vectors, which drawn items estimate."""
    bundle, towers, schema = predictor.bundle, predictor.towers, predictor.schema
    assert bundle.catalogue and bundle.histories
    places = Bags.ranges(rows["history_start"], rows["history_size"])
    history = places.with_ids(bundle.catalogue.keys[bundle.histories.items[places.ids]])
    rows = EncodedRows(rows.size, rows.bags | {schema.history_slot.name: history}, rows.arrays)
    counts = bundle.catalogue.counts(TRAIN_COUNT)
    drawn = np.random.default_rng(0).choice(len(counts), rows.size, p=counts / counts.sum())
    described = predictor.encode_items(bundle.catalogue.frame(drawn)).filled_out()
    user, item = (
        predictor.pooler(bundle.tables, rows),
        predictor.item_pooler(bundle.tables, described),
    )
    users = towers.users(towers.with_unit_history(user.pooled.requires_grad_()), user.numbers)
    items = towers.item(item.pooled.requires_grad_(), item.numbers)
    score = (users * (items - items.mean(0).detach())).sum()
    for_users, for_items = torch.autograd.grad(score, [user.pooled, item.pooled])
    sums.add(schema.user_slots, rows, for_users)
    # `recommend` reads stored item vectors, so the item's own table matters only as history.
    width = predictor.item_pooler.spans[str(schema.item)]
    for_items[:, width] = 0
    sums.add(predictor.item_pooler.slots, described, for_items)
    return users.detach().numpy()
