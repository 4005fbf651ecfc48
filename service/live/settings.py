"""How live data is set up. This imports no database library, so any command may ask."""

import os
from pathlib import Path

from recommender.errors import InputError, ShardrecError

URL_VARIABLE = "SHARDREC_DATABASE_URL"
PASSWORD_FILE_VARIABLE = "SHARDREC_DATABASE_PASSWORD_FILE"
OVERLAY_VARIABLE = "SHARDREC_OVERLAY_EVENTS"
EVERY_MODEL = "*"  # in the log, its records are the users who were erased from the whole home
SQLITE_FILE = "live.sqlite"
POSTGRESQL_MARK = "live.postgresql"
_OVERLAY_EVENTS = 5_000_000


class DatabaseAwayError(ShardrecError):
    """The live log cannot be read or written just now."""


def database_url() -> str:
    """Empty for SQLite in the home."""
    return os.environ.get(URL_VARIABLE, "").strip()


def max_overlay_events() -> int:
    given = os.environ.get(OVERLAY_VARIABLE, "").strip() or str(_OVERLAY_EVENTS)
    if not (given.isdecimal() and len(given) < 12 and int(given) > 0):
        raise InputError("should be a whole number above 0.", OVERLAY_VARIABLE)
    return int(given)


def has_log(home: Path) -> bool:
    """False for a home that has never had live data."""
    require_url_if_marked(home)
    return bool(database_url()) or (home / SQLITE_FILE).exists()


def require_url_if_marked(home: Path) -> None:
    """Without the URL, hidden items would be listed and forgotten users learnt, in silence."""
    if (home / POSTGRESQL_MARK).exists() and not database_url():
        raise InputError(
            "is not set, but this home's live data is in PostgreSQL. To do without that data, "
            f"remove {home / POSTGRESQL_MARK}.",
            URL_VARIABLE,
        )
