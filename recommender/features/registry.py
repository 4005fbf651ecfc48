"""The feature types, by their names in a job file."""

from recommender.features.encoder import Feature
from recommender.features.id import IdEncoder
from recommender.features.ids import IdListEncoder
from recommender.features.number import NumberEncoder
from recommender.features.text import TextEncoder
from recommender.features.time import TimeEncoder
from recommender.features.vector import VectorEncoder

FEATURE_TYPES: dict[str, type[Feature]] = {}


def register_feature_type(encoder: type[Feature]) -> None:
    FEATURE_TYPES[encoder.type_name] = encoder


register_feature_type(IdEncoder)
register_feature_type(IdListEncoder)
register_feature_type(NumberEncoder)
register_feature_type(TimeEncoder)
register_feature_type(TextEncoder)
register_feature_type(VectorEncoder)
