"""Finds the versions that jobs and schedules need, and deletes old ones for `keep_versions`."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from recommender.errors import ConflictError, NotFoundError
from recommender.store.manifest import DamagedError
from service.home import Home
from service.jobs.places import job_folder
from service.jobs.store import JobRow, JobStore
from service.registry.versions import Registry


def needed_versions(
    home: Home, store: JobStore, name: str, jobs: Iterable[JobRow]
) -> dict[int | None, str]:
    """Map each version that these jobs or the schedule need to a label, such as "Job ID"."""
    needed: dict[int | None, str] = {}
    for job in jobs:
        request = job.request
        if request.name != name:
            continue
        if request.kind == "train":
            versions = [named_parent(request.spec) or job_folder(home, job.id).parent_version()]
        else:
            versions = request.spec["versions"] if request.kind == "evaluate" else [request.version]
        needed |= dict.fromkeys(versions, f"Job {job.id}")
    for text in store.schedules(name).values():
        with suppress(ValueError, KeyError, TypeError):  # a damaged schedule runs no job
            needed[named_parent(json.loads(text)["job"])] = "Its schedule"
    return needed


def named_parent(job: dict[str, Any]) -> int | None:
    """Return the version that a job file's `train.warm_start` names by number."""
    parent = job.get("train", {}).get("warm_start")
    return parent if isinstance(parent, int) else None


def delete_old_versions(
    registry: Registry, name: str, keep: int, needed: Collection[int | None]
) -> None:
    """Delete all versions except the newest `keep`, those in use, and those in `needed`."""
    # Delete nothing if the live pointer is damaged, because the live version is then unknown.
    with suppress(DamagedError, NotFoundError):
        for version in registry.version_numbers(name)[:-keep]:
            if version not in needed and version not in registry.in_use(name):
                with suppress(ConflictError, NotFoundError):  # promoted or deleted just now
                    registry.delete(name, version)
