"""A blend's counts, brought up to the newest live event."""

import numpy as np

from recommender.models.blend.candidates import BlendCounts
from recommender.models.protocols import LiveUpdate
from recommender.models.sources import ItemMatrix


def counts_now(stored: BlendCounts, update: LiveUpdate, content: ItemMatrix | None) -> BlendCounts:
    """The stored counts, decayed by the time that has passed, plus the live ones.

    Audiences would take a pass over every history. A live event adds what a stored one did on
    average: to the two recent audiences over all items, and to the distinct users for its item.
    """
    padding = [(0, 0), (0, update.counts.shape[1] - stored.item_count)]
    decays = np.exp2(-update.elapsed / np.array([np.inf, *stored.half_lives]))[:, None]
    counts = np.pad(stored.decayed_counts, padding)
    audiences = np.pad(stored.audiences, padding)
    if len(audiences):
        rows = [1, 3, 0]  # of the counts, with the half-lives of `count_audiences`
        per_event = (audiences + 1) / (counts[rows] + 1)
        per_event[:2] = (audiences[:2].sum(axis=1) / counts[rows[:2]].sum(axis=1))[:, None]
        audiences = audiences * decays[rows] + per_event * update.counts[rows]
    # A live vote withdraws the same user's stored one, which a test row has not cast here.
    counts = (counts * decays + update.counts).clip(0)
    return BlendCounts(
        stored.half_lives, counts.astype(np.float32), audiences.clip(0).astype(np.float32), content
    )
