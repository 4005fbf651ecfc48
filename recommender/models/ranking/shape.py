"""The sizes of a ranking network. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Any

from recommender.models.ranking.linear_layout import RAMPS

VALIDATION_BATCH = 8192
HISTORY_HEADS = 4


@dataclass(frozen=True)
class NetworkShape:
    """The sizes and options from which a ranking network is built.

    Most networks need only `features`, `dim`, `numbers`, `targets` and `options`.
    """

    options: Any
    """The job's `model` section: `dim`, `layers`, and the keys of the network's own `Options`."""
    targets: int
    slot_dims: list[int]
    number_columns: int
    """How many z-scores a row's numbers start with. Missing flags and ramps follow them."""
    ramped: list[int]
    """The number columns that also have ramps: a piecewise-linear encoding."""
    item_columns: slice
    """The item id's columns in the pooled vector. Empty if the model reads no history."""
    has_positions: bool = False

    @property
    def item_dim(self) -> int:
        return int(self.item_columns.stop - self.item_columns.start)

    @property
    def dims(self) -> list[int]:
        """The width of each embedding: one for each slot, and two for a history's summary."""
        return self.slot_dims + [self.item_dim] * (2 if self.item_dim else 0)

    @property
    def features(self) -> int:
        """How many embeddings a row has."""
        return len(self.dims)

    @property
    def dim(self) -> int:
        """The width of the widest embedding. The others are padded to it with zeros."""
        return max(self.dims, default=int(self.options.dim))

    @property
    def numbers(self) -> int:
        """How many numbers a row has."""
        return 2 * self.number_columns + RAMPS * len(self.ramped)

    @property
    def width(self) -> int:
        """The size of a row's embeddings without padding, and of its numbers."""
        return sum(self.dims) + self.numbers
