"""Runs the workers under Ray Train, which starts them again when one is lost."""

import errno
import os
import uuid

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from recommender.errors import ShardrecError
from training.fit.run import Run
from training.fit.worker import work

_RESTARTS = 5
_MINUTES_WITHOUT_ROOM = 10  # each try to start the workers waits a minute


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a host's other cards


class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _EmbeddedTrainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[object]:
        """Ray's cleaner of placement groups needs the dashboard, and this Ray ends with the job."""
        callbacks = super()._create_default_callbacks()
        return [own for own in callbacks if "PlacementGroupCleaner" not in type(own).__name__]


def launch(run: Run, embedded: bool) -> None:
    """Returns when training has finished, or has stopped as it was asked to."""
    run.failure.unlink(missing_ok=True)
    cuda = run.hardware.device == "cuda"
    trainer = (_EmbeddedTrainer if embedded else DataParallelTrainer)(
        work,
        train_loop_config={"run": run},
        backend_config=_Config(),
        scaling_config=ScalingConfig(
            num_workers=run.hardware.workers, use_gpu=cuda, placement_strategy="SPREAD"
        ),
        run_config=RunConfig(
            name=uuid.uuid4().hex,  # under a name used before, Ray reloads that run's state
            storage_path=str(run.folder / "ray"),
            failure_config=FailureConfig(
                max_failures=_RESTARTS, controller_failure_limit=_MINUTES_WITHOUT_ROOM
            ),
        ),
    )
    try:
        trainer.fit()
    except WorkerGroupError as error:
        last = str(next(iter(error.worker_failures.values()), error)).strip().splitlines()[-1]
        raise ShardrecError(f"Workers failed {_RESTARTS + 1} times, last with: {last}") from error
    except ControllerError as error:
        message = f"The cluster had no room for the workers for {_MINUTES_WITHOUT_ROOM} minutes."
        raise ShardrecError(message) from error
    if run.failure.exists():
        if reason := run.failure.read_text():
            raise ShardrecError(reason)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
