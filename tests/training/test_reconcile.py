"""No event counts twice, and a warm start revives none: files, parents and repeated ids."""

import time

import numpy as np
import pandas as pd
import pytest

from embeddings.keys import keys_of
from recommender.errors import InputError
from recommender.log.identity import EventKeys, find_events
from tests.support import shop
from tests.support.jobs import in_many_partitions
from tests.support.live import Live
from tests.support.tables import CASES

JOB = {
    "name": "m",
    "task": "retrieval",
    "data": {"train": "log.csv", "filter": {"column": "status", "not_in": ["cancelled"]}},
    "user": "customer",
    "item": "sku",
    "time": "ordered_at",
    "repeats": True,
    "model": {"type": "two_tower", "dim": 8},
    "train": {"warm_start": "auto", "epochs": 1, "refit": False},
    "promote": "always",
}
LINEAR = JOB | {"model": {"type": "linear"}, "train": {}}


@pytest.fixture
def log():
    return pd.read_csv(CASES / "warm-keeps-removed/orders.csv", parse_dates=["ordered_at"])


@pytest.fixture(params=["one partition", "many"])
def home(request, here, monkeypatch):
    if request.param == "many":
        in_many_partitions(monkeypatch)
    return here


def train(home, log, job=JOB):
    log.to_csv(home.data / "log.csv", index=False)
    return home.train(job)


def stored_times(home):
    return sorted(home.load("m").served.data.histories.times[:].tolist())


def times_of(log):
    return sorted(moment.timestamp() for moment in log.ordered_at)


def dropped(result):
    return {each.reason: each.rows for each in result.checks.dropped}


@pytest.mark.parametrize("hours", [1, -5.5])
def test_an_export_whose_times_have_moved_doubles_no_history(home, log, hours):
    train(home, log)
    moved = log.assign(ordered_at=log.ordered_at + pd.Timedelta(hours=hours))
    assert train(home, moved).parent == 1
    assert stored_times(home) == times_of(moved)


def test_a_repeat_some_hours_later_is_not_taken_for_a_moved_time(home):
    hours = pd.date_range("2024-03-01 00:30", periods=96, freq="h")
    rows = [(f"u{n}", f"p{n % 7}", at) for n in range(60) for at in hours[n % 9 :: 9]]
    log = pd.DataFrame(rows, columns=["customer", "sku", "ordered_at"]).assign(status="paid")
    train(home, log[log.ordered_at < hours[72]])
    assert train(home, log[log.ordered_at >= hours[66]]).parent == 1
    assert stored_times(home) == times_of(log)


def test_the_files_are_the_truth_for_their_period(home, log):
    train(home, log)
    log.loc[[700, 900], "status"] = "cancelled"
    later = log.drop(index=800)
    train(home, later[600:])
    assert stored_times(home) == times_of(later.query("status != 'cancelled'"))


@pytest.mark.parametrize(("beside", "start"), [(0, 850), (845, 850), (805, 815)])
def test_a_late_row_does_not_make_an_export_cover_the_time_between(home, log, beside, start):
    train(home, log[:850])
    late = log[beside:][:1].assign(customer="late")
    late["ordered_at"] += pd.Timedelta(seconds=1)
    train(home, pd.concat([late, log[start:]]))
    assert stored_times(home) == times_of(pd.concat([late, log]))


@pytest.mark.parametrize("sent", [0.412, None], ids=["with milliseconds", "without a time"])
def test_an_event_that_is_sent_and_exported_is_one(here, log, sent):
    job = shop.but(JOB, data={"events": True})
    train(here, log, job)
    exported = int(time.time()) - 5
    event = {"user": "u200", "item": "p5", "id": "o1"}
    Live(here, "m").events([event | ({"time": exported + sent} if sent else {})])
    log.loc[len(log)] = ["u200", "p5", pd.Timestamp(exported, unit="s"), "paid"]
    train(here, log, job)
    assert Live(here, "m").history("u200") == ["p5"]


def test_of_rows_with_one_event_id_the_last_stands(home, log):
    log["id"] = log.index
    moved = log[:2].assign(ordered_at=log.ordered_at[:2] + pd.Timedelta(minutes=7))
    changes = pd.concat([moved, log[2:3].assign(status="cancelled")])
    result = train(home, pd.concat([log, changes]), LINEAR | {"event_id": "id"})
    assert stored_times(home) == times_of(pd.concat([moved, log[3:]]))
    assert dropped(result)["a later row has the same 'id'"] == 3


def test_a_window_keeps_only_the_newest_rows_of_the_files_and_of_the_parent(home, log):
    train(home, log[:800])
    train(home, log[700:], shop.but(JOB, data={"window": "30d"}))
    recent = log[log.ordered_at >= log.ordered_at.max() - pd.Timedelta(days=30)]
    assert len(log[700:]) < len(recent) < len(log)
    assert stored_times(home) == times_of(recent)


def test_a_few_rows_from_the_future_are_left_out_and_many_stop_the_job(home, log):
    log.loc[5, "ordered_at"] = pd.Timestamp("2099-01-01")
    assert dropped(train(home, log, LINEAR)) == {"the time is in the future": 1}
    assert stored_times(home) == times_of(log.drop(index=5))

    log.loc[800:, "ordered_at"] = pd.Timestamp(int(time.time()) + 3 * 3600, unit="s")
    with pytest.raises(InputError, match="time.timezone"):
        train(home, log, LINEAR)


@pytest.mark.parametrize(
    ("known", "sent", "is_same"),
    [
        (1000.0, 1000.412, True),  # cut to a second
        (1001.0, 1000.7, True),  # rounded
        (960.0, 1000.4, True),  # cut to a minute
        (82800.0, 120000.0, True),  # only a date, which in Berlin begins an hour sooner
        (1000.0, 1002.0, False),
        (1000.25, 1000.5, False),
    ],
)
def test_two_times_are_one_if_an_export_would_write_them_alike(known, sent, is_same):
    user, item = keys_of(["u"]), keys_of(["i"])
    records = EventKeys(user, item, np.array([known]))
    assert (
        find_events(EventKeys(user, item, np.array([sent])), records, "Europe/Berlin")
        == is_same - 1
    )
    assert find_events(EventKeys(user, user, np.array([sent])), records, "UTC") == -1


def test_no_later_warm_start_validates_on_what_an_ancestor_has_learnt(here):
    job = shop.but(shop.CLICKS, time="at", data={"split": {"valid": 0.2, "test": 0}})
    job = shop.but(job, train={"epochs": 1, "warm_start": "auto"}, promote="always")
    shop.write(here.data)
    assert [here.train(job).rows.valid > 0 for _ in range(3)] == [True, False, False]
