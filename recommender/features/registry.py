"""The feature types, by their names in a job file."""

from recommender.features.encoder import Feature
from recommender.features.id import IdEncoder
from recommender.features.ids import IdListEncoder
from recommender.features.number import NumberEncoder
from recommender.features.time import TimeEncoder

FEATURE_TYPES: dict[str, type[Feature]] = {}


def register_feature_type(encoder: type[Feature]) -> None:
    FEATURE_TYPES[encoder.type_name] = encoder


register_feature_type(IdEncoder)
register_feature_type(IdListEncoder)
register_feature_type(NumberEncoder)
register_feature_type(TimeEncoder)
