"""What a blend's own sources know of the log: as it is stored, and with the live events."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from embeddings.keys import distinct
from recommender.log.counts import DecayedCounts
from recommender.log.event_log import EventLog
from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.links import Links
from recommender.models.blend.tastes import ItemValues
from recommender.models.protocols import LiveUpdate
from recommender.models.simple_rules import time_decays
from recommender.models.sources import ItemMatrix

_EVENTS_A_VOTE = 10  # so that votes are of about the size of counts
_AUDIENCE_ROWS = [1, 3]  # the rows of the counts whose half-lives the recent audiences have


@dataclass(frozen=True)
class BlendCounts:
    """One moment's counts. The last axis of every array is the catalogue."""

    half_lives: HalfLives
    decayed_counts: np.ndarray
    """[1 + half-lives, items]: see `EventLog.counted`."""
    audiences: np.ndarray
    """[rows, items]: see `count_audiences`."""
    repeats: np.ndarray
    """[rows, items]: see `count_repeats`."""
    links: Links
    exposure: Exposure
    content: ItemMatrix | None
    values: ItemValues | None
    usual_totals: list[float] | None
    """The sum of each row of `recent_first` when the ranker was fitted."""
    liveness: float = 0.0
    """See `LogClock.liveness`."""

    @property
    def item_count(self) -> int:
        return int(self.decayed_counts.shape[1])

    @property
    def trend(self) -> np.ndarray:
        """[items]: what is popular now."""
        return np.asarray(self.decayed_counts[self.half_lives.trend_row(self.liveness)])

    @cached_property
    def recent_first(self) -> np.ndarray:
        """All rows of counts, with a middling half-life first and all time last.

        They are scaled to the `usual_totals`. The ranker then reads an item's share, which means
        the same at night, on a busy day, and once the log has grown.
        """
        all_time, *decayed = self.decayed_counts
        rows = np.array([*decayed[2:], *self.audiences, *decayed[:2], all_time])
        if self.usual_totals:
            rows *= (np.add(self.usual_totals, 1) / (rows.sum(axis=1) + 1))[:, None]
        return rows

    def with_live_events(self, update: LiveUpdate) -> BlendCounts:
        """Return the stored counts, decayed by the time that has passed, plus the live ones.

        Audiences would take a pass over every history. A live event adds what a stored one did on
        average: to the two recent audiences over all items, and to the distinct users for its item.
        """
        stored = DecayedCounts(self.half_lives.counts, self.decayed_counts)
        live = update.counts.rows
        padding = [(0, 0), (0, live.shape[1] - self.item_count)]
        audiences = np.pad(self.audiences, padding)
        if len(audiences):
            rows = [*_AUDIENCE_ROWS, 0]
            counts = np.pad(stored.rows[rows], padding)
            per_event = (audiences + 1) / (counts + 1)
            per_event[:2] = (audiences[:2].sum(axis=1) / counts[:2].sum(axis=1))[:, None]
            audiences = audiences * stored.decays(update.elapsed)[rows] + per_event * live[rows]
        return replace(
            self,
            decayed_counts=update.counts_now(stored).rows,
            audiences=audiences.clip(0).astype(np.float32),
            repeats=np.pad(self.repeats, padding),
            links=update.links_now(self.links),
            exposure=self.exposure + update.exposure,
            liveness=update.data.log.liveness,
        )


def count_audiences(log: EventLog, half_lives: HalfLives) -> np.ndarray:
    """Return float32 [3, items]: popularity by people, not by events. Without a clock, no rows.

    In the first two rows, under a short and a long half-life, each user has about one vote to share
    among their recent items. A newcomer who enters hundreds at once then sets no trend. The last
    has each item's distinct users, which beside its events tells how often it is had again.
    """
    if not half_lives.counts:
        return np.zeros((0, len(log.items.keys)), np.float32)
    lives = [half_lives.counts[row - 1] for row in _AUDIENCE_ROWS]
    return log.total("audiences", partial(_audiences, log, lives)).astype(np.float32)


def _audiences(log: EventLog, lives: list[float], user_keys: np.ndarray) -> np.ndarray:
    events = log.histories(user_keys).events
    items, users, item_count = events.items.ids, events.items.owners, len(log.items.keys)
    rows = []
    for decay in time_decays(events, lives):
        votes = _EVENTS_A_VOTE * decay / (1 + np.bincount(users, decay)[users])
        rows.append(np.bincount(items, votes, item_count))
    rows.append(np.bincount(distinct(users << 32 | items) & 0xFFFFFFFF, minlength=item_count))
    return np.array(rows, float)
