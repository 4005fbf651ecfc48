"""Prometheus metrics. Their names and labels are public."""

import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, Protocol, get_args

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from recommender.errors import ShardrecError
from service.jobs.formats import JobState, Trouble
from service.live.follower import Follower
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REQUESTS = Counter("shardrec_requests", "Requests answered.", ["route", "status"])
_SECONDS = Histogram("shardrec_request_seconds", "Time to answer.", ["route"], buckets=_BUCKETS)
_ROWS = Counter("shardrec_rows", "Rows scored by predict.", ["model"])
_UNKNOWN = Counter(
    "shardrec_unknown", "Scored rows with a missing or unknown feature value.", ["model", "feature"]
)
_FALLBACKS = Counter("shardrec_fallbacks", "Replies that fell back to popular items.", ["model"])
_EVENTS = Counter("shardrec_events", "Events received.", ["model", "outcome"])

_OVERLAY_GAUGES = {
    "events": "Live events in memory.",
    "items": "Items that have been added, changed or hidden.",
    "users": "Users who have live fields, or were erased.",
    "bytes": "Bytes of live events and fields in memory.",
    "full": "1 once older live events have been evicted from memory.",
}
_SCORE_GAUGES = {
    "score_drift": ("score", "Population stability index of the scores."),
    "score_mean": ("mean_score", "The mean of the latest scores."),
    "score_mean_expected": ("expected_mean_score", "The mean score in the version's job."),
}


class JobFigures(Protocol):
    """The scheduler methods that the metrics use. An inference replica has no scheduler."""

    def job_counts(self) -> dict[str, int]: ...

    def troubles(self) -> dict[str, set[Trouble]]: ...


@lru_cache(maxsize=4096)
def _series(metric: Any, *labels: object) -> Any:
    return metric.labels(*labels)


def observe(route: str, status: int, seconds: float) -> None:
    _series(_REQUESTS, route, status).inc()
    _series(_SECONDS, route).observe(seconds)


def count_rows(model: str, unknown: list[list[str]]) -> None:
    _series(_ROWS, model).inc(len(unknown))
    counts: dict[str, int] = {}
    for features in filter(None, unknown):
        for feature in features:
            counts[feature] = counts.get(feature, 0) + 1
    for feature, count in counts.items():
        _series(_UNKNOWN, model, feature).inc(count)


def count_fallback(model: str) -> None:
    _series(_FALLBACKS, model).inc()


def count_events(model: str, accepted: int, duplicates: int) -> None:
    _series(_EVENTS, model, "accepted").inc(accepted)
    _series(_EVENTS, model, "duplicate").inc(duplicates)


class _LiveGauges:
    """Gauges of the live data in the process that answers the scrape, for each live version."""

    def __init__(self, host: ModelHost, follower: Follower) -> None:
        self._host = host
        self._follower = follower

    def collect(self) -> Iterator[GaugeMetricFamily]:
        is_up = int(self._follower.problem is None)
        yield GaugeMetricFamily("shardrec_live_database_up", "1 while the log can be read.", is_up)
        cursors = {
            name: self._follower.cursor(each) for name, each in self._host.live.copy().items()
        }
        now = time.monotonic()
        lags = {name: now - (each.current_at or -math.inf) for name, each in cursors.items()}
        yield _gauge("live_lag_seconds", "Time since last in sync with the log.", "model", lags)
        for field, text in _OVERLAY_GAUGES.items():
            sizes = {name: getattr(cursor.size, field) for name, cursor in cursors.items()}
            yield _gauge(f"overlay_{field}", text, "model", sizes)


class _Gauges:
    """Gauges of models and jobs. Computing them per scrape keeps them right with many processes."""

    def __init__(self, host: ModelHost, jobs: JobFigures | None) -> None:
        self._host = host
        self._jobs = jobs

    def collect(self) -> Iterator[GaugeMetricFamily]:
        live = dict(self._host.live)
        versions = {name: model.version for name, model in live.items()}
        sizes = {name: model.manifest.result.compression.bytes for name, model in live.items()}
        refused = dict.fromkeys(live, 0) | dict.fromkeys(list(self._host.refused), 1)
        yield _gauge("model_version", "The version being served.", "model", versions)
        yield _gauge(
            "model_bytes", "Size of the served rows, id maps and item vectors.", "model", sizes
        )
        yield _gauge(
            "model_refused", "1 while the live version cannot be loaded.", "model", refused
        )
        held = {name: int(self._host.registry.is_newest_held(name)) for name in live}
        yield _gauge(
            "model_held", "1 while a newer version than the live one is held.", "model", held
        )
        created = {name: model.manifest.result.created for name, model in live.items()}
        ages = {
            name: time.time() - datetime.fromisoformat(at).timestamp()
            for name, at in created.items()
        }
        yield _gauge("model_age_seconds", "Age of the live version.", "model", ages)
        yield from _drift_gauges(live)
        if self._jobs is not None:
            yield from _job_gauges(self._jobs)


def _drift_gauges(live: Mapping[str, LoadedModel]) -> Iterator[GaugeMetricFamily]:
    """Yield the drift gauges, which cover only a sample of the calls that this process answered."""
    monitors = {name: model.predictor.monitor for name, model in live.items()}
    drifts = {name: monitor.drift() for name, monitor in monitors.items() if monitor}
    text = "Population stability index of a feature, against the training rows."
    by_feature = GaugeMetricFamily("shardrec_feature_drift", text, labels=["model", "feature"])
    for name, drift in drifts.items():
        for feature, index in drift.features.items():
            by_feature.add_metric([name, feature], index)
    yield by_feature
    for gauge, (field, text) in _SCORE_GAUGES.items():
        values = {name: getattr(drift, field) for name, drift in drifts.items()}
        known = {name: value for name, value in values.items() if value is not None}
        yield _gauge(gauge, text, "model", known)


def _job_gauges(jobs: JobFigures) -> Iterator[GaugeMetricFamily]:
    text = "1 while the job database answers."
    try:
        counts = jobs.job_counts()
        troubles = jobs.troubles()
    except ShardrecError:
        yield GaugeMetricFamily("shardrec_job_database_up", text, 0)
        return
    yield GaugeMetricFamily("shardrec_job_database_up", text, 1)
    yield _gauge("jobs", "Jobs.", "state", {s: counts.get(s, 0) for s in get_args(JobState)})
    for trouble in get_args(Trouble):
        values = {name: int(trouble in found) for name, found in troubles.items()}
        text = f"1 if the last scheduled job has ended as {trouble}."
        yield _gauge(f"schedule_{trouble}", text, "model", values)


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"shardrec_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class _OfExistingModels:
    """Hides the series of removed models, which cannot be deleted in multiprocess mode."""

    def __init__(self, counters: Collector, models: Collection[str]) -> None:
        self._counters = counters
        self._models = {*models, None}  # None is for the series that name no model

    def collect(self) -> Iterator[Metric]:
        for family in self._counters.collect():
            family.samples = [s for s in family.samples if s.labels.get("model") in self._models]
            yield family


def exposition(
    host: ModelHost,
    jobs: JobFigures | None,
    follower: Follower | None = None,
) -> bytes:
    several_processes = "PROMETHEUS_MULTIPROC_DIR" in os.environ
    counters = MultiProcessCollector(None) if several_processes else REGISTRY
    registry = CollectorRegistry()
    registry.register(_OfExistingModels(counters, host.registry.names()))
    registry.register(_Gauges(host, jobs))
    if follower:
        registry.register(_LiveGauges(host, follower))
    return generate_latest(registry)
