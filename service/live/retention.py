"""Drops old events from the live log, for a model whose live version has `keep_events`."""

import time
from contextlib import suppress

from recommender.data.values import parse_duration
from recommender.errors import InputError
from recommender.store.manifest import DamagedError, Manifest
from service.live.log import LiveLog
from service.registry.versions import Registry


def trim_events(log: LiveLog, registry: Registry) -> None:
    """Drop each model's events that are older than its live version's `keep_events`.

    Only the live version's setting counts, so a version that was never promoted deletes nothing.
    """
    for name in sorted(log.heads().keys() & set(registry.refresh().names())):
        with suppress(DamagedError, InputError):  # the model has no readable live version
            keep = Manifest.read(registry.folder(name)).spec.keep_events
            if keep:
                log.drop_events(name, before=time.time() - parse_duration(keep))
