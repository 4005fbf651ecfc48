"""The result of an evaluation on newer data, with warnings if the rows were not really new."""

from dataclasses import dataclass, field

import numpy as np

from recommender.errors import counted
from recommender.log.identity import EventKeys
from recommender.store.result import Segment
from recommender.store.version import StoredVersion
from training.evaluate.held_out import held_out_hashes
from training.evaluate.metrics import Evaluation
from training.read.source import FileSource

_SUSPICIOUS_SHARE = 0.5


@dataclass
class Outcome:
    """Evaluations and segments by version or baseline name, with the versions first."""

    users: int | None
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    segments: dict[str, dict[str, Segment]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def note_own_rows(
        self,
        version: StoredVersion,
        columns: list[str],
        hashes: np.ndarray,
        sources: list[FileSource],
    ) -> None:
        """Add a warning if the files seem to contain the version's training rows.

        A version does not store those rows, so this looks for its validation rows, which came from
        the same files.
        """
        paths = version.spec.data.train or []
        is_own = any(source.file.name in paths for source in sources)
        own = held_out_hashes(version.folder, ["valid"], columns)
        if len(own) and not version.spec.data.valid:
            is_own = np.isin(own, hashes).mean() > _SUSPICIOUS_SHARE
        if is_own:
            self.notes.append(
                f"These files seem to hold the training rows of version {version.number}, so its "
                "metrics are too good. Give it only rows that came later."
            )

    def note_older_rows(self, version: StoredVersion, times: np.ndarray | None) -> None:
        data = version.data
        if times is None or data.histories is None or not data.schema.events.has_clock:
            return
        older = int((times <= data.histories.newest()).sum())
        if older:
            self.notes.append(
                f"Version {version.number} has data that is newer than {counted(older, 'row')} "
                "here, so its metrics may be too good."
            )

    def note_known_pairs(
        self, version: StoredVersion, users: np.ndarray, items: np.ndarray
    ) -> None:
        data = version.data
        share = 0 if data.histories is None else data.log.contains(EventKeys(users, items)).mean()
        if share > _SUSPICIOUS_SHARE:
            self.notes.append(
                f"Version {version.number} has already seen the user and item pair of {share:.0%} "
                "of these rows. If they are its own training rows, its metrics are too good."
            )
