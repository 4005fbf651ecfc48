"""The server's settings. Worker processes receive them in one environment variable."""

import ipaddress
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

CONFIG_VARIABLE = "_SHARDREC_SERVER"
MAX_BODY_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 100 << 30
_UPLOAD = re.compile(r"PUT/v1/data/|POST/v1/models/[^/]+/versions$")


class ServerConfig(BaseModel):
    """The options of `shardrec serve` that each worker process needs."""

    home: Path
    data_root: Path
    allowed_urls: tuple[str, ...] = ()
    role: Literal["all", "inference"] = "all"
    ray_address: str | None = None
    device: Literal["cpu", "cuda"] = "cpu"


def is_upload(scope: Mapping[str, Any]) -> bool:
    """Return whether the request's body is streamed to storage instead of read into memory."""
    return bool(_UPLOAD.match(scope["method"] + scope["path"]))


def api_keys() -> tuple[str, str]:
    """Return the admin key and the inference key. A key that is not set is an empty string."""
    admin = os.environ.get("SHARDREC_ADMIN_KEY", "").strip()
    inference = os.environ.get("SHARDREC_API_KEY", "").strip()
    return admin, inference


def events_key() -> str:
    return os.environ.get("SHARDREC_EVENTS_KEY", "").strip()


def has_keys() -> bool:
    return any(api_keys()) or bool(events_key())


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
