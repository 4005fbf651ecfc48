"""The lookups of the user tower."""

from embeddings.tables import Slot
from recommender.features.encoder import slots_of
from recommender.features.schema import Schema
from recommender.models.neural.family import history_name


def history_slot(schema: Schema) -> Slot:
    """Return the slot that sums the user's items. It shares the item id's table."""
    assert schema.item is not None
    (item,) = schema.by_name[schema.item].slots
    return Slot(history_name(schema.item), item.table, item.dim)


def user_slots(schema: Schema) -> list[Slot]:
    """Return the user tower's slots. The user id is the first, and the history the last."""
    return [*slots_of(schema.context_features), history_slot(schema)]
