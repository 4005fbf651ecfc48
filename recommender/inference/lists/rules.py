"""Business rules. Each is a stage of one stream of items, of which a page is a slice.

    the model's order -> boost -> max_per and diversity -> explore -> pin -> offset and k

No stage depends on the requested page, so consecutive pages neither repeat nor skip items. Each
stage pulls only as many items as it needs. With a cursor, the stream continues as if it had already
produced the items of the earlier pages.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, islice
from typing import NamedTuple

import numpy as np

from embeddings.bags import Bags
from recommender.inference.lists.explore import Exploration
from recommender.inference.lists.ranked import Block, RankedItems
from recommender.models.protocols import FIRST_BLOCK

# All items past this rank share the next rank, so that a boost can reach any item and rarely needs
# another search.
COUNTED_RANKS = FIRST_BLOCK
DIVERSITY_CHOICES = 50
DIVERSITY_MEMORY = 20
_PLAIN_DEPTH = 1000  # past this depth, searches skip the items that `max_per` would drop
_LARGEST_BLOCK = 16_000

# Maps catalogue positions to vectors [positions, dim], whose inner products are at most 1.
ItemVectors = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Factors:
    """The product of the boosts that each item matches."""

    by_item: np.ndarray
    largest: float


@dataclass(frozen=True)
class Cap:
    """One entry of `max_per`."""

    groups: Bags
    """For each item, the keys of its values."""
    most: int


@dataclass(frozen=True)
class Rules:
    """A request's rules, resolved to the positions of one catalogue."""

    factors: Factors | None = None
    caps: Sequence[Cap] = ()
    diversity: float = 0.0
    pins: Mapping[int, int] = field(default_factory=dict)
    """Maps a place in the list, counted from 0, to the catalogue position that is pinned there."""
    exploration: Exploration | None = None
    shown: Sequence[int] = ()
    """The positions of the items on a cursor's earlier pages, or -1 if not in this catalogue."""


@dataclass(frozen=True)
class Page:
    """One page of a list. `positions` and `scores` are [items on the page]."""

    positions: np.ndarray
    scores: np.ndarray
    placed_by: Mapping[int, str] = field(default_factory=dict)
    """Maps a place on the page to the rule that filled it, where the model did not."""
    skipped: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The positions that `offset` skipped."""


class _Candidate(NamedTuple):
    """A candidate. Sorting these tuples gives the boosted order. Ties go to the larger factor."""

    boosted_rank: float
    negated_factor: float
    rank: int
    position: int
    score: float


class _Listed(NamedTuple):
    """An item that has been placed in the list."""

    position: int
    score: float
    rule: str | None = None


def page_of(
    first_block: Block, ranked: RankedItems, rules: Rules, offset: int, k: int, vectors: ItemVectors
) -> Page:
    positions, scores = first_block
    has_rules = rules.factors or rules.caps or rules.diversity or rules.pins or rules.exploration
    if not (has_rules or rules.shown) and (offset + k <= len(positions) or not ranked.left):
        page = slice(offset, offset + k)
        return Page(positions[page], scores[page], skipped=positions[:offset])

    def placed(position: int, rule: str) -> _Listed:
        """Return a rule's item with its score in the first block, or else that block's last."""
        (places,) = (positions == position).nonzero()
        return _Listed(position, float(scores[places[0] if len(places) else -1]), rule)

    shown, first_place = set(rules.shown) - {-1}, len(rules.shown)
    is_eligible = ranked.is_eligible(np.array(list(rules.pins.values()), np.int64)).tolist()
    pins = {
        place - first_place: placed(position, "pin")
        for place, position in compress(rules.pins.items(), is_eligible)
        if place >= first_place and position not in shown
    }
    quota = _Quota(rules.caps, shown | {each.position for each in pins.values()})
    chooser = _Chooser(
        _boosted(ranked, first_block, rules.factors, quota), quota, rules.diversity, vectors
    )
    for position in filter(shown.__contains__, rules.shown[-DIVERSITY_MEMORY:]):
        chooser.note_listed(position)
    chosen: Iterator[_Listed] = iter(chooser.choose, None)
    if rules.exploration:
        boosts = rules.factors.by_item if rules.factors else None
        explored = filter(
            quota.admits, rules.exploration.items(ranked.excluded, ranked.allowed, boosts)
        )
        unpinned = first_place - len(shown.intersection(rules.pins.values()))
        chosen = _with_explored(
            chosen,
            (placed(each, "explore") for each in explored),
            islice(rules.exploration.places(), unpinned, None),
            quota,
        )
    items = list(islice(_with_pins(chosen, pins, chooser.note_listed), offset + k))
    skipped, items = items[:offset], items[offset:]
    return Page(
        np.array([each.position for each in items], np.int64),
        np.array([each.score for each in items]),
        {place: each.rule for place, each in enumerate(items) if each.rule},
        np.array([each.position for each in skipped], np.int64),
    )


def _with_explored(
    chosen: Iterator[_Listed], explored: Iterator[_Listed], places: Iterator[bool], quota: "_Quota"
) -> Iterator[_Listed]:
    for explores in places:
        item = next(explored, None) if explores else None
        if item:
            quota.count(item.position)
        item = item or next(chosen, None)
        if item is None:
            return
        yield item


def _with_pins(
    chosen: Iterator[_Listed], pins: Mapping[int, _Listed], note_listed: Callable[[int], None]
) -> Iterator[_Listed]:
    for place in count():
        item = pins.get(place) or next(chosen, None)
        if item is None:
            yield from (pins[later] for later in sorted(pins) if later > place)
            return
        note_listed(item.position)
        yield item


class _Quota:
    """Enforces `max_per` by counting listed items per value. Pinned and shown items count first."""

    def __init__(self, caps: Sequence[Cap], placed: set[int]) -> None:
        self._caps = caps
        self._listed: set[int] = set()
        self._counts: list[Counter[int]] = [Counter() for _ in caps]
        self._full: list[set[int]] = [set() for _ in caps]
        for position in placed:
            self.count(position)

    def count(self, position: int) -> None:
        self._listed.add(position)
        for cap, counts, full in zip(self._caps, self._counts, self._full, strict=True):
            for key in cap.groups.ids_of(position).tolist():
                counts[key] += 1
                if counts[key] >= cap.most:
                    full.add(key)

    def admits(self, position: int) -> bool:
        for cap, full in zip(self._caps, self._full, strict=True):
            if full and not full.isdisjoint(cap.groups.ids_of(position).tolist()):
                return False
        return position not in self._listed

    def admitted(self, ranked: RankedItems) -> np.ndarray:
        """Return the sorted positions of the unread items that `max_per` still admits."""
        is_left = ranked.remaining()
        for cap, full in zip(self._caps, self._full, strict=True):
            if full:
                # Keys are hashes, whose range is too wide for the lookup table that NumPy tries
                # first.
                is_full = np.isin(cap.groups.ids, list(full), kind="sort")
                is_left[cap.groups.owners_of(np.flatnonzero(is_full))] = False
        return np.flatnonzero(is_left)


def _boosted(
    ranked: RankedItems,
    first_block: Block,
    factors: Factors | None,
    quota: _Quota,
) -> Iterator[_Candidate]:
    """Yield the candidates in ascending order of rank / boost factor.

    This is the threshold algorithm: an item is yielded once no unread item can come before it.
    Items that `quota` has stopped admitting may be left out.
    """

    def candidates(block: Block) -> list[tuple]:
        """Return `_Candidate` fields as plain tuples, which are faster. Most are never yielded."""
        positions, scores = block
        ranks = np.arange(ranked.taken - len(positions), ranked.taken) + 1
        lifts = factors.by_item[positions] if factors else np.ones(len(positions))
        columns = (np.minimum(ranks, COUNTED_RANKS + 1) / lifts, -lifts, ranks, positions, scores)
        return list(zip(*(each.tolist() for each in columns), strict=True))

    largest_factor = factors.largest if factors else 1.0
    block_size = COUNTED_RANKS
    waiting = sorted(candidates(first_block), reverse=True)
    while ranked.left:
        next_rank = min(ranked.taken, COUNTED_RANKS) + 1
        threshold = (next_rank / largest_factor, -largest_factor, ranked.taken + 1)
        while waiting and waiting[-1][:3] < threshold:
            yield _Candidate(*waiting.pop())

        if ranked.taken < COUNTED_RANKS:  # the first block was short
            block = ranked.next_block(COUNTED_RANKS - ranked.taken)
        elif factors is None and ranked.taken < _PLAIN_DEPTH:
            block = ranked.next_block(_PLAIN_DEPTH - ranked.taken)
        else:
            among = quota.admitted(ranked)
            if not len(among):
                break
            if factors is None:
                block = ranked.block_among(among, min(ranked.taken, _LARGEST_BLOCK))
            else:
                lifts = factors.by_item[among]
                largest_left = float(lifts.max())
                if largest_left < largest_factor:  # a tighter bound may release more waiting items
                    largest_factor = largest_left
                    continue
                block = ranked.block_among(among[_is_most_lifted(lifts, block_size)], block_size)
                block_size = min(2 * block_size, _LARGEST_BLOCK)
        waiting = sorted([*waiting, *candidates(block)], reverse=True)
    yield from map(_Candidate._make, reversed(waiting))


def _is_most_lifted(factors: np.ndarray, most: int) -> np.ndarray:
    """Return a mask of the items with the largest factors.

    Past `COUNTED_RANKS` only the factor decides the order, so these items are searched first. The
    mask marks either fewer than `most` items, or items that all have the same factor.
    """
    most = min(most, len(factors))
    is_largest = factors == factors.max()
    if np.count_nonzero(is_largest) >= most:
        return np.asarray(is_largest)
    least = np.sort(factors)[-most]  # with so many equal values, quicker than a partition
    return np.asarray(factors > least)


class _Chooser:
    """Takes the next candidate that the quota admits, or with `diversity` one of the next 50.

    That choice is by maximal marginal relevance (Carbonell and Goldstein). It maximises (1 -
    diversity) * relevance - diversity * similarity. Relevance is 1 - place / 50, so the scale of
    the scores does not matter. Similarity is the largest cosine with the last 20 listed items.
    """

    def __init__(
        self, stream: Iterator[_Candidate], quota: _Quota, diversity: float, vectors: ItemVectors
    ) -> None:
        self._stream = (each for each in stream if quota.admits(each.position))
        self._quota = quota
        self._diversity = diversity
        self._vectors_of = vectors
        self._choices: list[_Candidate] = []
        self._listed: deque[int] = deque(maxlen=DIVERSITY_MEMORY)
        self._vectors: dict[int, np.ndarray] = {}

    def note_listed(self, position: int) -> None:
        self._listed.append(position)

    def choose(self) -> _Listed | None:
        chosen = self._most_marginal() if self._diversity else next(self._stream, None)
        if chosen is None:
            return None
        self._quota.count(chosen.position)
        return _Listed(chosen.position, chosen.score)

    def _most_marginal(self) -> _Candidate | None:
        choices = [each for each in self._choices if self._quota.admits(each.position)]
        choices += islice(self._stream, DIVERSITY_CHOICES - len(choices))
        self._choices = choices
        if not choices:
            return None
        if not self._listed:
            return choices.pop(0)
        vectors = self._stacked([each.position for each in choices] + list(self._listed))
        cosines = vectors[: len(choices)] @ vectors[len(choices) :].T
        likeness = cosines.max(axis=1).clip(0)
        relevance = 1 - np.arange(len(choices)) / DIVERSITY_CHOICES
        gains = (1 - self._diversity) * relevance - self._diversity * likeness
        return choices.pop(int(gains.argmax()))

    def _stacked(self, positions: list[int]) -> np.ndarray:
        known = self._vectors
        new = [position for position in positions if position not in known]
        if new:
            known.update(zip(new, self._vectors_of(np.array(new)), strict=True))
        self._vectors = {position: known[position] for position in positions}
        return np.array([known[position] for position in positions])
