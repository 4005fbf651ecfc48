"""Draws each two-tower example's targets, and the part of its history that the model sees.

Every draw depends only on the seed, the epoch and the example's index in it, so the number of
workers does not change it.
"""

from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.models.two_tower.retrieval_examples import TwoTowerExamples

NEGATIVES = 4096
_MAX_HISTORY = 2048


@dataclass(frozen=True)
class MaskedHistories:
    """Each example's targets and history, as bags of entries of the stored histories."""

    targets: Bags
    history: Bags
    is_shown: np.ndarray
    """bool [history.ids]: false for a target, which the user tower must not see."""


def mask_histories(examples: TwoTowerExamples, places: np.ndarray, salt: int) -> MaskedHistories:
    """Draw targets from each group, with replacement. Cut a long history to a random window."""
    hashes = mix(places, salt).view(np.int64)  # [examples]: stands in for a random generator

    draws = Bags.ranges(np.zeros(examples.size, np.int64), examples.targets)  # 0, 1, ... in each
    example_of_target = draws.owners
    group_sizes = examples.group_size[example_of_target].astype(np.uint64)
    within_group = (mix(hashes[example_of_target] + draws.ids) % group_sizes).astype(np.int64)
    targets = draws.with_ids(examples.group_start[example_of_target] + within_group)

    window_sizes = np.minimum(examples.history_size, _MAX_HISTORY)
    window_starts = examples.history_start + hashes % (examples.history_size - window_sizes + 1)
    history = Bags.ranges(window_starts, window_sizes)
    assert history.offsets is not None

    within_window = targets.ids - window_starts[example_of_target]
    is_in_window = (within_window >= 0) & (within_window < window_sizes[example_of_target])
    is_shown = np.ones(len(history.ids), bool)
    is_shown[(history.offsets[example_of_target] + within_window)[is_in_window]] = False
    return MaskedHistories(targets, history, is_shown)
