"""Writes the counts of lists, and reads them beside the lists that led to events."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from recommender.log.live_events import SERIALS_A_SECOND
from service.database.connections import Database
from service.home import Home
from service.live.list_ids import ANONYMOUS, Audience
from service.live.schema import LIVE
from service.live.tables import credits, lists, records, today

KEPT_DAYS = 90


@dataclass
class VersionCounts:
    """Histograms over one version's users. Each list without a user counts as a user's only one."""

    users_by_lists: dict[int, int] = field(default_factory=dict)
    """How many users have had so many lists."""
    credited: dict[str, dict[tuple[int, int], int]] = field(default_factory=dict)
    """By type of event: how many users have had so many lists, of which so many led to it."""
    anonymous: int = 0
    uncounted: int = 0
    """Lists that led to an event, and that no process has counted."""


class ListStore:
    """A row holds one user's lists from one version in one split, however many they were."""

    def __init__(self, home: Home, may_create: bool) -> None:
        """A replica writes these counts and nothing else, once the server has made the tables."""
        self._database = Database(home, LIVE, "rwc" if may_create else "rw")
        self._is_remote = bool(home.database_url)
        self._may_create = may_create

    def create_tables(self) -> None:
        if self._may_create:
            self._database.make_current()

    def takes_counts(self) -> bool:
        """Lists alone make no SQLite file: a home without live data may be on a network's disk."""
        if self._is_remote or self._database.exists():
            self.create_tables()
        return self._database.is_current()

    def add_lists(
        self,
        counts: Mapping[tuple[str, Audience], int],
        first_counted: Mapping[tuple[str, Audience], float],
    ) -> None:
        """Counts that began before their user was erased are left out. The times are in seconds."""
        day = today()
        since = int(min(first_counted.values()) * SERIALS_A_SECOND)
        erasures = sa.select(records.c.model, records.c.key, records.c.forgotten).where(
            records.c.model.in_({model for model, _ in counts}),
            records.c.serial > since,
            records.c.forgotten > since,
        )
        with self._database.writing() as connection:
            erased_at = {
                (model, key): serial / SERIALS_A_SECOND
                for model, key, serial in connection.execute(erasures)
            }
            # In one order for all processes, or two of them could each wait for the other's row.
            rows = [
                dict(audience._asdict(), model=model, lists=count, day=day)
                for (model, audience), count in sorted(counts.items())
                if first_counted[model, audience] > erased_at.get((model, audience.user_key), 0)
            ]
            if rows:
                self._database.insert_or_add(connection, lists, rows, summed="lists")

    def trim(self) -> None:
        """Drops the users who have had no list from a version for `KEPT_DAYS`."""
        oldest = today() - KEPT_DAYS
        with self._database.writing() as connection:
            connection.execute(sa.delete(lists).where(lists.c.day < oldest))
            same_audience = [column == credits.c[column.name] for column in lists.primary_key]
            last_day = sa.select(lists.c.day).where(*same_audience).scalar_subquery()
            connection.execute(sa.delete(credits).where(credits.c.day < oldest, last_day.is_(None)))

    def versions(self, model: str, most: int) -> list[int]:
        """The newest that have served lists. Each is one step through the index."""
        versions: list[int] = []
        newest = sa.select(sa.func.max(lists.c.version)).filter_by(model=model)
        if self._database.is_current():
            with self._database.reading() as connection:
                version = connection.scalar(newest)
                while version is not None and len(versions) < most:
                    versions.append(version)
                    version = connection.scalar(newest.where(lists.c.version < version))
        return versions

    def counts(
        self, model: str, versions: Collection[int], split: int | None
    ) -> dict[int, VersionCounts]:
        """Of one split, or with None of all lists."""
        counts = {version: VersionCounts() for version in sorted(versions)}
        if self._database.is_current():
            with self._database.reading() as connection:
                for version, of_version in counts.items():
                    _read(connection, {"model": model, "version": version}, split, of_version)
        return counts


def _read(
    connection: sa.Connection, where: dict[str, object], split: int | None, counts: VersionCounts
) -> None:
    """The credits are read first. Lists are only added, so none then lacks its user."""
    if split is not None:
        where = where | {"split": split}
    total = sa.cast(sa.func.sum(lists.c.lists), sa.BigInteger)
    by_user = sa.select(total.label("lists"), lists.c.user_key).filter_by(**where)
    served = by_user.group_by(lists.c.user_key).subquery()
    by_type = sa.select(credits.c.type, credits.c.user_key, sa.func.count().label("lists"))
    led = by_type.filter_by(**where).group_by(credits.c.type, credits.c.user_key).subquery()

    # A look-up for each, not a join: PostgreSQL has no statistics on a new split, takes it for a
    # few rows, and would loop over all pairs of them.
    of_user = sa.select(total).filter_by(**where).where(lists.c.user_key == led.c.user_key)
    keys = (led.c.type, led.c.user_key == ANONYMOUS, of_user.scalar_subquery(), led.c.lists)
    uncounted: dict[str, int] = {}
    for kind, is_anonymous, had, credited, users in _histogram(connection, led, keys):
        counted = min(credited, had or 0)
        uncounted[kind] = uncounted.get(kind, 0) + (credited - counted) * users
        if counted:
            histogram = counts.credited.setdefault(kind, {})
            cell = (1, 1) if is_anonymous else (had, counted)
            histogram[cell] = histogram.get(cell, 0) + (counted if is_anonymous else users)
    counts.uncounted = max(uncounted.values(), default=0)

    by_lists = counts.users_by_lists
    by_count = (served.c.user_key == ANONYMOUS, served.c.lists)
    for is_anonymous, had, users in _histogram(connection, served, by_count):
        if is_anonymous:
            counts.anonymous = had
            by_lists[1] = by_lists.get(1, 0) + had
        else:
            by_lists[had] = by_lists.get(had, 0) + users


def _histogram(
    connection: sa.Connection, rows: sa.FromClause, keys: tuple[sa.ColumnElement, ...]
) -> list[sa.Row]:
    """Each distinct combination of the keys, and after it how many rows have it."""
    labels = [key.label(f"key_{number}") for number, key in enumerate(keys)]
    named = sa.select(*labels).select_from(rows).subquery()
    return list(connection.execute(sa.select(named, sa.func.count()).group_by(*named.c)))
