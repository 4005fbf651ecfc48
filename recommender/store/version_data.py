"""The part of a version that belongs to no component."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from embeddings.tensorfile import chunks
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.histories import Histories
from recommender.store.side_tables import SideJoiner, SideTable, load_sides


@dataclass(frozen=True)
class VersionData:
    """The schema, side tables, catalogue and histories, which all components share."""

    schema: Schema
    sides: list[SideTable]
    catalogue: Catalogue | None
    histories: Histories | None
    """These two exist when the job names a `user` and an `item`."""

    @staticmethod
    def open(folder: Path, schema: Schema) -> VersionData:
        sides = load_sides(folder, schema)
        if not schema.has_catalogue:
            return VersionData(schema, sides, None, None)
        catalogue = Catalogue.load(folder / layout.CATALOGUE)
        return VersionData(schema, sides, catalogue, Histories(folder / layout.HISTORIES))

    @cached_property
    def join(self) -> SideJoiner:
        return SideJoiner(self.schema, self.sides, self.schema.feature_columns)

    @cached_property
    def longest_history(self) -> int:
        assert self.histories is not None
        return int(np.diff(self.histories.offsets).max(initial=0))

    def encode(self, frame: Frame) -> EncodedRows:
        """All features. This and the next two first fill the frame from the side tables."""
        return encode(self.schema, self.schema.features, self.join(frame))

    def encode_context(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.context_features, self.join(frame))

    def encode_items(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.item_features, self.join(frame))

    def encode_catalogue(self) -> EncodedRows:
        """The item features of every item: row i is the item at position i."""
        assert self.catalogue is not None
        blocks = []
        for rows in chunks(len(self.catalogue), 64):
            frame = self.catalogue.frame(np.arange(rows.start, rows.stop))
            blocks.append(self.encode_items(frame).filled_out())
        return EncodedRows.concat(blocks)
