"""A whole feature type in one file. Unlike the product's, it registers itself."""

from functools import cached_property

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import keys_of
from embeddings.tables import Slot
from recommender.config.job import TABLE_KEYS
from recommender.config.section import Section
from recommender.data.rows import SharedBags
from recommender.features.encoder import FeatureEncoder, FeatureSettings
from recommender.features.registry import register_feature_type


class PrefixOptions(Section):
    length: int = 1


class PrefixSettings(FeatureSettings):
    dim: int
    length: int


class PrefixEncoder(FeatureEncoder):
    """The first characters of a text, as of a postcode."""

    type_name = "prefix"
    value_kind = "id"
    Options = PrefixOptions
    table_keys = TABLE_KEYS
    Settings = PrefixSettings

    @cached_property
    def slots(self):
        return [Slot(self.name, self.name, self.settings.dim)]

    def encode_bags(self, frame, time_formats):
        prefixes = frame.parse(
            self.name, lambda value: str(value or "")[: self.settings.length], ""
        )
        keys = np.asarray(keys_of(prefixes))
        return [SharedBags(Bags(frame.column(self.name).spread(keys)))]


register_feature_type(PrefixEncoder)
