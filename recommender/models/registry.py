"""Maps each value of `model.type` to its model family. Built-in families precede plug-ins.

Add a new family's package to the import contracts in `pyproject.toml` too. They stop families from
importing each other.
"""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import create_model

from recommender import plugins
from recommender.config.job import JobSpec, Task
from recommender.config.messages import not_one_of, parse
from recommender.config.section import NAME_PATTERN, Section, unknown_key
from recommender.errors import InputError, quoted, suggest
from recommender.features.from_job import schema_of
from recommender.features.registry import FEATURE_TYPES
from recommender.features.schema import Schema
from recommender.models.blend.candidates import SOURCE_NAMES
from recommender.models.blend.family import BlendFamily
from recommender.models.blend.plugin import CandidateSource, SourceFamily
from recommender.models.family import AnyFamily
from recommender.models.linear.family import LinearFamily, LinearOptions
from recommender.models.ranking.family import RankingFamily, RankingOptions
from recommender.models.sequence.family import SequenceFamily, SequenceOptions
from recommender.models.two_tower.family import TwoTowerFamily
from recommender.store.formats import StoredComponent

_AUTO = "auto"
_SOURCE = "source:"  # the prefix of a candidate source's stored type
_DENSE_EVENTS = 500_000
_DENSE_EVENTS_AN_ID = 50
_LARGER_NETWORK = {"dim": 128, "heads": 4}
MODEL_TYPES: dict[str, type[AnyFamily]] = {}
_DEFAULT_TYPES: dict[Task, str] = {"binary": "dcn", "regression": "dcn", "retrieval": _AUTO}


def register_family(family: type[AnyFamily]) -> None:
    for type_name in family.type_names:
        MODEL_TYPES[type_name] = family


register_family(RankingFamily)
register_family(BlendFamily)
register_family(TwoTowerFamily)
register_family(SequenceFamily)
register_family(LinearFamily)


def family_of(spec: JobSpec) -> AnyFamily:
    """Return the model that a job asks for, or for `auto` the blend's network.

    Raise InputError for an unknown type, or for an option that the model does not have.
    """
    type_name = _type_name(spec)
    if type_name not in MODEL_TYPES and type_name not in model_type_names():
        raise InputError(not_one_of(type_name, model_type_names()), "model.type")
    family_type = model_type(type_name)
    if spec.main_task not in family_type.tasks:
        *others, last = [
            name for name, other in MODEL_TYPES.items() if spec.main_task in other.tasks
        ]
        choices = f"{', '.join(others)} or {last}" if others else last
        raise InputError(f"the {spec.main_task} task needs {choices}.", "model.type")
    if type_name == _AUTO:
        family_type = _network_of_auto(spec)
        (type_name,) = family_type.type_names

    given = spec.model.model_dump(exclude_unset=True, exclude={"type", "sources"})
    known = ["type", "sources", *family_type.Options.model_fields]
    for key in given:
        if key not in known:
            raise InputError(unknown_key(key, known), "model")
    options = parse(family_type.Options, family_type.default_options(spec) | given, "model")
    family = family_type(type_name, options, schema_of(spec, family_type.default_dim(options)))
    family.check(spec)
    _sources_of(spec, family.schema)
    return family


def model_type_names() -> list[str]:
    return list(dict.fromkeys([*MODEL_TYPES, *plugins.installed_names(plugins.MODELS)]))


def model_type(name: str) -> type[AnyFamily]:
    """Return the family for a component's type. A plug-in cannot take one of our names."""
    if name in MODEL_TYPES:
        return MODEL_TYPES[name]
    if name.startswith(_SOURCE):
        source = plugins.load_class(plugins.SOURCES, name.removeprefix(_SOURCE), CandidateSource)
        return family_for(name, source)
    from recommender.models.ranking.networks import RankingNetwork  # torch
    from recommender.models.sequence.network import SequenceNetwork

    network = plugins.load_class(plugins.MODELS, name, RankingNetwork, SequenceNetwork)
    return family_for(name, network)


@cache
def family_for(type_name: str, plugin: Any) -> type[AnyFamily]:
    """Create the family that runs a plug-in class. Its `Options` extend the base family's."""

    def reduce(self: AnyFamily) -> tuple[object, ...]:
        """Pickle as a call that rebuilds the family: a dynamic class cannot be imported."""
        return stored_family, (self.component(), self.schema)

    members = {"type_names": (type_name,), "plugin": plugin, "__reduce__": reduce}
    if issubclass(plugin, CandidateSource):
        members |= {"name": type_name.removeprefix(_SOURCE), "Options": plugin.Options}
        return type(plugin.__name__, (SourceFamily,), members)
    from recommender.models.ranking.networks import RankingNetwork

    kinds = {True: (RankingFamily, RankingOptions), False: (SequenceFamily, SequenceOptions)}
    family, shared = kinds[issubclass(plugin, RankingNetwork)]
    members["Options"] = create_model("Options", __base__=(plugin.Options, shared))
    return type(plugin.__name__, (family,), members)


def _sources_of(spec: JobSpec, schema: Schema) -> list[AnyFamily]:
    """Return a family for each of `model.sources`."""
    if spec.model.sources and _type_name(spec) != _AUTO:
        raise InputError(
            "are added to the blend, so they need `task: retrieval` and `model.type: auto`.",
            "model.sources",
        )
    families: dict[str, AnyFamily] = {}
    for number, source in enumerate(spec.model.sources):
        name, field = source.type, f"model.sources[{number}]"
        installed = plugins.installed_names(plugins.SOURCES)
        if name not in installed:
            hint = suggest(name, installed)
            raise InputError(f"no installed package provides {quoted(name)}. {hint}", field)
        if name in (*SOURCE_NAMES, *MODEL_TYPES, BlendFamily.name, *families):
            raise InputError(f"the blend has a source called {quoted(name)} already.", field)
        if not re.fullmatch(NAME_PATTERN, name):  # it names a folder
            raise InputError("a source's name may have only letters, digits and _.-", field)
        family = model_type(_SOURCE + name)
        options = parse(family.Options, source.other_keys, field)
        families[name] = family(_SOURCE + name, options, schema)
    return list(families.values())


def plugins_of(components: list[StoredComponent], schema: Schema) -> list[plugins.Plugin]:
    """Return the plug-ins that a version needs."""
    needed = [
        (plugins.SOURCES, each.name)
        if each.type.startswith(_SOURCE)
        else (plugins.MODELS, each.type)
        for each in components
        if each.type not in MODEL_TYPES
    ]
    types = dict.fromkeys(feature.type_name for feature in schema.features)
    needed += [(plugins.FEATURES, name) for name in types if name not in FEATURE_TYPES]
    return [plugins.describe(*each) for each in needed]


def sized_for(spec: JobSpec, family: AnyFamily, events: int, ids: int) -> AnyFamily:
    """Return the family, enlarged to `dim` 128 and 4 `heads` for `auto` on a dense log.

    A log is dense if it has at least 500,000 events and 50 events per id (`ids` counts users and
    items). A job that sets either option is left unchanged, as is a warm start, which inherits
    them.
    """
    is_dense = events >= max(_DENSE_EVENTS, _DENSE_EVENTS_AN_ID * ids)
    given = spec.model.model_dump(exclude_unset=True)
    if (
        not (is_dense and _type_name(spec) == _AUTO and isinstance(family, SequenceFamily))
        or given.keys() & _LARGER_NETWORK
    ):
        return family
    return reshaped(
        JobSpec.model_validate(spec.stored() | {"model": given | _LARGER_NETWORK}), family.schema
    )


def reshaped(spec: JobSpec, prepared: Schema) -> AnyFamily:
    """Return the job's model on the `prepared` schema, with the job's own embedding dims."""
    family = family_of(spec)
    features = []
    for each in prepared.features:
        dim = {"dim": family.schema.by_name[each.name].settings.dim} if each.slots else {}
        features.append(replace(each, settings=each.settings.model_copy(update=dim)))
    return family.with_schema(replace(prepared, features=features))


def components_of(spec: JobSpec, family: AnyFamily) -> list[StoredComponent]:
    """Return the components of the job's version. Each may read the ones before it.

    `family` is the result of `family_of(spec)`.
    """
    families = [family]
    if _type_name(spec) == _AUTO:
        families.append(LinearFamily("linear", LinearOptions(), family.schema))
        families += _sources_of(spec, family.schema)
        families.append(BlendFamily(_AUTO, Section(), family.schema))
    return [each.component() for each in families]


def _type_name(spec: JobSpec) -> str:
    return spec.model.type or _DEFAULT_TYPES[spec.main_task]


def _network_of_auto(spec: JobSpec) -> type[AnyFamily]:
    if spec.has_time_or_order and not spec.train.hard_negatives:
        return SequenceFamily
    return TwoTowerFamily


def stored_family(component: StoredComponent, schema: Schema) -> AnyFamily:
    """Return the model that a version's component holds."""
    family_type = model_type(component.type)
    options = family_type.Options.model_validate(component.options)
    return family_type(component.type, options, schema)
