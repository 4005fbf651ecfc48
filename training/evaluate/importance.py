"""Permutation importance: what a model loses when one input is shuffled among validation rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.inference.served import ServedModel
from recommender.log.recent_events import HistoryRows
from recommender.models.neural.family import history_name
from training.evaluate.evaluators import ScorerEvaluator, target_scores
from training.evaluate.metrics import Evaluation, evaluate_targets

MOST_FEATURES = 300
# Each feature takes a pass over all features of the sample, so many features get few rows.
_LOOKUPS = 8_000_000
_SAMPLE_ROWS = (1_000, 20_000)


def shuffled_evaluations(
    evaluator: ScorerEvaluator, model: ServedModel
) -> tuple[Evaluation, dict[str, Evaluation]]:
    """Return the evaluation of a sample of rows, and its evaluations with each input shuffled."""
    schema = model.schema
    rows, is_chosen = evaluator.sample(
        int(np.clip(_LOOKUPS // len(schema.features) ** 2, *_SAMPLE_ROWS))
    )

    def evaluate(rows: EncodedRows) -> Evaluation:
        labels, users = evaluator.labels[is_chosen], evaluator.users[is_chosen]
        return evaluate_targets(schema.targets, target_scores(model, rows), labels, users)

    order = np.random.default_rng(0).permutation(rows.size)
    shuffled = {name: evaluate(each) for name, each in _shuffled(schema, rows, rows.take(order))}
    return evaluate(rows), shuffled


def _shuffled(
    schema: Schema, rows: EncodedRows, others: EncodedRows
) -> Iterator[tuple[str, EncodedRows]]:
    """Yield each input's name, and the rows with that input replaced by its values in `others`."""
    for feature in schema.features:
        columns = schema.number_columns[feature.name]
        numbers = rows.numbers.copy()
        numbers[:, columns] = others.numbers[:, columns]
        bags = rows.bags | {slot.name: others.bags[slot.name] for slot in feature.slots}
        yield feature.name, replace(rows, bags=bags, numbers=numbers)
    if isinstance(others, HistoryRows):
        history = HistoryRows.of(rows, others.history_items, others.history_signals)
        yield history_name(schema.item), history
