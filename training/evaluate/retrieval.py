"""Evaluates a `Retriever`: for each held-out user, it ranks the whole catalogue."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.bags import Bags
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.inference.served import ServedModel
from recommender.models.closed_form import ValidationBatch
from recommender.models.protocols import Retriever, UserBatch
from recommender.models.simple_rules import trending
from recommender.models.sources import PopularityOrder
from recommender.store.cases import CaseMaker
from recommender.store.histories import HELD_OUT, Events, SplitPart
from recommender.store.result import METRIC_CUTOFF, evaluated_users
from recommender.store.version_data import VersionData
from training.evaluate.held_out import held_out_tables, model_frame
from training.evaluate.metrics import Evaluation, evaluate_rankings

_USERS_AT_ONCE = 2048
_TUNING_USERS = 4000


class RetrieverEvaluator:
    """One part's `HeldOutCases`, in the positions of one model's catalogue.

    It is also the `Validation` on which closed-form families make their choices.
    """

    def __init__(
        self,
        held_out: Path,
        data: VersionData,
        part: str,
        model: ServedModel,
        may_ask: np.ndarray | None = None,
    ) -> None:
        """`may_ask` is as for `CaseMaker`."""
        assert data.catalogue is not None and data.histories is not None
        assert model.data.catalogue is not None
        self.part = HELD_OUT[part]
        self.counts_repeats = data.schema.events.counts_repeats
        self._catalogue = model.data.catalogue
        histories = data.histories
        case_maker = CaseMaker(histories, self.part, may_ask)
        self.judges_sessions = case_maker.judges_sessions
        sampled = case_maker.users[: evaluated_users(len(data.catalogue))]
        self.is_sample = len(sampled) < len(case_maker.users)
        users, context = _context_rows(held_out, data, sampled, self.part)
        context_rows = model.data.encode_context(model_frame(context, model.schema)).filled_out()

        # The model may be another version, with another catalogue. -1 is an item that it lacks.
        position_of = self._catalogue.find(data.catalogue.keys)

        def translated(bags: Bags) -> Bags:
            return bags.with_ids(position_of[bags.ids])

        cases = case_maker.cases(users, count_repeats=True)
        events = histories.events(cases.known, self.part - 1)
        liked = translated(events.items)
        ages = None if events.ages is None else events.ages[liked.ids >= 0]
        history = Events(liked.where(liked.ids >= 0), ages)
        keys = histories.users[users] if self.part == SplitPart.VALID else None
        self._users = UserBatch(context_rows, history, validation_keys=keys)
        seen = translated(histories.items_of(cases.known))
        self._seen = seen.where(seen.ids >= 0)
        self._wanted = {
            True: translated(cases.wanted),
            False: translated(case_maker.cases(users, count_repeats=False).wanted),
        }

        # Items that only test rows name play no part in validation.
        self._allowed = None
        known = data.catalogue.known_at(self.part)
        if known is not None:
            later_keys = np.delete(data.catalogue.keys, known)
            self._allowed = np.flatnonzero(~np.isin(self._catalogue.keys, later_keys))
        counts = self._catalogue.train_counts
        if model.schema.events.has_clock and model.data.histories is not None:
            _, counts = trending(model.data.histories, len(counts), self.part - 1)
        self._trained_popularity = PopularityOrder(counts)

    @property
    def user_count(self) -> int:
        return len(self.asked(self.counts_repeats))

    def asked(self, counts_repeats: bool) -> np.ndarray:
        """The users who have something to find."""
        return np.flatnonzero(self._wanted[counts_repeats].lengths)

    @property
    def history_lengths(self) -> np.ndarray:
        """For each user of the main metric."""
        return np.asarray(self._users.history.items.lengths[self.asked(self.counts_repeats)])

    def __call__(self, model: ServedModel) -> Evaluation:
        return self.evaluate(model.retriever, model.recent_popularity)

    def evaluate(
        self,
        retriever: Retriever,
        popularity: np.ndarray | None = None,
        new_items_only: bool = False,
        most_users: int | None = None,
    ) -> Evaluation:
        """A user whom the retriever does not know gets popular items, as a request would."""
        counts_repeats = self.counts_repeats and not new_items_only
        popular = self._trained_popularity if popularity is None else PopularityOrder(popularity)
        asked = self.asked(counts_repeats)[:most_users]
        seen = None if counts_repeats else self._seen
        top = top_lists(retriever, self._users, asked, seen, self._allowed, popular)
        item_count = len(self._catalogue) if self._allowed is None else len(self._allowed)
        return evaluate_rankings(top, self._wanted[counts_repeats].take(asked), item_count)

    def quality(self, retriever: Retriever, new_items_only: bool = False) -> float:
        new_items_only = new_items_only and len(self.asked(counts_repeats=False)) > 0
        return self.evaluate(retriever, None, new_items_only, _TUNING_USERS).main or 0.0

    def batches(self) -> Iterator[ValidationBatch]:
        asked = self.asked(counts_repeats=True)
        for start in range(0, len(asked), _USERS_AT_ONCE):
            block = asked[start : start + _USERS_AT_ONCE]
            wanted = self._wanted[True].take(block)
            yield ValidationBatch(
                self._users.take(block), self._seen.take(block), wanted, self._allowed
            )

    def encoded_rows(self) -> Iterator[EncodedRows]:
        yield self._users.context

    def history_keys(self) -> np.ndarray:
        return np.asarray(self._catalogue.keys[self._seen.ids])


def top_lists(
    retriever: Retriever,
    all_users: UserBatch,
    asked: np.ndarray,
    seen: Bags | None,
    allowed: np.ndarray | None,
    popular: PopularityOrder,
) -> np.ndarray:
    """[asked, 10] positions, padded with -1. `seen` is what to leave out, for each of all users."""
    top = np.full((len(asked), METRIC_CUTOFF), -1)
    for start in range(0, len(asked), _USERS_AT_ONCE):
        block = asked[start : start + _USERS_AT_ONCE]
        users = all_users.take(block)
        excluded = Bags.of([[]] * len(block)) if seen is None else seen.take(block)
        is_known = retriever.knows(users)
        known = np.flatnonzero(is_known)
        if len(known):
            top[start + known], _ = retriever.retrieve(
                users.take(known), METRIC_CUTOFF, excluded.take(known), allowed
            )
        for user in np.flatnonzero(~is_known).tolist():
            best = popular.best(METRIC_CUTOFF, excluded.ids_of(user), allowed)
            top[start + user, : len(best)] = best
    return top


def _context_rows(
    held_out: Path, data: VersionData, users: np.ndarray, part: SplitPart
) -> tuple[np.ndarray, pa.Table]:
    """These users, and for each the row of their first entry in the part."""
    histories = data.histories
    assert histories is not None and data.catalogue is not None
    entries = np.flatnonzero(histories.parts == part)
    first_entries = entries[entries.searchsorted(histories.offsets[users])]
    first_item_key = np.zeros(len(histories.users) + 1, np.int64)  # the last is for user -1
    first_item_key[users] = data.catalogue.keys[histories.items[first_entries]]

    user_column = str(data.schema.user)
    item_column = str(data.schema.item)
    tables = []
    user_blocks = []
    for table in held_out_tables(held_out):
        frame = Frame.of(table, [user_column, item_column])
        user_of_row = histories.find(frame.keys(user_column))
        is_chosen = first_item_key[user_of_row] == frame.keys(item_column)
        tables.append(table.filter(is_chosen))
        user_blocks.append(user_of_row[is_chosen])
    users, firsts = np.unique(np.concatenate(user_blocks), return_index=True)
    return users, pa.concat_tables(tables).take(firsts)
