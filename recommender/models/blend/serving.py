"""Serves a blend: gathers candidates, ranks them, and falls back for cold-start users."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from embeddings.bags import Bags
from embeddings.serve.selection import stacked
from recommender.models.blend.candidates import (
    CANDIDATES,
    CONTENT,
    DUE,
    FOLLOWS,
    IMPRESSIONS,
    OWN,
    SEGMENT,
    gather_candidates,
    signals_of,
)
from recommender.models.blend.counts import BlendCounts
from recommender.models.blend.ranker import Ranker, folds_of
from recommender.models.blend.segments import SegmentItems
from recommender.models.protocols import (
    FIRST_BLOCK,
    CandidateSource,
    PlacesItems,
    Proposal,
    Reason,
    Retriever,
    Search,
    TopItems,
    UserBatch,
    top_items,
)
from recommender.models.sources import SourceRetriever, source_reasons
from recommender.models.sparse_scores import SparseScores, top_of_each

_ONE_USERS_VOTE = 1.0
_LINKED_VOTES = 5.0  # above this, a new item's links are more informative than its content
_FUSED = 100  # items that `similar` takes from each list
_FUSION_OFFSET = 10
_CONTENT_WEIGHT = 0.3
_UNTRUSTED_WEIGHT = 0.2  # an untrusted network's top item then ties with rank 41 of another list
_NEW_ITEM_VOTE = 1.2  # about the vote of an item that two models each rank seventh


class BlendRetriever:
    """The `Retriever` of a blend.

    The ranker was trained only on users who share items with other users. So a history of items
    that nobody else has interacted with gets items with similar content. A user with no history
    gets the popular items of their segments or, failing that, the network's list.
    """

    uses_history = True

    def __init__(
        self,
        sources: Mapping[str, CandidateSource],
        used: list[str],
        ranker: Ranker,
        counts: BlendCounts,
        models: list[Retriever],
        is_trained: np.ndarray,
        trusts_network: bool,
    ) -> None:
        """Take the earlier components as `models`, network first. `is_trained` is bool [items].

        `trusts_network` is false if the blend has dropped the network, which may then have had only
        a short trial of training.
        """
        self._all_sources = sources
        self._sources = {name: sources[name] for name in used}
        self._ranker = ranker
        self._content = counts.content
        self._models = models
        self._trusts_network = trusts_network
        segments = sources.get(SEGMENT)
        self._segments = segments if isinstance(segments, SegmentItems) else None
        self._is_trained = is_trained
        self._votes = counts.decayed_counts[0]
        self._linked_votes = np.inf
        if FOLLOWS in used:
            self._linked_votes = _LINKED_VOTES if counts.content else _ONE_USERS_VOTE
        self._together = counts.links.together
        self._popular = counts.trend
        self.by_content: SourceRetriever | None = None
        if CONTENT in sources:
            self.by_content = SourceRetriever(sources[CONTENT], self._popular)

    def knows(self, users: UserBatch) -> np.ndarray:
        has_linked_item = self._has_linked_item(users)
        if has_linked_item.all():
            return has_linked_item
        in_segment = self._segments.knows(users) if self._segments else False
        return np.asarray(has_linked_item | in_segment | self._models[0].knows(users))

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        is_blended = self._has_linked_item(users)
        if is_blended.all():
            return self._blended(users, k, excluded, allowed)
        ways = [(self._blended, is_blended)]
        ways += [(retriever.retrieve, applies) for _, retriever, applies in self._other_ways(users)]

        positions = np.empty((len(users), k), np.int64)
        scores = np.empty((len(users), k))
        is_waiting = np.ones(len(users), bool)
        for retrieve, applies in ways:
            chosen = np.flatnonzero(applies & is_waiting)
            if len(chosen):
                top = retrieve(users.take(chosen), k, excluded.take(chosen), allowed)
                positions[chosen], scores[chosen] = top
                is_waiting[chosen] = False
        return positions, scores

    def search_for(self, user: UserBatch) -> Search:
        """Return a search function that reuses its proposals across calls.

        A later search with at most k allowed items and no exclusions only scores those items.
        """
        if not self._has_linked_item(user)[0]:
            return partial(self.retrieve, user)
        proposals: list[Proposal] = []

        def search(k: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
            if proposals and allowed is not None and len(allowed) <= k and not len(excluded.ids):
                positions = Bags.one(allowed)
                signals = signals_of(positions, proposals, user.history)
            else:
                found = gather_candidates(self._sources, user, _offers(k), excluded, allowed)
                positions = found.positions
                signals = found.signals
                proposals[:] = found.proposals
            return top_of_each(len(self._is_trained), positions, self._ranker.scores(signals), k)

        return search

    def gives_logits(self, user: UserBatch) -> bool:
        """Return True if the ranker or the network serves the user, not content or segments."""
        if self._has_linked_item(user)[0]:
            return True
        return not any(applies[0] for _, _, applies in self._other_ways(user)[:-1])

    def reasons(self, user: UserBatch, positions: np.ndarray) -> list[Reason]:
        if self._has_linked_item(user)[0]:
            return blend_reasons(self._sources, self._ranker, user, positions)
        name = next(name for name, _, applies in self._other_ways(user) if applies[0])
        return source_reasons(name, self._all_sources.get(name), user, positions)

    def _other_ways(self, users: UserBatch) -> list[tuple[str, Retriever, np.ndarray]]:
        """Return the fallbacks as (name, retriever, bool [users]: whom it applies to).

        A user gets the first one that applies.
        """
        items = users.history.items
        ways: list[tuple[str, Retriever, np.ndarray]] = []
        if self._content and self.by_content:
            ways.append((CONTENT, self.by_content, items.any(self._content.has_row(items.ids))))
        if self._segments and not users.given:
            by_segment = SourceRetriever(self._segments, self._popular)
            ways.append((SEGMENT, by_segment, self._segments.knows(users)))
        network = next(iter(self._all_sources))
        return [*ways, (network, self._models[0], np.ones(len(users), bool))]

    def _has_linked_item(self, users: UserBatch) -> np.ndarray:
        items = users.history.items
        return items.any(
            self._is_trained[items.ids] | (self._votes[items.ids] > self._linked_votes)
        )

    def _blended(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        tops = []
        for block, some in users.in_blocks():
            found = gather_candidates(
                self._sources, some, _offers(k), excluded.take(block), allowed
            )
            keys = some.validation_keys
            folds = None if keys is None else folds_of(keys).repeat(found.positions.lengths)
            scores = self._ranker.scores(found.signals, folds)
            tops.append(top_of_each(len(self._is_trained), found.positions, scores, k))
        return stacked(tops)

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """Merge each model's nearest items and the nearest by content, by reciprocal rank fusion.

        An item that is first in every list scores 1.
        """
        depth = max(k, _FUSED)
        lists = []
        for number, model in enumerate(self._models):
            top = model.similar(item, depth, excluded, allowed)
            if top is not None:
                (positions,), (scores,) = top
                weight = 1.0 if number or self._trusts_network else _UNTRUSTED_WEIGHT
                lists.append((positions[(positions >= 0) & (scores > 0)], weight))
        if not self._is_trained[item]:  # only live events can have linked it to other items
            links = self._together.rows(np.array([item]))
            linked = SparseScores.of_terms(len(self._is_trained), links, [links.weights_or_ones])
            (positions,), _ = linked.top(depth, excluded, allowed, _ONE_USERS_VOTE)
            if positions[0] >= 0:
                lists.append((positions[positions >= 0], 1.0))
        if not lists:
            return None
        votes = [weight * _rank_votes(len(top)) for top, weight in lists]
        if self._content:
            by_content, _ = self._content.neighbours(item, depth, excluded, allowed)
            # Content weighs more for an untrained item, because little else is known of it.
            weight = _CONTENT_WEIGHT if self._is_trained[item] else 3.0
            lists.append((by_content, weight))
            votes.append(self._content_votes(by_content, weight))

        positions, inverse = np.unique(
            np.concatenate([top for top, _ in lists]), return_inverse=True
        )
        scores = np.bincount(inverse, np.concatenate(votes)) / sum(weight for _, weight in lists)
        return self._popular.padded(top_items(positions, scores, k), excluded, allowed)

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        models = self._models if self._trusts_network else self._models[1:]
        placer = next(model for model in models if isinstance(model, PlacesItems))
        return placer.item_vectors(positions)

    def _content_votes(self, nearest: np.ndarray, weight: float) -> np.ndarray:
        """Return the fusion votes of the nearest items by content.

        The first few untrained items get larger votes, because no model votes for them.
        """
        votes = np.full(len(nearest), weight)
        new = np.flatnonzero(~self._is_trained[nearest])
        votes[new] = np.maximum(weight, _NEW_ITEM_VOTE / np.arange(1, len(new) + 1))
        return votes * _rank_votes(len(nearest))


def _offers(k: int) -> int:
    """Return how many candidates each source proposes for a list of k items.

    Up to k = `FIRST_BLOCK`, it is the number that the ranker was trained with. With more, items
    unlike any it has seen could reach the top.
    """
    return max(CANDIDATES, k * CANDIDATES // FIRST_BLOCK)


def _rank_votes(count: int) -> np.ndarray:
    return 1 / (1 + np.arange(count) / _FUSION_OFFSET)


def blend_reasons(
    sources: Mapping[str, CandidateSource], ranker: Ranker, user: UserBatch, positions: np.ndarray
) -> list[Reason]:
    """Return the source that best explains each position, found by occlusion.

    Each source's signals are replaced in turn by their medians over the user's candidates, and the
    source whose replacement lowers the score most is chosen. A history-based source qualifies only
    if one of the user's items leads to the position. An item that the user has interacted with is
    always attributed to the `OWN` source, if the blend uses it.
    """
    usual = gather_candidates(sources, user, CANDIDATES, Bags.empty(1), None)
    median = np.median(usual.signals, axis=0)
    signals = signals_of(Bags.one(positions), usual.proposals, user.history)

    scores = np.empty((len(sources), len(positions)))
    behind = np.full(scores.shape, -1)
    start = 0
    for row, (name, proposal) in enumerate(zip(sources, usual.proposals, strict=True)):
        columns = slice(start, start + len(sources[name].priors))
        start = columns.stop
        occluded = signals.copy()
        occluded[:, columns] = median[columns]
        scores[row] = -np.inf if name == OWN else ranker.scores(occluded)
        if name in (DUE, IMPRESSIONS):  # they offer no item
            scores[row] = np.inf
        elif proposal.behind:
            behind[row] = proposal.behind(positions)
            scores[row, behind[row] < 0] = np.inf
    names = list(sources)
    rows = scores.argmin(axis=0).tolist()
    return [Reason(names[row], int(behind[row, place])) for place, row in enumerate(rows)]
