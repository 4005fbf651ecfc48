"""Fits a blend to the validation rows, and finds out which of its sources earn their cost."""

import uuid
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.models.blend.candidates import (
    CANDIDATES,
    OWN,
    USER_SIGNALS,
    BlendCounts,
    all_sources,
    gather_candidates,
)
from recommender.models.blend.ranker import Ranker, folds_of
from recommender.models.blend.ranker_fit import CandidateTable, fit_ranker
from recommender.models.closed_form import FitInputs, ValidationBatch
from recommender.models.ndcg import ndcg
from recommender.models.protocols import POPULAR
from recommender.store.result import METRIC_CUTOFF, SourceReport

_LEAST_USERS = 30  # with a right answer among their candidates, to learn anything
_LEAST_USERS_TO_DROP = 500
_MOST_USERS = 8000
_STEPS = 1600
_TRIAL_STEPS = 150
# A source goes when its gain, with a standard error added, is below this share of the metric:
# for all items, and for new ones.
_NEGLIGIBLE = 0.005


Priors = dict[str, list[float]]
"""By source, the costliest first: the prior weight of each of its signals."""


def fit_blend(inputs: FitInputs, counts: BlendCounts) -> tuple[Ranker, list[SourceReport]]:
    """The ranker reads the signals of the sources that the reports say are used."""
    sources = all_sources(inputs.data, counts, inputs.earlier())
    priors = {name: list(source.priors.values()) for name, source in sources.items()}
    batches = inputs.validation.batches() if inputs.validation else []
    files = []
    users = 0
    write = partial(_write_examples, replace(inputs, validation=None), counts)
    for file, count in inputs.tasks.stream("ranker examples", write, batches):
        files.append(file)
        users += count
        if users >= _MOST_USERS:
            break
    if users < _LEAST_USERS:
        return Ranker.of_priors(_in_a_row(priors)), [
            SourceReport(name=name, used=True) for name in priors
        ]
    counts_repeats = inputs.data.schema.events.counts_repeats
    return inputs.tasks.run("fit blend", partial(_fit, priors, files, counts_repeats))


def _fit(
    sources: Priors, files: list[Path], counts_repeats: bool
) -> tuple[Ranker, list[SourceReport]]:
    evidence = _Evidence.read(sources, files)
    reports = {name: SourceReport(name=name, used=True) for name in sources}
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


def _in_a_row(sources: Priors) -> np.ndarray:
    weights = [weight for priors in sources.values() for weight in priors]
    return np.array(weights + [0.0] * USER_SIGNALS, np.float32)


def _write_examples(
    inputs: FitInputs, counts: BlendCounts, batch: ValidationBatch
) -> tuple[Path, int]:
    """Save the candidates of the users for whom any was right, and return how many those are."""
    assert batch.users.validation_keys is not None
    sources = all_sources(inputs.data, counts, inputs.earlier())
    fold_of_user = folds_of(batch.users.validation_keys)
    excluded = Bags.empty(len(batch.users)) if OWN in sources else batch.seen
    columns = defaultdict(list)
    lists = gather_candidates(sources, batch.users, CANDIDATES, excluded, batch.allowed)
    for user, candidates in enumerate(lists):
        positions = candidates.positions
        wanted = batch.wanted.ids_of(user)
        hits = is_among(positions, wanted)
        # Skip cold-start users too: the ranker never serves them.
        if hits.any() and len(batch.users.history.items.ids_of(user)):
            seen = np.sort(batch.seen.ids_of(user))
            sets = [
                wanted,
                seen,
                *(np.sort(proposal.candidates) for proposal in candidates.proposals),
            ]
            columns["signals"].append(candidates.signals)
            columns["flags"].append(
                np.stack([is_among(positions, each) for each in sets], 1).view(np.uint8)
            )
            new = (~is_among(wanted, seen)).sum()
            columns["users"].append(
                np.array([[len(positions), fold_of_user[user], new, len(wanted)]], np.int64)
            )
    path = inputs.scratch / uuid.uuid4().hex
    users = len(columns.get("users", ()))
    tensors = {name: np.concatenate(blocks) for name, blocks in columns.items()}
    save_tensors(path, tensors, {"missed_users": len(batch.users) - users})
    return path, users


@dataclass(frozen=True)
class _Evidence:
    """All sources' candidates for the validation users, from which any subset's can be had."""

    sources: Priors
    table: CandidateTable
    offered_by: np.ndarray
    """bool [rows, sources]"""
    wanted_counts: np.ndarray
    """[users, 2]: how many items each wants that are new to them, and in all."""
    missed_users: int
    """Those who are not in the table, because no candidate was right."""

    @staticmethod
    def read(sources: Priors, paths: list[Path]) -> "_Evidence":
        files = list(map(TensorFile, paths))
        signals, flags, users = (
            np.concatenate([file[name] for file in files if name in file])
            for name in ("signals", "flags", "users")
        )
        is_among_set = flags.view(bool)
        lengths = users[:, 0]
        table = CandidateTable(
            rows=Bags.ranges(lengths.cumsum() - lengths, lengths),
            signals=signals,
            is_wanted=is_among_set[:, 0].copy(),
            is_seen=is_among_set[:, 1].copy(),
            folds=users[:, 1],
        )
        missed_users = sum(file.notes["missed_users"] for file in files)
        return _Evidence(sources, table, is_among_set[:, 2:], users[:, 2:], missed_users)

    def of(self, names: list[str]) -> tuple[CandidateTable, np.ndarray]:
        """The table as these sources alone would have made it, and the priors of its signals."""
        is_used = [name in names for name in self.sources]
        widths = [len(priors) for priors in self.sources.values()]
        columns = np.append(np.repeat(is_used, widths), [True] * USER_SIGNALS)
        rows = self.table.rows.where(np.asarray(self.offered_by[:, is_used].any(axis=1)))
        table = replace(self.table, rows=rows, signals=self.table.signals.compress(columns, 1))
        return table, _in_a_row(self.sources)[columns]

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
