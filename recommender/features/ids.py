"""The `ids` type: a list of ids, whose table rows are pooled, with weights or without."""

from array import array
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, id_key
from embeddings.tables import Pooling, Slot
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS
from recommender.config.section import Section, Text
from recommender.data.frame import Frame, distinct_pairs
from recommender.data.rows import SharedBags
from recommender.data.values import parse_finite, parse_list
from recommender.features.encoder import FeatureEncoder, FeatureSettings

_MAX_ID_WEIGHT = 1e6
_SHORT_LIST_LENGTH = 100


class IdListOptions(Section):
    """The job-file keys of an `ids` feature."""

    separator: Text = "|"
    pooling: Pooling = "mean"
    weights: Text | None = None
    """A column of lists that give a weight for each id."""


class IdListSettings(FeatureSettings):
    """The table that an `ids` feature reads, and how its lists are read and pooled."""

    table: str
    dim: int
    separator: str
    pooling: Pooling
    weights: str | None


class IdListEncoder(FeatureEncoder[IdListSettings]):
    """Encodes each distinct list as one bag of keys, shared by the rows that have that list."""

    type_name = "ids"
    value_kind = "list"
    Options = IdListOptions
    table_keys = TABLE_KEYS | VOCABULARY_KEYS
    Settings = IdListSettings

    @property
    def columns(self) -> dict[str, str]:
        columns = super().columns
        if self.settings.weights is not None:
            columns.setdefault(self.settings.weights, f"features.{self.name}.weights")
        return columns

    @property
    def separator(self) -> str:
        return self.settings.separator

    @cached_property
    def slots(self) -> list[Slot]:
        settings = self.settings
        is_weighted = settings.weights is not None
        return [Slot(self.name, settings.table, settings.dim, settings.pooling, is_weighted)]

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        values = frame.column(self.name).values
        read: Callable[[Any], bytes] = partial(_list_keys, self.separator)
        # Short lists, such as genres, repeat often. A cache hit needs no Python call.
        if set(map(type, values)) == {str} and max(map(len, values)) < _SHORT_LIST_LENGTH:
            read = _remembering_reader(self.separator)
        packed = frame.parse(self.name, read, b"")
        offsets = offsets_of(np.fromiter(map(len, packed), np.int64, len(packed)) // 8)
        lists = Bags(np.frombuffer(bytearray().join(packed), np.int64), offsets)
        if self.settings.weights is not None:
            return [self._weighted_bags(frame, lists, self.settings.weights)]
        return [SharedBags.of_column(lists.or_else(MISSING_KEY), frame.column(self.name))]

    def _weighted_bags(self, frame: Frame, lists: Bags, weights_column: str) -> SharedBags:
        """Return a bag for each distinct pair of a list and its weights, which default to 1."""
        weight_lists = frame.parse(weights_column, partial(_list_weights, self.separator), [])
        no_weights = len(weight_lists)  # an empty list, for rows with the wrong number of weights
        weight_lists.append([])
        weights = Bags(
            np.array([weight for members in weight_lists for weight in members], np.float32),
            offsets_of(np.array([len(members) for members in weight_lists])),
        )

        list_of_row = frame.column(self.name).positions(frame.size)
        weights_of_row = frame.column(weights_column).positions(frame.size)
        id_counts = lists.lengths[list_of_row]
        weight_counts = weights.lengths[weights_of_row]
        fits = id_counts == weight_counts
        for row in np.flatnonzero(~fits & (weight_counts > 0)).tolist():
            counts = f"{weight_counts[row]} weights for the {id_counts[row]} ids"
            frame.problems.setdefault(row, (weights_column, f"there are {counts} of {self.name}"))
        weights_of_row = np.where(fits, weights_of_row, no_weights)

        list_of_pair, weights_of_pair, pair_of_row = distinct_pairs(list_of_row, weights_of_row)
        bags = lists.take(list_of_pair)
        weights = weights.take(weights_of_pair)
        id_weights = np.ones(len(bags.ids), np.float32)
        id_weights[(weights.lengths > 0)[bags.owners]] = weights.ids
        weighted = Bags(bags.ids, bags.offsets, id_weights)
        return SharedBags(weighted.or_else(MISSING_KEY), pair_of_row)


def _list_keys(separator: str, value: object) -> bytes:
    """Return a list's keys as packed int64 bytes, which join much faster than lists or arrays."""
    if isinstance(value, str) and len(value) < _SHORT_LIST_LENGTH:
        return _remembering_reader(separator)(value)
    return _packed_keys(separator, value)


@lru_cache(maxsize=16)
def _remembering_reader(separator: str) -> Callable[[str], bytes]:
    return lru_cache(maxsize=1 << 14)(partial(_packed_keys, separator))


def _packed_keys(separator: str, value: object) -> bytes:
    return array("q", map(id_key, parse_list(value, separator))).tobytes()


def _list_weights(separator: str, value: object) -> list[float]:
    weights = [parse_finite(member) for member in parse_list(value, separator)]
    if any(abs(weight) > _MAX_ID_WEIGHT for weight in weights):
        raise ValueError(f"holds a weight above {_MAX_ID_WEIGHT:g}")
    return weights
