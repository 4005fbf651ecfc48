"""The sources of a blend, and the table of candidates and signals that they make for a user."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from embeddings.bags import Bags
from recommender.log.histories import Events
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
from recommender.models.sources import ItemMatrix, PopularityOrder, SparseScores, strongest_links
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
CANDIDATES = 40  # that each source offers at least, so that any shorter list has the same order
_CONTENT_EVENTS = 200
_CONTENT_HALF_LIVES = (5.0, 0.7)  # in events


class SimilarContent:
    """The `CandidateSource` of items that are described like the user's. See `content.py`."""

    def __init__(self, neighbours: ItemMatrix, is_ordered: bool) -> None:
        self._neighbours = neighbours
        self._lives = _CONTENT_HALF_LIVES if is_ordered else (np.inf,)
        numbers = range(len(self._lives))
        self.priors = {f"sum {number}": 0.0 for number in numbers}
        self.priors |= {f"relative {number}": 0.5 / len(numbers) for number in numbers}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        counts = [count] + [count // 2] * (len(self._lives) - 1)
        for user in range(len(users)):
            events = users.history.of_user(user)
            strengths = events.items.weights_or_ones
            queries = [
                (strengths * decay)[-_CONTENT_EVENTS:] for decay in step_decays(events, self._lives)
            ]
            items = events.items.ids[-_CONTENT_EVENTS:]
            scores = self._neighbours.product(items, queries)
            candidates = scores.best(counts, excluded.ids_of(user), allowed)
            behind = partial(self._behind, items, queries[0])
            yield Proposal(candidates, partial(self._signals, scores), behind)

    def _behind(self, items: np.ndarray, query: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return strongest_links(positions, *self._neighbours.links(items, query))

    @staticmethod
    def _signals(scores: SparseScores, positions: np.ndarray) -> list[np.ndarray]:
        sums = scores.at(positions)
        return [*np.log1p(sums), *(sums / scores.highest)]


def all_sources(
    data: VersionData, counts: BlendCounts, earlier: Mapping[str, ServedComponent]
) -> dict[str, CandidateSource]:
    """Return by name all that apply to the job, the costliest first."""
    events = data.schema.events
    sources = {name: part.source for name, part in earlier.items() if part.source}
    if counts.content:
        sources[CONTENT] = SimilarContent(counts.content, events.is_ordered)
    fresh = FreshItems(data, counts) if events.has_clock else None
    if counts.values:
        pools = [PopularityOrder(counts.trend), *([fresh.newest] if fresh else ())]
        sources[TASTE] = TasteItems(data.schema, counts.values, pools)
    if events.is_ordered:
        sources[FOLLOWS] = FollowingItems(counts.links, counts.item_count)
    if segment_features(data.schema):
        sources[SEGMENT] = SegmentItems(data.schema, counts)
    if events.keeps_repeats:  # or else validation could not tell whether people come back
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
class UserCandidates:
    """The union of what the sources offer one user."""

    positions: np.ndarray
    """[candidates], rising."""
    signals: np.ndarray
    """float32 [candidates, S]: each source's in turn, and then the user's own."""
    proposals: Sequence[Proposal]


USER_SIGNALS = 3


def gather_candidates(
    sources: Mapping[str, CandidateSource],
    users: UserBatch,
    count: int,
    excluded: Bags,
    allowed: np.ndarray | None,
    added: Bags | None = None,
) -> Iterator[UserCandidates]:
    """With an `OWN` source, the others offer only what is new to the user, so both kinds abound.

    `added` has more candidates for each user.
    """
    not_new = excluded
    if OWN in sources:
        history = users.history.items
        both = [np.append(excluded.ids_of(n), history.ids_of(n)) for n in range(len(users))]
        not_new = Bags(np.concatenate(both), np.cumsum([0, *map(len, both)]))
    streams = [
        source.propose(users, count, excluded if name == OWN else not_new, allowed)
        for name, source in sources.items()
    ]
    for user, proposals in enumerate(zip(*streams, strict=True)):
        offers = [proposal.candidates for proposal in proposals]
        offered = np.sort(np.concatenate([*offers, added.ids_of(user)] if added else offers))
        positions = offered[np.diff(offered, prepend=-1) > 0]
        signals = signals_of(positions, proposals, users.history.of_user(user))
        yield UserCandidates(positions, signals, proposals)


def signals_of(positions: np.ndarray, proposals: Sequence[Proposal], events: Events) -> np.ndarray:
    """As `UserCandidates.signals`, for any positions."""
    rows = [row for proposal in proposals for row in proposal.signals(positions)]
    signals = np.empty((len(positions), len(rows) + USER_SIGNALS), np.float32)
    signals[:, :-USER_SIGNALS] = np.array(rows, np.float32).T
    signals[:, -USER_SIGNALS:] = _user_signals(events)
    return signals


def _user_signals(events: Events) -> tuple[float, float, float]:
    """A history's length, its share of repeats, and how long ago it ended.

    They say which source to trust.
    """
    items = events.items.ids
    repeats = len(items) - len(set(items.tolist()))
    idle = events.ages[-1] if len(items) and events.ages is not None else 0.0
    return np.log1p(len(items)), repeats / max(len(items), 1), np.log1p(idle / 3600)
