"""Fits a blend to the validation rows, and drops the sources that add too little."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from recommender.config.job import Export
from recommender.models.blend.candidates import (
    DUE,
    FOLLOWS,
    FRESH,
    IMPRESSIONS,
    OWN,
    TASTE,
    USER_SIGNALS,
    all_sources,
)
from recommender.models.blend.choices import BlendChoices
from recommender.models.blend.counts import BlendCounts
from recommender.models.blend.examples import Examples, write_examples
from recommender.models.blend.ranker import Ranker
from recommender.models.blend.ranker_fit import CandidateTable, fit_ranker, fit_to_shown_lists
from recommender.models.closed_form import LEAST_JUDGING_USERS, FitInputs, max_drop
from recommender.models.ndcg import ndcg
from recommender.models.protocols import POPULAR
from recommender.store.result import METRIC_CUTOFF, SourceReport
from recommender.tasks import Tasks

_LEAST_EXAMPLES = 30  # the fewest examples with a relevant candidate that a ranker is fitted on
_LEAST_EXAMPLES_TO_DROP = 500
_STEPS = 800
_TRIAL_STEPS = 150
_FIRST_STEPS = 60
_MANY_ROWS = 300_000
# A source is dropped if its gain plus one standard error is below this share of the metric in every
# setting: on all items and on new ones, with live events and without.
_NEGLIGIBLE = 0.005
_CLEAR_ERRORS = 2  # the gain, in standard errors, that a network on trial must show to stay

Priors = dict[str, list[float]]
"""The prior weights of each source's signals. The costliest source comes first."""


def fit_blend(inputs: FitInputs, counts: BlendCounts) -> BlendChoices:
    models = inputs.earlier()
    sources = all_sources(inputs.data, counts, models)
    priors = {name: list(source.priors.values()) for name, source in sources.items()}
    if not counts.exposure[1].total:
        priors.pop(IMPRESSIONS, None)
    if not (counts.repeats and counts.repeats[1].total):
        priors.pop(DUE, None)
    files, examples = write_examples(inputs, counts, list(priors))
    if examples < _LEAST_EXAMPLES:
        reports = [SourceReport(name=name, used=True) for name in priors]
        return BlendChoices(reports, Ranker.of_priors(_in_a_row(priors)))
    events = inputs.data.schema.events
    # These are never dropped. Popular items pad every list, and `exclude_seen: false` needs the
    # user's own items. With timestamps, links and ages are all that is known of an item that
    # appears after the job.
    needed = {POPULAR, OWN, DUE, FRESH, IMPRESSIONS, *([FOLLOWS] if events.has_clock else ())}
    fit = partial(
        _fit,
        inputs.tasks,
        priors,
        needed,
        set(models),
        files,
        events.counts_repeats,
        inputs.on_trial,
        inputs.export,
    )
    return inputs.tasks.run("fit blend", fit)


def _fit(
    tasks: Tasks,
    sources: Priors,
    needed: set[str],
    models: set[str],
    files: list[Path],
    counts_repeats: bool,
    on_trial: str | None,
    export: Export,
) -> BlendChoices:
    evidence = _Evidence(sources, Examples.read(files), counts_repeats).sampled()
    reports = {name: SourceReport(name=name, used=True) for name in sources}
    used = [name for name in sources if name != IMPRESSIONS]
    counting = [name for name in used if name not in models]
    if len(evidence.examples.table.rows) >= _LEAST_EXAMPLES_TO_DROP:
        # Backward elimination, the costliest source first.
        with_it = evidence.trial(used)
        for name in [name for name in sources if name == OWN or name not in needed]:
            others = [other for other in used if other != name]
            without = evidence.trial(others)
            pairs = list(zip(with_it, without, strict=True))
            gains = np.array([(ours - theirs).mean() for ours, theirs in pairs])
            errors = np.array([(ours - theirs).std() / len(ours) ** 0.5 for ours, theirs in pairs])
            least = _NEGLIGIBLE * np.array([each.mean() for each in with_it])
            is_used = name in needed or any(gains + errors >= least)
            if name == on_trial:
                is_used = any(gains > _CLEAR_ERRORS * errors)
            reports[name] = SourceReport(
                name=name, used=is_used, gain=gains[0], standard_error=errors[0]
            )
            if not is_used:
                used, with_it = others, without
    has_counting_ranker = evidence.examples.is_live.any() and models.intersection(used)
    sets = [used, counting] if has_counting_ranker else [used]
    choices = BlendChoices(list(reports.values()), *tasks.map("fit ranker", evidence.ranker, sets))
    if FOLLOWS in used and export.keep == "auto":
        # No standard error is added: the drop is an upper bound, because the strongest links and
        # the live links are kept.
        drops = evidence.drops_without(FOLLOWS, choices.used, choices.ranker)
        is_judged = len(drops[0]) >= LEAST_JUDGING_USERS
        can_spare = is_judged and np.mean([each.mean() for each in drops]) <= max_drop(export)
        choices = replace(choices, needs_all_links=not can_spare)
    return choices


def _in_a_row(sources: Priors) -> np.ndarray:
    weights = [weight for priors in sources.values() for weight in priors]
    return np.array(weights + [0.0] * USER_SIGNALS, np.float32)


@dataclass(frozen=True)
class _Evidence:
    """The ranker's examples, and the sources whose signals they contain."""

    sources: Priors
    examples: Examples
    counts_repeats: bool

    def _columns(self, names: list[str]) -> np.ndarray:
        """Return bool [signals]: true for the named sources' signals and for the user signals."""
        is_used = [name in names for name in self.sources]
        widths = [len(priors) for priors in self.sources.values()]
        return np.append(np.repeat(is_used, widths), [True] * USER_SIGNALS)

    def of(self, names: list[str]) -> tuple[CandidateTable, np.ndarray]:
        """Return the table as these sources alone would have made it, and its signals' priors."""
        columns = self._columns(names)
        is_offered = self.examples.offered_by[:, [name in names for name in self.sources]]
        table = self.examples.table.take(columns, np.asarray(is_offered.any(axis=1)))
        return table, _in_a_row(self.sources)[columns]

    def sampled(self) -> "_Evidence":
        """Return a copy with sampled negatives if the table is large: `CandidateTable.sampled`."""
        table = self.examples.table
        if len(table.signals) < _MANY_ROWS:
            return self
        table = table.sampled(fit_ranker(table, _in_a_row(self.sources), _FIRST_STEPS))
        is_kept = np.zeros(len(table.signals), bool)
        is_kept[table.rows.ids] = True
        table = table.take(self._columns(list(self.sources)), is_kept)
        offered_by = self.examples.offered_by[is_kept]
        return replace(self, examples=replace(self.examples, table=table, offered_by=offered_by))

    def ranker(self, names: list[str]) -> Ranker:
        """Fit the ranker of these sources, and add the impression signals if the log has them."""
        ranker = fit_ranker(*self.of(names), _STEPS)
        if IMPRESSIONS not in self.sources:
            return ranker
        columns = self._columns([*names, IMPRESSIONS])
        is_added = ~self._columns(names)[columns]
        ranker, shown = ranker.with_signals(is_added), self.examples.shown
        if shown is None:
            return replace(
                ranker, linear=ranker.linear + _in_a_row(self.sources)[columns] * is_added
            )
        lists = replace(shown.lists, signals=shown.lists.signals.compress(columns, 1))
        priors = _in_a_row(self.sources) * self._columns([IMPRESSIONS, TASTE])
        return fit_to_shown_lists(ranker, replace(shown, lists=lists), priors[columns])

    def trial(self, names: list[str]) -> list[np.ndarray]:
        """Return the `_ndcgs` of a quickly fitted blend of these sources."""
        table, priors = self.of(names)
        return self._ndcgs(table, fit_ranker(table, priors, _TRIAL_STEPS))

    def drops_without(self, name: str, names: list[str], ranker: Ranker) -> list[np.ndarray]:
        """Return the drop in `_ndcgs` when source `name` gives no candidates and zero signals.

        `ranker` is the ranker of the sources `names`. It is not refitted.
        """
        columns = self._columns(names)
        others = [each in names and each != name for each in self.sources]
        is_offered = np.asarray(self.examples.offered_by[:, others].any(axis=1))
        table = self.examples.table.take(columns, is_offered)
        table.signals[:, (self._columns([name]) & ~self._columns([]))[columns]] = 0
        pairs = zip(self._ndcgs(self.of(names)[0], ranker), self._ndcgs(table, ranker), strict=True)
        return [with_it - without for with_it, without in pairs]

    def _ndcgs(self, table: CandidateTable, ranker: Ranker) -> list[np.ndarray]:
        """Return arrays of out-of-fold NDCGs, with one value per example.

        The frozen examples come first, and then the live ones if there are any. Each kind has one
        array for the main metric. If that metric counts repeats, an array for new items alone
        follows it.
        """
        examples = self.examples
        order = np.lexsort((-table.scores(ranker), table.rows.owners))
        listed = table.rows.with_ids(order)
        wanted_new, wanted = examples.wanted_counts.T
        ndcgs = np.stack(
            [
                _ndcg(table, listed, wanted),
                _ndcg(table, listed.where(~table.is_seen[order]), wanted_new),
            ]
        )
        ndcgs = ndcgs if self.counts_repeats else ndcgs[1:]
        frozen = ndcgs[:, ~examples.is_live]
        live = ndcgs[:, examples.is_live]
        return [*np.pad(frozen, [(0, 0), (0, examples.missed_users)]), *(live if live.size else ())]


def _ndcg(table: CandidateTable, listed: Bags, wanted_counts: np.ndarray) -> np.ndarray:
    """Return each example's NDCG. `listed` has its rows, the best first.

    A sampled row occupies as many ranks as its weight.
    """
    places = np.ones(len(listed.ids)) if table.weights is None else table.weights[listed.ids]
    sums = listed.sums(places.astype(float))
    ranks = places.cumsum(dtype=float) - places - (sums.cumsum() - sums)[listed.owners]
    ranks = ranks.round().astype(np.int64)
    is_hit = table.is_wanted[listed.ids] & (ranks < METRIC_CUTOFF)
    hits = np.zeros((len(listed), METRIC_CUTOFF))
    np.add.at(hits, (listed.owners[is_hit], ranks[is_hit]), 1)
    return ndcg(hits, wanted_counts)
