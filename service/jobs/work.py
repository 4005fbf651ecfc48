"""What a job does, from its request to a published version or an evaluation."""

import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from recommender.config.job import Export, JobSpec
from recommender.config.loader import parse_job
from recommender.config.messages import parse
from recommender.errors import InputError
from recommender.store.evaluation import LaterEvaluation
from recommender.store.forgotten import ForgottenUsers
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import Result
from recommender.store.version import StoredVersion
from service.jobs.erasure import erase_from_staged
from service.jobs.formats import JobRequest
from service.jobs.live_data import LiveExchange
from service.jobs.places import home_of, server_root
from service.jobs.tracking import log_to_mlflow
from service.live.scenario_columns import missing_columns
from service.registry.versions import Registry
from training import pipeline
from training.executors.executor import Executor
from training.job_folder import JobFolder
from training.job_log import log_line
from training.parent import ParentVersion
from training.read.paths import DataRoot
from training.read.staging import Staging

_SPLIT_NOTE = "Not promoted, because that would end the traffic split. Promote it after the test."


class JobWork:
    """One attempt at a job. It needs no server, so it continues if its server stops."""

    def __init__(self, folder: JobFolder, executor_for: Callable[[JobSpec], Executor]) -> None:
        self._folder = folder
        self._executor_for = executor_for
        self._request = request = JobRequest.model_validate_json(folder.request_json() or b"")
        self._home = home_of(folder.path)
        self._registry = Registry(self._home)
        self._root = DataRoot(Path(request.root))
        if request.confined:
            self._root = server_root(self._home, Path(request.root), request.allowed_urls)
        self._staging = self._registry.staging(folder.id)
        self._erased: set[int] = set()
        self.past_stopping = threading.Event()
        """Set once the work must no longer be interrupted: it is publishing, or has ended."""

    def run(self) -> Result | LaterEvaluation:
        try:
            self._registry.refresh()
            if self._home.bucket:  # without a bucket, the dispatcher has written the snapshot
                self._folder.workspace.restore()
                LiveExchange(self._home).give(self._request, self._folder)
            if self._request.kind == "evaluate":
                return self._evaluate()
            # An attempt that was killed just after it published must not publish again.
            result = self._registry.made_by(self._request.name, self._folder.id) or self._publish()
            if result.promoted and not self._registry.promote(
                result.name, result.version, unless_split=True
            ):
                _hold_for_split(result)  # a split began while the version was being published
            log_line(f"Published version {result.version} of {result.name}.")
            for reason in result.held:
                log_line(f"It is held. {reason}")
            log_to_mlflow(self._request.spec, result)
            return result
        finally:
            self.past_stopping.set()
            # Free space first, so that the outcome can be written even if the disk was full.
            shutil.rmtree(self._staging, ignore_errors=True)
            self._folder.drop_scratch()

    def training_job(self) -> pipeline.TrainingJob:
        request = self._request
        given = request.spec
        if request.workers:
            given = given | {"train": given.get("train", {}) | {"workers": request.workers}}
        spec = parse_job(given)
        earlier_versions = self._registry.live_then_newest(request.name)
        parent = self._parent(spec)
        spec = ParentVersion(parent).with_its_type(spec) if parent else spec.started_cold()
        return pipeline.TrainingJob(spec, self._folder, self._root, parent, earlier_versions)

    def _publish(self) -> Result:
        note = self._request.note
        if note:
            log_line(note)
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        manifest = self._train() if self._request.kind == "train" else self._export()
        if note:
            manifest.result.notes.append(note)
        self._decide(manifest)
        self._erase_users(manifest)
        self.past_stopping.set()
        return self._registry.publish(
            self._folder.id, manifest, self._staging, partial(self._erase_users, manifest)
        )

    def _train(self) -> Manifest:
        job = self.training_job()
        return pipeline.train(job, self._executor_for(job.spec), self._staging)

    def _parent(self, spec: JobSpec) -> Path | None:
        """Return the folder of the version to warm-start from, or None for a cold start.

        `live` and `auto` are resolved once and recorded, so that a resumed job keeps its parent.
        """
        wanted = spec.train.warm_start
        if wanted is None:
            return None
        version = self._folder.parent_version()
        if version is None and wanted == "auto":
            version = self._registry.live(self._request.name) or 0
        if version is None and isinstance(wanted, int):
            version = wanted
        if version == 0:
            self._folder.set_parent_version(0)
            return None
        try:
            parent = self._registry.files(self._request.name, version)
        except InputError as error:
            raise InputError(str(error), "train.warm_start") from None
        self._folder.set_parent_version(int(parent.name))
        return parent

    def _export(self) -> Manifest:
        version = self._registry.files(self._request.name, self._request.version)
        settings = parse(Export, self._request.spec)
        return pipeline.export_again(version, settings, self._folder, self._staging)

    def _evaluate(self) -> LaterEvaluation:
        self._folder.enter_stage("evaluating")
        from training.evaluate.later.run import evaluate_later  # needs torch

        spec = self._request.spec
        folders = [self._registry.files(self._request.name, each) for each in spec["versions"]]
        scratch = self._folder.new_scratch()
        with Staging(self._root, scratch) as staging:
            return evaluate_later(folders, staging, spec["path"])

    def _is_split(self) -> bool:
        with suppress(DamagedError):
            return self._registry.read_pointer(self._request.name).split is not None
        return False

    def _decide(self, manifest: Manifest) -> None:
        """Record in the result whether to promote the new version and, if not, why."""
        name, promote = self._request.name, self._request.promote
        result, new = manifest.result, StoredVersion(self._staging, manifest)
        self._registry.refresh()
        if promote != "never" and self._is_split():
            _hold_for_split(result)
        elif promote in ("auto", "if_better"):
            try:
                live = self._registry.live(name)
            except DamagedError:
                live = None
                result.notes.append("Promoted without a comparison: the pointer was damaged.")
            if live is not None:
                from training.evaluate.promotion.gate import decide  # SciPy is slow to import

                self._folder.enter_stage("comparing")
                folder = self._registry.folder(name, live)
                with suppress(DamagedError):  # `decide` detects the damage too
                    self._registry.files(name, live)
                scratch = self._folder.new_scratch()
                decision = decide(new, folder, promote == "if_better", scratch)
                result.held = decision.held
                result.notes += decision.notes
                result.against_live = decision.against_live
                result.against_live_replayed = decision.against_live_replayed
        # Even `promote: always` holds a version that lacks columns which scenarios use, because
        # its lists would fail.
        snapshot = self._folder.live
        if promote != "never" and snapshot.scenario_columns:
            result.held += missing_columns(new.data, snapshot.scenario_columns, snapshot.records)
        result.promoted = promote != "never" and not result.held

    def _erase_users(self, manifest: Manifest) -> bool:
        """Remove from the staged version the users who were erased after its data was read.

        Return whether there were any that an earlier call had not removed.
        """
        keys = self._folder.erased_keys()
        if self._request.kind == "export":
            keys += (
                ForgottenUsers.of(self._folder.live.records)
                .since(manifest.live.read_until)
                .keys.tolist()
            )
        new = set(keys) - self._erased
        erase_from_staged(self._staging, manifest, new)
        self._erased |= new
        return bool(new)


def _hold_for_split(result: Result) -> None:
    result.promoted = False
    result.held.append(_SPLIT_NOTE)
    result.notes.append(_SPLIT_NOTE)
