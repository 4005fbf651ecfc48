"""The interfaces through which serving and evaluation use a model.

A model scores rows (`Scorer`), retrieves items (`Retriever`), or does both.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

import numpy as np

from embeddings.bags import Bags
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.log.counts import DecayedCounts, RunningCounts
from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.histories import Events
from recommender.log.item_array import ItemArray
from recommender.log.links import Links
from recommender.store.version_data import VersionData

# Catalogue positions and their scores, each [queries, k], best first. -1 pads the positions.
TopItems = tuple[np.ndarray, np.ndarray]
# `Retriever.retrieve` for one query. It takes k, the excluded positions and the allowed ones.
Search = Callable[[int, Bags, np.ndarray | None], TopItems]
# Every list retrieves this many items first, so retrieving them should cost little more than
# retrieving ten.
FIRST_BLOCK = 100
POPULAR = "popular"
_USERS_A_BLOCK = 128  # so that a block's scores and signals stay in the CPU cache
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class GivenVector:
    """A vector that a request gives in place of a feature's lookup, for some of its rows."""

    feature: str
    rows: list[int]
    vector: np.ndarray


@dataclass(frozen=True, slots=True)
class RowScores:
    """A scorer's output for a batch of rows."""

    scores: np.ndarray
    """float64 [rows], in the task's units."""
    unknown: dict[str, np.ndarray]
    """For each feature, bool [rows]: whether its value was missing or unknown to the model."""
    pruned: dict[str, np.ndarray] = field(default_factory=dict)
    """For each feature, bool [rows]: whether it has a trained id whose table row was pruned."""
    by_target: np.ndarray | None = None
    """[rows, targets], for a model with labels. `scores` is its first column."""


class Scorer(Protocol):
    """Answers `predict`, and is evaluated on labelled rows.

    It works in two steps, so that export can encode the validation rows once and then score them
    with many compressions of one model.
    """

    def encode(self, frame: Frame, given: Sequence[GivenVector] = ()) -> EncodedRows:
        """Encode the rows. Values that cannot be parsed are recorded in the frame's `problems`."""

    def score(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> RowScores:
        """Score rows that `encode` has returned."""


@dataclass(frozen=True)
class UserBatch:
    """The users that a retriever is asked about."""

    context: EncodedRows
    """The user and context features, one row per user."""
    history: Events
    given: Sequence[GivenVector] = ()
    validation_keys: np.ndarray | None = None
    """The users' keys, set only when they are evaluated on their validation items.

    A model fitted to those items must score each user without what it learnt from that user.
    """
    objective: np.ndarray | None = None
    """[targets]: the weight of each target's score. If None, the main target ranks the items."""

    ignored: Events | None = None
    """Each user's impressions of items since they last interacted with those items."""
    time: float = np.nan
    """The time at which a ranking model's window counts end, or NaN if the request gives none."""
    memo: dict[object, Any] | None = None
    """The cache of `once`. Set for a request's single user, as a page may run several searches."""

    def __len__(self) -> int:
        return len(self.history.items)

    def once(self, source: object, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, cached under the key `source` if the batch has a `memo`.

        The result must depend only on the user, and not on which items are excluded or allowed.
        """
        if self.memo is None:
            return compute()
        if source not in self.memo:
            self.memo[source] = compute()
        return cast(Result, self.memo[source])

    def take(self, users: np.ndarray) -> "UserBatch":
        """Return the batch restricted to `users`, which are ascending indexes."""
        if len(users) == len(self):
            return self
        assert not self.given, "only a request gives vectors, and it is about one user"
        keys = None if self.validation_keys is None else self.validation_keys[users]
        context = self.context.filled_out().take(users)
        ignored = self.ignored and self.ignored.take(users)
        return UserBatch(
            context, self.history.take(users), (), keys, self.objective, ignored, self.time
        )

    def one(self, user: int) -> "UserBatch":
        return self.take(np.array([user]))

    def in_blocks(self) -> Iterator[tuple[np.ndarray, "UserBatch"]]:
        """Yield (indexes, batch) for blocks of users of the size that suits a `CandidateSource`."""
        for start in range(0, len(self), _USERS_A_BLOCK):
            block = np.arange(start, min(start + _USERS_A_BLOCK, len(self)))
            yield block, self.take(block)


class Retriever(Protocol):
    """Answers `recommend` and `similar`, and is evaluated on held-out interactions.

    Items are catalogue positions. `excluded` has a bag of positions for each query. `allowed` has
    the sorted positions that may be returned, or is None to allow all.
    """

    uses_history: bool
    """Whether it can retrieve from a history alone, without a known user id."""

    def knows(self, users: UserBatch) -> np.ndarray:
        """Return bool [users]: whether it can personalise for each. Others get popular items."""

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        """Return each user's top k items. A user known only from a side table has no history.

        For k above 40 it may return fewer items than exist. The caller then asks again for the
        rest.
        """

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """Return the k items most similar to `item`, or None if the model knows nothing of it."""


@dataclass(frozen=True, slots=True)
class Reason:
    """The reason why an item was recommended."""

    source: str
    item: int = -1
    """The position of the item in the user's history that led to it, or -1."""

    @staticmethod
    def of_links(source: str, items: np.ndarray) -> list["Reason"]:
        """Return a reason for each of `items`, the history items that led to the listed ones.

        -1 means that the source padded its list with a popular item, so the reason is `POPULAR`.
        """
        return [Reason(source if item >= 0 else POPULAR, item) for item in items.tolist()]


@runtime_checkable
class GivesReasons(Protocol):
    """A `Retriever` that combines several sources, and can tell which one proposed an item."""

    def reasons(self, user: UserBatch, positions: np.ndarray) -> list[Reason]: ...


@runtime_checkable
class SearchesAgain(Protocol):
    """A `Retriever` that reuses work when one request searches repeatedly, as list rules may."""

    def search_for(self, user: UserBatch) -> Search: ...


@runtime_checkable
class GivesLogits(Protocol):
    """A `Retriever` whose scores may be logits. Other scores are proportional to probabilities."""

    def gives_logits(self, user: UserBatch) -> bool: ...


@runtime_checkable
class PlacesItems(Protocol):
    """A `Retriever` with item vectors that measure similarity. `diversity` needs one."""

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return unit-length item vectors, [positions, dim]."""


@runtime_checkable
class GivesVectors(Protocol):
    """A `Retriever` whose vectors can be written out, for another system to use."""

    def raw_item_vectors(self, positions: np.ndarray) -> np.ndarray: ...

    def user_vectors(self, users: UserBatch) -> np.ndarray: ...


@dataclass(frozen=True, slots=True)
class Proposal:
    """A `CandidateSource`'s candidates for a batch of users, and functions that score any item."""

    candidates: np.ndarray
    """[users, n]: unordered catalogue positions, padded with -1. A row may have duplicates."""
    signals: Callable[[Bags], Sequence[np.ndarray]]
    """Maps a bag of positions per user to one array [positions.ids] per signal.

    A signal is an input feature of the blend's ranker. The first is the source's own score.
    """
    behind: Callable[[np.ndarray], np.ndarray] | None = None
    """Maps positions to the history item that contributes most to each, or -1.

    It is valid only for a batch of one user.
    """


class CandidateSource(Protocol):
    """Proposes candidates to a blend, and computes signals for the candidates of all sources."""

    priors: dict[str, float]
    """Each signal's prior weight, in order. A blend without validation rows uses these as is."""

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        """Propose at least each user's best `count` items, if that many exist.

        The arguments are as for a `Retriever`. No signal may depend on `count`, `excluded`,
        `allowed` or the other users of the batch.
        """


@dataclass(frozen=True)
class ServingWork:
    """The sizes from which the server estimates what a request will cost."""

    network_weights: int = 0
    """Multiplications for each row that is scored."""
    widest_table: int = 0
    longest_pooled_history: int = 0
    multiplications_a_user: int = 0
    """Additional multiplications per user, to encode the history."""
    scores_every_item: bool = False
    """Whether retrieval runs the network once for each candidate."""


@dataclass(frozen=True)
class ServedComponent:
    """A loaded component. A route is refused if no component has the protocol that it needs."""

    scorer: Scorer | None = None
    retriever: Retriever | None = None
    work: ServingWork = field(default_factory=ServingWork)
    source: CandidateSource | None = None
    popularity: ItemArray | None = None
    """[items]: current popularity, if the component estimates it better than the catalogue."""
    parts: Mapping[str, Retriever] = field(default_factory=dict)
    """The retrievers that it combines, by name. The report evaluates each one alone."""
    half_lives: HalfLives | None = None
    """The half-lives with which live events must be counted for this component."""
    exposure: Exposure | None = None
    """The stored events' exposure, if precomputed. It saves a request a pass over the log."""
    history_length: int = 0
    """If above 0, its scorer and its retriever must be given `HistoryRows` of this length."""


@dataclass(frozen=True)
class LiveUpdate:
    """The current state of the live log, from which a component updates itself."""

    data: VersionData
    """Its catalogue may have grown since the last update."""
    described: np.ndarray
    """The sorted positions of the items added, or whose features changed, since the last update."""
    forgotten: np.ndarray
    """The sorted keys of all forgotten users, whose embedding rows must not be read."""
    touched: np.ndarray
    """The sorted positions of the items that have had events or writes since the last update."""
    counts: RunningCounts
    links: Links
    exposure: Exposure
    """`counts`, `links` and `exposure` hold only what the live events add to the stored ones."""
    elapsed: float
    """The seconds by which the version's own events have aged."""

    def counts_now(self, stored: DecayedCounts) -> DecayedCounts:
        """Return the decayed stored counts plus the live ones, clipped at 0.

        A live vote subtracts the same user's stored vote. If that was a test row, it was never
        counted, so the sum can be negative.
        """
        counts = stored.aged(self.elapsed) + self.counts.whole
        return replace(counts, rows=counts.rows.clip(0).astype(np.float32))

    def links_now(self, stored: Links) -> Links:
        return stored.aged(self.elapsed) + self.links


def top_items(positions: np.ndarray, scores: np.ndarray, k: int) -> TopItems:
    """Return one query's top k candidates as [1, k] arrays. The earlier candidate wins a tie."""
    best = np.argsort(-scores, kind="stable")[:k]
    top_positions = np.full((1, k), -1)
    top_scores = np.full((1, k), -np.inf)
    top_positions[0, : len(best)] = positions[best]
    top_scores[0, : len(best)] = scores[best]
    return top_positions, top_scores
