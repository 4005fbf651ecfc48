"""Fits a blend to the validation rows, and finds out which of its sources earn their cost."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from recommender.models.blend.candidates import (
    CANDIDATES,
    OWN,
    USER_SIGNALS,
    gather_candidates,
)
from recommender.models.blend.ranker import Ranker, folds_of
from recommender.models.blend.ranker_fit import CandidateTable, fit_ranker
from recommender.models.closed_form import Validation
from recommender.models.ndcg import ndcg
from recommender.models.protocols import POPULAR, CandidateSource
from recommender.store.result import METRIC_CUTOFF, SourceReport

_LEAST_USERS = 30  # with a right answer among their candidates, to learn anything
_LEAST_USERS_TO_DROP = 500
_MOST_USERS = 8000
_STEPS = 1600
_TRIAL_STEPS = 150
# A source goes when its gain, with a standard error added, is below this share of the metric:
# for all items, and for new ones.
_NEGLIGIBLE = 0.005


def fit_blend(
    sources: Mapping[str, CandidateSource], validation: Validation | None, counts_repeats: bool
) -> tuple[Ranker, list[SourceReport]]:
    """The ranker reads the signals of the sources that the reports say are used."""
    reports = {name: SourceReport(name=name, used=True) for name in sources}
    evidence = _Evidence.gather(sources, validation) if validation else None
    if evidence is None:
        return Ranker.of_priors(_priors(sources)), list(reports.values())

    used = list(sources)
    if len(evidence.table.rows) >= _LEAST_USERS_TO_DROP:
        # Backward elimination, the costliest source first. Popular items fill every list.
        with_it = evidence.trial(used, counts_repeats)
        for name in [name for name in sources if name != POPULAR]:
            others = [other for other in used if other != name]
            without = evidence.trial(others, counts_repeats)
            gains = (with_it - without).mean(axis=1)
            errors = (with_it - without).std(axis=1) / with_it.shape[1] ** 0.5
            # Own items are what `exclude_seen: false` is about, whatever the main metric counts.
            is_used = name == OWN or any(gains + errors >= _NEGLIGIBLE * with_it.mean(axis=1))
            reports[name] = SourceReport(
                name=name, used=is_used, gain=gains[0], standard_error=errors[0]
            )
            if not is_used:
                used = others
                with_it = without
    table, priors = evidence.of(used)
    return fit_ranker(table, priors, _STEPS), list(reports.values())


def _priors(sources: Mapping[str, CandidateSource]) -> np.ndarray:
    weights = [weight for source in sources.values() for weight in source.priors.values()]
    return np.array(weights + [0.0] * USER_SIGNALS, np.float32)


@dataclass(frozen=True)
class _Evidence:
    """All sources' candidates for the validation users, from which any subset's can be had."""

    sources: Mapping[str, CandidateSource]
    table: CandidateTable
    offered_by: np.ndarray
    """bool [rows, sources]"""
    wanted_counts: np.ndarray
    """[users, 2]: how many items each wants that are new to them, and in all."""
    missed_users: int
    """Those who are not in the table, because no candidate was right."""

    @staticmethod
    def gather(
        sources: Mapping[str, CandidateSource], validation: Validation
    ) -> "_Evidence | None":
        signals, is_wanted, is_seen, offered_by, wanted_counts, folds = [], [], [], [], [], []
        missed_users = 0
        for batch in validation.batches():
            assert batch.users.validation_keys is not None
            fold_of_user = folds_of(batch.users.validation_keys)
            excluded = Bags.of([[]] * len(batch.users)) if OWN in sources else batch.seen
            lists = gather_candidates(sources, batch.users, CANDIDATES, excluded, batch.allowed)
            for user, candidates in enumerate(lists):
                positions = candidates.positions
                wanted = batch.wanted.ids_of(user)
                hits = is_among(positions, wanted)
                if not hits.any() or not len(batch.users.history.items.ids_of(user)):
                    missed_users += 1  # nor is a stranger's list the ranker's to order
                    continue
                seen = np.sort(batch.seen.ids_of(user))
                offers = [np.sort(proposal.candidates) for proposal in candidates.proposals]
                signals.append(candidates.signals)
                is_wanted.append(hits)
                is_seen.append(is_among(positions, seen))
                offered_by.append(np.stack([is_among(positions, offer) for offer in offers], 1))
                wanted_counts.append(((~is_among(wanted, seen)).sum(), len(wanted)))
                folds.append(fold_of_user[user])
            if len(folds) >= _MOST_USERS:
                break
        if len(folds) < _LEAST_USERS:
            return None
        lengths = np.array([len(hits) for hits in is_wanted])
        table = CandidateTable(
            rows=Bags.ranges(lengths.cumsum() - lengths, lengths),
            signals=np.concatenate(signals),
            is_wanted=np.concatenate(is_wanted),
            is_seen=np.concatenate(is_seen),
            folds=np.array(folds),
        )
        offers_by_row = np.concatenate(offered_by)
        return _Evidence(sources, table, offers_by_row, np.array(wanted_counts), missed_users)

    def of(self, names: list[str]) -> tuple[CandidateTable, np.ndarray]:
        """The table as these sources alone would have made it, and the priors of its signals."""
        is_used = [name in names for name in self.sources]
        widths = [len(source.priors) for source in self.sources.values()]
        columns = np.append(np.repeat(is_used, widths), [True] * USER_SIGNALS)
        rows = self.table.rows.where(np.asarray(self.offered_by[:, is_used].any(axis=1)))
        table = replace(self.table, rows=rows, signals=self.table.signals.compress(columns, 1))
        return table, _priors(self.sources)[columns]

    def trial(self, names: list[str], counts_repeats: bool) -> np.ndarray:
        """[metrics, users]: NDCG out of fold, under a quickly fitted blend of these sources.

        The first is the main metric. Where that counts repeats, the one for new items follows.
        """
        table, priors = self.of(names)
        ranker = fit_ranker(table, priors, _TRIAL_STEPS)
        hits = np.zeros((2, len(table.rows), METRIC_CUTOFF), bool)  # among all, and among the new
        for user in range(len(table.rows)):
            rows = table.rows.ids_of(user)
            rows = rows[np.argsort(-ranker.scores(table.signals[rows], table.folds[user]))]
            for kind, listed in enumerate((rows, rows[~table.is_seen[rows]])):
                hits[kind, user, : len(listed)] = table.is_wanted[listed[:METRIC_CUTOFF]]
        wanted_new, wanted = self.wanted_counts.T
        ndcgs = np.stack([ndcg(hits[0], wanted), ndcg(hits[1], wanted_new)])
        ndcgs = np.pad(ndcgs, [(0, 0), (0, self.missed_users)])
        return ndcgs if counts_repeats else ndcgs[1:]
