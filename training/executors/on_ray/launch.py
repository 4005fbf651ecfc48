"""Runs the workers under Ray Train, which restarts them when one is lost."""

import errno
import os
import re
import uuid
from collections.abc import Sequence

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from recommender.errors import ShardrecError
from training.executors.on_ray.worker import work
from training.failures import main_line
from training.fit.run import TrainingRun

_RESTARTS = 5
_MINUTES_WITHOUT_ROOM = 10  # each try to start the workers waits a minute
_LOST_PEER = re.compile(r"by peer|remote process exit")


class _Backend(Backend):
    """A backend with no process group. `worker.py` creates one that listens on one address only."""

    share_cuda_visible_devices = True  # NCCL needs to see a host's other cards


class _Config(BackendConfig):
    """Tells Ray Train to use `_Backend`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _EmbeddedTrainer(DataParallelTrainer):
    """The trainer for an embedded Ray, which has no dashboard."""

    def _create_default_callbacks(self) -> list[object]:
        """Return Ray's callbacks without the placement group cleaner, which needs the dashboard.

        No cleaner is needed, because an embedded Ray ends with the job.
        """
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if "PlacementGroupCleaner" not in type(each).__name__]


def launch(
    run: TrainingRun, threads: int, embedded: bool, nodes_with_unusable_gpus: Sequence[str]
) -> None:
    """Run the workers until training finishes or stops on request."""
    run.folder.set_worker_failure(None)
    workspace = run.folder.workspace
    config = {"run": workspace.dumps(run), "visit": workspace.for_ranks(), "threads": threads}
    cuda = run.hardware.device == "cuda"
    selector = None
    if cuda and nodes_with_unusable_gpus:
        selector = {"ray.io/node-id": f"!in({','.join(nodes_with_unusable_gpus)})"}
    trainer_type = _EmbeddedTrainer if embedded else DataParallelTrainer
    trainer = trainer_type(
        work,
        train_loop_config=config,
        backend_config=_Config(),
        scaling_config=ScalingConfig(
            num_workers=run.hardware.workers,
            use_gpu=cuda,
            placement_strategy="SPREAD",
            label_selector=selector,
        ),
        run_config=RunConfig(
            name=uuid.uuid4().hex,  # under a name used before, Ray reloads that run's state
            storage_path=str(run.folder.ray_storage),
            failure_config=FailureConfig(
                max_failures=_RESTARTS, controller_failure_limit=_MINUTES_WITHOUT_ROOM
            ),
        ),
    )
    try:
        trainer.fit()
    except (WorkerGroupError, ControllerError) as error:
        raise ShardrecError(describe_failure(error)) from error
    reason = run.folder.worker_failure()
    if reason:
        raise ShardrecError(reason)
    if reason is not None:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def describe_failure(error: WorkerGroupError | ControllerError) -> str:
    if isinstance(error, WorkerGroupError):
        reasons = [main_line(str(failure)) for failure in error.worker_failures.values()]
        # When one worker fails, its peers fail too, on the broken connection.
        causes = [reason for reason in reasons if not _LOST_PEER.search(reason)]
        reason, *_ = causes or reasons or [main_line(str(error))]
        return f"Workers failed {_RESTARTS + 1} times, last with: {reason}"
    failure = error.controller_failure
    if isinstance(failure, WorkerGroupStartupTimeoutError):
        return f"The cluster had no room for the workers for {_MINUTES_WITHOUT_ROOM} minutes."
    return f"Ray Train could not run the workers: {main_line(str(failure))}"
