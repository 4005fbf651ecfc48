"""A version's components in memory, behind one scorer and one retriever."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.data.values import parse_number
from recommender.errors import InputError
from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.histories import SplitPart
from recommender.log.visitors import fill_in_visitors
from recommender.log.window_counts import WindowCounts
from recommender.models.family import AnyFamily
from recommender.models.protocols import (
    GivesLogits,
    GivesReasons,
    LiveUpdate,
    PlacesItems,
    Reason,
    Retriever,
    Scorer,
    Search,
    SearchesAgain,
    ServedComponent,
    UserBatch,
)
from recommender.models.registry import stored_family
from recommender.models.sources import source_reasons
from recommender.store.formats import StoredComponent
from recommender.store.side_tables import SideJoiner
from recommender.store.version import StoredVersion
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from recommender.models.neural.serving import NetworkScorer


class ServedModel:
    """A version's loaded components.

    For each protocol, the last component that implements it answers, because a component may be
    built on the earlier ones.
    """

    def __init__(
        self,
        data: VersionData,
        components: Mapping[str, ServedComponent],
        families: Mapping[str, AnyFamily] | None = None,
        reopen: Callable[[], ServedModel] | None = None,
    ) -> None:
        """Wrap loaded components. Their `families` are needed only to apply live data.

        `reopen` loads the same model from its files. It is pickled in place of the model, to send
        the model to a task.
        """
        self._reopen = reopen
        self.families = families or {}
        self.live: LiveUpdate | None = None
        self._stored: ServedModel | None = None
        self.data = data
        self.schema = data.schema
        self.components = components
        self._scorers = [part.scorer for part in components.values() if part.scorer]
        self._retrievers = [part.retriever for part in components.values() if part.retriever]
        self.history_length = max((part.history_length for part in components.values()), default=0)

    def __reduce__(self) -> tuple[object, ...]:
        assert self._reopen is not None
        return self._reopen, ()

    def following(self, update: LiveUpdate, stored: ServedModel) -> ServedModel:
        """Return this model with a live update applied. `stored` is the original version."""
        components: dict[str, ServedComponent] = {}
        for name, family in self.families.items():
            components[name] = family.follow(self.components[name], update, dict(components))
        served = ServedModel(update.data, components, self.families)
        served.live, served._stored = update, stored
        return served

    def up_to(self, last: int) -> ServedModel:
        """Return the same stored model, without the events of the split parts after `last`."""
        data = replace(self.data, last_part=last)
        return ServedModel(data, self.components, self.families, partial(self.up_to, last))

    @property
    def parts(self) -> dict[str, ServedModel]:
        """The retrievers that the model is made of, by name, each wrapped as a model of its own."""
        return {name: self._part(name) for each in self.components.values() for name in each.parts}

    def _part(self, name: str) -> ServedModel:
        (retriever,) = [each.parts[name] for each in self.components.values() if name in each.parts]
        components = {name: ServedComponent(retriever=retriever)}
        return ServedModel(self.data, components, reopen=partial(self._part, name))

    @staticmethod
    def of(version: StoredVersion, device: str = "cpu") -> ServedModel:
        return ServedModel.load(version.folder, version.data, version.manifest.components, device)

    @staticmethod
    def load(
        folder: Path,
        data: VersionData,
        components: Sequence[StoredComponent],
        device: str,
        first: ServedModel | None = None,
    ) -> ServedModel:
        """Load the components from `folder`. Those that `first` has are reused instead of read."""
        served = dict(first.components if first else {})
        families = {each.name: stored_family(each, data.schema) for each in components}
        for component in components[len(served) :]:
            served[component.name] = families[component.name].load(
                folder / component.folder, data, device, dict(served)
            )
        reopen = partial(ServedModel.load, folder, data, components, device, first)
        return ServedModel(data, served, families, reopen)

    @property
    def can_score(self) -> bool:
        return bool(self._scorers)

    @property
    def can_retrieve(self) -> bool:
        return bool(self._retrievers)

    @property
    def scorer(self) -> Scorer:
        if not self._scorers:
            raise InputError("This model scores no rows. It answers `recommend` and `similar`.")
        return self._scorers[-1]

    @property
    def retriever(self) -> Retriever:
        if not self._retrievers:
            raise InputError("This model cannot recommend: its job file lacks `user` or `item`.")
        return self._retrievers[-1]

    @cached_property
    def input_columns(self) -> set[str]:
        """The columns that are read to score a row."""
        columns = self.data.join.wanted | {*filter(None, [self.schema.visitor])}
        return columns | self._join_times.wanted if self.reads_events else columns

    @property
    def reads_events(self) -> bool:
        """Whether a row's score depends on the events before it, through a history or counts."""
        return bool(self.history_length or self.schema.counts)

    def row_times(self, frame: Frame) -> np.ndarray:
        """Return each row's `time` or `order`, or NaN for a row that has none."""
        schema = self.schema
        column = str(schema.events.order_column)
        read = schema.time_reader(column) if schema.events.has_clock else parse_number
        return self._join_times(frame).numbers(column, read)

    def with_counts(
        self, rows: EncodedRows, frame: Frame, last: SplitPart = SplitPart.TEST
    ) -> EncodedRows:
        """Return the rows, which were encoded from `frame`, with their `count` features filled."""
        if not self.schema.counts:
            return rows
        return self.window_counts.fill(rows, self.row_times(frame), last)

    @cached_property
    def window_counts(self) -> WindowCounts:
        """The source of `count` features. Evaluation replaces it, to count later rows too."""
        return self.data.window_counts

    def with_history(
        self,
        rows: EncodedRows,
        frame: Frame,
        last: SplitPart = SplitPart.TEST,
        just_had: np.ndarray | None = None,
        as_live: bool = False,
    ) -> EncodedRows:
        """Return the rows with their users' earlier events, if the model reads a history.

        The rows must have been encoded from `frame`. A row that has a time sees only the events
        before it, so its own label cannot leak.
        """
        if not self.history_length:
            return rows
        users, times = frame.role_keys(self.schema.user), self.row_times(frame)
        return self.data.log.up_to(last).with_events_before(
            rows, users, times, self.history_length, just_had, as_live
        )

    def encode(
        self,
        frame: Frame,
        last: SplitPart = SplitPart.TEST,
        as_live: bool = False,
        last_counted: SplitPart = SplitPart.TEST,
    ) -> EncodedRows:
        """Return rows for `scorer`. Histories end with the part `last`: see `with_history`."""
        fill_in_visitors(self.schema, frame)
        rows = self.with_counts(self.scorer.encode(frame), frame, last_counted)
        return self.with_history(rows, frame, last, as_live=as_live)

    @cached_property
    def _join_times(self) -> SideJoiner:
        return self.data.joiner([str(self.schema.events.order_column)])

    @property
    def recent_popularity(self) -> np.ndarray | None:
        """A component's recent popularity [items], which overrides the catalogue's, or None."""
        counts = [part.popularity for part in self.components.values()]
        return next((each.whole for each in counts if each is not None), None)

    @property
    def _has_trend(self) -> bool:
        schema = self.schema
        return schema.has_catalogue and schema.events.has_clock and schema.has_positives

    @cached_property
    def half_lives(self) -> HalfLives:
        """The half-lives that a blend was fitted with, or else those of the stored events."""
        if self._stored:
            return self._stored.half_lives
        chosen = [part.half_lives for part in self.components.values() if part.half_lives]
        return chosen[0] if chosen else self.data.log.half_lives if self._has_trend else HalfLives()

    @cached_property
    def trend(self) -> np.ndarray | None:
        """The current, decayed popularity of each item, [items]. None without timestamps."""
        if self.recent_popularity is not None or not self._has_trend:
            return self.recent_popularity
        counts = (self._stored or self).data.log.counts
        if self.live:
            counts = self.live.counts_now(counts)
        return np.asarray(counts.rows[self.half_lives.trend_row(self.data.log.liveness)])

    @cached_property
    def exposure(self) -> Exposure:
        """The exposure of each item, over both stored and live events."""
        counted = (part.exposure for part in self.components.values() if part.exposure)
        stored = next(counted, None) or (self._stored or self).data.log.exposure
        return stored + self.live.exposure if self.live else stored

    def search_for(self, user: UserBatch) -> Search:
        """Return a function that retrieves items for one user, for use within one request."""
        if self._searches_again:
            return self._searches_again.search_for(user)
        return partial(self.retriever.retrieve, user)

    @cached_property
    def _searches_again(self) -> SearchesAgain | None:
        return self.retriever if isinstance(self.retriever, SearchesAgain) else None

    def gives_logits(self, user: UserBatch) -> bool:
        return self._gives_logits is not None and self._gives_logits.gives_logits(user)

    @cached_property
    def _gives_logits(self) -> GivesLogits | None:
        return self.retriever if isinstance(self.retriever, GivesLogits) else None

    def reasons(self, user: UserBatch, positions: np.ndarray) -> list[Reason]:
        """Return the reason why the retriever recommends each of these items to one user."""
        if isinstance(self.retriever, GivesReasons):
            return self.retriever.reasons(user, positions)
        name = [name for name, part in self.components.items() if part.retriever][-1]
        return source_reasons(name, self.components[name].source, user, positions)

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return unit vectors [positions, dim], from the last retriever that has item vectors."""
        if self._placer is None:
            raise InputError("this model cannot tell how alike two items are.", "diversity")
        return self._placer.item_vectors(positions)

    @cached_property
    def _placer(self) -> PlacesItems | None:
        return next(
            (each for each in self._retrievers[::-1] if isinstance(each, PlacesItems)), None
        )

    @property
    def network_scorer(self) -> NetworkScorer:
        # Imported here, so that serving a `linear` model does not load torch.
        from recommender.models.neural.serving import NetworkScorer

        for scorer in self._scorers:
            if isinstance(scorer, NetworkScorer):
                return scorer
        raise InputError("This model has no embedding tables and no network.")
