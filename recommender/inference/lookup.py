"""The `lookup` call: a feature's table rows, pooled by bag."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, keys_of
from embeddings.tables import Pooling, Slot
from recommender.data.frame import fold
from recommender.errors import InputError, quoted, suggest
from recommender.features.encoder import slots_of
from recommender.features.schema import Schema
from recommender.inference.served import ServedModel

_MAX_VALUES = 4_000_000


@dataclass(frozen=True)
class LookupResult:
    """The fields of the route's reply."""

    vectors: np.ndarray
    """[bags, dim]"""
    found: list[list[bool]]
    """For each id of each bag, whether it has a row of its own."""


def look_up(
    served: ServedModel,
    feature: str,
    bags: Sequence[Sequence[object]],
    weights: Sequence[Sequence[float]] | None = None,
    pooling: Pooling | None = None,
) -> LookupResult:
    """Return one pooled vector per bag, by default with the feature's own pooling.

    An empty bag gets the fallback row.
    """
    tables = served.network_scorer.weights.tables
    slot = _slot(served.schema, feature)
    if len(bags) * slot.dim > _MAX_VALUES:
        raise InputError(
            f"at dim {slot.dim}, the limit is {_MAX_VALUES // slot.dim:,} bags.", "bags"
        )

    # Hash a bag at a time: one call over millions of ids would hold the GIL for too long.
    lengths = np.array([len(bag) for bag in bags], np.int64)
    keys = Bags(np.concatenate([np.empty(0, np.int64), *map(keys_of, bags)]), offsets_of(lengths))
    if weights is not None:
        if [len(bag) for bag in weights] != lengths.tolist():
            raise InputError("must have the shape of `bags`.", "weights")
        flat_weights = np.concatenate([np.array(bag, np.float32) for bag in [[], *weights]])
        keys = replace(keys, weights=flat_weights)

    filled = keys.or_else(MISSING_KEY)
    pooled = tables.lookup([replace(slot, pooling=pooling or slot.pooling)], [filled])
    (has_row,) = pooled.has_row
    starts = offsets_of(filled.lengths)[:-1].tolist()
    by_bag = [has_row[at : at + len(bag)].tolist() for at, bag in zip(starts, bags, strict=True)]
    return LookupResult(pooled.vectors.cpu().numpy(), by_bag)


def _slot(schema: Schema, feature: str) -> Slot:
    slots = slots_of(schema.features)
    exact = [slot for slot in slots if slot.name == feature]
    matches = exact or [slot for slot in slots if fold(slot.name) == fold(feature)]
    if not matches:
        hint = suggest(feature, [slot.name for slot in slots])
        raise InputError(f"{quoted(feature)} is not a feature with a table. {hint}", "feature")
    return matches[0]
