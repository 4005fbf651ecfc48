"""The `id` type: one categorical value, which reads one table row."""

from collections.abc import Mapping
from functools import cached_property

from embeddings.bags import Bags
from embeddings.tables import Slot
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS
from recommender.data.frame import Frame
from recommender.data.rows import SharedBags
from recommender.features.encoder import FeatureEncoder, FeatureSettings


class IdSettings(FeatureSettings):
    """The table that an `id` feature reads."""

    table: str
    dim: int


class IdEncoder(FeatureEncoder[IdSettings]):
    """Encodes a value as the 64-bit key of its canonical text."""

    type_name = "id"
    value_kind = "id"
    table_keys = TABLE_KEYS | VOCABULARY_KEYS
    Settings = IdSettings

    @cached_property
    def slots(self) -> list[Slot]:
        return [Slot(self.name, self.settings.table, self.settings.dim)]

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        return [SharedBags(Bags(frame.keys(self.name)))]
