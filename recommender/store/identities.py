"""Tells whether a version has an event already: from a live log, or in a later file."""

import numpy as np

from embeddings.keys import mix
from recommender.store.histories import SplitPart
from recommender.store.version_data import VersionData

_USERS_AT_ONCE = 4096


def identities(
    users: np.ndarray,
    items: np.ndarray,
    times: np.ndarray | None = None,
    types: np.ndarray | None = None,
) -> np.ndarray:
    """uint64 [events]: equal for events that a job would merge into one entry.

    Times are in seconds, and count to the millisecond. The others are keys.
    """
    hashes = mix(mix(users) + items.view(np.uint64))
    if times is not None:
        milliseconds = np.rint(times * 1000) + 0.0  # no -0; no integer, as an `order` may be huge
        hashes = mix(hashes + milliseconds.view(np.uint64))
    if types is not None:
        hashes = mix(hashes + types.view(np.uint64))
    return hashes


def is_in_histories(
    data: VersionData,
    users: np.ndarray,
    items: np.ndarray,
    times: np.ndarray | None = None,
    types: np.ndarray | None = None,
    last: SplitPart = SplitPart.TEST,
) -> np.ndarray:
    """bool [events]: whether a stored entry has the user and item, and any time and type given.

    Times and types that the version does not keep are not compared. Parts after `last` are ignored.
    """
    is_stored = np.zeros(len(users), bool)
    histories = data.histories
    if histories is None or data.catalogue is None:
        return is_stored
    stored_times = None if times is None else histories.times
    stored_types = None if types is None else histories.types
    given = identities(
        users,
        items,
        None if stored_times is None else times,
        None if stored_types is None else types,
    )

    by_user = np.argsort(users)
    distinct, starts = np.unique(users[by_user], return_index=True)
    bounds = [*starts[::_USERS_AT_ONCE].tolist(), len(users)]
    for block, first in enumerate(range(0, len(distinct), _USERS_AT_ONCE)):
        keys = distinct[first : first + _USERS_AT_ONCE]
        entries = histories.entries(histories.find(keys), last=last)
        stored = identities(
            keys[entries.owners],
            data.catalogue.keys[histories.items[entries.ids]],
            None if stored_times is None else stored_times[entries.ids],
            None if stored_types is None else stored_types[entries.ids],
        )
        events = by_user[bounds[block] : bounds[block + 1]]
        is_stored[events] = np.isin(given[events], stored)
    return is_stored
