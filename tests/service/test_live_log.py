"""The log in both of its stores, and what may be written to it."""

import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from recommender.config.loader import parse_job
from recommender.errors import ConflictError, InputError, ShardrecError
from service.database.moving import move_from_sqlite
from service.home import Home
from service.live import intake, tables
from service.live import log as live_log
from service.live.opening import open_log
from service.live.records import NewEvent, RecordChange
from service.live.retention import trim_events
from service.live.settings import has_log
from tests.support import shop
from tests.support.live import Live
from tests.support.processes import REPOSITORY

ODD = "'; DROP TABLE shardrec_events; -- %s :name ? 茶"


@pytest.fixture
def log(tmp_path, store):
    log = open_log(Home.at(tmp_path), writable=True)
    with closing(log.database):
        yield log


def items(log, model="m", after=0, until=None):
    pages = log.event_pages(model, after, log.heads().get(model, 0) if until is None else until)
    return [item for page in pages for item in page.items]


def test_nothing_is_made_until_something_is_written(log, tmp_path):
    assert log.heads() == {} and log.events_of("m", "u", 0, 9) == []
    assert not (tmp_path / "live.sqlite").exists()


def test_an_id_is_taken_once_for_each_model_and_text_stays_text(log, monkeypatch):
    monkeypatch.setattr(live_log, "_PAGE_EVENTS", 2)
    batch = [NewEvent(ODD, ODD, 1.5, ODD, ODD, ODD, ODD), NewEvent(ODD, ODD, 2, ODD, event_id=ODD)]
    batch += [NewEvent("u", "no id", 2)] * 2
    assert [log.add_events(model, batch)[0] for model in ("m", "m", "other")] == [3, 2, 3]
    assert items(log) == [ODD, *["no id"] * 4]
    assert log.events_of("m", ODD, 0, 9) == [NewEvent(ODD, ODD, 1.5, ODD, ODD)]
    log.change("m", "item", [RecordChange(ODD, {ODD: ODD})])
    assert [(each.id, each.fields) for each in log.records_after("m", 0)] == [(ODD, {ODD: ODD})]


def test_a_follower_misses_nothing_while_many_write(log, tmp_path):
    def write(writer):
        own = open_log(Home.at(tmp_path), writable=True)
        for number in range(25):
            batch = [NewEvent("u", f"{writer} {number} {n}", 1) for n in range(1 + 9 * writer)]
            own.add_events("m", [*batch, NewEvent("u", f"all {number}", 1, event_id=str(number))])
        own.database.close()

    followed = []
    serial = 0
    with ThreadPoolExecutor(4) as threads:
        writers = [threads.submit(write, writer) for writer in range(4)]
        while not all(writer.done() for writer in writers):
            head = log.heads().get("m", 0)
            followed += items(log, after=serial, until=head)
            serial = head
    assert [writer.result() for writer in writers] == [None] * 4
    followed += items(log, after=serial)
    assert len(followed) == len(set(followed)) == 25 * (1 + 10 + 19 + 28 + 1)


def test_serials_rise_although_the_clock_goes_back(log, monkeypatch):
    log.add_events("m", [NewEvent("u", "first", 1)])
    monkeypatch.setattr(live_log.time, "time", lambda: 5.0)
    log.add_events("m", [NewEvent("u", "second", 1)])
    assert items(log) == ["first", "second"]


def test_a_forgotten_user_leaves_no_text(log, tmp_path):
    log.add_events("m", [NewEvent("user-7731", "item-7731", 1), NewEvent("other", "kept", 1)])
    log.change("m", "user", [RecordChange("user-7731", {"mail": "mail-7731"})])
    log.change("m", "user", [RecordChange("user-7731", {"more": "a longer text-7731" * 9})])
    log.forget("m", "user-7731")
    assert log.database.overwrite_deleted(1)
    (tombstone,) = log.records_after("m", 0)
    assert items(log) == ["kept"] and (tombstone.id, tombstone.fields) == (None, {})
    assert all(b"-7731" not in path.read_bytes() for path in tmp_path.glob("live.sqlite*"))


def test_past_their_bound_fields_are_refused_but_items_can_be_hidden(log, monkeypatch):
    monkeypatch.setattr(live_log, "MAX_RECORD_BYTES", 2000)
    for _ in range(3):
        log.change("m", "item", [RecordChange("a", {"text": "x" * 1000})])
    with pytest.raises(ConflictError, match="can still be hidden"):
        log.change("m", "item", [RecordChange("b", {"text": "x" * 1000})])
    log.change("m", "item", [RecordChange(id, hidden=True) for id in "cde"])
    log.change("m", "item", [RecordChange("a", {"text": "short"})])
    with pytest.raises(InputError, match="more than 100 live fields"):
        log.change("m", "item", [RecordChange("a", dict.fromkeys(map(str, range(100)), "x"))])
    assert sorted(record.id for record in log.records_after("m", 0)) == list("acde")


def test_a_newer_schema_is_refused_by_name(log, tmp_path):
    with log.database.writing() as connection:
        connection.execute(sa.update(tables.schema_version), {"version": 99})
    with pytest.raises(ShardrecError, match="schema version 99"):
        open_log(Home.at(tmp_path), writable=True).heads()


def test_a_home_s_data_moves_into_postgresql_once(shop_home, postgres, monkeypatch):
    live = Live(shop_home, "next")
    live.had("new", "i5")
    live.item("i9", hidden=True, price=3)
    live.forget("u1")
    expected = [live.recommend(user) for user in ("new", "u1")]
    live.log.database.close()
    file = shop_home.path / "live.sqlite"
    kept = file.read_bytes()
    monkeypatch.setenv("SHARDREC_DATABASE_URL", postgres.new_database())
    for _ in range(2):  # as after a crash before the file was removed
        file.write_bytes(kept)
        move_from_sqlite(shop_home.state, open_log(shop_home.state, True).database)
        moved = Live(shop_home, "next")
        assert not file.exists() and [moved.recommend(user) for user in ("new", "u1")] == expected
    with monkeypatch.context() as patch, pytest.raises(InputError, match="are in PostgreSQL"):
        patch.delenv("SHARDREC_DATABASE_URL")
        has_log(shop_home.state)
    moved.had("new", "i6")
    file.write_bytes(kept)
    with pytest.raises(ShardrecError, match="have live data for next"):
        move_from_sqlite(shop_home.state, moved.log.database)


def test_a_restored_database_is_read_from_its_start(shop_home, tmp_path):
    live = Live(shop_home, "next")
    live.item("kept", price=1)
    live.log.database.close()
    shutil.copy(shop_home.path / "live.sqlite", tmp_path / "backup")
    live.item("lost", price=1)
    cheapest = [{"column": "price", "at_most": 1}]
    assert set(live.recommend(filter=cheapest).ids) == {"kept", "lost"}
    live.log.database.close()
    shutil.copy(tmp_path / "backup", shop_home.path / "live.sqlite")
    live.follow()
    live.item("dear", price=9)
    assert live.recommend(filter=cheapest).ids == ["kept"]


@pytest.mark.parametrize(
    "time",
    ["2023-11-14T22:13:20Z", "2023-11-14 23:13:20+01:00", 1.7e9, "1700000000", 1_700_000_000_000],
)
def test_the_forms_of_a_time(time):
    (event,) = intake.read_events([{"user": 7.0, "item": " a ", "time": time}], None)
    assert event == NewEvent("7", "a", 1.7e9, earliest_time=1.7e9)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("user", " ", "is blank"),
        ("item", "x" * 513, "more than 512"),
        ("id", "a\x00", "zero byte"),
        *(
            ("time", time, "ISO 8601")
            for time in ("01/02/2024", 20240131, "", "nan", "inf", 10**400)
        ),
    ],
    ids=lambda value: str(value)[:12].replace("\x00", ""),
)
def test_a_bad_event_is_named(key, value, reason):
    good = {"user": "u", "item": "i"}
    with pytest.raises(InputError, match=reason) as refusal:
        intake.read_events([good, good | {key: value}], None)
    assert refusal.value.field == f"events[1].{key}"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"price": "dear"}, r"items\[1\].fields.price: 'dear' is not a number"),
        ({"title": {"en": "Mug"}}, "should be text, a number"),
        ({"title": "x" * 100_001}, "more than 100,000"),
        ({"title": "a", "Title": "b"}, "one field twice"),
        ({"item": "i3"}, "differs from `id`"),
        ({" ": 1}, "blank name"),
    ],
    ids=range(6),
)
def test_a_bad_field_refuses_its_whole_batch(shop_home, fields, reason):
    live = Live(shop_home, "next")
    with pytest.raises(InputError, match=reason):
        live.change("item", {"id": "i1", "hidden": True}, {"id": "i2", "fields": fields})
    assert live.log.heads() == {}


@given(st.one_of(st.text("0123456789-:TZ+. e"), st.floats(), st.integers(), st.dates().map(str)))
def test_any_time_is_refused_or_lies_between_1970_and_now(time):
    with suppress(InputError):
        (event,) = intake.read_events([{"user": "u", "item": "i", "time": time}], None)
        assert 0 <= event.time <= live_log.time.time() + 1


def test_a_postgresql_database_of_format_6_is_upgraded_by_its_server(
    tmp_path, postgres, monkeypatch
):
    with tarfile.open(REPOSITORY / "tests/fixtures/format-6.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    url = postgres.new_database()
    engines = [
        sa.create_engine(each)
        for each in (f"sqlite:///{tmp_path}/home/live.sqlite", url.replace("://", "+psycopg://", 1))
    ]
    old_tables = sa.MetaData()
    old_tables.reflect(engines[0])
    old_tables.tables["shardrec_events"].c.time.type = sa.Double()
    with engines[0].connect() as source, engines[1].begin() as target:
        old_tables.create_all(target)
        for table in old_tables.tables.values():
            for row in source.execute(sa.select(table)).mappings():
                target.execute(sa.insert(table), dict(row))
    monkeypatch.setenv("SHARDREC_DATABASE_URL", url)
    with pytest.raises(ShardrecError, match="Start its server first"):
        open_log(Home.at(tmp_path), writable=False).heads()
    log = open_log(Home.at(tmp_path), writable=True)
    assert items(log, "fresh") == ["i5", "i5"]
    assert log.fields_of("fresh", "recorded") == {"city": "c1"}
    assert log.add_events("fresh", [NewEvent("recorded", "i5", 1, event_id="recorded")]) == (0, 0)


def test_old_events_go_but_fields_hidden_items_and_erasures_stay(log, monkeypatch):
    monkeypatch.setattr(live_log, "_DROPPED_AT_ONCE", 2)
    users = ["gone", "back", "described", "erased"]
    log.add_events("m", [NewEvent(user, "old", 1, event_id=user) for user in users])
    log.add_events("other", [NewEvent("gone", "kept", 1)])
    log.change("m", "user", [RecordChange("described", {"city": "Lyon"})])
    log.change("m", "item", [RecordChange("old", hidden=True)])
    log.forget("m", "erased")
    records, cut = log.records_after("m", 0), live_log.time.time()
    live_log.time.sleep(0.01)
    log.add_events("m", [NewEvent("back", "new", 1)])  # it is the arrival that counts

    log.drop_events("m", before=cut)
    assert (items(log), items(log, "other")) == (["new"], ["kept"])
    assert log.records_after("m", 0) == records
    with log.database.reading() as connection:
        ids = connection.scalars(sa.select(tables.people.c.id).filter_by(model="m"))
        assert sorted(filter(str.strip, ids)) == ["back", "described"]
    resent = [
        NewEvent("erased", "old", 1, event_id="erased"),
        NewEvent("erased", "old", 1, earliest_time=1),
    ]
    assert log.add_events("m", resent) == (0, 2)


def test_only_the_live_version_s_keep_events_drops_any(copied, monkeypatch):
    job = shop.but(shop.BUYS, train={"epochs": 1}, keep_events="30d", promote="never")
    with pytest.raises(InputError, match="keep_events: should be at least a day"):
        parse_job(job | {"keep_events": "6m"})
    copied.train(job)
    log, now = open_log(copied.state, writable=True), live_log.time.time()
    for days in (31, 29):
        with monkeypatch.context() as patch:
            patch.setattr(live_log.time, "time", lambda days=days: now - days * 86400)
            log.add_events("buys", [NewEvent("u", f"{days} days", 1)])
    trim_events(log, copied.registry)
    assert items(log, "buys") == ["31 days", "29 days"]
    copied.registry.promote("buys", 2)
    trim_events(log, copied.registry)
    assert items(log, "buys") == ["29 days"]


def test_a_log_that_was_never_written_has_no_scenarios(store, home):
    assert open_log(home.state, writable=False).scenarios_of("shop") == {}
