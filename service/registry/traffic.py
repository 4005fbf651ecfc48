"""A split of a model's users among its versions."""

import math
from collections.abc import Mapping

from pydantic import BaseModel
from xxhash import xxh3_64_intdigest

from recommender.errors import InputError

MAX_SPLIT_VERSIONS = 10


class Split(BaseModel):
    """It is stored in the live pointer, and shown by the REST API: rename no field."""

    id: int
    """The second since 1970 at which it began, or later. Lists are counted by it."""
    shares: dict[int, float]
    """By rising version."""
    since: str
    until: str | None = None

    def version_for(self, name: str, user: str) -> int:
        """Each user has a fixed point in [0, 1), and the versions share that line out.

        The point stays while the versions do, so raising one's share of two takes none of its
        users away. Other versions draw the points anew, so that no test inherits the last one's.
        """
        text = f"{name} {list(self.shares)} {user}"
        point = xxh3_64_intdigest(text.encode()) / 2**64
        for version, share in self.shares.items():
            point -= share
            if point < 0:
                return version
        return max(self.shares, key=self.shares.__getitem__)  # what rounding has left over


def checked_shares(shares: Mapping[int, float]) -> dict[int, float]:
    total = math.fsum(shares.values())
    if abs(total - 1) > 1e-3:
        raise InputError(f"should add up to 1, not {total:g}.", "shares")
    return dict(sorted(shares.items()))
