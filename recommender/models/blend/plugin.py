"""The base class of a candidate source from another package, and the component that runs one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.section import Section
from recommender.errors import InputError, quoted, suggest
from recommender.files import replacing
from recommender.models.closed_form import ClosedFormFamily, FitInputs
from recommender.models.protocols import LiveUpdate, Proposal, ServedComponent, UserBatch
from recommender.models.sources import PopularityOrder, SourceRetriever
from recommender.models.sparse_scores import SparseScores
from recommender.plugins import failure_of
from recommender.store.version_data import VersionData

Arrays = Mapping[str, np.ndarray]

_FILE = "arrays.safetensors"
_LARGEST_SCORE = 1e30  # so that sums fit in float32


class TrainingData:
    """The data that a source is fitted on. An item is identified by its position in `item_ids`."""

    def __init__(self, inputs: FitInputs) -> None:
        assert inputs.data.catalogue is not None
        self._inputs = inputs
        self._catalogue = inputs.data.catalogue

    @cached_property
    def item_ids(self) -> list[str | None]:
        return self._catalogue.ids(np.arange(len(self._catalogue)))

    def item_column(self, name: str) -> list[str | None]:
        """Return each item's value in a column of the item table."""
        known = self._inputs.data.item_column_names
        if name not in known:
            raise InputError(f"there is no item column {quoted(name)}. {suggest(name, known)}")
        join = self._inputs.data.joiner([name], describes_items=True)
        return join(self._catalogue.frame(np.arange(len(self._catalogue)))).texts(name)

    def histories(self) -> Iterator[np.ndarray]:
        """Yield each user's items, oldest first. Held-out events are left out."""
        for events in self._inputs.log.all_events():
            yield from filter(len, map(events.items.ids_of, range(len(events.items))))


class CandidateSource:
    """Offers items for a user. The blend's ranker learns how far to trust its scores."""

    class Options(Section):
        """The source's keys in the job file. A subclass may declare its own `Options`."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def fit(self, data: TrainingData) -> Arrays:
        """Return the arrays that `score` needs. They are all that a version stores of a source."""
        raise NotImplementedError

    def score(self, arrays: Arrays, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return candidate items and their scores, given a user's items, oldest first.

        The scores of a repeated item are summed. Only items that score above 0 are offered.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class _Proposer:
    """Adapts a plug-in source to a blend, and hides from it the items added after training."""

    source: CandidateSource
    arrays: Arrays
    fitted_items: int
    item_count: int

    priors = {"score": 0.0, "relative": 0.5}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        histories = users.history.items
        histories = histories.where(histories.ids < self.fitted_items)
        scored = Bags.concat([self._scored(histories.ids_of(user)) for user in range(len(users))])
        scores = SparseScores.of_terms(self.item_count, scored, [scored.weights_or_ones])
        return Proposal(scores.best([count], excluded, allowed), partial(_signals, scores))

    def _scored(self, history: np.ndarray) -> Bags:
        if not len(history):
            return Bags.empty(1)
        items, scores = checked_scores(self.source, self.arrays, history, self.fitted_items)
        return Bags(items, np.array([0, len(items)]), scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE))


def checked_arrays(source: CandidateSource, data: TrainingData) -> dict[str, np.ndarray]:
    arrays = dict(source.fit(data))
    for name, array in arrays.items():
        is_numeric = isinstance(array, np.ndarray) and array.dtype.kind in "biuf"
        assert is_numeric, f"`fit` must return dense NumPy arrays of numbers, but {name!r} is not"
    return arrays


def checked_scores(
    source: CandidateSource, arrays: Arrays, history: np.ndarray, item_count: int
) -> tuple[np.ndarray, np.ndarray]:
    given_items, given_scores = source.score(arrays, history)
    items, scores = np.asarray(given_items, np.int64), np.asarray(given_scores, np.float64)
    is_valid = items.ndim == 1 and items.shape == scores.shape and np.isfinite(scores).all()
    if not (is_valid and ((items >= 0) & (items < item_count)).all()):
        name = type(source).__name__
        raise ValueError(f"{name}.score must return item positions, and a finite score for each")
    return items, scores


def _signals(scores: SparseScores, positions: Bags) -> list[np.ndarray]:
    (values,), (relative,) = scores.relative_at(positions)
    return [np.copysign(np.log1p(abs(values)), values), relative.clip(-1, 1)]


class SourceFamily(ClosedFormFamily[Section]):
    """The family that runs a plug-in `CandidateSource`. The registry subclasses it per plug-in."""

    takes_new_items = True
    plugin: ClassVar[type[CandidateSource]]

    def fit(self, inputs: FitInputs, folder: Path) -> None:
        inputs.tasks.run(f"fit {self.name}", partial(self._fit, inputs, folder / _FILE))

    def _fit(self, inputs: FitInputs, path: Path) -> None:
        data = TrainingData(inputs)
        try:
            arrays = checked_arrays(self.plugin(self.options), data)
            for history in islice(data.histories(), 1):
                checked_scores(self.plugin(self.options), arrays, history, len(data.item_ids))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            message = f"{quoted(self.name)} has failed: {failure_of(self.plugin, error)}."
            raise InputError(message, "model.sources") from error
        with replacing(path, inputs.scratch) as unfinished:
            save_tensors(unfinished, arrays, {"items": len(inputs.log.items.keys)})

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        assert data.catalogue is not None
        file = TensorFile(folder / _FILE)
        proposer = _Proposer(
            self.plugin(self.options), dict(file), file.notes["items"], len(data.catalogue)
        )
        alone = SourceRetriever(proposer, PopularityOrder(data.catalogue.train_counts))
        return ServedComponent(retriever=alone, source=proposer)

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        assert isinstance(served.source, _Proposer) and update.data.catalogue is not None
        return ServedComponent(source=replace(served.source, item_count=len(update.data.catalogue)))
