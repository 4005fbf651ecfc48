"""Popular items: within a time window, over all time, or by decayed counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import chunks
from recommender.data.values import parse_duration
from recommender.errors import InputError, quoted
from recommender.inference.lists.recent import RecentValues
from recommender.inference.lists.variants import Products
from recommender.inference.served import ServedModel
from recommender.log.coded_array import Column
from recommender.log.histories import Histories
from recommender.models.protocols import TopItems, top_items
from recommender.models.sources import PopularityOrder

ALL_TIME = "all"
_REMEMBERED_WINDOWS = 8
_MARGIN = 1 / 32  # the share of a window by which its start may move before the log is reread


def window_seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InputError(f'{error}, or "all", not {quoted(text)}.', "window") from None


@dataclass(frozen=True)
class _StoredWindow:
    """Cached counts for a window whose start lies anywhere between two times.

    A range is needed because every new live event moves the window's start.
    """

    earliest_start: float
    latest_start: float
    counts: np.ndarray
    """[stored items]: the votes after `latest_start`."""
    margin: np.ndarray
    """The entries of the votes between `earliest_start` and `latest_start`."""


class StoredWindows:
    """Counts a version's stored votes in time windows. Its cache persists across live updates."""

    def __init__(self, histories: Histories, item_count: int) -> None:
        self._histories = histories
        self._item_count = item_count
        self._windows: RecentValues[_StoredWindow] = RecentValues(_REMEMBERED_WINDOWS)

    def counts(self, start: float, seconds: float) -> np.ndarray:
        """Return [stored items]: the votes after `start`. `seconds` is the window's length."""
        times = self._histories.times
        assert times is not None
        if start >= self._histories.newest():
            return np.zeros(self._item_count)
        window = self._windows.get(seconds)
        if window is None or not window.earliest_start <= start <= window.latest_start:
            window = self._read(times, start, start + _MARGIN * seconds)
        self._windows.put(seconds, window)
        return np.asarray(window.counts + self._count(window.margin[times[window.margin] > start]))

    def _read(self, times: Column, earliest_start: float, latest_start: float) -> _StoredWindow:
        counts = np.zeros(self._item_count)
        margins = []
        for span in chunks(len(times)):
            entries = span.start + np.flatnonzero(
                (times[span] > earliest_start) & self._histories.votes()[span]
            )
            is_in_margin = times[entries] <= latest_start
            counts += self._count(entries[~is_in_margin])
            margins.append(entries[is_in_margin])
        return _StoredWindow(earliest_start, latest_start, counts, np.concatenate(margins))

    def _count(self, entries: np.ndarray) -> np.ndarray:
        strengths = self._histories.entry_strengths(entries).clip(0)
        return np.bincount(self._histories.items[entries], strengths, self._item_count)


class PopularList:
    """A `Search` that ranks items by a count. A score is the item's share of the total count."""

    def __init__(self, counts: np.ndarray, tie_breaks: np.ndarray | None = None) -> None:
        self._shares = counts / (float(counts.sum()) or 1.0)
        if tie_breaks is not None:
            # Rounded, because a sum of weights may differ in its last bits between processes.
            counts = counts.round(4) + 5e-5 * tie_breaks / (float(tie_breaks.max()) or 1.0)
        self.order = PopularityOrder(counts)

    def __call__(self, count: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
        positions = self.order.best(count, excluded.ids, allowed)
        return top_items(positions, self._shares[positions].round(12), count)


class Popularity:
    """The popular lists of one version, in one state of its live data."""

    def __init__(
        self, served: ServedModel, stored: StoredWindows, products: Products | None
    ) -> None:
        """Create the lists lazily. With `products`, counts are summed over a product's variants."""
        self._totals = products.totals if products else np.asarray
        assert served.data.catalogue is not None
        self._served = served
        self._catalogue = served.data.catalogue
        self._stored = stored
        self._windows: RecentValues[PopularList] = RecentValues(_REMEMBERED_WINDOWS)

    @cached_property
    def lately(self) -> PopularList:
        """The list by decayed counts, for cold-start users. Without timestamps, all-time counts."""
        trend = self._served.trend
        return self._all_time if trend is None else PopularList(self._totals(trend))

    def within(self, window: str | None) -> PopularList:
        """Return the list for a window. Items without events in it follow in `lately` order."""
        if window is None:
            return self.lately
        if window == ALL_TIME:
            return self._all_time
        seconds = window_seconds(window)
        data = self._served.data
        if not data.schema.events.has_clock:
            raise InputError("needs a model whose job has `time`.", "window")
        data.require_positives("window")
        return self._windows.get_or_make(seconds, lambda: self._counted(seconds))

    @cached_property
    def _all_time(self) -> PopularList:
        return PopularList(self._totals(self._catalogue.popularity))

    def _counted(self, seconds: float) -> PopularList:
        data = self._served.data
        start = data.log.now - seconds
        counts = data.log.live_votes_after(start)
        stored = self._stored.counts(start, seconds)
        counts[: len(stored)] += stored
        return PopularList(self._totals(counts.clip(0)), tie_breaks=self.lately.order.counts.whole)
