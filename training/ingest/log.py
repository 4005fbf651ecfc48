"""The ingested log: every usable row of a job's sources, typed, and partitioned by user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, mix
from recommender.data.rows import EncodedRows, no_numbers
from recommender.features.schema import Schema
from recommender.log.histories import SplitPart
from recommender.log.identity import EventKeys
from training.ingest.partitions import Partitions, as_rows

TEXT = "text"
"""The name prefix of the columns that hold a row's values as text, as its file wrote them."""


class Origin(IntEnum):
    """Where a row comes from."""

    FILE = 0
    FILTERED = 1  # a file's filtered row, kept only to cancel copies in the live log or the parent
    RECORDED = 2  # an event of the live log
    STAMPED = 3  # an event of the live log whose timestamp is its arrival time


@dataclass(frozen=True)
class LogRows(EncodedRows):
    """Encoded log rows, with ids stored as int64 keys.

    Labelled rows have all features, and interactions have only the context features. An array is
    None if the job does not set the key that it comes from.
    """

    user: np.ndarray
    item: np.ndarray
    place: np.ndarray
    """The row's position, ascending through the files. It orders rows that have equal times."""
    origin: np.ndarray
    part: np.ndarray
    """The `SplitPart` from the row's file or a random split. Other splits divide `TRAIN` later."""
    hash: np.ndarray | None = None
    """The hash of a labelled row's values. It decides the training order."""
    label: np.ndarray | None = None
    """float32 [size, targets]"""
    time: np.ndarray | None = None
    weight: np.ndarray | None = None
    """The row's `weight` times the weight of its `event` type, or `SEEN_ONLY`."""
    type: np.ndarray | None = None
    basket: np.ndarray | None = None
    event_id: np.ndarray | None = None
    position: np.ndarray | None = None
    list: np.ndarray | None = None
    """The list's key. `MISSING_KEY` marks a row shown in no list: an event, but not an example."""

    # `attribution.py` sets the rest, each time that a partition is read.
    outcome: np.ndarray | None = None
    """The row's `label` or, for an impression that was clicked, the click's label."""
    is_credited: np.ndarray | None = None
    """Whether the row is a click credited to an impression. If so, it is not an example."""
    shown_at: np.ndarray | None = None
    """The earliest `time` of the row's list."""
    label_place: np.ndarray | None = None
    time_place: np.ndarray | None = None
    """The `place` of the row that gave `shown_at`. `label_place` is the same for `outcome`."""

    @property
    def is_listed(self) -> np.ndarray:
        return np.full(self.size, True) if self.list is None else self.list != MISSING_KEY

    @property
    def is_example(self) -> np.ndarray:
        return self.is_listed if self.is_credited is None else self.is_listed & ~self.is_credited

    def as_examples(self) -> "LogRows":
        """Return the rows with `outcome` as their label and `shown_at` as their time, where set."""
        label = self.label if self.outcome is None else self.outcome
        return replace(
            self, label=label, time=self.time if self.shown_at is None else self.shown_at
        )

    def examples(self, part: SplitPart) -> np.ndarray:
        """Return the indices of the rows in `part` that are examples for a model with a label."""
        return np.flatnonzero((self.part == part) & self.is_example)

    def without_features(self, but: Sequence[str]) -> "LogRows":
        return replace(
            self, bags={name: self.bags[name] for name in but}, numbers=no_numbers(self.size)
        )

    @property
    def event_keys(self) -> EventKeys:
        return EventKeys(self.user, self.item, self.time, self.type, self.event_id)


@dataclass(frozen=True)
class IngestedLog:
    """The partitioned rows of a log, and the original text of those that may be held out."""

    partitions: Partitions
    """The arrays of `LogRows`. For a model with a catalogue there are also the canonical ids,
    `text_user` and `text_item`, and `text0`, `text1` and so on for the columns that describe items.
    """
    originals: Partitions
    """The `held_out_columns` of the rows that may be held out, and then their `place`."""
    slots: list[str]

    @property
    def numbers(self) -> range:
        return range(self.partitions.count)

    def rows(self, table: pa.Table) -> LogRows:
        return as_rows(table, LogRows, self.slots)


def held_out_columns(schema: Schema) -> list[str]:
    """Return the log's columns, and the user and the item if a side table gives them."""
    roles = [name for name in (schema.user, schema.item) if name]
    return list(dict.fromkeys([*schema.columns, *roles]))


def cut_into_parts(values: np.ndarray, valid_from: float, test_from: float) -> np.ndarray:
    held_out = np.where(values >= test_from, SplitPart.TEST, SplitPart.VALID)
    return np.where(values >= valid_from, held_out, SplitPart.TRAIN).astype(np.uint8)


def shuffle_keys(hashes: np.ndarray, seed: int, group: np.ndarray | int = 0) -> np.ndarray:
    """Return sort keys that shuffle labelled rows, independently of the files' order."""
    return mix(mix(hashes, seed + 1) + np.uint64(group)).view(np.int64)
