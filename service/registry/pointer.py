"""A model's live pointer. It is one small file, so traffic changes atomically for all readers."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from recommender.store.manifest import DamagedError
from service.home import now
from service.registry.traffic import Split

_MAX_HISTORY = 100  # live versions, for rollbacks
_MAX_SPLITS = 50


@dataclass(frozen=True)
class Pointer:
    """A model's history of live versions and traffic splits. Each change returns a new pointer."""

    history: list[int] = field(default_factory=list)
    """The versions that have been live, in order. The last one is live now."""
    splits: list[Split] = field(default_factory=list)
    """The traffic splits, oldest first. Only the last can still be running."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            history = [*map(int, stored["before"]), int(stored["version"])]
            return cls(history, list(map(Split.model_validate, stored.get("splits", []))))
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, OverflowError, RecursionError, KeyError, TypeError):
            message = f"The live pointer of {path.parent.name} is damaged. Promote a version."
            raise DamagedError(message) from None

    def text(self) -> str:
        stored = {"version": self.history[-1], "before": self.history[-_MAX_HISTORY:-1]}
        splits = [split.model_dump(mode="json") for split in self.splits[-_MAX_SPLITS:]]
        return json.dumps(stored | ({"splits": splits} if splits else {}))

    @property
    def live(self) -> int | None:
        return self.history[-1] if self.history else None

    @property
    def split(self) -> Split | None:
        """The running traffic split, if any."""
        return self.splits[-1] if self.splits and self.splits[-1].until is None else None

    @property
    def served_versions(self) -> list[int]:
        """The live version, followed by the other versions of a running split."""
        in_split = self.split.shares if self.split else ()
        return list(dict.fromkeys([*self.history[-1:], *in_split]))

    def with_history(self, history: list[int]) -> Self:
        """Return a pointer with this history. Any split ends: the live version is for all users."""
        return replace(self.without_split(), history=history)

    def without_split(self) -> Self:
        if self.split is None:
            return self
        ended = self.split.model_copy(update={"until": now()})
        return replace(self, splits=[*self.splits[:-1], ended])

    def with_split(self, shares: Mapping[int, float]) -> Self:
        """Return a pointer with a running split of these shares.

        Changed shares start a new split. Pooling results across the change would confound the
        versions with the days on which they had more traffic.
        """
        if self.split and self.split.shares == shares:
            return self
        id = max([int(time.time()), *(split.id + 1 for split in self.splits)])
        begun = Split(id=id, shares=dict(shares), since=now())
        return replace(self, splits=[*self.without_split().splits, begun])
