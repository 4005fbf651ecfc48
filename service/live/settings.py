"""How live data is set up. This imports no database library, so any command may ask."""

import os

from recommender.errors import InputError
from service.home import Home

OVERLAY_VARIABLE = "SHARDREC_OVERLAY_EVENTS"
# In the log, its records are the users who were erased from the whole home. See also `site.py`.
EVERY_MODEL = "*"
SQLITE_FILE = "live.sqlite"
_OVERLAY_EVENTS = 5_000_000


def max_overlay_events() -> int:
    given = os.environ.get(OVERLAY_VARIABLE, "").strip() or str(_OVERLAY_EVENTS)
    if not (given.isdecimal() and len(given) < 12 and int(given) > 0):
        raise InputError("should be a whole number above 0.", OVERLAY_VARIABLE)
    return int(given)


def has_log(home: Home) -> bool:
    """False for a home that has never had live data."""
    home.require_url_if_marked()
    return bool(home.database_url) or (home.path / SQLITE_FILE).exists()
