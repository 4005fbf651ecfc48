"""Estimates the prepared data's summary from row and id counts alone, without reading any data."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from recommender.config.job import JobSpec
from recommender.data.rows import no_numbers
from recommender.errors import InputError, quoted, suggest
from recommender.log.histories import HistoryBlock
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import components_of, family_of, sized_for
from recommender.store.formats import StoredSchema
from recommender.store.result import RowCounts
from training.prepared import PreparedSummary
from training.table_options import table_options

MAX_IDS = 2**31 - 2  # a table's rows are numbered in int32
_IDS_OF_A_TIME = {"hour": 24, "weekday": 7}
# Beyond this length, the number of examples is proportional to that of rows.
_LONGEST_HISTORY = 10_000


def supposed_summary(spec: JobSpec, rows: int, ids: Mapping[str, int]) -> PreparedSummary:
    """Return the summary that preparation would give for `rows` training rows.

    `ids` has the number of distinct ids of each feature. A list or text feature is assumed to have
    one id per row.
    """
    family = family_of(spec)
    schema = family.schema
    with_ids = [each.name for each in schema.features if each.slots and each.value_kind != "time"]
    for name in ids:
        if name not in with_ids:
            raise InputError(
                f"{quoted(name)} is not a feature with ids. {suggest(name, with_ids)}", "--ids"
            )
    lacking = [name for name in with_ids if name not in ids]
    if lacking:
        raise InputError(f"needs the number of ids of {quoted(lacking[0])} too.", "--ids")
    if schema.has_catalogue:
        family = sized_for(spec, family, rows, ids[str(schema.user)] + ids[str(schema.item)])
        schema = family.schema
    valid_share, test_share = spec.data.shares
    valid, test = (
        round(rows * share / (1 - valid_share - test_share)) for share in (valid_share, test_share)
    )
    summary = PreparedSummary(
        data=StoredSchema.of(schema),
        components=components_of(spec, family),
        rows=RowCounts(train=rows, valid=valid, test=test, filtered=0, bad=0),
        rows_ever=rows,
        weight_mean=1.0,
        notes=["These sizes follow from --rows and --ids. No data was read."],
    )
    if not isinstance(family, NeuralFamily):
        return summary

    # Features that share a table are assumed to have the same ids.
    options = table_options(spec, family)
    for feature in schema.features:
        for slot in feature.slots:
            count = ids.get(feature.name) or _IDS_OF_A_TIME[slot.name.rpartition(".")[2]]
            count = min(count, options[slot.table].max_rows or count)
            summary.table_rows[slot.table] = max(1 + count, summary.table_rows.get(slot.table, 0))
    summary.ids_per_example = dict(Counter(slot.table for slot in family.slots))
    batch_size = family.hyperparameters(spec, rows, summary.table_rows).batch_size
    examples_a_row = 1.0
    if not schema.has_label:
        length = min(_LONGEST_HISTORY, max(1, rows // ids[str(schema.user)]))
        examples_a_row = family.retrieval_examples(_one_history(length), 0, 0).rows.size / length
    summary.examples_a_batch = max(1, round(batch_size * examples_a_row))
    return summary


def _one_history(length: int) -> HistoryBlock:
    zeros = np.zeros(length, np.int64)
    columns = dict.fromkeys(
        ["users", "items", "parts", "weights", "times", "types", "contexts"], zeros
    )
    return HistoryBlock(length, {}, no_numbers(length), chronology=np.arange(length), **columns)  # type: ignore[arg-type]
