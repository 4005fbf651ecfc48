"""Traffic splits, the counting of lists, and what the results then say."""

import asyncio
import sqlite3
import tarfile
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from embeddings.keys import id_key
from recommender.errors import ConflictError, InputError, NotFoundError
from service.home import Home
from service.jobs.retention import delete_old_versions
from service.live import tables
from service.live.list_ids import NO_SPLIT, Audience, new_list_id, read_list_id
from service.live.opening import open_log
from service.live.records import NewEvent
from service.online import counter as counting
from service.online.counter import ListCounter
from service.online.results import online_results, results_of
from service.online.store import KEPT_DAYS, ListStore, VersionCounts
from service.registry.host import ModelHost
from service.registry.pointer import Pointer
from service.registry.traffic import Split
from tests.support import shop
from tests.support.looks import first_verdicts, value_verdicts
from tests.support.processes import REPOSITORY

USERS = [f"u{n}" for n in range(4000)]


def split_of(shares):
    return Split(id=1, shares=shares, since="")


def test_users_are_split_by_the_shares_and_stay_when_their_share_grows():
    def users_of(version, shares):
        return {user for user in USERS if split_of(shares).version_for("m", user) == version}

    tenth = users_of(4, {3: 0.9, 4: 0.1})
    assert len(tenth) == pytest.approx(400, abs=60)
    assert tenth < users_of(4, {3: 0.5, 4: 0.5})
    assert len(tenth & users_of(5, {3: 0.9, 5: 0.1})) == pytest.approx(40, abs=25)
    assert not users_of(4, {3: 1, 4: 0})


def routed(host, user, version=None):
    chosen = asyncio.run(host.route("clicks", version, user))
    return chosen.model.version, chosen.split


def test_a_host_follows_the_split_and_promotion_and_rollback_end_it(copied):
    registry = copied.registry
    host = ModelHost(registry)
    for end, live in (
        (lambda: registry.end_split("clicks"), 1),
        (lambda: registry.promote("clicks", 2), 2),
        (lambda: registry.rollback("clicks"), 1),
    ):
        registry.split_traffic("clicks", {2: 0.5, 1: 0.5})
        split = registry.read_pointer("clicks").split
        registry.split_traffic("clicks", {1: 0.5, 2: 0.5})
        host.refresh()
        assert {routed(host, user) for user in USERS[:20]} == {(1, split.id), (2, split.id)}
        assert routed(host, 7) == routed(host, "7.0")
        assert routed(host, None) == (registry.live("clicks"), None)
        assert routed(host, "u1", version=2) == (2, None)
        end()
        host.refresh()
        assert {routed(host, user) for user in USERS[:20]} == {(live, None)}
    assert len({each.id for each in registry.read_pointer("clicks").splits}) == 3


def test_a_split_keeps_its_versions_and_no_job_ends_it(copied):
    registry = copied.registry
    registry.split_traffic("clicks", {1: 0.9, 2: 0.1})
    third = copied.export("clicks", bits=8)
    assert not third.promoted and "traffic split" in third.notes[-1]
    assert not registry.promote("clicks", 3, unless_split=True)
    with pytest.raises(ConflictError, match="in a split"):
        registry.delete("clicks", 2)
    delete_old_versions(registry, "clicks", 1, ())
    assert registry.version_numbers("clicks") == [1, 2, 3]
    assert registry.read_pointer("clicks").split


def test_a_bad_split_is_named(copied):
    copied.train(shop.but(shop.STARS, name="clicks", promote="never", train={"epochs": 1}))
    for shares, field in (({1: 0.5}, "shares"), ({9: 1}, "shares.9"), ({3: 1}, "shares.3")):
        with pytest.raises(InputError) as refusal:
            copied.registry.split_traffic("clicks", shares)
        assert refusal.value.field == field


def test_the_users_of_a_damaged_version_get_the_live_one_outside_the_split(copied):
    copied.registry.split_traffic("clicks", {1: 0.5, 2: 0.5})
    (copied.registry.folder("clicks", 2) / "catalogue.parquet").unlink()
    host = ModelHost(copied.registry)
    host.refresh()
    split = copied.registry.read_pointer("clicks").split
    assert {routed(host, user) for user in USERS[:20]} == {(1, split.id), (1, None)}
    assert "Version 2" in host.refused["clicks"]


AUDIENCES = st.builds(
    Audience,
    st.integers(1, 2**31),
    st.integers(0, 2**32 - 1),
    st.integers(-(2**63), 2**63 - 1),
    st.sampled_from(["", "home", "a" * 64]),
)


@given(AUDIENCES, AUDIENCES, st.text(max_size=60))
def test_a_list_s_id_is_read_by_its_own_models_alone(first, second, text):
    id = new_list_id({"a": first, "b": second})
    assert (read_list_id("a", id)[0], read_list_id("b", id)[0]) == (first, second)
    assert read_list_id("c", id) is read_list_id("a", id[1:]) is read_list_id("a", text) is None


class Shop:
    """Serves lists and records events, with no model behind them."""

    def __init__(self, home):
        self.store = ListStore(Home.at(home), may_create=True)
        self.counter = ListCounter(self.store)
        self.log = open_log(Home.at(home), writable=True)

    def list(self, version, user, split=NO_SPLIT):
        return self.counter.count({"m": Audience(version, split, id_key(user))})

    def event(self, list_id, type="click", user="someone"):
        self.log.add_events("m", [NewEvent(user, "i", 0.0, type, list_id=list_id)])

    def results(self, splits=(), split=None):
        self.store.create_tables()
        self.counter.flush()
        return online_results(self.store, "m", Pointer([1], list(splits)), split)


def test_lists_are_counted_by_user_and_a_list_is_credited_once_for_each_type(tmp_path, store):
    first, second = Shop(tmp_path), Shop(tmp_path)
    lists = [each.list(1, "a") for each in (first, second, first)]
    assert not first.store.versions("m", 10), "a request writes nothing"
    anonymous = [first.list(1, None) for _ in range(4)]
    for id in (lists[0], lists[0], lists[1], anonymous[0], first.list(2, "b"), "no-such-list"):
        first.event(id)
    first.event(lists[0], "purchase")
    first.event(lists[2], None)
    first.event(new_list_id({"m": Audience(2, NO_SPLIT, 5)}))
    second.counter.flush()

    one, two = first.results().versions
    assert (one.lists, one.users, one.anonymous_lists) == (7, 1, 4)
    assert {each.type: each.lists for each in one.events} == {"click": 3, "purchase": 1, None: 1}
    assert one.events[0].low < one.events[0].rate == 3 / 7 < one.events[0].high
    assert (two.lists, two.events[0].rate, two.uncounted_lists) == (1, 1, 1)
    summary = " ".join(first.results().summary)
    assert "cannot be told apart yet" in summary and "not split at random" in summary

    first.list(1, "a")
    second.log.forget("m", "a")  # while the first process has a count waiting
    assert first.results().versions[0].lists == 4


def test_each_split_has_results_of_its_own(tmp_path):
    shop = Shop(tmp_path)
    splits = [Split(id=id, shares={1: 0.5, 2: 0.5}, since="") for id in (7, 8)]
    splits[0].until = "later"
    shop.list(1, "a")
    for user in range(200):
        id = shop.list(1 + user % 2, user, split=7)
        if user % 2 and user < 80:
            shop.event(id)
    assert "No list has been counted" in shop.results(splits).summary[0]
    ended = shop.results(splits, split=7)
    assert [each.lists for each in ended.versions] == [100, 100]
    assert ended.summary == [
        "Version 2 leads to 'click' more often than version 1: 40.00% of lists against 0.00%."
    ]
    assert shop.results(splits[:1]).last_split == 7
    with pytest.raises(NotFoundError):
        shop.results(splits, split=9)


def test_counts_wait_for_the_database_within_a_limit(tmp_path, monkeypatch):
    replica = ListCounter(ListStore(Home.at(tmp_path), may_create=False))
    monkeypatch.setattr(counting, "MAX_WAITING", 3)
    for user in (1, 2, 3, 4, 1):
        replica.count({"m": Audience(1, NO_SPLIT, user)})
    server = Shop(tmp_path)
    server.list(1, "a")
    for each in (replica, server.counter):
        each.flush()
    assert not list(tmp_path.iterdir())

    server.store.create_tables()
    with closing(sqlite3.connect(tmp_path / "live.sqlite", isolation_level=None)) as database:
        database.execute("ALTER TABLE shardrec_lists RENAME TO away")
        replica.flush()
        database.execute("ALTER TABLE away RENAME TO shardrec_lists")
    replica.flush()
    (version,) = server.results().versions
    assert (version.lists, version.users) == (5, 4)


def test_users_who_have_had_no_list_for_long_are_dropped(tmp_path, store):
    shop = Shop(tmp_path)
    for user in ("gone", "back"):
        shop.event(shop.list(1, user))
    shop.counter.flush()
    with shop.log.database.writing() as connection:
        for table in (tables.lists, tables.credits):
            connection.execute(sa.update(table).values(day=table.c.day - KEPT_DAYS - 1))
    shop.list(1, "back")
    shop.counter.flush()
    shop.store.trim()
    (version,) = shop.results().versions
    assert (version.users, version.events[0].rate, version.uncounted_lists) == (1, 0.5, 0)


def test_the_database_of_format_6_is_upgraded_and_keeps_its_events(tmp_path):
    with tarfile.open(REPOSITORY / "tests/fixtures/format-6.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    shop = Shop(tmp_path / "home")
    before = shop.log.events_of("fresh", "recorded", 0, 10)
    assert before and shop.log.database.is_current()
    shop.event(shop.list(1, "a"))
    assert shop.results().versions[0].events[0].rate == 1
    assert shop.log.events_of("fresh", "recorded", 0, 10) == before


def test_value_per_user_seldom_raises_a_false_alarm_and_finds_a_gain_despite_huge_orders():
    random = np.random.default_rng(0)
    equal = [set(value_verdicts(random, 1.0)) != {"undecided"} for _ in range(100)]
    assert np.mean(equal) <= 0.05
    better = [list(value_verdicts(random, 1.5))[-1] for _ in range(20)]
    assert better.count("higher") >= 18


def test_the_counts_of_format_6_are_kept(tmp_path):
    with tarfile.open(REPOSITORY / "tests/fixtures/format-6.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "home/live.sqlite")) as database, database:
        database.execute("INSERT INTO shardrec_lists VALUES ('m', 1, 5, 0, 4, ?)", [tables.today()])
        database.execute("INSERT INTO shardrec_credits VALUES ('m', 1, 5, 0, 'click', 9, 0)")
    shop = Shop(tmp_path / "home")
    shop.event("AAAAAQAAAAAAAAAAAAAABQAAAAAAAAAH8E6F9A")  # as that release wrote its ids
    (version,) = shop.results().versions
    assert (version.lists, version.events[0].lists) == (4, 2)


def simulated(random, users, rate):
    """Users differ widely, both in how many lists they get and in how readily they click."""
    lists = np.ceil(random.lognormal(1, 1.3, users)).astype(int)
    clicks = random.binomial(lists, random.beta(0.5, 0.5 * (1 - rate) / rate, users))
    cells = Counter(zip(lists.tolist(), clicks.tolist(), strict=True))
    credited = {cell: count for cell, count in cells.items() if cell[1]}
    return VersionCounts(Counter(lists.tolist()), {"click": credited})


def trials(rates, users, runs):
    random = np.random.default_rng(0)
    for _ in range(runs):
        counts = {n: simulated(random, users[n], rate) for n, rate in enumerate(rates)}
        yield results_of("m", split_of(dict.fromkeys(counts, 0.5)), counts, 0)


@pytest.mark.parametrize("users", [(40, 40), (500, 500), (900, 100), (200, 200, 200, 200)], ids=str)
def test_equal_versions_are_seldom_called_different(users):
    results = list(trials([0.1] * len(users), users, 1000))
    differs = [any(each.verdict != "undecided" for each in run.comparisons) for run in results]
    covers = [
        run.versions[0].events[0].low <= 0.1 <= run.versions[0].events[0].high for run in results
    ]
    assert np.mean(differs) <= 0.06 and np.mean(covers) >= 0.92


def test_the_better_version_is_found():
    verdicts = Counter(run.comparisons[0].verdict for run in trials([0.1, 0.15], (6000, 6000), 100))
    assert verdicts["higher"] >= 95 and not verdicts["lower"]


@pytest.mark.slow
def test_a_look_every_hour_for_two_weeks_finds_a_real_difference_and_seldom_another():
    assert first_verdicts([0.1, 0.1], 1000, 200)["undecided"] >= 190
    assert first_verdicts([0.1, 0.15], 4000, 40)["higher"] >= 38


def test_one_busy_user_is_not_many():
    quiet = VersionCounts({5: 100}, {"click": {(5, 1): 20}})
    with_a_robot = VersionCounts({5: 100, 2000: 1}, {"click": {(5, 1): 20, (2000, 2000): 1}})
    results = results_of("m", split_of({1: 0.5, 2: 0.5}), {1: quiet, 2: with_a_robot}, 1)
    assert results.comparisons[0].difference > 0.7 and results.comparisons[0].verdict == "undecided"


@pytest.mark.parametrize(
    ("clicks", "not_beaten", "words"),
    [
        ((100, 400, 800), [], "Version 3 has the highest rate of 'click', and beats every other"),
        ((100, 790, 800), [2], "cannot be told apart from version 2 yet"),
    ],
)
def test_a_split_of_three_names_its_leader(clicks, not_beaten, words):
    counts = {
        version: VersionCounts({1: 2000}, {"click": {(1, 1): users}})
        for version, users in enumerate(clicks, 1)
    }
    results = results_of("m", split_of(dict.fromkeys(counts, 1 / 3)), counts, 1)
    (leader,) = results.leaders
    assert (leader.version, leader.not_beaten) == (3, not_beaten) and words in results.summary[0]
    assert not results_of("m", None, counts, 1).leaders
