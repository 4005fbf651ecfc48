"""What the evaluation of either kind of task finds, and whether the rows were truly new."""

from dataclasses import dataclass, field

import numpy as np

from recommender.errors import counted
from recommender.store.identities import is_in_histories
from recommender.store.result import Segment
from recommender.store.version_data import VersionData
from training.evaluate.metrics import Evaluation

_SUSPICIOUS_SHARE = 0.5


@dataclass
class Outcome:
    """By contender, the versions first."""

    users: int | None
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    segments: dict[str, dict[str, Segment]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def note_older_rows(self, version: int, data: VersionData, times: np.ndarray | None) -> None:
        if times is None or data.histories is None or not data.schema.events.has_clock:
            return
        older = int((times <= data.histories.newest()).sum())
        if older:
            self.notes.append(
                f"Version {version} has data that is newer than {counted(older, 'row')} here, "
                "which may flatter it."
            )

    def note_known_pairs(
        self, version: int, data: VersionData, users: np.ndarray, items: np.ndarray
    ) -> None:
        share = is_in_histories(data, users, items).mean()
        if share > _SUSPICIOUS_SHARE:
            self.notes.append(
                f"Version {version} has met the user with the item in {share:.0%} of these rows. "
                "If they are its own training rows, that flatters it."
            )
