"""Who may call what."""

import hmac
import re
from collections.abc import Mapping

from fastapi import Response

from service.api.config import is_loopback
from service.api.problems import problem

_INFERENCE = re.compile(r"/v1/models/[^/]+/(predict|lookup|recommend|similar|explain)|/metrics")


class AccessPolicy:
    def __init__(self, admin_key: str, inference_key: str) -> None:
        self._admin, self._inference = admin_key.encode(), inference_key.encode()

    def refusal(self, path: str, headers: Mapping[bytes, bytes]) -> Response | None:
        if not (self._admin or self._inference):
            return self._foreign(headers)
        if not path.startswith(("/v1", "/metrics")):
            return None  # probes, and pages that hold no data
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        key = key.strip() if scheme.lower() == b"bearer" else b""
        if self._admin and hmac.compare_digest(key, self._admin):
            return None
        if not (self._inference and hmac.compare_digest(key, self._inference)):
            return problem(401, "Send a valid key as `Authorization: Bearer KEY`.")
        if _INFERENCE.fullmatch(path):
            return None
        return problem(403, "This route needs the admin key, SHARDREC_ADMIN_KEY.")

    @staticmethod
    def _foreign(headers: Mapping[bytes, bytes]) -> Response | None:
        """Without a key, a web page must not reach the server through its visitor's browser."""
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if not is_loopback(re.sub(r":\d+$", "", host)):
            return problem(403, "Without a key, only localhost may be the Host.", "Host")
        origin = headers.get(b"origin")
        if origin is not None and origin.decode("latin-1").partition("://")[2] != host:
            return problem(403, "Without a key, other sites may not call this server.", "Origin")
        return None
