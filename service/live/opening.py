"""Opens the live log. Only then is SQLAlchemy imported, which takes a while."""

from pathlib import Path
from typing import TYPE_CHECKING

from service.live.settings import database_url

if TYPE_CHECKING:
    from service.live.log import LiveLog


def open_log(home: Path, writable: bool) -> "LiveLog":
    """It connects only when it is used, and SQLite's file is made by the first write."""
    from service.live.database import LiveDatabase
    from service.live.log import LiveLog

    return LiveLog(LiveDatabase(home, database_url(), "rwc" if writable else "ro"))
