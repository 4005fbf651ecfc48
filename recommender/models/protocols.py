"""All that serving and evaluation know of a model: it scores rows, or retrieves items, or both."""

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
# One query's `Retriever.retrieve`: from k, a bag of excluded positions and the allowed ones.
Search = Callable[[int, Bags, np.ndarray | None], TopItems]
FIRST_BLOCK = 100  # items that every list asks for, so they should cost little more than ten
POPULAR = "popular"
_USERS_A_BLOCK = 128  # their scores and signals then stay in the processor's cache
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class GivenVector:
    """A vector that a request gives in place of a feature's lookup, for some of its rows."""

    feature: str
    rows: list[int]
    vector: np.ndarray


@dataclass(frozen=True, slots=True)
class RowScores:
    """What a scorer makes of some rows."""

    scores: np.ndarray
    """float64 [rows], in the task's units."""
    unknown: dict[str, np.ndarray]
    """By feature, bool [rows]: whether its value was missing, or new to the model."""
    pruned: dict[str, np.ndarray] = field(default_factory=dict)
    """Likewise: whether it has an id that was trained on, and lost its row to compression."""
    by_target: np.ndarray | None = None
    """[rows, targets], for a model with labels. `scores` is its first column."""


class Scorer(Protocol):
    """Answers `predict`, and is evaluated on labelled rows.

    It works in two steps, so that export can encode the validation rows once and then score them
    with many compressions of one model.
    """

    def encode(self, frame: Frame, given: Sequence[GivenVector] = ()) -> EncodedRows:
        """Values that cannot be read are left in the frame's `problems`."""

    def score(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> RowScores:
        """`rows` come from `encode`."""


@dataclass(frozen=True)
class UserBatch:
    """The users that a retriever is asked about."""

    context: EncodedRows
    """The features that describe the user or the occasion, a row for each user."""
    history: Events
    given: Sequence[GivenVector] = ()
    validation_keys: np.ndarray | None = None
    """The users' keys, when they are asked about their validation items.

    A model that was fitted to those items must answer each user without what it learnt from them.
    """
    objective: np.ndarray | None = None
    """[targets]: what each one's score counts for. Without it, items go by the main one."""

    ignored: Events | None = None
    """The impressions that each user has had of an item since they last chose it."""
    time: float = np.nan
    """Up to when a ranking model's counts go, if the request says so."""
    memo: dict[object, Any] | None = None
    """Set for a request's one user, who may be searched for several times, as on a page."""

    def __len__(self) -> int:
        return len(self.history.items)

    def once(self, source: object, compute: Callable[[], Result]) -> Result:
        """Return what a source works out from this user alone, whatever items may be listed."""
        if self.memo is None:
            return compute()
        if source not in self.memo:
            self.memo[source] = compute()
        return cast(Result, self.memo[source])

    def take(self, users: np.ndarray) -> "UserBatch":
        """These users, who must be rising."""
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
        """Yield the users in batches for `CandidateSource`, each after its users' numbers."""
        for start in range(0, len(self), _USERS_A_BLOCK):
            block = np.arange(start, min(start + _USERS_A_BLOCK, len(self)))
            yield block, self.take(block)


class Retriever(Protocol):
    """Answers `recommend` and `similar`, and is evaluated on held-out interactions.

    Items are catalogue positions. `excluded` has a bag of them for each query, and `allowed` lists
    those that may be returned, rising, or is None for all.
    """

    uses_history: bool
    """Whether a history alone, with no known user, is enough to retrieve by."""

    def knows(self, users: UserBatch) -> np.ndarray:
        """bool [users]: whether it has anything to go on. The others get popular items."""

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        """Each user's k best items. One who is known only from a side table has no history.

        Past k = 40 it may give fewer than there are, and is then asked again for the rest.
        """

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """The k items most like one. None if the model cannot tell that item from others."""


@dataclass(frozen=True, slots=True)
class Reason:
    """Why an item is listed."""

    source: str
    item: int = -1
    """The position of the user's item that led to it, or -1."""

    @staticmethod
    def of_links(source: str, items: np.ndarray) -> list["Reason"]:
        """For a source that fills its lists with popular items, to which no item leads."""
        return [Reason(source if item >= 0 else POPULAR, item) for item in items.tolist()]


@runtime_checkable
class GivesReasons(Protocol):
    """A `Retriever` that is made of several sources, and can tell which put an item forward."""

    def reasons(self, user: UserBatch, positions: np.ndarray) -> list[Reason]: ...


@runtime_checkable
class SearchesAgain(Protocol):
    """A `Retriever` that saves work when one request searches more than once, as rules may."""

    def search_for(self, user: UserBatch) -> Search: ...


@runtime_checkable
class GivesLogits(Protocol):
    """A `Retriever` whose scores may be logits. Any other's are in proportion to chances."""

    def gives_logits(self, user: UserBatch) -> bool: ...


@runtime_checkable
class PlacesItems(Protocol):
    """A `Retriever` that can tell how alike two items are. `diversity` needs one."""

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """[positions, dim], of unit length."""


@runtime_checkable
class GivesVectors(Protocol):
    """A `Retriever` whose vectors can be written out, for another system to use."""

    def raw_item_vectors(self, positions: np.ndarray) -> np.ndarray: ...

    def user_vectors(self, users: UserBatch) -> np.ndarray: ...


@dataclass(frozen=True, slots=True)
class Proposal:
    """What a `CandidateSource` makes of a batch of users."""

    candidates: np.ndarray
    """[users, n]: catalogue positions in no order, with -1 for none. One may be named twice."""
    signals: Callable[[Bags], Sequence[np.ndarray]]
    """Given a bag of any positions for each user, an array [positions.ids] for each signal.

    The first is the source's own score.
    """
    behind: Callable[[np.ndarray], np.ndarray] | None = None
    """In a batch of one: for any positions, the user's item that speaks most for each, or -1."""


class CandidateSource(Protocol):
    """Offers items to a blend, and its evidence on the items that other sources offer."""

    priors: dict[str, float]
    """By signal, in order: its weight in a blend that has had no validation rows to learn from."""

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        """Offer each user at least their best `count` items, if there are so many.

        The arguments are as for a `Retriever`. No signal may depend on the last three, or on the
        other users of the batch.
        """


@dataclass(frozen=True)
class ServingWork:
    """The sizes from which the server estimates what a request will cost."""

    network_weights: int = 0
    """Multiplications for each row that is scored."""
    widest_table: int = 0
    longest_pooled_history: int = 0
    multiplications_a_user: int = 0
    """Beside those, to read one history."""
    scores_every_item: bool = False
    """Whether retrieval runs the network once for each candidate."""


@dataclass(frozen=True)
class ServedComponent:
    """A component in memory. A route whose protocol no component has is refused."""

    scorer: Scorer | None = None
    retriever: Retriever | None = None
    work: ServingWork = field(default_factory=ServingWork)
    source: CandidateSource | None = None
    popularity: ItemArray | None = None
    """[items], where it knows better than the catalogue what is popular now."""
    parts: Mapping[str, Retriever] = field(default_factory=dict)
    """By name, what it is made of. The report shows how each does alone."""
    half_lives: HalfLives | None = None
    """Those under which it wants the live events counted."""
    exposure: Exposure | None = None
    """That of the stored events if it has counted it, which spares a request a pass."""
    history_length: int = 0
    """If above 0, its scorer and its retriever must be given `HistoryRows` of this length."""


@dataclass(frozen=True)
class LiveUpdate:
    """The live log as it stands now, for a component to catch up with."""

    data: VersionData
    """Its catalogue may have grown since the last update."""
    described: np.ndarray
    """The rising positions of the items that are new since then, or whose features differ."""
    forgotten: np.ndarray
    """The rising keys of all users whose rows must not be read."""
    touched: np.ndarray
    """The sorted positions of the items that have had events or writes since the last update."""
    counts: RunningCounts
    links: Links
    exposure: Exposure
    """These three are what the live events add."""
    elapsed: float
    """The seconds by which the version's own events have aged."""

    def counts_now(self, stored: DecayedCounts) -> DecayedCounts:
        """A live vote withdraws the same user's stored one, which a test row may not have cast."""
        counts = stored.aged(self.elapsed) + self.counts.whole
        return replace(counts, rows=counts.rows.clip(0).astype(np.float32))

    def links_now(self, stored: Links) -> Links:
        return stored.aged(self.elapsed) + self.links


def top_items(positions: np.ndarray, scores: np.ndarray, k: int) -> TopItems:
    """The best k of one query's candidates, as [1, k]. Among equals the earlier one wins."""
    best = np.argsort(-scores, kind="stable")[:k]
    top_positions = np.full((1, k), -1)
    top_scores = np.full((1, k), -np.inf)
    top_positions[0, : len(best)] = positions[best]
    top_scores[0, : len(best)] = scores[best]
    return top_positions, top_scores
