"""Opens the live log. Only then is SQLAlchemy imported, which takes a while."""

from typing import TYPE_CHECKING

from service.home import Home

if TYPE_CHECKING:
    from service.live.log import LiveLog


def open_log(home: Home, writable: bool) -> "LiveLog":
    """It connects only when it is used, and SQLite's file is made by the first write."""
    from service.database.connections import Database
    from service.live.log import LiveLog
    from service.live.schema import LIVE

    return LiveLog(Database(home, LIVE, "rwc" if writable else "ro"))
