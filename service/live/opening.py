"""Opens the live log, and defers the slow import of SQLAlchemy until then."""

from typing import TYPE_CHECKING

from service.home import Home

if TYPE_CHECKING:
    from service.live.log import LiveLog


def open_log(home: Home, writable: bool) -> "LiveLog":
    """Return the home's live log. It connects lazily; the first write creates the SQLite file."""
    from service.database.connections import Database
    from service.live.log import LiveLog
    from service.live.schema import LIVE

    return LiveLog(Database(home, LIVE, "rwc" if writable else "ro"))
