"""A job's real stages, with gloo ranks in place of Ray."""

import json
import shutil
import uuid
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from embeddings.tables import Hardware
from embeddings.tensorfile import TensorFile
from recommender.config.job import Export
from recommender.config.loader import parse_job
from recommender.store import layout
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from tests.support.ranks import on_ranks
from training import pipeline
from training.fit.run import TrainingRun
from training.fit.trainer import Trainer
from training.prepare.prepared import Prepared
from training.prepare.stages import scan_here
from training.read.paths import DataRoot

CPU = torch.device("cpu")


def fit(run):
    Trainer(run, CPU).fit()


def step_losses(trainer, count):
    batches = islice(trainer.objective.batches(0, 0), count)
    return [
        trainer.step(batch, trainer.tables.stage(batch.bags, batch.size))[0] for batch in batches
    ]


def losses(run, count=12):
    return step_losses(Trainer(run, CPU), count)


def with_workers(run, workers):
    return replace(run, hardware=replace(run.hardware, workers=workers))


def arrays(path):
    return {name: np.array(tensor) for name, tensor in TensorFile(path).items()}


@dataclass
class Home:
    path: Path
    data: Path

    @property
    def registry(self):
        return Registry(self.path)

    def folder(self):
        (folder := self.path / "jobs" / uuid.uuid4().hex[:12]).mkdir(parents=True)
        return folder

    def prepare(self, job, workers=1, memory=8 << 30):
        spec, folder = parse_job(job), self.folder()
        start = spec.train.warm_start
        parent = start and self.registry.folder(spec.name, None if start == "live" else start)
        run = TrainingRun(spec, folder, Hardware(workers, "cpu", memory), parent=parent)
        earlier = self.registry.live_then_newest(spec.name)
        pipeline.prepare_once(run, DataRoot(self.data), SimpleNamespace(scan=scan_here), earlier)
        return run

    def prepared(self, job):
        return Prepared.read(self.prepare(job).prepared)

    def train(self, job, workers=1):
        return self.finish(self.prepare(job, workers))

    def finish(self, run):
        on_ranks(run.hardware.workers, fit, run)
        staging = self.registry.staging(run.folder.name)
        manifest = pipeline.export_run(run, Prepared.read(run.prepared), staging)
        return self._publish(run.folder, manifest, promote=True)

    def export(self, name, version=None, promote=True, **settings):
        folder, stored = self.folder(), self.registry.folder(name, version)
        staging = self.registry.staging(folder.name)
        return self._publish(
            folder, pipeline.export_again(stored, Export(**settings), folder, staging), promote
        )

    def _publish(self, folder, manifest, promote):
        result = self.registry.publish(folder.name, manifest)
        shutil.rmtree(folder)
        if promote:
            self.registry.promote(result.name, result.version)
        return result

    def load(self, name, version=None):
        return LoadedModel(self.registry.folder(name, version))

    def weights(self, name, version=None):
        return arrays(self.registry.folder(name, version) / layout.WEIGHTS)

    def job_file(self, job):
        (path := self.data / f"{uuid.uuid4().hex}.json").write_text(json.dumps(job))
        return str(path)
