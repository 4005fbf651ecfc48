"""A request's `objective`: a weighted sum of the scores of a model's labels."""

from collections.abc import Mapping

import numpy as np

from recommender.errors import InputError, quoted, suggest
from recommender.features.schema import Schema


def objective_weights(schema: Schema, objective: Mapping[str, float] | None) -> np.ndarray | None:
    """Return the weights [targets], or None without an objective. An unnamed label gets 0."""
    if objective is None:
        return None
    names = schema.label_names
    if not names:
        raise InputError(
            "needs a model whose job has `labels`: this one, or `rerank`.", "objective"
        )
    for name in objective:
        if name not in names:
            message = f"{quoted(name)} is not one of the model's labels. {suggest(name, names)}"
            raise InputError(message, "objective")
    if not any(objective.values()):
        raise InputError("needs a weight that is not 0.", "objective")
    return np.array([objective.get(name, 0.0) for name in names])
