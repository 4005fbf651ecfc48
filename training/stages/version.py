"""An unfinished version: its data and trained weights, before compression and evaluation.

torch takes seconds to import, so it is imported only for a model with embedding tables.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from recommender.config.job import JobSpec
from recommender.inference.served import ServedModel
from recommender.log.histories import HELD_OUT
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import stored_family
from recommender.store import layout
from recommender.store.formats import StoredComponent, StoredSchema
from recommender.store.result import Result
from recommender.store.version_data import VersionData
from recommender.tasks import Tasks
from training.evaluate.evaluators import ScorerEvaluator
from training.evaluate.retrieval import RetrieverEvaluator, held_out_evaluator
from training.export.source import assemble
from training.job_folder import JobFolder

if TYPE_CHECKING:
    from training.export.full_model import FullModel


@dataclass(frozen=True)
class ValidatedVersion:
    """A model as it was before its refit. The refit keeps its settings and validation metrics."""

    result: Result
    folder: Path | None
    """Its folder. None when a stored version is exported again, with a new compression search."""


def gather(
    tasks: Tasks, spec: JobSpec, job: JobFolder, fit: JobFolder, path: Path
) -> UnfinishedVersion:
    """Create a version at `path` from the job's data and the best checkpoint of `fit`."""
    shutil.rmtree(path, ignore_errors=True)
    schema = tasks.run("gather", partial(assemble, spec, job, fit, path))
    return UnfinishedVersion(tasks, spec, schema, job.prepared.summary.components, path, fit)


class UnfinishedVersion:
    """What the last stages share, opened once: the data, the fp32 network and the held-out rows.

    The first time that a network is opened, the curvature of its loss is measured for compression.
    """

    def __init__(
        self,
        tasks: Tasks,
        spec: JobSpec,
        schema: StoredSchema,
        components: list[StoredComponent],
        folder: Path,
        job: JobFolder,
    ) -> None:
        self.tasks = tasks
        self.spec = spec
        self.components = components
        self.folder = folder
        self.job = job
        self.scratch = job.new_scratch()
        self.data = replace(VersionData.open(folder, schema.load()), tasks=tasks)
        self.families = [stored_family(each, self.data.schema) for each in components]
        self.full: FullModel | None = None
        if isinstance(self.families[0], NeuralFamily):
            from training.export.full_model import FullModel

            weights = folder / components[0].folder
            opened = partial(
                FullModel, self.families[0], self.data, weights, self.scratch, job.prepared
            )
            self.full = tasks.run("curvature", opened)
        self._evaluators: dict[str, ScorerEvaluator | RetrieverEvaluator | None] = {}

    def evaluator(self, part: str) -> ScorerEvaluator | RetrieverEvaluator | None:
        """Return the evaluator of a held-out part, or None if the part has no rows."""
        if part not in self._evaluators:
            held_out = self.folder / layout.held_out(part)
            self._evaluators[part] = None
            if not self.data.schema.has_label:
                self._evaluators[part] = held_out_evaluator(
                    self.folder, self.data, part, self.tasks
                )
            elif held_out.exists():
                model = self.full.served() if self.full else self.served()
                self._evaluators[part] = ScorerEvaluator(
                    held_out, self.data, HELD_OUT[part], model, self.scratch, self.tasks
                )
        return self._evaluators[part]

    def served(self, count: int | None = None, at_fp32: bool = False) -> ServedModel:
        """Load the first `count` components, or all. `at_fp32` uses the uncompressed network."""
        first = self.full.served() if self.full and at_fp32 else None
        return ServedModel.load(self.folder, self.data, self.components[:count], "cpu", first)
