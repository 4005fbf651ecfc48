"""Authentication and authorization: which routes a key or a token may call."""

import asyncio
import hmac
import re
from collections.abc import Mapping

from fastapi import Response

from recommender.errors import ForbiddenError, UnavailableError
from service.api.config import api_keys, events_key, is_loopback
from service.api.grants import ADMIN, Grant
from service.api.problems import UnauthorizedError
from service.api.tokens import TOKEN_PREFIX, RateLimit, read_token
from service.live.follower import Follower
from service.live.site import KEY_PREFIX, key_hash

Headers = Mapping[bytes, bytes]

_MODEL = "/v1/models/[^/]+"
_LISTS = rf"\w+ {_MODEL}/(recommend|similar|together|popular|search|page)"
_EVENTS = rf"POST {_MODEL}/(events|segment|users/.+/merge)"
# The methods and paths that each scope allows. Every other route needs `admin`.
_ROUTES = {
    "lists": rf"{_LISTS}|POST /v1/tokens",
    "predict": rf"\w+ {_MODEL}/(predict|explain|lookup)",
    "events": rf"{_EVENTS}|POST /v1/tokens",
    "catalogue": rf"GET {_MODEL}/(items(/.*)?|item-values)|PATCH {_MODEL}/(items|users)",
    "jobs": (
        r"\w+ /v1/(jobs|data)(/.*)?|POST /v1/(drafts|samples|job-files)"
        r"|GET /v1/(models|model-summaries)"
        rf"|\w+ {_MODEL}(/(schedule|export|evaluate|live|rollback|traffic|online|drift))?"
        rf"|\w+ {_MODEL}/versions/[^/]+(/job-file)?"
    ),
    "metrics": r"\w+ /metrics",  # only SHARDREC_API_KEY has this one
}
_OPENED = {scope: re.compile(routes, re.DOTALL) for scope, routes in _ROUTES.items()}
_FOR_TOKENS = re.compile(f"{_LISTS}|{_EVENTS}", re.DOTALL)
_NAMED_MODEL = re.compile("/v1/models/([^/]+)|/v1/data/([^/]*)")
# Routes that a model-restricted key may not use. Uploading a version is one, because the version
# could claim to have been trained on any source and so unlock it: see `own_data.py`.
_WHOLE_HOME = re.compile(
    rf"/v1/(keys|users)\b|/metrics|/v1/data/.*\.\.|{_MODEL}/versions$", re.DOTALL
)
_PROXY_HEADERS = {b"forwarded", b"via", b"x-real-ip", b"cf-connecting-ip", b"true-client-ip"}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "authorization, content-type",
    "Access-Control-Max-Age": "7200",
}
_CATCH_UP_SECONDS = 1.0


class AccessPolicy:
    """Identifies a request's key or token, and refuses routes outside its scopes.

    If no key is set in the environment, only requests to localhost are accepted, and they need no
    key.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._site = follower.site
        self.rate_limit = RateLimit()
        admin, inference = api_keys()
        grants = [
            (admin, ADMIN),
            (events_key(), Grant(["lists", "predict", "events"])),
            (inference, Grant(["lists", "predict", "metrics"])),
        ]
        self._of_environment = [(key.encode(), grant) for key, grant in grants if key]

    async def grant(self, method: str, path: str, headers: Headers) -> Grant:
        key = _bearer(headers)
        is_token = key.startswith(TOKEN_PREFIX.encode())
        if not self._of_environment:
            _require_local(headers, may_cross_origins=is_token)
        if not path.startswith(("/v1", "/metrics")):
            return Grant([])  # probes, and pages that hold no data
        grant = await self._identify(key)

        route = f"{method} {path}"
        if grant.person:
            self.rate_limit.take(grant)
            _require_origin(grant, headers)
            if not _FOR_TOKENS.fullmatch(route):
                raise ForbiddenError("A token may only ask for lists and send events.")
        if "admin" not in grant.scopes and not any(
            _OPENED[each].fullmatch(route) for each in grant.scopes
        ):
            raise ForbiddenError(_needed_for(route))
        if grant.models is not None:
            if _WHOLE_HOME.match(path):
                raise ForbiddenError("This route needs a key with access to all models.")
            if named := _NAMED_MODEL.match(path):  # an upload goes into its model's folder
                grant.require_model(named[1] or named[2])
        return grant

    async def _identify(self, key: bytes) -> Grant:
        grants = [grant for other, grant in self._of_environment if hmac.compare_digest(key, other)]
        if len(grants) > 1:  # one key is in several variables
            return Grant({scope for grant in grants for scope in grant.scopes})
        if grants:
            return grants[0]
        if key.startswith((KEY_PREFIX.encode(), TOKEN_PREFIX.encode())):
            if grant := self._stored(key):
                return grant
            # Another process may have just created the key.
            round = asyncio.wrap_future(self._follower.catch_up())
            await asyncio.wait([round], timeout=_CATCH_UP_SECONDS)
            if grant := self._stored(key):
                return grant
            if self._follower.problem or not round.done():
                raise UnavailableError("Keys cannot be read from the database just now.")
        elif not self._of_environment:
            return ADMIN
        raise UnauthorizedError("Send a valid key as `Authorization: Bearer KEY`.")

    def _stored(self, key: bytes) -> Grant | None:
        if key.startswith(TOKEN_PREFIX.encode()):
            return read_token(self._site, key.decode("latin-1"))
        stored = self._site.keys.get(key_hash(key))
        return Grant.of_key(stored) if stored else None

    def preflight(self, method: str, headers: Headers) -> Response | None:
        """Return the reply to a CORS preflight from an allowed origin, or else None.

        A preflight carries no token, so the origin may belong to any stored key.
        """
        is_asking = method == "OPTIONS" and b"access-control-request-method" in headers
        if is_asking and headers.get(b"origin", b"").decode("latin-1") in self._site.origins:
            return Response(status_code=204, headers=_PREFLIGHT)
        return None

    def cors_headers(self, method: str, headers: Headers) -> list[tuple[bytes, bytes]]:
        """Return the CORS headers for a token's request from any stored key's origin.

        Error replies get them too, so that the page can read why it was refused.
        """
        origin = headers.get(b"origin")
        if origin is None or origin.decode("latin-1") not in self._site.origins:
            return []
        if method != "OPTIONS" and not _bearer(headers).startswith(TOKEN_PREFIX.encode()):
            return []
        exposed = (b"access-control-expose-headers", b"retry-after")
        return [(b"access-control-allow-origin", origin), (b"vary", b"origin"), exposed]


def _bearer(headers: Headers) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _needed_for(route: str) -> str:
    scope = next((scope for scope, routes in _OPENED.items() if routes.fullmatch(route)), "metrics")
    if scope == "metrics":
        return "This route needs the admin key, SHARDREC_ADMIN_KEY."
    more = " SHARDREC_EVENTS_KEY," if scope == "events" else ""
    return f"This route needs a key with the scope `{scope}`,{more} or the admin key."


def _is_cross_origin(headers: Headers) -> bool:
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host", b"localhost")


def _require_origin(grant: Grant, headers: Headers) -> None:
    allowed = (grant.key and grant.key.origins) or ()
    if _is_cross_origin(headers) and headers[b"origin"].decode("latin-1") not in allowed:
        raise ForbiddenError(
            "is not among the `origins` of the key that made this token.", "Origin"
        )


def _require_local(headers: Headers, may_cross_origins: bool) -> None:
    """Raise ForbiddenError if the request came through a proxy or from another site's page.

    The Host check stops DNS rebinding, and the Origin check stops cross-site requests.
    """
    for name in headers:
        if name in _PROXY_HEADERS or name.startswith(b"x-forwarded-"):
            message = (
                "Without a key, a request may not come through a proxy. Set SHARDREC_ADMIN_KEY."
            )
            raise ForbiddenError(message, name.decode("latin-1").title())
    host = headers.get(b"host", b"localhost").decode("latin-1")
    if not is_loopback(re.sub(r":\d+$", "", host)):
        raise ForbiddenError("Without a key, only localhost may be the Host.", "Host")
    if _is_cross_origin(headers) and not may_cross_origins:
        raise ForbiddenError("Without a key, other sites may not call this server.", "Origin")
