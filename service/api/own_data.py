"""Limits the data that a model-restricted key may read, because all models share one data root."""

from collections.abc import Iterable
from contextlib import suppress

from recommender.config.job import JobSpec, Query
from recommender.errors import ForbiddenError
from recommender.store.manifest import DamagedError, Manifest
from service.api.grants import Grant
from service.registry.versions import Registry


def sources_of(job: JobSpec) -> list[str | Query]:
    data = job.data
    groups = [data.train, data.valid, data.test, *(join.path for join in data.joins)]
    return [source for group in groups for source in group or ()]


def require_own_data(
    grant: Grant, registry: Registry, sources: Iterable[str | Query], field: str
) -> None:
    """Raise ForbiddenError unless the key may read all of `sources`.

    A key that is restricted to some models may read the folders named after those models, and the
    sources that their versions were trained on.
    """
    if grant.models is None:
        return
    others = [each for each in sources if not _is_in_own_folder(grant, each)]
    if not others:
        return
    registry = registry.refresh()
    for name in grant.models:
        for folder in registry.live_then_newest(name):
            with suppress(DamagedError):
                granted = sources_of(Manifest.read(folder).spec)
                others = [each for each in others if each not in granted]
    if others:
        message = (
            "this key may read only the folders named after its models, and the sources that "
            "those models were trained on."
        )
        raise ForbiddenError(message, field)


def _is_in_own_folder(grant: Grant, source: str | Query) -> bool:
    return isinstance(source, str) and ".." not in source and grant.has_model(source.split("/")[0])
