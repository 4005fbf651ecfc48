"""Training settings with the defaults filled in, and the options of each table."""

import math
from dataclasses import dataclass, replace
from typing import Any

from embeddings.tables import CPU_OPTIMIZERS, Table
from recommender.config.job import FeatureOptions, JobSpec, TableOptions
from recommender.errors import InputError, quoted
from recommender.features.schema import Schema

_TABLE_KEYS = ("dim", "min_count", "max_rows", *TableOptions.model_fields)
_STEPS_AN_EPOCH = 100
NEGATIVES = 4096
VALIDATION_BATCH = 8192


@dataclass(frozen=True)
class Recipe:
    """The defaults were chosen on the validation rows of the data in docs/benchmarks.md."""

    batch_size: int
    lr: float
    dense_lr: float
    lr_decay: float
    dropout: float
    l2: float
    epsilon: float
    """Adagrad's. It keeps a rare id's first update from being as large as a common id's."""
    initial_scale: float = 0.01

    @staticmethod
    def of(spec: JobSpec, rows: int) -> "Recipe":
        """`rows` counts a warm start's ancestors too: its optimizer state fits their batch size."""
        recipe, ample_rows = _RETRIEVAL if spec.task == "retrieval" else _RANKING
        # Less data gets smaller batches, a slower decay and a weaker pull to zero.
        fitting = 1 << max(5, int(math.log2(max(1, rows / _STEPS_AN_EPOCH)) + 0.5))
        share = min(1, rows / ample_rows) ** 0.5
        recipe = replace(
            recipe,
            batch_size=min(recipe.batch_size, fitting),
            lr_decay=recipe.lr_decay**share,
            l2=recipe.l2 * share,
        )
        if spec.task != "retrieval":
            recipe = replace(
                recipe,
                # Smaller batches are noisier, and Adam would follow the noise.
                dense_lr=recipe.dense_lr * (recipe.batch_size / _RANKING[0].batch_size) ** 0.5,
                # The noise that rows start with adds up over the features.
                initial_scale=0.09 / max(3, len(spec.all_features())),
            )
        if spec.train.optimizer not in ("adagrad", "rowwise_adagrad"):
            # Gradients are means over the batch, so SGD needs a large rate and Adam a small one.
            recipe = replace(
                recipe, lr=2.0 if "sgd" in spec.train.optimizer else 5e-3, epsilon=1e-5
            )
        if spec.train.warm_start:
            # About where the parent's rates ended. At full rates, the new rows undo the old.
            recipe = replace(recipe, lr=recipe.lr / 10, dense_lr=recipe.dense_lr / 10)
        given = spec.train.model_dump(include={"batch_size", "lr", "dense_lr", "lr_decay", "l2"})
        given["dropout"] = spec.model.dropout
        recipe = replace(recipe, **{k: v for k, v in given.items() if v is not None})
        return replace(recipe, epsilon=recipe.epsilon / recipe.batch_size)


_RANKING = Recipe(2048, lr=1, dense_lr=8e-3, lr_decay=0.6, dropout=0.05, l2=25, epsilon=5), 6e5
_RETRIEVAL = Recipe(4096, lr=0.3, dense_lr=1e-3, lr_decay=1, dropout=0.2, l2=15, epsilon=0.01), 2e5


def default_workers(room: int, cuda: bool) -> int:
    """Every one of `room` GPUs, or two of `room` CPUs."""
    return max(1, room if cuda else min(2, room))


def table_options(spec: JobSpec, schema: Schema) -> dict[str, FeatureOptions]:
    """By table: the job's `tables` section, under what the table's features say."""
    given: dict[str, dict[str, Any]] = {name: {} for name in schema.table_dims}
    for name, options in spec.all_features().items():
        for slot in schema.by_name[name].slots:
            for key in options.model_fields_set.intersection(_TABLE_KEYS):
                if given[slot.table].setdefault(key, getattr(options, key)) != getattr(
                    options, key
                ):
                    message = (
                        f"differs from that of another feature of the table {quoted(slot.table)}."
                    )
                    raise InputError(message, f"features.{name}.{key}")
    shared = spec.tables.model_dump(exclude_unset=True)
    return {name: FeatureOptions.model_validate(shared | own) for name, own in given.items()}


def check_device(spec: JobSpec, device: str) -> None:
    """Refuse what the device would accept and then ignore."""
    optimizer = spec.train.optimizer
    if device == "cpu" and optimizer not in CPU_OPTIMIZERS:
        choices = ", ".join(CPU_OPTIMIZERS)
        raise InputError(f"{optimizer} needs CUDA. On CPU, use {choices}.", "train.optimizer")
    for name, options in table_options(spec, Schema.of(spec)).items():

        def refuse(key: str, message: str, name: str = name) -> InputError:
            own = name in spec.features and key in spec.features[name].model_fields_set
            return InputError(message, f"features.{name}.{key}" if own else f"tables.{key}")

        if options.cache_fraction and device == "cpu":
            raise refuse("cache_fraction", "needs CUDA. On CPU the kernel's page cache decides.")
        if options.cache_fraction and options.placement == "memory":
            raise refuse("cache_fraction", "has no effect with `placement: memory`.")
        if options.sharding == "data_parallel":
            if options.placement == "cached" or options.dtype == "fp16":
                raise refuse("sharding", "data_parallel tables are fp32, and kept in memory.")
            if optimizer not in CPU_OPTIMIZERS:
                raise refuse("sharding", f"data_parallel tables cannot use {optimizer}.")


def tables_of(
    spec: JobSpec, schema: Schema, rows: dict[str, int], ids_per_example: dict[str, float]
) -> list[Table]:
    return [
        Table(
            name,
            rows[name],
            schema.table_dims[name],
            options.sharding,
            options.placement,
            options.dtype,
            options.cache_fraction or Table.cache_fraction,
            ids_per_example[name],
        )
        for name, options in table_options(spec, schema).items()
    ]
