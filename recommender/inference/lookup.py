"""The `lookup` call: a feature's table rows, pooled by bag."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, keys_of
from embeddings.tables import Pooling, Slot
from recommender.data.frame import fold
from recommender.errors import InputError, quoted, suggest
from recommender.features.schema import slots_of
from recommender.inference.version import Bundle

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
    # A bag at a time: one call over millions of ids would keep the interpreter from other threads.
    lengths = np.array([len(bag) for bag in bags], np.int64)
    keys = Bags(np.concatenate([np.empty(0, np.int64), *map(keys_of, bags)]), offsets_of(lengths))
    if weights is not None:
        if [len(bag) for bag in weights] != [len(bag) for bag in bags]:
            raise InputError("must have the shape of `bags`.", "weights")
        flat = np.concatenate([np.array(bag, np.float32) for bag in [[], *weights]])
        keys = replace(keys, weights=flat)
    filled = keys.or_else(MISSING_KEY)
    pooled = bundle.tables.lookup([replace(slot, pooling=pooling or slot.pooling)], [filled])
    flags = pooled.found[0]
    starts = (np.cumsum(filled.lengths) - filled.lengths).tolist()
    found = [flags[at : at + len(bag)].tolist() for at, bag in zip(starts, bags, strict=True)]
    return LookedUp(pooled.vectors.cpu().numpy(), found)


def _slot(bundle: Bundle, feature: str) -> Slot:
    slots = slots_of(bundle.schema.features)
    for slot in sorted(slots, key=lambda slot: slot.name != feature):  # the exact spelling first
        if fold(slot.name) == fold(feature):
            return slot
    hint = suggest(feature, [slot.name for slot in slots])
    raise InputError(f"{quoted(feature)} is no feature with a table. {hint}", "feature")
