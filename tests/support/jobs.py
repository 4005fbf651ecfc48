"""Runs real jobs in the test's own process. Several workers are gloo ranks, in place of Ray's."""

import json
import shutil
import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import service.home
from embeddings.tables import Hardware
from embeddings.tensorfile import TensorFile
from recommender.config.loader import parse_job
from recommender.store import layout
from recommender.store.manifest import Manifest
from service.jobs.formats import JobRequest
from service.jobs.live_data import LiveExchange
from service.jobs.queue import JobQueue
from service.jobs.schedules import Scheduler
from service.jobs.work import JobWork
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from tests.support.ranks import on_ranks
from training import pipeline
from training.executors.in_process import InProcessExecutor
from training.fit.trainer import Trainer
from training.job_folder import JobFolder
from training.read.paths import DataRoot
from training.stages.fit_network import plan_run

CPU = torch.device("cpu")


class RanksExecutor(InProcessExecutor):
    """The product's executor for one worker, on hardware that the test states."""

    def __init__(self, folder, hardware):
        super().__init__(folder, threads=1)
        self._hardware = hardware

    def hardware(self, spec):
        return self._hardware

    def fit(self, run):
        if run.hardware.workers == 1:
            super().fit(run)
        else:
            on_ranks(run.hardware.workers, fit, run)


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
    def state(self):
        return service.home.Home.at(self.path)

    @property
    def registry(self):
        return Registry(self.state).refresh()

    def new_folder(self):
        return JobFolder(self.path / "jobs" / uuid.uuid4().hex[:12])

    def train(self, job, workers=1):
        return self._run(self.training_folder(job), Hardware(workers, "cpu", 8 << 30))

    def prepare(self, job, workers=1, memory=8 << 30):
        """A job's stages up to the start of its workers. `finish` resumes it."""
        folder = self.training_folder(job)
        executor = RanksExecutor(folder, Hardware(workers, "cpu", memory))
        training_job = JobWork(folder, lambda _: executor).training_job()
        pipeline.prepare_once(training_job, executor)
        spec = training_job.spec
        return plan_run(spec, folder, executor.name, executor.hardware(spec), training_job.parent)

    def prepared(self, job):
        return self.prepare(job).folder.prepared.summary

    def finish(self, run):
        return self._run(run.folder, run.hardware)

    def export(self, name, version=None, promote=True, **settings):
        version = int(self.registry.folder(name, version).name)
        promote = "always" if promote else "never"
        request = JobRequest(
            kind="export", name=name, spec=settings, promote=promote, version=version
        )
        return self._run(self._folder_for(request), None)

    def evaluate(self, name, path, versions=None):
        queue = JobQueue(self.state)
        id = queue.evaluate(name, path, versions, DataRoot(self.data)).id
        return JobWork(self._folder_for(queue.store.get(id).request), None).run()

    def training_folder(self, job):
        spec = parse_job(job)
        request = JobRequest(
            kind="train",
            name=spec.name,
            spec=spec.stored(),
            promote=spec.promote,
            root=str(self.data),
            confined=False,
        )
        folder = self._folder_for(request)
        LiveExchange(self.state).take_snapshot(spec.name, folder.live, spec.data.events)
        return folder

    def _folder_for(self, request):
        folder = self.new_folder()
        folder.begin_attempt(request.model_dump_json())
        return folder

    def _run(self, folder, hardware):
        result = JobWork(folder, lambda _: RanksExecutor(folder, hardware)).run()
        shutil.rmtree(folder.path)
        return result

    def load(self, name, version=None):
        return LoadedModel(self.registry.folder(name, version))

    def component(self, name, version=None):
        """The folder of a version's first component, which has the tables if any has."""
        folder = self.registry.folder(name, version)
        return folder / Manifest.read(folder).components[0].folder

    def weights(self, name, version=None):
        return arrays(self.component(name, version) / layout.WEIGHTS)

    def job_file(self, job):
        path = self.data / f"{uuid.uuid4().hex}.json"
        path.write_text(json.dumps(job))
        return str(path)


def with_models_of(path, *homes):
    """A home at `path` with copies of the models of all of these. It shares their data."""
    for home in homes:
        shutil.copytree(home.path / "models", path / "models", dirs_exist_ok=True)
    return Home(path, homes[0].data)


def copy_of(folder, *homes):
    """The same in `folder`, with its own copy of their data."""
    copy = with_models_of(folder / "home", *homes)
    return Home(copy.path, shutil.copytree(copy.data, folder / "data"))


def in_many_partitions(monkeypatch):
    """A small log is then ingested as a large one is: in pieces of files, into 16 partitions."""
    monkeypatch.setattr("training.ingest.run._SMALL_PARTITION_BYTES", 1000)
    monkeypatch.setattr("training.ingest.partitions._BUFFER_BYTES", 50_000)
    monkeypatch.setattr("training.read.text._LEAST_PIECE_BYTES", 1000)


def make_due(home, name, days_ago=1000):
    scheduler = Scheduler(JobQueue(home.state), DataRoot(home.data))
    long_ago = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    long_ago -= timedelta(days=days_ago)
    scheduler._save(name, scheduler.get(name).model_copy(update={"next": long_ago}))
