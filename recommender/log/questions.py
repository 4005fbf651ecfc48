"""Turns held-out entries into questions: given what a user had before, which items came next?

Validation during training, the fitting of a blend and the report all ask the same questions.
"""

from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import is_among
from recommender.log.histories import Histories, SplitPart

_SESSION_LOG_STRANGERS = 0.7  # of the users who have held-out entries


@dataclass(frozen=True)
class HeldOutCases:
    """A question for each of some users. It may have no right answer: see `has_answer`."""

    known: Bags
    """The entries that a model is shown, oldest first."""
    wanted: Bags
    """The distinct catalogue positions that it should find."""

    @property
    def has_answer(self) -> np.ndarray:
        return self.wanted.lengths > 0


class CaseMaker:
    """For one held-out part. A user is known by the parts before it, and by nothing later.

    The exception is a log of sessions that is cut by time, where nearly every held-out user is new.
    Such a user's last step is wanted, and their earlier steps in this part are known.
    """

    def __init__(
        self, histories: Histories, part: SplitPart, may_ask: np.ndarray | None = None
    ) -> None:
        """With `may_ask`, bool [entries], only those entries of the part can be right answers."""
        self._may_ask = may_ask
        self._histories = histories
        self._part = part
        entries = np.flatnonzero(histories.parts == part)
        self.users = np.unique(histories.offsets.searchsorted(entries, "right") - 1)
        """Those who have entries in the part."""
        is_stranger = histories.parts[histories.offsets[self.users]] == part
        self.judges_sessions = histories.times is not None and is_session_log(is_stranger)

    def cases(self, users: np.ndarray, count_repeats: bool) -> HeldOutCases:
        histories = self._histories
        entries = histories.entries(users, last=self._part)
        is_asked = histories.parts[entries.ids] == self._part
        if self.judges_sessions:
            is_stranger = ~entries.any(~is_asked)
            is_asked &= ~is_stranger[entries.owners] | is_in_last_step(entries, histories.baskets)
        known = entries.where(~is_asked)
        if self._may_ask is not None:
            is_asked &= self._may_ask[entries.ids]
        asked = histories.items_of(histories.positives(entries.where(is_asked)))

        # Each (user, item) pair as one number.
        pairs = np.unique(asked.owners << 32 | asked.ids)
        if not count_repeats:
            known_pairs = np.sort(known.owners << 32 | histories.items[known.ids])
            pairs = pairs[~is_among(pairs, known_pairs)]
        lengths = np.bincount(pairs >> 32, minlength=len(users))
        return HeldOutCases(known, Bags(pairs & 0xFFFFFFFF, offsets_of(lengths)))


def is_session_log(is_stranger: np.ndarray) -> bool:
    """From bool [held-out users]: whether nothing earlier is known of them."""
    return bool(is_stranger.sum() > _SESSION_LOG_STRANGERS * len(is_stranger))


def is_in_last_step(entries: Bags, baskets: np.ndarray | None) -> np.ndarray:
    """bool [entries.ids]. A step is one event, or a basket unless that is all a user has.

    `entries` has each user's in order, as indices into `baskets`.
    """
    assert entries.offsets is not None
    last_entry = entries.ids[entries.offsets[1:] - 1][entries.owners]
    is_last = entries.ids == last_entry
    if baskets is None:
        return np.asarray(is_last)
    in_last_basket = baskets[entries.ids] == baskets[last_entry]
    has_other_baskets = entries.any(~in_last_basket)
    return np.where(has_other_baskets[entries.owners], in_last_basket, is_last)
