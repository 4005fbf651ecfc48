"""Evaluates a retrieval model by ranking the whole catalogue for each user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.bags import Bags
from recommender.data.rows import EncodedRows
from recommender.inference.served import ServedModel
from recommender.log.event_log import EventLog
from recommender.log.histories import HELD_OUT, SplitPart
from recommender.log.questions import HeldOutPart, Questions, evaluated_users
from recommender.models.closed_form import ValidationBatch
from recommender.models.protocols import Retriever, UserBatch
from recommender.models.sources import PopularityOrder
from recommender.store import layout
from recommender.store.result import METRIC_CUTOFF, Segment
from recommender.store.segments import with_last_context
from recommender.store.version_data import VersionData
from recommender.tasks import HERE, Tasks, in_shares
from training.evaluate.held_out import model_frame, rows_of_entries
from training.evaluate.metrics import Evaluation, evaluate_rankings

_USERS_AT_ONCE = 2048
_TUNING_USERS = 4000
_PAIRED_USERS = 8000


@dataclass(frozen=True)
class Rule:
    """A baseline retriever. It belongs to no stored version, so it is pickled whole for tasks."""

    retriever: Retriever
    recent_popularity: None = None


@dataclass(frozen=True)
class RetrieverEvaluator:
    """Users to evaluate and their relevant (`wanted`) items, as positions in a model's catalogue.

    They come from a version's held-out rows, or from newer files. This class also implements the
    `Validation` on which closed-form families tune their settings.
    """

    users: UserBatch
    seen: Bags
    wanted: Bags
    wanted_new: Bags
    """The `wanted` items that are new to the user. In both, -1 is an item that the model lacks."""
    item_keys: np.ndarray
    allowed: np.ndarray | None
    popular: PopularityOrder
    """The fallback ranking for cold-start users, unless the model has its own recent popularity."""
    counts_repeats: bool
    notes: tuple[str, ...] = ()
    tasks: Tasks = HERE

    @staticmethod
    def of(
        questions: Questions,
        users: np.ndarray,
        context: pa.Table,
        log: EventLog,
        data: VersionData,
        allowed: np.ndarray | None,
        counts: np.ndarray,
    ) -> "RetrieverEvaluator":
        """Return an evaluator that queries the model with this `data` as `recommend` would.

        Users and items are keys. Each user has a row in `context` and a history in `log`.
        Cold-start users get items in descending order of `counts`.
        """
        catalogue = data.catalogue
        assert catalogue is not None
        stored = log.histories(users)
        shown = questions.shown.with_ids(log.items.find(questions.shown.ids))
        shown = shown.where(shown.ids >= 0)
        history = log.followed_by(stored.events, shown)
        seen, ignored = stored.seen.joined(shown), log.ignored(stored)
        if log.items.keys is not catalogue.keys:  # another version's log has other positions
            position_of = catalogue.find(log.items.keys)
            history = history.with_positions(position_of)
            ignored = ignored and ignored.with_positions(position_of)
            seen = seen.with_ids(position_of[seen.ids])
        rows = data.encode_context(model_frame(context, data.schema)).filled_out()
        if log.settings.context_columns == data.schema.events.context_columns:
            rows = with_last_context(data.schema, rows, stored)
        validation_keys = users if log.last == SplitPart.PAST else None
        return RetrieverEvaluator(
            UserBatch(rows, history, validation_keys=validation_keys, ignored=ignored),
            seen.where(seen.ids >= 0),
            questions.wanted.with_ids(catalogue.find(questions.wanted.ids)),
            questions.wanted_new.with_ids(catalogue.find(questions.wanted_new.ids)),
            catalogue.keys,
            allowed,
            PopularityOrder(counts),
            log.settings.counts_repeats,
        )

    @staticmethod
    def of_held_out(
        held_out: Path,
        data: VersionData,
        part: str,
        model_data: VersionData,
        may_ask: np.ndarray | None = None,
    ) -> "RetrieverEvaluator":
        """Return an evaluator on a held-out part of the version with `data`.

        `model_data` belongs to the model to evaluate, which may be another version. With `may_ask`,
        bool [entries], only the marked history entries count as relevant.
        """
        assert data.catalogue is not None and model_data.catalogue is not None
        histories, keys, asked_part = data.log.stored, data.catalogue.keys, HELD_OUT[part]
        entries = HeldOutPart(histories, asked_part, data.schema.events)
        sampled = entries.users[: evaluated_users(len(keys))]
        in_part = np.flatnonzero(histories.parts == asked_part)
        firsts = in_part[in_part.searchsorted(histories.offsets[sampled])]
        has_row, context = rows_of_entries(held_out, data, firsts)
        users = sampled[has_row]
        # Items that occur only in test rows are not candidates in validation.
        allowed = data.catalogue.known_at(asked_part)
        if allowed is not None:
            allowed = np.flatnonzero(~np.isin(model_data.catalogue.keys, np.delete(keys, allowed)))
        counts = model_data.catalogue.train_counts
        if model_data.schema.events.has_clock:
            earlier = model_data.log.up_to(asked_part - 1)
            counts = earlier.counts.rows[earlier.half_lives.trend_row(liveness=0)]
        evaluator = RetrieverEvaluator.of(
            entries.questions(users, may_ask).with_keys(keys),
            histories.users[users],
            context,
            data.log.up_to(asked_part - 1),
            model_data,
            allowed,
            counts,
        )
        notes = []
        if len(sampled) < len(entries.users):
            notes.append(
                f"The {part} metrics are over a sample of {len(evaluator.asked()):,} users."
            )
        if entries.are_sessions:
            notes.append(
                "Most held-out users are new, as sessions are, so each is judged on their last "
                "event, given their own earlier ones."
            )
        return replace(evaluator, notes=tuple(notes))

    def on_new_items(self) -> "RetrieverEvaluator":
        return replace(self, counts_repeats=False)

    def segments(
        self, model: ServedModel | Rule, evaluation: Evaluation, members: dict[str, np.ndarray]
    ) -> dict[str, Segment]:
        """Return a model's metric for each group of `members`, bool [users], and on new items."""
        groups = {name: is_member[self.asked()] for name, is_member in members.items()}
        segments = {name: evaluation.segment(each) for name, each in groups.items() if each.any()}
        if self.counts_repeats and len(self.wanted_new.ids):
            on_new = self.on_new_items()(model)
            segments["new_items"] = on_new.segment(np.ones(on_new.support, bool))
        return segments

    @property
    def answers(self) -> Bags:
        return self.wanted if self.counts_repeats else self.wanted_new

    def asked(self) -> np.ndarray:
        """Return the indices of the users who have at least one relevant item."""
        return np.flatnonzero(self.answers.lengths)

    def __call__(self, model: ServedModel | Rule, most_users: int | None = None) -> Evaluation:
        asked = self.asked()[:most_users]
        blocks = np.split(asked, range(_USERS_AT_ONCE, len(asked), _USERS_AT_ONCE))
        # A task opens the model once for all of its blocks.
        tops = self.tasks.map(
            "evaluate", partial(self.top_lists, model), in_shares(blocks, self.tasks.slots)
        )
        item_count = len(self.item_keys if self.allowed is None else self.allowed)
        return evaluate_rankings(np.concatenate(tops), self.answers.take(asked), item_count)

    def top_lists(self, model: ServedModel | Rule, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Return [users, 10] positions, padded with -1, as requests would get them."""
        retriever = model.retriever
        recent = model.recent_popularity
        popular = self.popular if recent is None else PopularityOrder(recent)
        tops = []
        for block in blocks:
            top = np.full((len(block), METRIC_CUTOFF), -1)
            users = self.users.take(block)
            excluded = Bags.empty(len(block)) if self.counts_repeats else self.seen.take(block)
            is_known = retriever.knows(users)
            known = np.flatnonzero(is_known)
            if len(known):
                top[known], _ = retriever.retrieve(
                    users.take(known), METRIC_CUTOFF, excluded.take(known), self.allowed
                )
            others = np.flatnonzero(~is_known)
            if len(others):
                top[others] = popular.best_of_each(
                    METRIC_CUTOFF, excluded.take(others), self.allowed
                )
            tops.append(top)
        return np.concatenate(tops)

    def quality(self, retriever: Retriever, new_items_only: bool = False) -> float:
        evaluator = self.on_new_items() if new_items_only and len(self.wanted_new.ids) else self
        return evaluator(Rule(retriever), _TUNING_USERS).main or 0.0

    def by_user(self, retriever: Retriever, new_items_only: bool = False) -> np.ndarray:
        evaluator = self.on_new_items() if new_items_only and len(self.wanted_new.ids) else self
        evaluation = evaluator(Rule(retriever), _PAIRED_USERS)
        return np.asarray((evaluation.main or 0) + evaluation.influence * evaluation.support)

    def batches(self) -> list[ValidationBatch]:
        asked = np.flatnonzero(self.wanted.lengths)
        return [
            ValidationBatch(
                self.users.take(block), self.seen.take(block), self.wanted.take(block), self.allowed
            )
            for block in np.split(asked, range(_USERS_AT_ONCE, len(asked), _USERS_AT_ONCE))
        ]

    def encoded_rows(self) -> Iterator[EncodedRows]:
        yield self.users.context

    def history_keys(self) -> np.ndarray:
        return np.asarray(self.item_keys[self.seen.ids])


def held_out_evaluator(
    version: Path, data: VersionData, part: str, tasks: Tasks
) -> RetrieverEvaluator | None:
    """Return the evaluator of a version's own held-out part, or None if it has no users."""
    held_out = version / layout.held_out(part)
    if not held_out.exists():
        return None
    evaluator = RetrieverEvaluator.of_held_out(held_out, data, part, data)
    return replace(evaluator, tasks=tasks) if len(evaluator.asked()) else None
