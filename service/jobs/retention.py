"""Deletes a model's older versions, for a job with `keep_versions`."""

from collections.abc import Collection
from contextlib import suppress

from recommender.errors import ConflictError, NotFoundError
from recommender.store.manifest import DamagedError
from service.registry.versions import Registry


def delete_old_versions(
    registry: Registry, name: str, keep: int, needed: Collection[int | None]
) -> None:
    """Keeps the newest `keep`, and beside them those that serve or that jobs have `needed`."""
    # With a damaged pointer nobody can tell which is live.
    with suppress(DamagedError, NotFoundError):
        for version in registry.version_numbers(name)[:-keep]:
            if version not in needed and version not in registry.in_use(name):
                with suppress(ConflictError, NotFoundError):  # promoted or deleted just now
                    registry.delete(name, version)
