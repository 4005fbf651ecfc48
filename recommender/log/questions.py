"""What retrieval is judged by: given what a user had before, which items came next?

Validation during training, the fitting of a blend, the report and `evaluate` all ask these.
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
    """Return how many users are asked at most. They are the first by key, a fair sample."""
    return min(20_000, max(4_000, _EVALUATED_PAIRS // item_count))


def is_session_log(is_new_user: np.ndarray) -> bool:
    """In a log of sessions that is cut by time, nearly every user of the later rows is new."""
    return bool(is_new_user.sum() > _NEW_USERS_IN_SESSIONS * len(is_new_user))


@dataclass(frozen=True)
class Questions:
    """Each field has a bag of items for each user. A user with an empty `wanted` is not judged."""

    shown: Bags
    """What a new session did before its last step. A model gets it as a request's `history`."""
    wanted: Bags
    wanted_new: Bags
    """These two are distinct and sorted. The second lacks what the user has had or is shown."""

    @staticmethod
    def of(
        earlier: Bags,
        later: Bags,
        baskets: np.ndarray | None,
        are_sessions: bool,
        may_ask: np.ndarray | bool = True,
    ) -> "Questions":
        """Ask for the items of the `later` positive events, which are in order for each user.

        `baskets` and `may_ask` have a value for each of those events.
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
    """Return bool [events]. A step is one event, or a basket unless that is all a user has."""
    last = (events.lengths.cumsum() - 1)[events.owners]
    is_last = np.arange(len(last)) == last
    if baskets is None:
        return np.asarray(is_last)
    in_last_basket = baskets == baskets[last]
    return np.where(events.any(~in_last_basket)[events.owners], in_last_basket, is_last)


class HeldOutPart:
    """The entries of one part of stored histories. A user is known by the parts before it."""

    def __init__(self, histories: Histories, part: SplitPart, settings: EventSettings) -> None:
        self._settings = settings
        self._histories = histories
        self._part = part
        entries = np.flatnonzero(histories.parts == part)
        self.users = distinct(histories.offsets.searchsorted(entries, "right") - 1)
        """The numbers of those who have entries in the part."""
        is_new_user = histories.parts[histories.offsets[self.users]] == part
        self.are_sessions = histories.times is not None and is_session_log(is_new_user)

    def questions(self, users: np.ndarray, may_ask: np.ndarray | None = None) -> Questions:
        """Return them in catalogue positions. `may_ask` is bool [all entries]."""
        histories = self._histories
        later = histories.positives(histories.entries(users, self._part, self._part))
        return Questions.of(
            histories.had(histories.entries(users, last=self._part - 1), self._settings),
            histories.items_of(later),
            None if histories.baskets is None else histories.baskets[later.ids],
            self.are_sessions,
            True if may_ask is None else may_ask[later.ids],
        )
