"""Drops old events from the live log, for a model whose live version has `keep_events`."""

import time
from contextlib import suppress

from recommender.data.values import parse_duration
from recommender.errors import InputError
from recommender.store.manifest import DamagedError, Manifest
from service.live.log import LiveLog
from service.registry.versions import Registry


def trim_events(log: LiveLog, registry: Registry) -> None:
    """Only the live version decides, so that a trial or a held version deletes nothing."""
    for name in sorted(log.heads().keys() & set(registry.refresh().names())):
        with suppress(DamagedError, InputError):  # it has no live version that can be read
            keep = Manifest.read(registry.folder(name)).spec.keep_events
            if keep:
                log.drop_events(name, before=time.time() - parse_duration(keep))
