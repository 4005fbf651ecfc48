"""Who may call what."""

import hmac
import re
from collections.abc import Mapping

from fastapi import Response

from service.api.config import is_loopback
from service.api.problems import problem

_VERBS = "predict|lookup|recommend|similar|together|popular|explain"
_INFERENCE = re.compile(rf"/v1/models/[^/]+/({_VERBS})|/metrics")
_EVENTS = re.compile(rf"/v1/models/[^/]+/({_VERBS}|events)")


_PROXY_HEADERS = {b"forwarded", b"via", b"x-real-ip", b"cf-connecting-ip", b"true-client-ip"}


class AccessPolicy:
    """Checks a request's key: the admin key opens every route, and the other two a few.

    With no key set, only requests to localhost pass.
    """

    def __init__(self, admin_key: str, inference_key: str, events_key: str) -> None:
        self._admin_key = admin_key.encode()
        lesser = [(inference_key, _INFERENCE), (events_key, _EVENTS)]
        self._lesser_keys = [(key.encode(), paths) for key, paths in lesser if key]

    def refusal(self, path: str, headers: Mapping[bytes, bytes]) -> Response | None:
        """The error to reply with, or None if the request may go on."""
        if not (self._admin_key or self._lesser_keys):
            return self._refusal_without_keys(headers)
        if not path.startswith(("/v1", "/metrics")):
            return None  # probes, and pages that hold no data
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        key = key.strip() if scheme.lower() == b"bearer" else b""
        if self._admin_key and hmac.compare_digest(key, self._admin_key):
            return None
        opened = [paths for other, paths in self._lesser_keys if hmac.compare_digest(key, other)]
        if not opened:
            return problem(401, "Send a valid key as `Authorization: Bearer KEY`.")
        if any(paths.fullmatch(path) for paths in opened):
            return None
        if _EVENTS.fullmatch(path):
            return problem(403, "This route needs SHARDREC_EVENTS_KEY, or the admin key.")
        return problem(403, "This route needs the admin key, SHARDREC_ADMIN_KEY.")

    @staticmethod
    def _refusal_without_keys(headers: Mapping[bytes, bytes]) -> Response | None:
        """Keep out proxies and web pages. Host stops DNS rebinding, and Origin other sites."""
        for name in headers:
            if name in _PROXY_HEADERS or name.startswith(b"x-forwarded-"):
                message = (
                    "Without a key, a request may not come through a proxy. Set SHARDREC_ADMIN_KEY."
                )
                return problem(403, message, name.decode("latin-1").title())
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if not is_loopback(re.sub(r":\d+$", "", host)):
            return problem(403, "Without a key, only localhost may be the Host.", "Host")
        origin = headers.get(b"origin")
        if origin is not None and origin.decode("latin-1").partition("://")[2] != host:
            return problem(403, "Without a key, other sites may not call this server.", "Origin")
        return None
