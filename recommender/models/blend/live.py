"""A blend's counts, brought up to the newest live event."""

import numpy as np

from recommender.log.counts import DecayedCounts
from recommender.models.blend.candidates import BlendCounts
from recommender.models.protocols import LiveUpdate
from recommender.models.sources import ItemMatrix


def counts_now(stored: BlendCounts, update: LiveUpdate, content: ItemMatrix | None) -> BlendCounts:
    """The stored counts, decayed by the time that has passed, plus the live ones.

    Audiences would take a pass over every history. A live event adds what a stored one did on
    average: to the two recent audiences over all items, and to the distinct users for its item.
    """
    before = DecayedCounts(stored.half_lives, stored.decayed_counts)
    live = update.counts.under(stored.half_lives)
    padding = [(0, 0), (0, live.item_count - stored.item_count)]
    counts = np.pad(stored.decayed_counts, padding)
    audiences = np.pad(stored.audiences, padding)
    if len(audiences):
        rows = [1, 3, 0]  # of the counts, with the half-lives of `count_audiences`
        per_event = (audiences + 1) / (counts[rows] + 1)
        per_event[:2] = (audiences[:2].sum(axis=1) / counts[rows[:2]].sum(axis=1))[:, None]
        audiences = audiences * before.decays(update.elapsed)[rows] + per_event * live.rows[rows]
    # A live vote withdraws the same user's stored one, which a test row has not cast here.
    counts = (before.aged(update.elapsed) + live).rows.clip(0)
    return BlendCounts(
        stored.half_lives, counts.astype(np.float32), audiences.clip(0).astype(np.float32), content
    )
