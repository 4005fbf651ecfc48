"""The statistics of the log that a blend's built-in sources read, with or without live events."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from embeddings.keys import distinct
from recommender.log.counts import decays
from recommender.log.event_log import EventLog
from recommender.log.half_lives import HalfLives
from recommender.log.item_array import FEW_ITEMS, ItemArray
from recommender.log.links import Links
from recommender.models.blend.tastes import ItemValues
from recommender.models.protocols import LiveUpdate
from recommender.models.simple_rules import time_decays
from recommender.models.sources import LEADING_ITEMS, ItemMatrix, PopularityOrder, tie_breaks
from recommender.store.item_times import appeared_or

_EVENTS_A_VOTE = 10  # so that votes are of about the size of counts
_AUDIENCE_ROWS = [1, 3]  # the rows of `decayed_counts` whose half-lives `count_audiences` uses
_EXPOSURE_SUMS = ((np.minimum, np.inf), (np.add, 0.0), (np.add, 0.0))


@dataclass(frozen=True)
class BlendCounts:
    """The counts at one moment. Each `ItemArray` has a value per catalogue item."""

    half_lives: HalfLives
    decayed_counts: list[ItemArray]
    """The all-time counts, and then those under each half-life. See `EventLog.counted`."""
    audiences: list[ItemArray]
    """See `count_audiences`."""
    repeats: list[ItemArray]
    """See `count_repeats`."""
    exposure: list[ItemArray]
    """The fields of `Exposure`."""
    item_times: np.ndarray
    """[items]: `ItemTimes.appeared`."""
    links: Links
    content: ItemMatrix | None
    values: ItemValues | None
    usual_totals: list[float] | None
    """The total of each of `recent_first` when the ranker was fitted."""
    liveness: float = 0.0
    """See `LogClock.liveness`."""
    leaders: np.ndarray | None = None
    """Positions that include the top items of every order. Set for a large, live catalogue."""

    @property
    def item_count(self) -> int:
        return len(self.decayed_counts[0])

    @cached_property
    def trend(self) -> PopularityOrder:
        """The items in order of current popularity."""
        row = self.half_lives.trend_row(self.liveness)
        return PopularityOrder(self.decayed_counts[row], self.leaders)

    @cached_property
    def recent_first(self) -> list[PopularityOrder]:
        """The popularity order of every count, with a medium half-life first and all time last.

        The counts are scaled to sum to `usual_totals`. The ranker then reads an item's share, which
        means the same at night, on a busy day, and after the log has grown.
        """
        all_time, *decayed = self.decayed_counts
        rows = [*decayed[2:], *self.audiences, *decayed[:2], all_time]
        if self.usual_totals:
            rows = [
                ItemArray.computed(partial(np.multiply, (usual + 1) / (row.total + 1)), row)
                for usual, row in zip(self.usual_totals, rows, strict=True)
            ]
        return [PopularityOrder(row, self.leaders) for row in rows]

    @cached_property
    def appeared(self) -> ItemArray:
        return ItemArray.computed(appeared_or, ItemArray.of(self.item_times), self.exposure[0])

    @cached_property
    def newest(self) -> PopularityOrder:
        """The items, newest first. Popularity breaks ties, such as between items of one date."""
        untied = partial(_untied, self.trend.highest)
        return PopularityOrder(
            ItemArray.computed(untied, self.appeared, self.trend.counts), self.leaders
        )

    @cached_property
    def _leading(self) -> np.ndarray:
        orders = [*self.recent_first, *([self.newest] if self.half_lives.counts else ())]
        return distinct(np.concatenate([order.first(LEADING_ITEMS) for order in orders]))

    def with_live_events(self, update: LiveUpdate, before: BlendCounts) -> BlendCounts:
        """Return these stored counts, decayed by the time that has passed, plus the live ones.

        `before` is the result for the previous update, or `self` for the first. All items' counts
        decay at the same rate, so only an item with a new event can have joined the leaders since
        then.
        """
        size = update.counts.item_count
        factors = decays(self.half_lives.counts, update.elapsed)[:, 0].tolist()
        stored = [each.padded(size) for each in self.decayed_counts]
        live = list(map(update.counts.row, range(len(stored))))

        def summed(old: ItemArray, row: int, per_event: float = 1.0) -> ItemArray:
            add = partial(_summed, factors[row], per_event)
            return ItemArray.computed(add, old.padded(size), live[row])

        # Exact audiences would need a pass over every history. Instead, a live event adds what a
        # stored event added on average. That average is over all items for the decayed audiences,
        # and per item for the distinct users.
        audiences = []
        if self.audiences:
            *recent, users = self.audiences
            for each, row in zip(recent, _AUDIENCE_ROWS, strict=True):
                audiences.append(summed(each, row, each.total / (stored[row].total or 1)))
            audiences.append(ItemArray.computed(_users, users.padded(size), stored[0], live[0]))

        exposure = [
            ItemArray.computed(combine, old.padded(size, filler), ItemArray.of(new))
            for old, new, (combine, filler) in zip(
                self.exposure, vars(update.exposure).values(), _EXPOSURE_SUMS, strict=True
            )
        ]
        leaders = None
        if size > FEW_ITEMS:
            leaders = distinct(np.concatenate([self._leading, before._leading, update.touched]))
        return replace(
            self,
            decayed_counts=[summed(each, row) for row, each in enumerate(stored)],
            audiences=audiences,
            repeats=[each.padded(size) for each in self.repeats],
            exposure=exposure,
            item_times=update.data.item_times.appeared,
            links=update.links_now(self.links),
            liveness=update.data.log.liveness,
            leaders=leaders,
        )


def _untied(highest: float, times: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.asarray(times + tie_breaks(counts, highest))


def _summed(factor: float, per_event: float, stored: np.ndarray, live: np.ndarray) -> np.ndarray:
    """Return the decayed stored counts plus the live ones, clipped at 0.

    A live vote subtracts the same user's stored vote. If that was a test row, it was never counted,
    so the sum can be negative.
    """
    return np.asarray(np.maximum(stored * factor + live * per_event, 0), np.float32)


def _users(users: np.ndarray, events: np.ndarray, live: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(users + (users + 1) / (events + 1) * live, 0), np.float32)


def item_arrays(rows: Iterable[np.ndarray]) -> list[ItemArray]:
    return list(map(ItemArray.of, rows))


def count_audiences(log: EventLog, half_lives: HalfLives) -> np.ndarray:
    """Return float32 [3, items]: popularity counted in users. Without timestamps it has no rows.

    The first two rows have a short and a long half-life. In them, each user shares about the same
    total weight among their recent items, so a new user who enters hundreds at once sets no trend.
    The last row has each item's distinct users. Compared with its events, that tells how often the
    item is repeated.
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
