"""The sources of a blend, and the table of candidates and signals that they make for users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from embeddings.bags import Bags
from recommender.log.histories import Events, starts_run
from recommender.models.blend.counts import BlendCounts
from recommender.models.blend.fresh import FreshItems
from recommender.models.blend.impressions import IgnoredItems
from recommender.models.blend.repeats import DueItems
from recommender.models.blend.segments import SegmentItems
from recommender.models.blend.tastes import TasteItems
from recommender.models.protocols import (
    POPULAR,
    CandidateSource,
    Proposal,
    ServedComponent,
    UserBatch,
)
from recommender.models.simple_rules import (
    FollowingItems,
    OwnItems,
    PopularItems,
    step_decays,
)
from recommender.models.sources import ItemMatrix, strongest_links
from recommender.models.sparse_scores import SparseScores, distinct_in_rows
from recommender.store.segments import segment_features
from recommender.store.version_data import VersionData

CONTENT = "content"
FOLLOWS = "follows"
SEGMENT = "segment"
TASTE = "taste"
OWN = "own"
DUE = "due"
FRESH = "fresh"
IMPRESSIONS = "impressions"
SOURCE_NAMES = (CONTENT, FOLLOWS, SEGMENT, TASTE, OWN, DUE, FRESH, IMPRESSIONS, POPULAR)
CANDIDATES = 40  # the fewest candidates per source, so that all short lists have the same order
_CONTENT_EVENTS = 200
_CONTENT_HALF_LIVES = (5.0, 0.7)  # in events


class SimilarContent:
    """The `CandidateSource` of items whose content is like the user's items. See `content.py`."""

    def __init__(self, neighbours: ItemMatrix, is_ordered: bool) -> None:
        self._neighbours = neighbours
        self._lives = _CONTENT_HALF_LIVES if is_ordered else (np.inf,)
        numbers = range(len(self._lives))
        self.priors = {f"sum {number}": 0.0 for number in numbers}
        self.priors |= {f"relative {number}": 0.5 / len(numbers) for number in numbers}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        counts = [count] + [count // 2] * (len(self._lives) - 1)
        events = users.history.last(_CONTENT_EVENTS)
        queries = [events.items.weights_or_ones * each for each in step_decays(events, self._lives)]
        scores = self._neighbours.product(events.items, queries)
        behind = partial(self._behind, events.items.ids, queries[0])
        return Proposal(
            scores.best(counts, excluded, allowed), partial(self._signals, scores), behind
        )

    def _behind(self, items: np.ndarray, query: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return strongest_links(positions, *self._neighbours.links(items, query))

    @staticmethod
    def _signals(scores: SparseScores, positions: Bags) -> list[np.ndarray]:
        sums, relative = scores.relative_at(positions)
        return [*np.log1p(sums), *relative]


def all_sources(
    data: VersionData, counts: BlendCounts, earlier: Mapping[str, ServedComponent]
) -> dict[str, CandidateSource]:
    """Return by name all the sources that apply to the job, the costliest first."""
    events = data.schema.events
    sources = {name: part.source for name, part in earlier.items() if part.source}
    if counts.content:
        sources[CONTENT] = SimilarContent(counts.content, events.is_ordered)
    fresh = FreshItems(data, counts) if events.has_clock else None
    if counts.values:
        pools = [counts.trend, *([counts.newest] if fresh else ())]
        sources[TASTE] = TasteItems(data.schema, counts.values, pools)
    if events.is_ordered:
        sources[FOLLOWS] = FollowingItems(counts.links, counts.item_count)
    if segment_features(data.schema):
        sources[SEGMENT] = SegmentItems(data.schema, counts)
    if events.keeps_repeats:  # otherwise validation cannot tell whether users repeat items
        own = OwnItems(counts.recent_first[0], counts.half_lives.habits)
        if not events.repeats:
            own.priors = dict.fromkeys(own.priors, 0.0)
        sources[OWN] = own
    if len(counts.repeats):
        sources[DUE] = DueItems(counts.repeats)
    if fresh:
        sources[FRESH] = fresh
        sources[IMPRESSIONS] = IgnoredItems(counts)
    sources[POPULAR] = PopularItems(counts.recent_first)
    return sources


@dataclass(frozen=True)
class Candidates:
    """The union of what the sources offer each user of a batch."""

    positions: Bags
    """Each user's candidates, sorted."""
    signals: np.ndarray
    """float32 [positions.ids, signals]: each source's signals in turn, then the user signals."""
    proposals: Sequence[Proposal]


USER_SIGNALS = 3


def gather_candidates(
    sources: Mapping[str, CandidateSource],
    users: UserBatch,
    count: int,
    excluded: Bags,
    allowed: np.ndarray | None,
    added: Sequence[np.ndarray] = (),
) -> Candidates:
    """Return the union of the sources' candidates for each user, with their signals.

    If there is an `OWN` source, the others propose only items that are new to the user, so that
    there are enough of both kinds. `added` has extra candidates, in the form of
    `Proposal.candidates`.
    """
    not_new = excluded.joined(users.history.items) if OWN in sources else excluded
    proposals = [
        source.propose(users, count, excluded if name == OWN else not_new, allowed)
        for name, source in sources.items()
    ]
    positions = distinct_in_rows(np.hstack([*(each.candidates for each in proposals), *added]))
    return Candidates(positions, signals_of(positions, proposals, users.history), proposals)


def signals_of(positions: Bags, proposals: Sequence[Proposal], events: Events) -> np.ndarray:
    """Return `Candidates.signals` for any positions. Each signal is contiguous in memory."""
    rows = [row for proposal in proposals for row in proposal.signals(positions)]
    return np.array([*rows, *_user_signals(events).repeat(positions.lengths, 1)], np.float32).T


def _user_signals(events: Events) -> np.ndarray:
    """Return [3, users]: a history's length, its share of repeats, and how long ago it ended.

    The ranker uses them to decide which source to trust.
    """
    items = events.items
    repeats = items.sums(1 - starts_run(np.sort(items.owners << 32 | items.ids)))
    idle = np.zeros(len(items))
    if events.ages is not None:
        idle = items.sums(events.ages * (items.steps_back == 0))
    signals = [np.log1p(items.lengths), repeats / items.lengths.clip(1), np.log1p(idle / 3600)]
    return np.array(signals, np.float32)
