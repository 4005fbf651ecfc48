"""The evaluation task for retrieval: given a user's earlier events, which items came next?

Validation during training, the fitting of a blend, the report and `evaluate` all use it.
"""

from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import distinct, is_among
from recommender.features.schema import EventSettings
from recommender.log.histories import Histories, SplitPart, starts_run
from recommender.log.identity import EventKeys

_NEW_USERS_IN_SESSIONS = 0.7
_EVALUATED_PAIRS = 2 * 10**9


def evaluated_users(item_count: int) -> int:
    """Return the most users to evaluate. The first by key are taken, which is a random sample."""
    return min(20_000, max(4_000, _EVALUATED_PAIRS // item_count))


def is_session_log(is_new_user: np.ndarray) -> bool:
    """Return whether over 70% of the held-out users are new, which indicates session ids.

    When a log of sessions is split by time, nearly every user of the later rows is new.
    """
    return bool(is_new_user.sum() > _NEW_USERS_IN_SESSIONS * len(is_new_user))


@dataclass(frozen=True)
class Questions:
    """The inputs and targets for evaluating some users. Each field has one bag of items per user.

    A user whose `wanted` is empty is not evaluated.
    """

    shown: Bags
    """A new session's items before its last step. A model gets them as a request's `history`."""
    wanted: Bags
    wanted_new: Bags
    """`wanted` without the user's earlier items and `shown`. Both bags are distinct and sorted."""

    @staticmethod
    def of(
        earlier: Bags,
        later: Bags,
        baskets: np.ndarray | None,
        are_sessions: bool,
        may_ask: np.ndarray | bool = True,
    ) -> "Questions":
        """Build questions whose targets are the `later` positive events, in time order per user.

        `baskets` and `may_ask` have one value per event. `may_ask` marks the allowed targets.
        """
        is_shown = np.zeros(len(later.ids), bool)
        if are_sessions:
            is_shown = (earlier.lengths == 0)[later.owners] & ~_is_in_last_step(later, baskets)
        shown = later.where(is_shown)
        known = earlier.joined(shown)
        asked = later.where(~is_shown & may_ask)
        asked = asked.with_ids(asked.ids[np.lexsort((asked.ids, asked.owners))])
        pairs = EventKeys(asked.owners, asked.ids).hashes()
        is_first = starts_run(pairs)
        is_new = ~is_among(pairs, np.sort(EventKeys(known.owners, known.ids).hashes()))
        return Questions(shown, asked.where(is_first), asked.where(is_first & is_new))

    def with_keys(self, keys: np.ndarray) -> "Questions":
        """Return the same questions with a catalogue's keys in place of its positions."""
        return Questions(*(bags.with_ids(keys[bags.ids]) for bags in vars(self).values()))


def _is_in_last_step(events: Bags, baskets: np.ndarray | None) -> np.ndarray:
    """Return bool [events]: whether each event is in its user's last step.

    The last step is the last basket. Without baskets, or if the user has only one, it is the last
    event.
    """
    last = (events.lengths.cumsum() - 1)[events.owners]
    is_last = np.arange(len(last)) == last
    if baskets is None:
        return np.asarray(is_last)
    in_last_basket = baskets == baskets[last]
    return np.where(events.any(~in_last_basket)[events.owners], in_last_basket, is_last)


class HeldOutPart:
    """One held-out part of the stored histories. The earlier parts serve as each user's history."""

    def __init__(self, histories: Histories, part: SplitPart, settings: EventSettings) -> None:
        self._settings = settings
        self._histories = histories
        self._part = part
        entries = np.flatnonzero(histories.parts == part)
        self.users = distinct(histories.offsets.searchsorted(entries, "right") - 1)
        """The indices of the users who have entries in this part."""
        is_new_user = histories.parts[histories.offsets[self.users]] == part
        self.are_sessions = histories.times is not None and is_session_log(is_new_user)

    def questions(self, users: np.ndarray, may_ask: np.ndarray | None = None) -> Questions:
        """Return the users' questions in catalogue positions. `may_ask` is bool [all entries]."""
        histories = self._histories
        later = histories.positives(histories.entries(users, self._part, self._part))
        return Questions.of(
            histories.had(histories.entries(users, last=self._part - 1), self._settings),
            histories.items_of(later),
            None if histories.baskets is None else histories.baskets[later.ids],
            self.are_sessions,
            True if may_ask is None else may_ask[later.ids],
        )
