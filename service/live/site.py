"""Scenarios, API keys and the token secret: small settings that each process keeps in memory.

Any change advances the head of `EVERY_MODEL`, which makes every process read them all again.
"""

import hashlib
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import sqlalchemy as sa
from pydantic import BaseModel

from recommender.errors import ConflictError, NotFoundError, quoted, suggest
from service.home import now
from service.live import tables
from service.live.log import LiveLog
from service.live.settings import EVERY_MODEL

KEY_PREFIX = "srk_"
MAX_KEYS = 1000
MAX_SCENARIOS = 200  # per model


class StoredKey(BaseModel):
    """An API key without its secret. Its fields are stored and public: do not rename them."""

    id: str
    created: str
    name: str
    scopes: list[str]
    models: list[str] | None = None
    fields: list[str] | None = None
    origins: list[str] | None = None


def key_hash(key: bytes) -> str:
    """Return a key's SHA-256. With 256 random bits, a key needs neither salt nor a slow hash."""
    return hashlib.sha256(key).hexdigest()


class SiteSettings:
    """One process's copy of the settings.

    Requests read the attributes without a lock, so each is replaced and never modified in place.
    """

    def __init__(self, log: LiveLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._serial: int | None = None
        self.scenarios: dict[str, dict[str, str]] = {}
        """Each scenario's JSON, by model and scenario name."""
        self.keys: dict[str, StoredKey] = {}
        """The API keys, by the hash of their secret."""
        self.keys_by_id: dict[str, StoredKey] = {}
        self.origins: frozenset[str] = frozenset()
        """The allowed origins of all keys together."""
        self.token_secret: str | None = None

    def follow(self, heads: Mapping[str, int] | None = None) -> None:
        serial = (self._log.heads() if heads is None else heads).get(EVERY_MODEL, 0)
        with self._lock:
            if serial != self._serial and (serial or self._serial):
                self._read()
            self._serial = serial

    def _read(self) -> None:
        with self._log.database.reading() as connection:
            scenarios: dict[str, dict[str, str]] = {}
            for model, name, request in connection.execute(sa.select(tables.scenarios)):
                scenarios.setdefault(model, {})[name] = request
            rows = connection.execute(sa.select(tables.keys)).all()
            secret = connection.scalar(sa.select(sa.func.min(tables.token_secrets.c.secret)))
        self.keys = {row.hash: StoredKey.model_validate_json(row.settings) for row in rows}
        self.keys_by_id = {key.id: key for key in self.keys.values()}
        self.origins = frozenset(each for key in self.keys.values() for each in key.origins or ())
        self.scenarios, self.token_secret = scenarios, secret

    def scenario(self, model: str, name: str) -> str:
        known = self.scenarios.get(model, {})
        if name not in known:
            raise NotFoundError(
                f"{model} has no scenario {quoted(name)}. {suggest(name, known)}", "scenario"
            )
        return known[name]

    def set_scenario(self, model: str, name: str, request: str) -> None:
        table = tables.scenarios
        others = sa.select(sa.func.count()).where(table.c.model == model, table.c.name != name)
        with self._changing() as connection:
            if connection.execute(others).scalar_one() >= MAX_SCENARIOS:
                raise ConflictError(f"{model} has {MAX_SCENARIOS} scenarios. Delete one first.")
            row = {"model": model, "name": name, "request": request}
            connection.execute(self._log.database.upsert(table), row)

    def remove_scenario(self, model: str, name: str) -> None:
        self.follow()
        self.scenario(model, name)
        with self._changing() as connection:
            connection.execute(sa.delete(tables.scenarios).filter_by(model=model, name=name))

    def add_key(self, settings: Mapping[str, object]) -> tuple[StoredKey, str]:
        """Create an API key, and return its record and its secret. Only a hash is stored."""
        key = StoredKey.model_validate({"id": secrets.token_hex(6), "created": now(), **settings})
        secret = KEY_PREFIX + secrets.token_urlsafe(32)
        row = {"id": key.id, "hash": key_hash(secret.encode()), "settings": key.model_dump_json()}
        count = sa.select(sa.func.count()).select_from(tables.keys)
        with self._changing() as connection:
            if connection.execute(count).scalar_one() >= MAX_KEYS:
                raise ConflictError(f"There are {MAX_KEYS:,} keys. Revoke one first.")
            connection.execute(sa.insert(tables.keys), row)
        return key, secret

    def remove_key(self, id: str) -> None:
        self.follow()
        if id not in self.keys_by_id:
            raise NotFoundError(f"There is no key {quoted(id)}.")
        with self._changing() as connection:
            connection.execute(sa.delete(tables.keys).filter_by(id=id))

    def make_token_secret(self) -> str:
        """Return the home's secret for signing tokens, creating it on first use."""
        if self.token_secret is None:
            with self._changing() as connection:
                if connection.scalar(sa.select(tables.token_secrets)) is None:
                    connection.execute(
                        sa.insert(tables.token_secrets), {"secret": secrets.token_hex(32)}
                    )
        assert self.token_secret is not None
        return self.token_secret

    @contextmanager
    def _changing(self) -> Iterator[sa.Connection]:
        """Yield an exclusive transaction on the settings, and reload them after it commits."""
        with self._log.database.writing() as connection:
            self._log.take_serials(connection, EVERY_MODEL, 1)
            yield connection
        self.follow()
