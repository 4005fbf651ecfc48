"""Tells which of a blend's sources has put an item forward."""

from collections.abc import Mapping

import numpy as np

from embeddings.bags import Bags
from recommender.models.blend.candidates import CANDIDATES, OWN, gather_candidates, signals_of
from recommender.models.blend.ranker import Ranker
from recommender.models.protocols import CandidateSource, Reason, UserBatch


def blend_reasons(
    sources: Mapping[str, CandidateSource], ranker: Ranker, user: UserBatch, positions: np.ndarray
) -> list[Reason]:
    """By occlusion: the source whose signals, if they were those of this user's median candidate,
    would cost the item most. A source that goes by the user's items must have one that leads there.

    An item that the user has had is put down to that.
    """
    (usual,) = gather_candidates(sources, user, CANDIDATES, Bags.of([[]]), None)
    median = np.median(usual.signals, axis=0)
    signals = signals_of(positions, usual.proposals, user.history)

    scores = np.empty((len(sources), len(positions)))
    behind = np.full(scores.shape, -1)
    start = 0
    for row, (name, proposal) in enumerate(zip(sources, usual.proposals, strict=True)):
        columns = slice(start, start + len(sources[name].priors))
        start = columns.stop
        occluded = signals.copy()
        occluded[:, columns] = median[columns]
        scores[row] = -np.inf if name == OWN else ranker.scores(occluded)
        if proposal.behind:
            behind[row] = proposal.behind(positions)
            scores[row, behind[row] < 0] = np.inf
    names = list(sources)
    rows = scores.argmin(axis=0).tolist()
    return [Reason(names[row], int(behind[row, place])) for place, row in enumerate(rows)]
