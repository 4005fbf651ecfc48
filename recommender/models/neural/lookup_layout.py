"""How one lookup feeds both sides of a retrieval network, so that the fused tables update once.

With U users' examples and C items in a step:

                     the context's slots     the item's slots
    rows 0 to U      the examples            empty bags
    rows U to U + C  empty bags              the items
    the rest         empty bags, as padding to the same size on every worker
"""

import numpy as np

from embeddings.bags import Bags
from recommender.data.rows import EncodedRows
from recommender.features.encoder import slots_of
from recommender.features.encoding import NumberScaler
from recommender.features.schema import Schema


class LookupLayout:
    """The slots and the number scalers of each side."""

    def __init__(self, schema: Schema) -> None:
        self.context_slots = slots_of(schema.context_features)
        self.item_slots = slots_of(schema.item_features)
        self.scale_user_numbers = NumberScaler(schema.context_features)
        self.scale_item_numbers = NumberScaler(schema.item_features)
        no_bags = {slot.name: Bags.of([]) for slot in self.context_slots}
        self.no_users = EncodedRows(0, no_bags, np.empty(0))

    @staticmethod
    def bags(users: EncodedRows, items: dict[str, Bags]) -> dict[str, Bags]:
        empty = Bags(np.empty(0, np.int32), np.zeros(users.size + 1, np.int64))
        return users.bags | {name: Bags.concat([empty, bags]) for name, bags in items.items()}

    @staticmethod
    def decay(of_users: np.ndarray, of_items: np.ndarray) -> np.ndarray:
        """Return the L2 coefficients of the whole lookup, float32 [U + C, slots].

        `of_users` is [U, the context's slots], and `of_items` is [C, the item's slots].
        """
        users, context_slots = of_users.shape
        decay = np.zeros((users + len(of_items), context_slots + of_items.shape[1]), np.float32)
        decay[:users, :context_slots] = of_users
        decay[users:, context_slots:] = of_items
        return decay
