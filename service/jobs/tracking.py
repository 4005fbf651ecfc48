"""Logs a finished job to MLflow, if MLFLOW_TRACKING_URI is set."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from recommender.store.result import Result
from training.failures import main_line

_LONGEST_KEY = 250
_LONGEST_VALUE = 500  # older servers refuse more
# By default MLflow sends telemetry, and retries a dead server for minutes.
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def log_to_mlflow(job: Mapping[str, Any], result: Result) -> None:
    """Log the job and its result. Only print a failure: the version is already published."""
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        return
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        print(f"Logged to MLflow as run {_log_run(job, result)}.")
    except ModuleNotFoundError as error:
        print(f"Nothing was logged to MLflow: {error}. Run `pip install mlflow-skinny`.")
    except Exception as error:
        reason = re.sub(
            r"//[^/\s]*@", "//", main_line(str(error))
        )  # an address may hold a password
        print(f"Logging to MLflow failed: {reason}")


def _log_run(job: Mapping[str, Any], result: Result) -> str:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient()
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or result.name
    experiment = client.get_experiment_by_name(name)
    tags = {"shardrec.model": result.name, "shardrec.version": result.version}
    tags |= {"shardrec.job": result.job, "shardrec.promoted": result.promoted}
    run = client.create_run(
        experiment.experiment_id if experiment else client.create_experiment(name),
        run_name=f"{result.name} version {result.version}",
        tags={key: str(value) for key, value in tags.items()},
    ).info.run_id

    now = int(1000 * time.time())
    figures = result.model_dump(mode="json", include={"metrics", "lists", "labels", "rows"})
    figures = figures.pop("metrics") | figures | {"bytes": result.compression.bytes}
    metrics = [
        Metric(key, value, now, 0)
        for key, value in dict(_flattened(figures)).items()
        if isinstance(value, int | float)
    ]
    for step, point in enumerate(result.training.curve):
        values = {"epoch": point.epoch, "loss": point.loss, result.main_metric: point.metric}
        curve = _flattened({"curve": values})
        metrics += [Metric(key, value, now, step) for key, value in curve if value is not None]
    settings = dict(_flattened(job)).items()
    client.log_batch(
        run, metrics, [Param(key, str(each)[:_LONGEST_VALUE]) for key, each in settings]
    )
    try:
        # Checks, notes and reasons may quote a user's id, and an erasure cannot reach MLflow.
        public = result.model_dump(mode="json", exclude={"checks", "notes", "held"})
        client.log_dict(run, public, "result.json")
    finally:
        client.set_terminated(run)
    return str(run)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves under dotted names, made of the characters that MLflow allows."""
    for name, value in values.items():
        key = prefix + re.sub(r"[^\w\- ]", "_", name.replace("@", "_at_"))
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        else:
            yield key[:_LONGEST_KEY], value
