"""The model families, by the values of `model.type` that choose them.

Name a new family's package in the import contracts of `pyproject.toml` too, which then keep it
apart from the others.
"""

from dataclasses import replace

from recommender.config.job import JobSpec, Task
from recommender.config.messages import not_one_of, parse
from recommender.config.section import Section, unknown_key
from recommender.errors import InputError, ShardrecError, quoted
from recommender.features.from_job import schema_of
from recommender.features.schema import Schema
from recommender.models.blend.family import BlendFamily
from recommender.models.family import AnyFamily
from recommender.models.linear.family import LinearFamily, LinearOptions
from recommender.models.ranking.family import RankingFamily
from recommender.models.sequence.family import SequenceFamily
from recommender.models.two_tower.family import TwoTowerFamily
from recommender.store.formats import StoredComponent

_AUTO = "auto"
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
    """The model that a job asks for, or for `auto` its network. Refuses options that it lacks."""
    type_name = _type_name(spec)
    if type_name not in MODEL_TYPES:
        raise InputError(not_one_of(type_name, MODEL_TYPES), "model.type")
    family_type = MODEL_TYPES[type_name]
    if spec.main_task not in family_type.tasks:
        *others, last = [
            name for name, other in MODEL_TYPES.items() if spec.main_task in other.tasks
        ]
        choices = f"{', '.join(others)} or {last}" if others else last
        raise InputError(f"the {spec.main_task} task needs {choices}.", "model.type")
    if type_name == _AUTO:
        family_type = _network_of_auto(spec)
        (type_name,) = family_type.type_names

    given = spec.model.model_dump(exclude_unset=True, exclude={"type"})
    known = ["type", *family_type.Options.model_fields]
    for key in given:
        if key not in known:
            raise InputError(unknown_key(key, known), "model")
    options = parse(family_type.Options, family_type.default_options(spec) | given, "model")
    family = family_type(type_name, options, schema_of(spec, family_type.default_dim(options)))
    family.check(spec)
    return family


def sized_for(spec: JobSpec, family: AnyFamily, events: int, ids: int) -> AnyFamily:
    """Give `auto` a larger network if its log has many events for its users and items.

    A job that states any of those settings keeps them, as a warm start does with its parent's.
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
    """Return the job's model for data that was prepared with other dims."""
    family = family_of(spec)
    features = []
    for each in prepared.features:
        dim = {"dim": family.schema.by_name[each.name].settings.dim} if each.slots else {}
        features.append(replace(each, settings=each.settings.model_copy(update=dim)))
    return family.with_schema(replace(prepared, features=features))


def components_of(spec: JobSpec, family: AnyFamily) -> list[StoredComponent]:
    """Those of the job's version, given its `family_of`. Each may read the ones before it."""
    families = [family]
    if _type_name(spec) == _AUTO:
        families.append(LinearFamily("linear", LinearOptions(), family.schema))
        families.append(BlendFamily(_AUTO, Section(), family.schema))
    return [each.component() for each in families]


def _type_name(spec: JobSpec) -> str:
    return spec.model.type or _DEFAULT_TYPES[spec.main_task]


def _network_of_auto(spec: JobSpec) -> type[AnyFamily]:
    if spec.has_time_or_order and not spec.train.hard_negatives:
        return SequenceFamily
    return TwoTowerFamily


def stored_family(component: StoredComponent, schema: Schema) -> AnyFamily:
    """The model that a version's component holds."""
    if component.type not in MODEL_TYPES:
        raise ShardrecError(
            f"This shardrec has no model type {quoted(component.type)}. Upgrade it."
        )
    family_type = MODEL_TYPES[component.type]
    options = family_type.Options.model_validate(component.options)
    return family_type(component.type, options, schema)
