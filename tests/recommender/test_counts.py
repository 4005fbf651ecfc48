"""`count` and `cross` features: training, evaluation and serving must agree on every row."""

import numpy as np
import pandas as pd
import pytest

from recommender.config.loader import parse_job
from recommender.data.rows import LabelledRows
from recommender.errors import InputError
from recommender.models.registry import family_of
from tests.support import shop
from tests.support.jobs import Home, copy_of, in_many_partitions
from tests.support.live import Live
from tests.support.site import site_of

START = 1_700_000_000
COUNTS = {
    "clicks_1h": {"by": ["item"], "window": "1h", "event": "click"},
    "clicks_5m": {"by": ["item"], "window": "5m", "event": "click"},
    "own": {"by": ["user", "item"], "window": "1d"},
    "brand_views": {"by": ["user", "brand"], "window": "6h", "event": ["impression", "zoom"]},
    "on_device": {"by": ["device", "city"], "window": "10m", "event": "click"},
}
SECONDS = {"5m": 300, "10m": 600, "1h": 3600, "6h": 21600, "1d": 86400}
JOB = {
    "name": "shop",
    "task": "binary",
    "data": {
        "train": "log.csv",
        "split": {"valid": 0.2},
        "joins": [{"path": "items.csv", "key": "item"}, {"path": "users.csv", "key": "user"}],
    },
    "label": {"column": "type", "in": ["click"]},
    "user": "user",
    "item": "item",
    "time": "at",
    "features": {"row": "number", "device_brand": {"type": "cross", "columns": ["device", "brand"]}}
    | {name: {"type": "count"} | options for name, options in COUNTS.items()},
    "train": {"epochs": 1},
}


def events(rows=6000):
    """Many share their second, and some lie exactly one window apart. Phones favour one brand."""
    random = np.random.default_rng(0)
    user, item = random.integers(30, size=rows), random.integers(20, size=rows)
    is_phone = random.random(rows) < 0.5
    is_click = random.random(rows) < np.where(is_phone == (item % 4 == 0), 0.5, 0.05)
    log = {
        "user": [f"u{n}" for n in user],
        "item": [f"i{n}" for n in item],
        "at": START + 10 * np.sort(random.integers(rows // 2, size=rows)),
        "type": np.where(is_click, "click", random.choice(["impression", "zoom"], rows)),
        "device": np.where(is_phone, "phone", "desk"),
        "brand": [f"b{n % 4}" for n in item],
        "city": [f"c{n % 3}" for n in user],
    }
    log = pd.DataFrame(log).drop_duplicates(["user", "item", "at", "type"], ignore_index=True)
    return log.assign(row=log.index)


LOG = events()
STORED, LATER = (LOG[(LOG["at"] >= START + 25_000) == is_later] for is_later in (False, True))


def by_hand(rows, log):
    columns = []
    for options in COUNTS.values():
        counted = log[log.type.isin(np.atleast_1d(options.get("event", log.type)))]
        ages = rows["at"].to_numpy()[:, None] - counted["at"].to_numpy()
        is_counted = (ages > 0) & (ages <= SECONDS[options["window"]])
        for name in options["by"]:
            codes = LOG[name].astype("category").cat.categories.get_indexer
            is_counted &= codes(rows[name])[:, None] == codes(counted[name])
        columns.append(is_counted.sum(axis=1))
    return np.stack(columns, axis=1)


def write(folder, log=STORED):
    folder.mkdir(exist_ok=True)
    log.drop(columns=["brand", "city"]).to_csv(folder / "log.csv", index=False)
    for name, columns in (("items", ["item", "brand"]), ("users", ["user", "city"])):
        LOG[columns].drop_duplicates().to_csv(folder / f"{name}.csv", index=False)
    return folder


def as_requests(rows):
    return rows[["user", "item", "at", "device"]].to_dict("records")


def as_events(rows):
    return [
        {"user": row.user, "item": row.item, "time": row.at, "type": row.type}
        | {"context": {"device": row.device}}
        for row in rows.itertuples()
    ]


def served_counts(model, requests):
    predictor = model.predictor
    encoded, _ = predictor.encode(predictor.served.scorer, requests, None)
    return np.rint(np.expm1(encoded.numbers[:, 1:]))


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counted")
    home = Home(folder / "home", write(folder / "data"))
    home.train(JOB)
    return home


@pytest.fixture
def live(tmp_path, counted):
    return Live(copy_of(tmp_path, counted), "shop")


@pytest.mark.parametrize("is_large", [False, True])
def test_training_and_serving_compute_the_same_counts(here, live, monkeypatch, is_large):
    """The later rows are training rows of one job, and live events of another's version."""
    if is_large:
        in_many_partitions(monkeypatch)
    write(here.data, LOG)
    prepared = here.prepare(JOB).folder.prepared
    paths = [
        path for part in ("train", "valid") for path in prepared.shard_files(part, prepared.summary)
    ]
    numbers = np.rint(np.expm1(np.concatenate([LabelledRows.load(path).numbers for path in paths])))
    in_training = numbers[np.argsort(numbers[:, 0]), 1:]
    np.testing.assert_array_equal(in_training, by_hand(LOG, LOG))
    assert (in_training.max(axis=0) > 2).all()

    for batch in np.array_split(LATER.sample(frac=1, random_state=0).index, 9):
        live.events(as_events(LOG.loc[batch]))
    live.events(as_events(LOG.iloc[4500:5200]))  # sent again, or in the files already
    np.testing.assert_array_equal(served_counts(live.model, as_requests(LOG)), in_training)


def test_without_a_time_counts_end_at_the_newest_event(live):
    rows = STORED.tail(20).assign(at=STORED["at"].max() + 1e-3)
    requests = rows[["user", "item", "device"]].to_dict("records")
    np.testing.assert_array_equal(served_counts(live.model, requests), by_hand(rows, STORED))

    live.events([{"user": "u1", "item": "i1", "type": "click"}])  # now, years after the log
    counts = served_counts(live.model, [{"user": "u1", "item": "i1"}, {"item": "i2"}, {}])
    assert counts.tolist() == [[1, 1, 1, 0, 0], [0] * 5, [0] * 5]


def test_an_erased_user_leaves_every_count(live):
    live.events(as_events(LATER))
    for user in ("u3", "u4"):
        live.forget(user)
    rest = LOG[~LOG.user.isin(["u3", "u4"])]
    ours, theirs = served_counts(live.model, as_requests(LOG)), by_hand(LOG, rest)
    np.testing.assert_array_equal(ours[:, :4], theirs[:, :4])  # their city has gone too
    np.testing.assert_array_equal(ours[rest.index], theirs[rest.index])


def test_a_sign_in_moves_counts_and_doubles_none(here):
    log = STORED.assign(browser=np.where(STORED.user == "u3", "b1", None))
    write(here.data, log.assign(user=log.user.mask(log.user == "u3")))
    here.train(JOB | {"visitor": "browser"})
    with site_of(here) as site:
        site.send({"visitor": "b1", "item": "i1", "type": "click", "time": START + 25_001})
        site.call("POST", "models/shop/users/u3/merge", {"visitor": "b1"}, 204)
    one = pd.DataFrame(
        [{"user": "u3", "item": "i1", "at": START + 25_001, "type": "click", "brand": "b1"}]
    )
    rows = LATER.head(400)
    ours = served_counts(Live(here, "shop").model, as_requests(rows))
    np.testing.assert_array_equal(ours[:, :4], by_hand(rows, pd.concat([STORED, one]))[:, :4])


def test_a_warm_start_counts_its_parents_events_and_the_recorded_ones(tmp_path, counted):
    home = copy_of(tmp_path, counted)
    Live(home, "shop").events(as_events(LATER.iloc[300:]))
    write(home.data, LATER.iloc[:500])
    job = shop.but(JOB, data={"events": True}, train={"warm_start": "live"}, promote="always")
    home.train(job)
    np.testing.assert_array_equal(
        served_counts(home.load("shop"), as_requests(LOG)), by_hand(LOG, LOG)
    )


def test_recommend_scores_as_predict_does_and_a_cross_is_learnt(live):
    live.events(as_events(LATER))
    context = {"device": "phone", "at": START + 29_000}
    listed = live.recommend("u1", context=context, exclude_seen=False, k=20)
    rows = [{"item": id, "user": "u1"} for id in listed.ids]
    scores = live.model.predictor.predict(rows, context).scores
    assert listed.scores == pytest.approx(scores, abs=1e-5)
    assert {shop.group(id) for id in listed.ids[:5]} == {0}
    assert live.model.manifest.result.importance[0].feature == "device_brand"


def test_evaluate_counts_the_later_rows_as_if_they_had_been_sent(tmp_path, counted):
    home = copy_of(tmp_path, counted)
    LATER.drop(columns=["brand", "city", "row"]).to_csv(home.data / "later.csv", index=False)
    job = shop.but(JOB, name="plain", model={"history": 0})  # histories would differ
    home.train(job)
    (contender, *_) = home.evaluate("plain", "later.csv").contenders
    live = Live(home, "plain")
    live.events(as_events(LATER))
    scores = np.array(live.model.predictor.predict(as_requests(LATER)).scores)
    likelihoods = np.where(LATER.type == "click", scores, 1 - scores)
    assert contender.metrics["logloss"] == pytest.approx(-np.log(likelihoods).mean(), abs=1e-6)


def test_for_a_label_of_0_and_1_an_event_is_named_either_way(here):
    write(here.data, STORED.assign(type=(STORED.type == "click").astype(int)))
    counts = {
        str(name): {"type": "count", "by": "item", "window": "1h", "event": name}
        for name in ("click", 1, "impression", 0)
    }
    here.train(JOB | {"label": "type", "features": {"row": "number"} | counts})
    live = Live(here, "shop")
    for type in ("click", 1, None, "impression", 0):
        live.events([{"user": f"new {type}", "item": "i1", "type": type}])
    assert served_counts(live.model, [{"item": "i1"}]).tolist() == [[3, 3, 2, 2]]


def test_an_event_that_never_occurs_stops_the_job(here):
    write(here.data)
    with pytest.raises(InputError, match="features.own: no row is counted"):
        here.prepare(shop.but(JOB, features={"own": JOB["features"]["own"] | {"event": "clik"}}))


COUNT = {"type": "count", "by": ["item"], "window": "1h"}


@pytest.mark.parametrize(
    ("changes", "feature", "message"),
    [
        ({"time": None}, COUNT, "needs the job's `user`, `item` and `time`"),
        ({"task": "retrieval", "label": None}, COUNT, "only to a job with a label"),
        ({"task": "regression", "label": "y"}, COUNT | {"event": "5"}, "needs a binary label"),
        ({"label": "y"}, COUNT | {"event": "clikc"}, "'clikc' is no value of a label of 0 and 1"),
        ({}, COUNT | {"window": "soon"}, "features.x.window"),
        ({}, COUNT | {"by": []}, "features.x.by"),
        ({}, COUNT | {"by": [["item"]]}, "features.x.by"),
        ({}, COUNT | {"by": ["row"]}, "'row' is of type number"),
        ({}, COUNT | {"by": ["x"]}, "'x' is of type count"),
        ({}, COUNT | {"by": ["type"]}, "would give the answer away"),
        ({}, COUNT | {"of": "item"}, "features.x.of"),
        ({}, {"type": "cross", "columns": ["item"]}, "features.x.columns"),
        ({}, {"type": "cross", "columns": list("abcdefghi")}, "at most 8"),
    ],
)
def test_a_mistake_is_named(changes, feature, message):
    with pytest.raises(InputError, match=message):
        family_of(parse_job(JOB | changes | {"features": {"row": "number", "x": feature}}))


def test_live_counts_follow_an_items_fields_and_the_jobs_filter(here):
    write(here.data)
    here.train(shop.but(JOB, data={"filter": {"column": "device", "not_in": ["desk"]}}))
    live, at = Live(here, "shop"), START + 25_100
    live.item("new", hidden=False)
    for number, device in enumerate(("phone", "desk")):
        live.had("u99", "new", time=at + number, type="zoom", context={"device": device})
    live.item("new", brand="b1")
    live.item("i1", brand="b2")
    live.forget("u3")
    rows = [{"user": user, "item": "i5", "at": at + 9} for user in ("u99", "u3")]
    for model in (live.model, Live(here, "shop").model):
        assert served_counts(model, rows)[:, 3].tolist() == [1, 0]
