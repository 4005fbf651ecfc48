"""A split of a model's users among its versions."""

import math
from collections.abc import Mapping

from pydantic import BaseModel
from xxhash import xxh3_64_intdigest

from recommender.errors import InputError

MAX_SPLIT_VERSIONS = 10


class Split(BaseModel):
    """A traffic split. Its fields are stored in the live pointer and public: do not rename them."""

    id: int
    """Its start in epoch seconds, increased if needed to be unique. Lists are counted by it."""
    shares: dict[int, float]
    """Each version's share of the users, sorted by version."""
    since: str
    until: str | None = None

    def version_for(self, name: str, user: str) -> int:
        """Return the version for a user, by hashing them to a point in [0, 1).

        Each version covers an interval as long as its share. The hash includes the version numbers
        but not the shares. So with two versions, raising one's share takes none of its users away,
        and a split of other versions assigns the users independently of the last test.
        """
        text = f"{name} {list(self.shares)} {user}"
        point = xxh3_64_intdigest(text.encode()) / 2**64
        for version, share in self.shares.items():
            point -= share
            if point < 0:
                return version
        return max(self.shares, key=self.shares.__getitem__)  # the shares may sum to just under 1


def checked_shares(shares: Mapping[int, float]) -> dict[int, float]:
    total = math.fsum(shares.values())
    if abs(total - 1) > 1e-3:
        raise InputError(f"should add up to 1, not {total:g}.", "shares")
    return dict(sorted(shares.items()))
