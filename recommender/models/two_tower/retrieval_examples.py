"""The two-tower model's training examples: masked-item prediction from the rest of a history.

An example says: for this user in this context, hide a few of their items and predict those from
the others. Pooling a history costs more than scoring against it, so one example has several
targets.

Examples hold no items, only ranges of entries (event indexes) in the stored histories. Each epoch
draws new targets from those ranges (see `sampling.py`). For one user with one context:

    entry      100 101 102 103 104 105 106 107 | 108
    part       training                        | validation
    history    history_start = 100, history_size = 8
    group      group_start = 100, group_size = 8
    examples   4 with `targets` = 2, so that an epoch has as many targets as training entries

A group is a user's training entries that have equal context features. With a feature such as the
device, a user has a group for each device, and all of them share the one history.
"""

from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.data.rows import EncodedRows
from recommender.log.histories import HistoryBlock, SplitPart, starts_run
from recommender.models.neural.family import RetrievalExamples

MAX_TARGETS = 16
_TARGET_SHARE = 0.25  # the largest share of a history to hide, so that most is left as input


@dataclass(frozen=True)
class TwoTowerExamples(EncodedRows):
    """The context features of each example. Every array is int64 [examples]."""

    history_start: np.ndarray
    history_size: np.ndarray
    """The entries that the user tower may pool: the training ones, and a parent version's."""
    group_start: np.ndarray
    group_size: np.ndarray
    """The entries from which the targets are drawn."""
    targets: np.ndarray
    """The number of targets to draw."""


def examples_of(block: HistoryBlock, first_entry: int, seed: int) -> RetrievalExamples:
    """Return a block's examples. Each run of equal user, part and context is one group."""
    starts_user = starts_run(block.users)
    starts_part = starts_user | starts_run(block.parts)
    starts_group = starts_part | starts_run(block.contexts)

    # [users]
    user_of_entry = starts_user.cumsum() - 1
    history_starts = np.flatnonzero(starts_user)
    history_sizes = np.bincount(user_of_entry, block.parts <= SplitPart.PAST).astype(np.int64)

    # [groups]
    group_starts = np.flatnonzero(starts_group)
    group_sizes = np.diff(group_starts, append=len(starts_group))
    is_training = block.parts[group_starts] == SplitPart.TRAIN
    group_starts = group_starts[is_training]
    group_sizes = group_sizes[is_training]
    user_of_group = user_of_entry[group_starts]
    most_targets = (history_sizes[user_of_group] * _TARGET_SHARE).astype(np.int64)
    targets = np.minimum(group_sizes, most_targets.clip(1, MAX_TARGETS))
    context = block.context(group_starts)
    groups = TwoTowerExamples(
        context.size,
        context.bags,
        context.numbers,
        history_start=first_entry + history_starts[user_of_group],
        history_size=history_sizes[user_of_group],
        group_start=first_entry + group_starts,
        group_size=group_sizes,
        targets=targets,
    )

    # [examples]. A group is repeated until its targets add up to its size.
    repeats = (group_sizes + targets - 1) // targets
    copies = Bags.ranges(np.zeros(len(repeats), np.int64), repeats)
    group_of_example = copies.owners
    group_hashes = mix(block.contexts[group_starts][group_of_example], seed)
    shuffle_keys = mix(group_hashes + copies.ids.view(np.uint64)).view(np.int64)
    return RetrievalExamples(groups.take(group_of_example), shuffle_keys)
