"""The sizes of a ranking network. Importing this needs no torch."""

from dataclasses import dataclass

from recommender.models.ranking.linear_layout import RAMPS

VALIDATION_BATCH = 8192
CROSS_LAYERS = 2
FULL_RANK_WIDTH = 512  # of a cross layer; a wider one is of low rank
HISTORY_HEADS = 4


@dataclass(frozen=True)
class NetworkShape:
    """The sizes that a ranking network is built from."""

    slot_dims: list[int]
    numbers: int
    ramped: list[int]
    """The number columns that have ramps too."""
    dim: int
    layers: list[int]
    targets: int
    has_linear_part: bool
    history_length: int
    item_columns: slice
    """The item's own, among the pooled columns. Empty without a history."""

    @property
    def item_dim(self) -> int:
        return int(self.item_columns.stop - self.item_columns.start)

    @property
    def dims(self) -> list[int]:
        """Of the fields: each slot, and the two halves of a history's summary."""
        return self.slot_dims + [self.item_dim] * (2 if self.history_length else 0)

    @property
    def number_width(self) -> int:
        return 2 * self.numbers + RAMPS * len(self.ramped)

    @property
    def width(self) -> int:
        return sum(self.dims) + self.number_width
