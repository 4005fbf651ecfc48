"""Settings for live data. This module imports no database library, so it is cheap to import."""

import os

from recommender.errors import InputError
from service.home import Home

OVERLAY_VARIABLE = "SHARDREC_OVERLAY_EVENTS"
# A pseudo-model in the log, whose records are the users erased from the whole home. Its head also
# tracks changes to the settings in `site.py`.
EVERY_MODEL = "*"
SQLITE_FILE = "live.sqlite"
_OVERLAY_EVENTS = 5_000_000


def max_overlay_events() -> int:
    given = os.environ.get(OVERLAY_VARIABLE, "").strip() or str(_OVERLAY_EVENTS)
    if not (given.isdecimal() and len(given) < 12 and int(given) > 0):
        raise InputError("should be a whole number above 0.", OVERLAY_VARIABLE)
    return int(given)


def has_log(home: Home) -> bool:
    """Return whether the home may have live data: it uses PostgreSQL or has the SQLite file."""
    home.require_url_if_marked()
    return bool(home.database_url) or (home.path / SQLITE_FILE).exists()
