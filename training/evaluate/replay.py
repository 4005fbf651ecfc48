"""Replays held-out events as live events, and queries the model just before users' choices.

The events go through the same `Overlay` as in a server. So the signals on which a ranker is fitted,
and the lists that the report and the promotion gate judge, are those that would have been served.
`moments.py` defines the terms "step" and "moment".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, is_among
from recommender.inference.live.overlay import Overlay
from recommender.inference.live.reading import Arrivals
from recommender.inference.served import ServedModel
from recommender.log.histories import HELD_OUT, Histories, SplitPart
from recommender.log.identity import EventKeys
from recommender.log.live_events import EventArrays
from recommender.log.questions import Questions
from recommender.models.closed_form import ReplayedBatch, ValidationBatch
from recommender.store import layout
from recommender.store.live_log import LogMark
from recommender.store.version_data import VersionData
from recommender.tasks import in_shares
from training.evaluate.held_out import rows_of_entries
from training.evaluate.moments import choose_moments, steps_of
from training.evaluate.retrieval import RetrieverEvaluator

MOST_EVENTS = 2_000_000  # the most held-out events to replay. Up to twice as many are sent in all.
FITTED_STEPS = 12_000
JUDGED_STEPS = 3000
_PARTS = 4  # the most pieces that a replay is cut into. Results do not depend on the task count.
_STEPS_A_PART = 2500
_LATER_SHARE = 0.9  # this share of the held-out rows must be newer than all earlier parts

_USERS_AT_ONCE = 4096


@dataclass(frozen=True)
class Moment:
    """The users who are queried with the log as it was just before `time`. Items are keys."""

    time: float
    users: np.ndarray
    wanted: Bags
    shown: Bags
    """The list that each user was shown. The weights are the items' positions in it."""
    context: pa.Table

    def shown_positions(self, model: ServedModel) -> Bags:
        """Return `shown` as positions in a model's catalogue, without items that it lacks."""
        shown = self.shown.with_ids(model.data.log.items.find(self.shown.ids))
        return shown.where(shown.ids >= 0)


@dataclass(frozen=True)
class Replay:
    """A time-ordered range of a version's events, and the moments at which users are queried."""

    events: EventArrays
    source: VersionData
    moments: Sequence[Moment]
    is_validation: bool

    @staticmethod
    def of_held_out(
        version: Path,
        data: VersionData,
        part: str,
        models: Sequence[ServedModel],
        most_steps: int,
    ) -> Replay | None:
        """Return the replay of a held-out part, or None if it cannot be replayed.

        It needs timestamped events that are newer than all of the models' training data.
        """
        histories, held_out = data.log.stored, version / layout.held_out(part)
        settings = data.schema.events
        schemas = [data.schema, *(model.schema for model in models)]
        if not (
            held_out.exists()
            and all(each.events.has_clock and each.events.keeps_repeats for each in schemas)
        ):
            return None
        learnt_until = [model.data.log.now for model in models]
        assert histories.times is not None
        is_asked = histories.parts == HELD_OUT[part]
        times = histories.times[is_asked]
        if not len(times) or (times > histories.newest(HELD_OUT[part] - 1)).mean() < _LATER_SHARE:
            return None
        times = np.sort(times[times > max(learnt_until)])[:MOST_EVENTS]
        if not len(times):
            return None
        all_times = histories.times[:]
        is_sent = (all_times > min(learnt_until)) & (all_times <= times[-1])
        entries = _by_time(histories, np.flatnonzero(is_sent))[-2 * MOST_EVENTS :]
        events = _as_live(data, entries)
        is_impression = settings.are_impressions(events.types, events.strengths > 0)
        steps = steps_of(events, is_impression, is_asked[entries] & (events.times >= times[0]))
        firsts = steps.chosen.ids[steps.chosen.lengths.cumsum() - steps.chosen.lengths]
        chosen = choose_moments(steps.times, events.users[firsts], most_steps)
        if not len(chosen):
            return None
        has_row, context = rows_of_entries(held_out, data, entries[firsts[chosen.ids]])
        rows = chosen.with_ids(has_row.cumsum() - 1).where(has_row)
        chosen = chosen.where(has_row)
        places = (
            np.full(len(entries), np.nan)
            if histories.positions is None
            else histories.positions[entries]
        )
        moments = []
        for number in np.flatnonzero(chosen.lengths).tolist():
            asked = steps.take(chosen.ids_of(number))
            wanted = asked.chosen.with_ids(events.items[asked.chosen.ids])
            shown = _with_places(asked.shown, events.items, places)
            users = events.users[firsts[chosen.ids_of(number)]]
            moments.append(
                Moment(
                    float(asked.times[0]), users, wanted, shown, context.take(rows.ids_of(number))
                )
            )
        return Replay(events, data, moments, part == "valid") if moments else None

    def parts(self) -> list[Replay]:
        """Split the moments into replays for parallel tasks.

        Each of them first sends all earlier events in one batch.
        """
        count = min(_PARTS, 1 + sum(len(each.users) for each in self.moments) // _STEPS_A_PART)
        return [replace(self, moments=moments) for moments in in_shares(self.moments, count)]

    def states(
        self, model: ServedModel
    ) -> Iterator[tuple[Moment, ServedModel, RetrieverEvaluator]]:
        """Yield each moment, the model as a server would have it then, and an evaluator for it.

        The model's stored events must end where the replay begins: see `ServedModel.up_to`.
        """
        overlay = Overlay(model, LogMark(), 2 * MOST_EVENTS)
        events = self._events_for(model.data)
        sent = int(events.times.searchsorted(model.data.log.now, "right"))
        catalogue = self.source.catalogue
        assert catalogue is not None and model.data.catalogue is not None
        is_known = model.data.catalogue.first_parts <= model.data.last_part
        for moment in self.moments:
            until = max(sent, int(events.times.searchsorted(moment.time)))
            arrived, sent = events.take(np.arange(sent, until)), until
            keys = np.unique(arrived.items)
            new = keys[model.data.catalogue.find(keys) < 0]
            ids = dict(zip(new.tolist(), map(str, catalogue.ids(catalogue.find(new))), strict=True))
            served = overlay.apply([Arrivals(arrived, ids)])
            data = served.data
            assert served.live is not None and served.trend is not None

            # The catalogue includes held-out items, which must not be recommended before they
            # exist.
            times = data.item_times
            exists = np.pad(is_known, (0, len(times.appeared) - len(is_known)))
            exists = np.where(np.isnan(times.appeared), exists, times.appeared <= moment.time)
            exists |= np.isfinite(served.live.exposure.first_times)
            seen = data.log.histories(moment.users).seen
            questions = Questions.of(
                seen.with_ids(data.log.items.keys[seen.ids]), moment.wanted, None, False
            )
            allowed = None if exists.all() else np.flatnonzero(exists)
            evaluator = RetrieverEvaluator.of(
                questions, moment.users, moment.context, data.log, data, allowed, served.trend
            )
            # An older version must also score each user with a single fold of its ranker. Otherwise
            # it would have an unfair advantage.
            keys_for_folds = moment.users if self.is_validation else None
            users = replace(evaluator.users, validation_keys=keys_for_folds)
            counts_repeats = self.source.schema.events.counts_repeats
            yield moment, served, replace(evaluator, users=users, counts_repeats=counts_repeats)

    def _events_for(self, data: VersionData) -> EventArrays:
        """Return the events with the context columns of `data`, which may be another version's."""
        ours, theirs = (each.schema.events.context_columns for each in (self.source, data))
        contexts = np.full((len(self.events), len(theirs)), MISSING_KEY)
        for place, name in enumerate(theirs):
            if name in ours:
                contexts[:, place] = self.events.contexts[:, ours.index(name)]
        return replace(self.events, contexts=contexts)

    def batches(self, model: ServedModel) -> Iterator[ReplayedBatch]:
        """Yield the batches that a component is fitted on. `model` has the components before it."""
        for moment, served, evaluator in self.states(model):
            assert served.live is not None
            shown = moment.shown_positions(served)
            wanted = evaluator.wanted
            batch = ValidationBatch(
                evaluator.users, evaluator.seen, wanted, evaluator.allowed, shown
            )
            yield ReplayedBatch(batch, served.live, served.components)


def validation_replays(version: Path, model: ServedModel) -> list[partial[Iterator[ReplayedBatch]]]:
    """Return the value of `FitInputs.replays`. It is empty unless the log is split by time."""
    data, model = model.data, model.up_to(SplitPart.PAST)
    replay = Replay.of_held_out(version, data, "valid", [model], FITTED_STEPS)
    return [partial(part.batches, model) for part in replay.parts()] if replay else []


def _by_time(histories: Histories, entries: np.ndarray) -> np.ndarray:
    """Sort history entries by timestamp. One user's ties keep the order of the log."""
    assert histories.times is not None
    users = np.unique(histories.offsets.searchsorted(entries, "right") - 1)
    blocks = np.split(users, range(_USERS_AT_ONCE, len(users), _USERS_AT_ONCE))
    in_order = (histories.entries(block).ids for block in blocks)
    entries = np.concatenate([each[is_among(each, entries)] for each in in_order])
    return np.asarray(entries[np.argsort(histories.times[entries], kind="stable")])


def _as_live(data: VersionData, entries: np.ndarray) -> EventArrays:
    histories = data.log.stored
    assert histories.times is not None
    users = histories.users[histories.offsets.searchsorted(entries, "right") - 1]
    items = data.log.items.keys[histories.items[entries]]
    keys = EventKeys(users, items, histories.times[entries], histories.types_of(entries))
    baskets = (
        np.full(len(entries), MISSING_KEY)
        if histories.baskets is None
        else histories.baskets[entries]
    )
    contexts = (
        np.empty((len(entries), 0), np.int64)
        if histories.context_keys is None
        else histories.context_keys[entries]
    )
    return EventArrays.of(
        np.arange(len(entries)), keys, histories.entry_strengths(entries), baskets, contexts
    )


def _with_places(shown: Bags, items: np.ndarray, places: np.ndarray) -> Bags:
    """Return the shown lists as item keys, with each item's position in its list as the weight.

    An impression without a `position` gets its index within the list.
    """
    turns = np.arange(len(shown.ids)) - (shown.lengths.cumsum() - shown.lengths)[shown.owners]
    given = places[shown.ids]
    return Bags(items[shown.ids], shown.offsets, np.where(np.isnan(given), turns, given).clip(0))
