"""Scenarios, keys and the secret of tokens: small settings that each process holds whole.

A change moves the head of `EVERY_MODEL`, at which every process reads them all again.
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
MAX_SCENARIOS = 200  # of a model


class StoredKey(BaseModel):
    """A key without its secret. It is stored, and shown by the REST API: rename no field."""

    id: str
    created: str
    name: str
    scopes: list[str]
    models: list[str] | None = None
    fields: list[str] | None = None
    origins: list[str] | None = None


def key_hash(key: bytes) -> str:
    """A key has 256 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(key).hexdigest()


class SiteSettings:
    """Requests read the attributes unlocked. Each is replaced whole."""

    def __init__(self, log: LiveLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._serial: int | None = None
        self.scenarios: dict[str, dict[str, str]] = {}
        """By model and name, each as JSON."""
        self.keys: dict[str, StoredKey] = {}
        """By hash."""
        self.keys_by_id: dict[str, StoredKey] = {}
        self.origins: frozenset[str] = frozenset()
        """Those of all keys."""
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
        """Return the key's record and its secret, of which only a hash is kept."""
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
        """Return the home's one secret, which the first token makes."""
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
        """One writer at a time. This process has the change when the block ends."""
        with self._log.database.writing() as connection:
            self._log.take_serials(connection, EVERY_MODEL, 1)
            yield connection
        self.follow()
