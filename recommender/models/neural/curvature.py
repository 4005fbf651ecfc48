"""Per table, the Gauss-Newton matrix of the loss with respect to a looked-up vector.

Export prunes and rounds rows against it: a change e to a row costs about e'He / 2 in loss.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from embeddings.bags import Bags
from embeddings.tables import Slot


class CurvatureSums:
    """Running sums of g g' over examples, where g is a gradient with respect to a table row."""

    def __init__(self) -> None:
        self.by_table: dict[str, np.ndarray] = {}
        """Each [dim, dim]."""
        self.queries: list[np.ndarray] = []
        """Blocks of user vectors: the gradients of a score with respect to a stored item vector."""

    def add(self, slots: Sequence[Slot], bags: Mapping[str, Bags], gradients: Tensor) -> None:
        """Add the terms of one batch.

        `gradients` is [rows, sum of the slots' dims], with respect to the pooled vectors.
        """
        by_slot = gradients.split([slot.dim for slot in slots], 1)
        for slot, gradient in zip(slots, by_slot, strict=True):
            slot_bags = bags[slot.name]
            # An id's row enters the pooled vector times its weight, divided by the bag's size for
            # mean pooling.
            squares = np.bincount(slot_bags.owners, slot_bags.weights_or_ones**2, len(gradient))
            scale = squares**0.5 * slot.scale(slot_bags.lengths)
            scaled = gradient.double().numpy() * scale[:, None]
            self.by_table[slot.table] = self.by_table.get(slot.table, 0.0) + scaled.T @ scaled
