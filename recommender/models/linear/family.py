"""The linear family."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from recommender.config.section import Section
from recommender.log.item_array import ItemArray
from recommender.models.closed_form import ClosedFormFamily, FitInputs
from recommender.models.linear.serving import (
    LONGEST_HISTORY,
    LinearRetriever,
    LinearSource,
    LinearWeights,
)
from recommender.models.protocols import LiveUpdate, ServedComponent, ServingWork
from recommender.models.sources import PopularityOrder
from recommender.store.version_data import VersionData

# By default, the number of weights per item is chosen to keep a matrix near this size.
_USUAL_WEIGHTS = 2_000_000
_NEIGHBOURS = (50, 500)
_WORK_A_WEIGHT = 50  # a scattered addition costs as much as this many dense multiplications


class LinearOptions(Section):
    """The `model` keys of linear."""

    l2: Annotated[float, Field(ge=1e-3, le=1e9)] | None = None
    """The ridge penalty. By default it is chosen on the validation rows."""
    neighbours: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most weights per item. The default is 2,000,000 / items, but from 50 to 500."""


class LinearFamily(ClosedFormFamily[LinearOptions]):
    """A score is a weighted sum over the user's items. See `solver.py` for the weights."""

    name = "linear"
    type_names = ("linear",)
    Options = LinearOptions
    takes_new_items = True

    def fit(self, inputs: FitInputs, folder: Path) -> None:
        from recommender.models.linear.fit import LinearFitter

        neighbours = self._neighbours(len(inputs.log.items.keys))
        LinearFitter(inputs, self.options.l2, neighbours).fit().save(folder)

    def _neighbours(self, item_count: int) -> int:
        least, most = _NEIGHBOURS
        return self.options.neighbours or min(most, max(least, _USUAL_WEIGHTS // item_count))

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        assert data.catalogue is not None
        weights = LinearWeights.open(folder)
        read = min(LONGEST_HISTORY, data.log.stored.longest) * self._neighbours(len(data.catalogue))
        return ServedComponent(
            retriever=LinearRetriever(weights, PopularityOrder(data.catalogue.train_counts)),
            work=ServingWork(multiplications_a_user=read * _WORK_A_WEIGHT),
            source=LinearSource(weights.matrices, weights.choices.queries),
        )

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        """Extend the model to new items. They have no weights, so they appear only as padding.

        A list that is too short is padded with popular items, by counts that include live events.
        """
        catalogue = update.data.catalogue
        assert catalogue is not None and isinstance(served.retriever, LinearRetriever)
        old = served.retriever.weights
        matrices = {name: each.with_rows(len(catalogue)) for name, each in old.matrices.items()}
        popular = PopularityOrder(
            ItemArray.computed(np.add, ItemArray.of(catalogue.train_counts), update.counts.row(0))
        )
        retriever = LinearRetriever(LinearWeights(old.choices, matrices), popular)
        source = LinearSource(matrices, old.choices.queries)
        return replace(served, retriever=retriever, source=source)
