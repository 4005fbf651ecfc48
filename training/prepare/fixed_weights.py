"""Has a family solve for the weights that it does not train, once the shards are written."""

from recommender.errors import quoted
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.fixed_weights import FixedInputs, FixedWeights
from recommender.store import layout
from recommender.store.vocabulary import Vocabulary
from training.prepare.parent import ParentVersion
from training.prepare.prepared import PreparedData, PreparedSummary


def write_fixed_weights(
    family: NeuralFamily,
    summary: PreparedSummary,
    out: PreparedData,
    parent: ParentVersion | None,
    first_fit: PreparedData | None,
) -> None:
    """`first_fit` is given for a refit."""
    if not family.has_fixed_weights:
        return
    inputs = FixedInputs(
        training_shards=out.shard_files("train", summary),
        validation_shards=out.shard_files("valid", summary),
        vocabulary=Vocabulary(out.vocabulary_file),
        weight_mean=summary.weight_mean,
        parent=FixedWeights(parent.component_folder / layout.FIXED_WEIGHTS) if parent else None,
        parent_vocabulary=parent.vocabulary if parent else None,
        validated=FixedWeights(first_fit.fixed_weights_file) if first_fit else None,
    )
    family.solve_fixed_weights(inputs, out.fixed_weights_file)


def narrow_table_notes(family: AnyFamily) -> list[str]:
    if not (isinstance(family, NeuralFamily) and family.has_fixed_weights):
        return []
    tables = dict.fromkeys(slot.table for slot in family.slots if not family.fixed_columns(slot))
    return [
        f"The table {quoted(table)} has no linear weights: its `dim` is under twice the labels."
        for table in tables
    ]
