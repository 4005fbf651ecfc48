"""Resolves each embedding table's options, and checks that the device supports them."""

from typing import Any

from embeddings.tables import CPU_OPTIMIZERS
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS, FeatureOptions, JobSpec
from recommender.errors import InputError, quoted
from recommender.models.family import AnyFamily
from recommender.models.registry import family_of

_KEYS_OF_A_TABLE = (TABLE_KEYS | VOCABULARY_KEYS) - {"table"}


def table_options(spec: JobSpec, family: AnyFamily) -> dict[str, FeatureOptions]:
    """Return each table's options: the job's `tables` section, overridden by its features' keys."""
    given: dict[str, dict[str, Any]] = {table: {} for table in family.table_dims}
    for name, options in spec.all_features().items():
        feature_keys = options.model_dump(include=set(_KEYS_OF_A_TABLE), exclude_unset=True)
        for slot in family.schema.by_name[name].slots:
            for key, value in feature_keys.items():
                if given[slot.table].setdefault(key, value) != value:
                    other = f"another feature of the table {quoted(slot.table)}"
                    raise InputError(f"differs from that of {other}.", f"features.{name}.{key}")
    shared = spec.tables.model_dump(exclude_unset=True)
    return {table: FeatureOptions.model_validate(shared | keys) for table, keys in given.items()}


def check_device(spec: JobSpec, device: str) -> None:
    """Raise InputError for a table or optimizer setting that the device would silently ignore."""
    optimizer = spec.train.optimizer
    if device == "cpu" and optimizer not in CPU_OPTIMIZERS:
        choices = ", ".join(CPU_OPTIMIZERS)
        raise InputError(f"{optimizer} needs CUDA. On CPU, use {choices}.", "train.optimizer")

    for table, options in table_options(spec, family_of(spec)).items():
        if options.cache_fraction:
            field = _field(spec, table, "cache_fraction")
            if device == "cpu":
                raise InputError("needs CUDA. On CPU the kernel's page cache decides.", field)
            if options.placement == "memory":
                raise InputError("has no effect with `placement: memory`.", field)
        if options.sharding == "data_parallel":
            field = _field(spec, table, "sharding")
            if options.placement == "cached" or options.dtype == "fp16":
                raise InputError("data_parallel tables are fp32, and kept in memory.", field)
            if optimizer not in CPU_OPTIMIZERS:
                raise InputError(f"data_parallel tables cannot use {optimizer}.", field)


def _field(spec: JobSpec, table: str, key: str) -> str:
    """Return the job-file path at which this option of a table was set."""
    if table in spec.features and key in spec.features[table].model_fields_set:
        return f"features.{table}.{key}"
    return f"tables.{key}"
