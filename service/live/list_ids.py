"""List ids, which encode who got a list from which version, so crediting it needs no lookup."""

import random
import re
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

from xxhash import xxh32_intdigest

from embeddings.keys import MISSING_KEY
from recommender.config.section import NAME_PATTERN

NO_SPLIT = 0
ANONYMOUS = MISSING_KEY
_FIELDS = struct.Struct(">IIqq")  # stored events contain these ids: never change it
_SCENARIO = re.compile(f"{NAME_PATTERN}|")  # the scenario's name, if any, follows the fields
_CHECK_BYTES = 4
_SEPARATOR = "."


class Audience(NamedTuple):
    """The key by which served lists are counted."""

    version: int
    split: int
    """The id of the traffic split that chose the version, or `NO_SPLIT`."""
    user_key: int
    """The user's key, or `ANONYMOUS` for a request that names no user."""
    scenario: str = ""


def new_list_id(audiences: dict[str, Audience]) -> str:
    """Return a new id with one part for each model that made the list: two with `rerank`."""
    serial = random.getrandbits(63)
    parts = []
    for model, audience in audiences.items():
        fields = _FIELDS.pack(*audience[:3], serial) + audience.scenario.encode()
        parts.append(urlsafe_b64encode(fields + _check(model, fields)).decode().rstrip("="))
    return _SEPARATOR.join(parts)


def read_list_id(model: str, list_id: str) -> tuple[Audience, int] | None:
    """Return a list's audience and its random serial, or None if the id is not this model's."""
    for part in list_id.split(_SEPARATOR, 2):
        try:
            raw = urlsafe_b64decode(part + "==")
        except ValueError:
            continue
        fields, check = raw[:-_CHECK_BYTES], raw[-_CHECK_BYTES:]
        scenario = fields[_FIELDS.size :].decode("latin-1")
        is_whole = len(fields) >= _FIELDS.size and _SCENARIO.fullmatch(scenario)
        if is_whole and check == _check(model, fields):
            version, split, user_key, serial = _FIELDS.unpack_from(fields)
            return Audience(version, split, user_key, scenario), serial
    return None


def _check(model: str, fields: bytes) -> bytes:
    """Return a checksum. It catches only mistakes: the events key can invent events anyway."""
    return xxh32_intdigest(model.encode() + fields).to_bytes(_CHECK_BYTES)
