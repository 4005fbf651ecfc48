"""Ray: an embedded one that keeps to this machine, or the cluster that the job runs in."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.errors import InputError
from training.executors.on_ray.embedded import EmbeddedRay
from training.machine import Machine, hardware_for
from training.prepare.scan import Scan
from training.prepare.stages import Files, scan_here
from training.prepare.stats import DatasetStats

_PARALLEL_FILES, _PARALLEL_BYTES = 8, 32 << 20
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # The watcher polls the cloud's metadata address.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}


class Cluster(ExitStack):
    """Connects on first need, so that bad data is refused before Ray starts."""

    def __init__(self, folder: Path, embedded: bool) -> None:
        super().__init__()
        self._folder, self.embedded, self._connected = folder, embedded, False
        self.nodes_with_unusable_gpus: list[str] = []

    def connect(self) -> None:
        if self._connected:
            return
        self._connected = True
        os.environ.update(RAY_SETTINGS)
        if self.embedded:
            self.enter_context(EmbeddedRay(self._folder))
            return
        import ray

        self.callback(ray.shutdown)
        ray.init(address="auto", logging_level=logging.WARNING)

    def hardware(self, spec: JobSpec) -> Hardware:
        if self.embedded:
            return hardware_for(spec, [Machine.here()])
        self.connect()
        from training.executors.on_ray.nodes import (
            Nodes,  # Ray may be imported only once it is set up
        )

        nodes = Nodes()
        hardware = nodes.hardware(spec)
        self.nodes_with_unusable_gpus = nodes.with_unusable_gpus
        return hardware

    def scan(self, scan: Scan, files: Files) -> Iterator[DatasetStats]:
        """Many files are shared out among Ray tasks."""
        size = sum(source.file.state.size for _, source in files)
        if len(files) < _PARALLEL_FILES or size < _PARALLEL_BYTES:
            yield from scan_here(scan, files)
            return
        self.connect()
        import ray

        count = max(1, min(len(files), int(ray.cluster_resources().get("CPU", 1))))
        print(f"Reading {len(files)} files in {count} Ray tasks.", flush=True)
        task = ray.remote(max_calls=1)(_scan_task)  # an idle worker would keep its memory
        for reply in [task.remote(scan, str(n), files[n::count]) for n in range(count)]:
            result = ray.get(reply)
            if isinstance(result, InputError):
                raise result
            yield result


def _scan_task(scan: Scan, name: str, files: Files) -> DatasetStats | InputError:
    try:
        return scan(name, files)
    except InputError as error:
        return error  # raised, Ray would wrap it in a traceback
