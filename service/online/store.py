"""Stores the counts of served lists, and reads them with the events credited to those lists."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import product

import sqlalchemy as sa

from recommender.log.live_events import SERIALS_A_SECOND
from service.database.connections import Database
from service.home import Home
from service.live.list_ids import ANONYMOUS, Audience
from service.live.schema import LIVE
from service.live.tables import credits, lists, records, today, values

KEPT_DAYS = 90
ALL_LISTS = ""  # in place of a scenario's name


@dataclass
class VersionCounts:
    """Histograms over one version's users. Each anonymous list counts as a separate user."""

    users_by_lists: dict[int, int] = field(default_factory=dict)
    """The number of users, by the number of lists that they were served."""
    credited: dict[str, dict[tuple[int, int], int]] = field(default_factory=dict)
    """For each event type, the number of users by (lists served, lists that led to the event)."""
    anonymous: int = 0
    uncounted: int = 0
    """The number of lists that led to an event, but that no process has counted as served."""
    values: dict[str, list[float]] = field(default_factory=dict)
    """For each event type, the sum of `value` of each user that has any."""


class ListStore:
    """The list counts. A row counts one user's lists for one version, split and scenario."""

    def __init__(self, home: Home, may_create: bool) -> None:
        """Open the store. Without `may_create`, as on a replica, the server creates the tables.

        These counts are the only data that a replica writes.
        """
        self._database = Database(home, LIVE, "rwc" if may_create else "rw")
        self._is_remote = bool(home.database_url)
        self._may_create = may_create

    def create_tables(self) -> None:
        if self._may_create:
            self._database.make_current()

    def takes_counts(self) -> bool:
        """Return whether counts can be written, creating or upgrading the tables if allowed.

        Counts alone never create the SQLite file, because a home without live data may be on a
        network file system.
        """
        if self._is_remote or self._database.exists():
            self.create_tables()
        return self._database.is_current()

    def add_lists(
        self,
        counts: Mapping[tuple[str, Audience], int],
        first_counted: Mapping[tuple[str, Audience], float],
    ) -> None:
        """Add to the stored counts, skipping any that began before their user was erased.

        `first_counted` gives the time at which each count began, in epoch seconds.
        """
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
            # Sort the rows, so that all processes lock them in the same order and cannot deadlock.
            rows = [
                dict(audience._asdict(), model=model, lists=count, day=day)
                for (model, audience), count in sorted(counts.items())
                if first_counted[model, audience] > erased_at.get((model, audience.user_key), 0)
            ]
            if rows:
                self._database.insert_or_add(connection, lists, rows, summed="lists")

    def trim(self) -> None:
        """Drop a user's counts and credits for a version after `KEPT_DAYS` without a list."""
        oldest = today() - KEPT_DAYS
        with self._database.writing() as connection:
            connection.execute(sa.delete(lists).where(lists.c.day < oldest))
            for table in (credits, values):
                same_audience = [column == table.c[column.name] for column in lists.primary_key]
                last_day = sa.select(lists.c.day).where(*same_audience).scalar_subquery()
                connection.execute(sa.delete(table).where(table.c.day < oldest, last_day.is_(None)))

    def versions(self, model: str, most: int) -> list[int]:
        """Return up to `most` versions that served lists, newest first, by one index seek each."""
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
    ) -> dict[str, dict[int, VersionCounts]]:
        """Return the counts by scenario and version, for one split or, with None, all lists.

        `ALL_LISTS` is always present, and comes first.
        """

        def no_counts() -> dict[int, VersionCounts]:
            return {version: VersionCounts() for version in sorted(versions)}

        by_scenario = defaultdict(no_counts, {ALL_LISTS: no_counts()})
        if self._database.is_current():
            with self._database.reading() as connection:
                for version, apart in product(versions, (False, True)):
                    where: dict[str, object] = {"model": model, "version": version}
                    where |= {} if split is None else {"split": split}
                    for scenario, counts in _read(connection, where, apart).items():
                        if counts.users_by_lists or not apart:  # list ids can be forged
                            by_scenario[scenario][version] = counts
        return dict(sorted(by_scenario.items()))


def _read(
    connection: sa.Connection, where: dict[str, object], apart: bool
) -> dict[str, VersionCounts]:
    """Return one version's counts for each scenario if `apart`, or else under `ALL_LISTS`.

    Credits are read before lists. List counts only grow, so every credited user is then also in the
    list counts.
    """
    by_scenario: dict[str, VersionCounts] = defaultdict(VersionCounts)

    def by_user(table: sa.Table, total: sa.ColumnElement, *more: sa.ColumnElement) -> sa.Subquery:
        keys = [table.c.user_key, *more, *([table.c.scenario] if apart else [])]
        scenario = [] if apart else [sa.literal(ALL_LISTS, sa.Text).label("scenario")]
        query = sa.select(*keys, *scenario, total.label("total")).filter_by(**where)
        return (query.where(table.c.scenario != "") if apart else query).group_by(*keys).subquery()

    total = sa.cast(sa.func.sum(lists.c.lists), sa.BigInteger)

    def lists_of(rows: sa.Subquery) -> sa.ScalarSelect:
        """Return a correlated subquery for the number of lists served to each row's user.

        A join would be slow: PostgreSQL has no statistics on a new split, expects few rows, and
        would loop over all pairs of them.
        """
        query = sa.select(total).filter_by(**where).where(lists.c.user_key == rows.c.user_key)
        return (
            query.where(lists.c.scenario == rows.c.scenario) if apart else query
        ).scalar_subquery()

    own_list = sa.case((values.c.user_key == ANONYMOUS, values.c.list_serial)).label("own_list")
    spent = by_user(values, sa.func.sum(values.c.value), values.c.type, own_list)
    of_counted = sa.select(spent.c.scenario, spent.c.type, spent.c.total).where(lists_of(spent) > 0)
    for scenario, kind, value in connection.execute(of_counted):
        by_scenario[scenario].values.setdefault(kind, []).append(value)

    led = by_user(credits, sa.func.count(), credits.c.type)
    keys = (led.c.scenario, led.c.type, led.c.user_key == ANONYMOUS, lists_of(led), led.c.total)
    uncounted: Counter[tuple[str, str]] = Counter()
    for scenario, kind, is_anonymous, had, credited, users in _histogram(connection, led, keys):
        counts, counted = by_scenario[scenario], min(credited, had or 0)
        uncounted[scenario, kind] += (credited - counted) * users
        counts.uncounted = max(counts.uncounted, uncounted[scenario, kind])
        if counted:
            histogram = counts.credited.setdefault(kind, {})
            cell = (1, 1) if is_anonymous else (had, counted)
            histogram[cell] = histogram.get(cell, 0) + (counted if is_anonymous else users)

    served = by_user(lists, total)
    by_count = (served.c.scenario, served.c.user_key == ANONYMOUS, served.c.total)
    for scenario, is_anonymous, had, users in _histogram(connection, served, by_count):
        counts = by_scenario[scenario]
        if is_anonymous:
            counts.anonymous = had
            had, users = 1, had
        counts.users_by_lists[had] = counts.users_by_lists.get(had, 0) + users
    return by_scenario


def _histogram(
    connection: sa.Connection, rows: sa.FromClause, keys: tuple[sa.ColumnElement, ...]
) -> list[sa.Row]:
    """Return each distinct combination of `keys`, followed by its number of rows."""
    labels = [key.label(f"key_{number}") for number, key in enumerate(keys)]
    named = sa.select(*labels).select_from(rows).subquery()
    return list(connection.execute(sa.select(named, sa.func.count()).group_by(*named.c)))
