"""Tokens for one person's browser: signed JWTs, which no process has to store."""

import math
import time
from collections import OrderedDict

import jwt

from service.api.grants import Grant, Person
from service.api.problems import TooOftenError, UnauthorizedError
from service.live.site import SiteSettings

TOKEN_PREFIX = "srt_"
CALLS_A_SECOND = 10
MOST_CALLS_AT_ONCE = 60
_SCOPES = ("lists", "events")
_ALGORITHM = "HS256"
_LIMITED_PEOPLE = 100_000  # above this, the least recently active person's bucket is dropped


def new_token(secret: str, issuer: Grant, model: str, person: Person, seconds: int) -> str:
    """Return a signed token. `client/js` reads its `seconds` claim to renew it in time."""
    scopes = [each for each in _SCOPES if each in issuer.scopes or "admin" in issuer.scopes]
    claims = {"model": model, "scopes": scopes, "key": issuer.key and issuer.key.id}
    life = {"seconds": seconds, "exp": math.ceil(time.time()) + seconds}
    return TOKEN_PREFIX + jwt.encode(claims | life | vars(person), secret, _ALGORITHM)


def read_token(site: SiteSettings, token: str) -> Grant | None:
    """Return a token's grant, or raise UnauthorizedError if it is invalid or has expired.

    Return None if this process lacks the signing secret or the issuing key. The key may have been
    revoked, or not yet read from the database.
    """
    if site.token_secret is None:
        return None
    try:
        claims = jwt.decode(token.removeprefix(TOKEN_PREFIX), site.token_secret, [_ALGORITHM])
    except jwt.ExpiredSignatureError:
        raise UnauthorizedError("The token has expired. Get a new one.") from None
    except jwt.InvalidTokenError:
        raise UnauthorizedError("The token is not valid.") from None
    key = site.keys_by_id.get(claims["key"])
    if claims["key"] and key is None:
        return None
    # Anyone can read what a browser is sent, so a token has only the fields that its key lists.
    fields = (key and Grant.of_key(key).fields) or frozenset()
    person = Person(claims["user"], claims["visitor"])
    return Grant(claims["scopes"], [claims["model"]], fields, key, person)


class RateLimit:
    """A token-bucket rate limiter per person and process. Getting a new JWT does not refill it."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[object, float] = OrderedDict()

    def take(self, grant: Grant, calls: int = 1) -> None:
        assert grant.person is not None
        who, now = grant.person.user or (grant.person.visitor,), time.monotonic()
        full_at = max(now, self._full_at.get(who, now)) + calls / CALLS_A_SECOND
        if full_at > now + MOST_CALLS_AT_ONCE / CALLS_A_SECOND:
            raise TooOftenError(f"A token may make {CALLS_A_SECOND} calls a second.")
        self._full_at[who] = full_at
        self._full_at.move_to_end(who)
        if len(self._full_at) > _LIMITED_PEOPLE:
            self._full_at.popitem(last=False)
