"""Counts the `Links` of a version's stored events."""

from functools import partial

import numpy as np

from recommender.log.event_log import EventLog
from recommender.log.half_lives import HalfLives
from recommender.log.links import Links
from recommender.store.segments import segments_of_events
from recommender.store.version_data import VersionData

_USUAL_LINKS = 1_000_000  # the target total for each kind of link
_LINKS_AN_ITEM = (10, 100)


def count_links(data: VersionData, log: EventLog, half_lives: HalfLives) -> Links:
    """Count the links in one pass over the log, and keep each item's strongest.

    An item keeps 1,000,000 / (number of items) links of each kind, but from 10 to 100.
    """
    most = int(np.clip(_USUAL_LINKS // len(log.items.keys), *_LINKS_AN_ITEM))
    links = log.total("links", partial(_links_of, data, log, half_lives), partial(_added, 2 * most))
    return links.thinned(most)


def _links_of(
    data: VersionData, log: EventLog, half_lives: HalfLives, user_keys: np.ndarray
) -> Links:
    histories = log.histories(user_keys)
    events = histories.events
    ages = np.zeros(len(events.items.ids)) if events.ages is None else events.ages
    segments = segments_of_events(data, user_keys, histories)
    return Links.none(half_lives).with_histories(histories, ages, segments)


def _added(most: int, some: Links, more: Links) -> Links:
    """Add two partial results and thin the sum, which bounds memory but loses a few weak links."""
    return (some + more).thinned(most)
