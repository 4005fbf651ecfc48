"""The feature types by their names in a job file: the built-in ones, then plug-ins."""

from functools import cache
from typing import Any

from recommender import plugins
from recommender.features import plugin
from recommender.features.derived import CountEncoder, CrossEncoder
from recommender.features.encoder import Feature
from recommender.features.id import IdEncoder
from recommender.features.ids import IdListEncoder
from recommender.features.number import NumberEncoder
from recommender.features.text import TextEncoder
from recommender.features.time import TimeEncoder
from recommender.features.vector import VectorEncoder

_OURS: list[type[Feature]] = [IdEncoder, IdListEncoder, NumberEncoder, TimeEncoder, TextEncoder]
_OURS += [VectorEncoder, CountEncoder, CrossEncoder]
FEATURE_TYPES = {encoder.type_name: encoder for encoder in _OURS}


def feature_type_names() -> list[str]:
    return list(dict.fromkeys([*FEATURE_TYPES, *plugins.installed_names(plugins.FEATURES)]))


def feature_type(name: str) -> type[Feature]:
    return FEATURE_TYPES.get(name) or encoder_for(
        name, plugins.load_class(plugins.FEATURES, name, plugin.Feature)
    )


def load_feature(name: str, type_name: str, settings: dict[str, Any], of_item: bool) -> Feature:
    encoder = feature_type(type_name)
    return encoder(name, encoder.Settings.model_validate(settings), of_item)


@cache
def encoder_for(name: str, feature: type[plugin.Feature]) -> type[Feature]:
    def reduce(self: Feature) -> tuple[object, ...]:
        """Pickle by type name: a class made at run time cannot be imported, and is rebuilt."""
        return load_feature, (self.name, name, self.settings.model_dump(), self.of_item)

    members = {"type_name": name, "plugin": feature, "Options": feature.Options}
    return type(feature.__name__, (plugin.PluginEncoder,), members | {"__reduce__": reduce})
