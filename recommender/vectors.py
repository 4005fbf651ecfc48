"""The `lookup` call: a feature's table rows, pooled by bag."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, id_key
from embeddings.tables import Pooling, Slot
from recommender.bundle import Bundle
from recommender.errors import InputError, quoted, suggest
from recommender.frame import fold
from recommender.schema import slots_of

_MAX_VALUES = 4_000_000


@dataclass(frozen=True)
class LookedUp:
    vectors: np.ndarray
    found: list[list[bool]]


def look_up(
    bundle: Bundle,
    feature: str,
    bags: Sequence[Sequence[object]],
    weights: Sequence[Sequence[float]] | None = None,
    pooling: Pooling | None = None,
) -> LookedUp:
    """Pools as the feature does unless told otherwise. An empty bag is the fallback row."""
    slot = _slot(bundle, feature)
    if len(bags) * slot.dim > _MAX_VALUES:
        raise InputError(f"at dim {slot.dim}, at most {_MAX_VALUES // slot.dim:,} fit.", "bags")
    keys = Bags.of([[id_key(value) for value in bag] for bag in bags])
    if weights is not None:
        if [len(bag) for bag in weights] != [len(bag) for bag in bags]:
            raise InputError("must have the shape of `bags`.", "weights")
        flat = np.array([weight for bag in weights for weight in bag], np.float32)
        keys = replace(keys, weights=flat)
    filled = keys.or_else(MISSING_KEY)
    pooled = bundle.tables.lookup([replace(slot, pooling=pooling or slot.pooling)], [filled])
    flags = pooled.found[0].tolist()
    starts = (np.cumsum(filled.lengths) - filled.lengths).tolist()
    found = [flags[start : start + len(bag)] for start, bag in zip(starts, bags, strict=True)]
    return LookedUp(pooled.vectors.cpu().numpy(), found)


def _slot(bundle: Bundle, feature: str) -> Slot:
    slots = slots_of(bundle.schema.features)
    for slot in sorted(slots, key=lambda slot: slot.name != feature):  # the exact spelling first
        if fold(slot.name) == fold(feature):
            return slot
    hint = suggest(feature, [slot.name for slot in slots])
    raise InputError(f"{quoted(feature)} is no feature with a table. {hint}", "feature")
