"""The permissions of a request's key or token. `access.py` builds them and routes check them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Depends, Request

from embeddings.keys import canonical_id
from recommender.data.frame import fold
from recommender.errors import ForbiddenError, quoted
from service.live.site import StoredKey

Scope = Literal["lists", "predict", "events", "catalogue", "jobs", "admin"]
IN_SCOPE = "shardrec.grant"  # its key in a request's ASGI scope


@dataclass(frozen=True)
class Person:
    """The user and visitor that a token was issued for. At least one of the ids is set."""

    user: str | None
    visitor: str | None


@dataclass(frozen=True)
class Grant:
    """The permissions of a key or a token. None in `models` or `fields` means no restriction."""

    scopes: Collection[str]
    models: Collection[str] | None = None
    fields: frozenset[str] | None = None
    """The names of the item fields that it may read, normalized with `fold`."""
    key: StoredKey | None = None
    """The stored key. None for a key from the environment, and for that key's tokens."""
    person: Person | None = None
    """The person that a token was issued for. None for a key."""

    @staticmethod
    def of_key(key: StoredKey) -> "Grant":
        fields = None if key.fields is None else frozenset(map(fold, key.fields))
        return Grant(key.scopes, key.models, fields, key)

    def has_model(self, name: str) -> bool:
        return self.models is None or name in self.models

    def require_model(self, name: str, field: str | None = None) -> None:
        if not self.has_model(name):
            raise ForbiddenError(f"This {self._noun} is not for the model {quoted(name)}.", field)

    def can_read(self, column: str) -> bool:
        return self.fields is None or fold(column) in self.fields

    def require_readable(self, column: str, field: str) -> None:
        """Raise ForbiddenError if the column may not be read, without revealing if it exists."""
        if not self.can_read(column):
            raise ForbiddenError(f"this {self._noun} may not read {quoted(column)}.", field)

    def person_in(self, given: Mapping[str, Any], place: str = "") -> dict[str, Any]:
        """Return the `user` and `visitor` of a request or an event.

        For a token, return the token's ids, and raise ForbiddenError if `given` names others.
        `place` is a prefix for that error's field.
        """
        ids = {key: given.get(key) for key in ("user", "visitor")}
        if self.person is None:
            return ids
        for key, own in vars(self.person).items():
            if canonical_id(ids[key]) not in (None, own):
                raise ForbiddenError("is not the one that this token is for.", place + key)
        return dict(vars(self.person))

    @property
    def _noun(self) -> str:
        return "token" if self.person else "key"


ADMIN = Grant(["admin"])


async def grant_of(request: Request) -> Grant:
    grant: Grant = request.scope[IN_SCOPE]
    return grant


Granted = Annotated[Grant, Depends(grant_of)]
