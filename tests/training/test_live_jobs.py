"""What jobs make of live data."""

import shutil
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from embeddings.keys import id_key, keys_of
from recommender.errors import InputError
from recommender.models.neural.batches import ItemRows
from recommender.store import layout
from recommender.store.vocabulary import Vocabulary
from service.live.opening import open_log
from service.live.records import NewEvent
from tests.support import shop
from tests.support.jobs import Home, arrays
from tests.support.live import LATER, Live

pytestmark = pytest.mark.slow

PLAIN = {"name": "next", "task": "retrieval", "user": "user", "item": "item", "time": "at"}
LINEAR = PLAIN | {"data": {"train": "walks.csv", "joins": shop.SIDES}, "model": {"type": "linear"}}
QUICK = shop.but(shop.SEQUENCE, train={"epochs": 1}, export={"bits": 8, "keep": 1})


@pytest.fixture
def mine(tmp_path, data):
    """With files that the test may change."""
    return Home(tmp_path / "home", shutil.copytree(data, tmp_path / "data"))


def set_price(home, item, price):
    items = pd.read_csv(home.data / "items.csv", dtype=str)
    items.loc[items.item == item, "price"] = str(price)
    items.to_csv(home.data / "items.csv", index=False)


def test_no_event_counts_twice_or_is_lost_in_any_version(mine, store):
    mine.train(QUICK)
    live = Live(mine, "next")
    expected = [*live.served_history("u1"), "i160", "i161", "i162"]
    live.had("u1", "i160", time=LATER + 0.123)
    result = mine.train(shop.but(QUICK, data={"events": True}))
    assert "The live log gave 1 event." in result.notes
    live.had("u1", "i161", time=LATER + 1)
    mine.train(shop.but(QUICK, train={"warm_start": "auto"}))  # it inherits the first event
    mine.export("next", bits=8)
    mine.train(QUICK)
    live.had("u1", "i162", time=LATER + 2)
    for version, held in enumerate([3, 2, 2, 2, 3], 1):
        each = Live(mine, "next", version)
        assert each.served_history("u1") == each.history("u1") == expected
        assert each.cursor.size.events == held


@pytest.mark.parametrize("ordering", [{"time": "at"}, {"order": "at"}, {}], ids=str)
def test_a_model_can_be_trained_on_events_alone(here, ordering):
    here.path.mkdir()
    rows = shop.walks()[["user", "item", "at"]].itertuples(index=False)
    open_log(here.state, writable=True).add_events("next", [NewEvent(*row) for row in rows])
    job = {key: PLAIN[key] for key in ("name", "task", "user", "item")} | ordering
    result = here.train(job | {"data": {"events": True}, "model": {"type": "linear"}})
    assert result.rows.train + result.rows.valid == len(shop.walks())
    best = Live(here, "next").recommend(history=["i1", "i5"]).ids[:3]
    assert shop.follower("i5") in best


def test_events_follow_the_files_whatever_those_need_to_be_read(here):
    log = shop.walks().assign(count=2, kind="buy", order=1)
    log["at"] = pd.to_datetime(log["at"], unit="s").dt.strftime("%d.%m.%Y %H:%M:%S")
    log.to_csv(here.data / "log.csv", index=False, sep=";")
    job = LINEAR | {
        "data": {"train": "log.csv", "events": True, "filter": {"column": "count", "at_least": 2}},
        "time": {"column": "at", "format": "%d.%m.%Y %H:%M:%S", "timezone": "Asia/Tokyo"},
        "event": {"column": "kind", "weights": {"buy": 1}},
        "weight": "count",
        "basket": "order",
    }
    here.train(job)
    live = Live(here, "next")
    live.events([{"user": "u1", "item": "fresh", "type": "buy", "time": "2023-12-01T09:00:00"}])
    live.had("u1", "i3", type="wish")
    result = here.train(job)
    assert (
        "The live log gave 1 event. 1 more lacked a usable type, or were filtered." in result.notes
    )
    last = {"item": "fresh", "time": "2023-12-01T00:00:00.000+00:00", "type": "buy"}
    assert Live(here, "next").profile("u1").history[-1] == last | {"label": None}


def test_with_a_label_an_event_s_type_is_its_value(here):
    here.path.mkdir()
    log = shop.log()
    kinds = np.where(log.click, "click", "view")
    events = list(map(NewEvent, log.user, log.item, log["at"].astype(float), kinds.tolist()))
    open_log(here.state, writable=True).add_events("clicks", events)
    job = {"name": "clicks", "task": "binary", "user": "user", "item": "item"}
    job |= {"data": {"events": True}, "label": {"column": "kind", "in": ["click"]}}
    assert here.train(job).main_value("served", "valid") > 0.85


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {}}, "data.train: is required"),
        ({"data": {"events": True}}, "data.events: no event that this job can use"),
    ],
)
def test_a_job_that_events_cannot_feed_is_refused(here, changes, message):
    with pytest.raises(InputError, match=message):
        here.train(PLAIN | changes)


def test_a_feature_that_no_recorded_event_has_in_its_context_is_refused(here):
    events = [NewEvent("u1", "i1", 1_700_000_000, context='{"town": "York"}')]
    here.path.mkdir()
    open_log(here.state, writable=True).add_events(PLAIN["name"], events)
    with pytest.raises(InputError, match=r"features\.city: recorded events have no"):
        here.train(PLAIN | {"data": {"events": True}, "features": {"town": "id", "city": "id"}})


def test_warm_start_auto_is_cold_until_a_version_is_live(home):
    job = shop.but(shop.BUYS, train={"epochs": 1}, promote="never")
    cold = home.train(job)
    job = shop.but(job, train={"warm_start": "auto"})
    first = home.train(job)
    assert first.parent is None and first.metrics == cold.metrics
    begun = home.prepare(job)
    home.registry.promote("buys", 2)
    assert home.finish(begun).parent is None  # a resumed job keeps to its start
    assert home.train(job).parent == 2


@pytest.mark.parametrize("warm_start", [None, "live"])
@pytest.mark.parametrize("job", [QUICK, shop.CLICKS], ids=["with time", "without"])
def test_a_later_job_keeps_nothing_of_a_forgotten_user(mine, job, warm_start):
    name = job["name"]
    mine.train(shop.but(job, train={"epochs": 1}))
    live = Live(mine, name)
    live.had("u1", "i160", type=1)
    live.had("u2", "i160", type="no label")  # it stops no job
    live.forget("u1")
    later = shop.but(job, data={"events": True}, train={"epochs": 1, "warm_start": warm_start})
    mine.train(later | {"promote": "always"})
    stored = mine.load(name)
    key = id_key("u1")
    assert key not in stored.served.data.histories.users
    assert id_key("u2") in stored.served.data.histories.users
    assert key not in Vocabulary(mine.component(name) / layout.VOCABULARY).keys("user")
    for path in stored.folder.rglob("*.parquet"):
        assert all("u1" not in values for values in pq.read_table(path).to_pydict().values())


def test_a_forgotten_user_who_comes_back_is_learnt_from_then_on(mine):
    mine.train(LINEAR)
    live = Live(mine, "next")
    live.forget("u1")
    live.events([{"user": "u1", "item": "i5"}])
    with (mine.data / "walks.csv").open("a") as file:
        print(f"u1,i9,{int(time.time()) + 60},1", file=file)
    mine.train(shop.but(LINEAR, data={"events": True}))
    assert Live(mine, "next").served_history("u1") == ["i5", "i9"]
    assert Live(mine, "next", 1).served_history("u1") == ["i5"]
    live.change("user", {"id": "u1", "fields": {"city": "new"}})
    mine.train(LINEAR)  # the file still has the erased one
    assert Live(mine, "next").profile("u1").fields == {"city": "new"}


def test_a_field_that_is_set_while_a_job_runs_outlasts_it(mine):
    mine.train(QUICK)
    live = Live(mine, "next")
    live.item("i1", price=0)
    set_price(mine, "i1", 7.5)
    begun = mine.prepare(QUICK)
    live.item("i1", price=3)
    mine.finish(begun)
    assert Live(mine, "next").fields("i1", "price") == {"price": "3"}


def test_a_job_learns_new_items_and_users_with_their_fields(mine):
    mine.train(QUICK)
    live = Live(mine, "next")
    live.item("fresh", tags="g1", Price=4)
    live.change("user", {"id": "new", "fields": {"city": "c9"}})
    mine.train(shop.but(QUICK, train={"warm_start": "auto"}))
    data = mine.load("next").served.data
    frame = data.join(data.catalogue.frame(data.catalogue.find(keys_of(["fresh"]))))
    assert [frame.texts(name) for name in ("item", "tags", "price")] == [["fresh"], ["g1"], ["4"]]
    assert data.sides[1].values("city", data.sides[1].find(keys_of(["new"]))) == ["c9"]


def test_an_order_in_both_the_files_and_the_log_weighs_once(mine):
    job = shop.but(LINEAR, data={"events": True}, event={"column": "wait", "weights": {"1": 3}})
    mine.train(job)
    live = Live(mine, "next")
    rows = shop.walks()[:5].rename(columns={"at": "time", "wait": "type"})
    live.events(rows.to_dict("records"))
    for _ in range(2):
        live.had("u1", "i160", type=1)
    notes = mine.train(job).notes
    assert (
        "The live log gave 1 event. 6 more repeated a row of the files, or another event." in notes
    )
    assert set(mine.load("next").served.data.histories.weights) == {3}


@pytest.mark.parametrize("warm_start", [None, "auto"])
def test_a_gap_before_the_first_event_does_not_erase_the_trend(here, warm_start):
    random = np.random.default_rng(0)
    days = np.arange(6000) / 20
    items = np.where(days > 280, 99, days // 30 * 9) + random.integers(9, size=len(days))
    log = {"user": random.integers(300, size=len(days)), "item": items, "at": 1e9 + days * 86400}
    pd.DataFrame(log).to_csv(here.data / "log.csv", index=False)
    job = PLAIN | {"data": {"train": "log.csv", "events": True}, "model": {"dim": 8}}
    here.train(job | {"train": {"epochs": 1}})
    Live(here, "next").events([{"user": "tester", "item": 0}])
    here.train(job | {"train": {"epochs": 1, "warm_start": warm_start}})
    assert set(Live(here, "next").recommend(k=5).ids) <= set(map(str, range(99, 108)))


def test_a_warm_start_on_few_rows_keeps_the_blend_and_spares_rare_items(mine):
    job = shop.but(shop.NEXT, train={"epochs": 1, "warm_start": "auto"}, data={"split": {}})
    first = mine.train(job)
    for number in range(60):
        Live(mine, "next").had(f"v{number}", "i1", "i5", time=LATER + 2 * number)
    job["data"] = {"events": True, "joins": [shop.SIDES[0], shop.SIDES[1] | {"min_match": 0}]}
    run = mine.prepare(job)
    counts = ItemRows.load(run.folder.prepared.items_file).count
    assert set(run.folder.prepared.catalogue().ids(np.flatnonzero(counts))) == {"i1", "i5"}
    for result in (mine.finish(run), mine.train(job)):
        assert f"chosen on {first.rows.valid} validation rows" in " ".join(result.notes)
    rankers = [
        arrays(mine.registry.folder("next", version) / "components/blend/blend.safetensors")
        for version in (1, 3)
    ]
    np.testing.assert_array_equal(*(each["ranker/linear"] for each in rankers))
    assert rankers[1]["counts"][0].sum() == rankers[0]["counts"][0].sum() + 120
