"""A ranking model that attends to what the user had before."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from embeddings.keys import keys_of
from recommender.config.loader import parse_job
from recommender.data.rows import EncodedRows, LabelledRows, no_numbers
from recommender.errors import InputError
from recommender.inference.explain import explain
from recommender.inference.query import ItemQuery, UserQuery
from recommender.log.histories import SplitPart
from recommender.models.registry import family_of
from tests.support import shop
from tests.support.jobs import CPU, Home
from tests.support.live import Live
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer

START = 1_700_000_000
JOB = {
    "name": "m",
    "task": "binary",
    "data": {"train": "log.csv", "split": {"test": 0.15}},
    "label": "click",
    "user": "user",
    "item": "item",
    "time": "at",
    "model": {"history": 6},
    "train": {"epochs": 4, "batch_size": 128},
    "export": {"bits": 32},
}


def moods(users=150, length=80):
    """A user is after the even items or the odd ones, and changes their mind now and then."""
    random = np.random.default_rng(0)
    mood = (random.random((users, length)) < 0.06).cumsum(axis=1) + np.arange(users)[:, None]
    item = random.integers(20, size=(users, length))
    click = random.random((users, length)) < np.where((mood + item) % 2, 0.05, 0.95)
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in np.arange(users).repeat(length)],
            "item": [f"i{n}" for n in item.flat],
            "at": (START + 600 * np.arange(length) + np.arange(users)[:, None]).ravel(),
            "click": click.ravel().astype(int),
        }
    )


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    moods().to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    return home, home.train(JOB)


def test_it_reads_a_mood_that_no_id_tells(moody):
    home, result = moody
    without = home.train(shop.but(JOB, name="plain", model={"history": 0}, train={"refit": False}))
    assert without.main_value("served", "test") < 0.65 < 0.8 < result.main_value("served", "test")
    assert "item.history" in [each.feature for each in result.importance[:2]]
    explained = explain(home.load("m").predictor, [{"user": "u1", "item": "i2"}])
    (shares,) = explained.contributions
    assert abs(shares["item.history"]) > abs(shares["user"])


def test_predict_gives_an_old_row_the_history_that_it_had_then(moody):
    home, result = moody
    test = moods().nlargest(result.rows.test, "at")
    scores = home.load("m").predictor.predict(test.to_dict("records")).scores
    assert roc_auc_score(test.click, scores) == pytest.approx(result.main_value("served", "test"))


def shown_in_training(run):
    """By part, for each row: its item's key, and the keys and signs that it is shown."""
    trainer = Trainer(run, CPU)
    keys = trainer.worker.vocabulary.keys("item")
    shown = {}

    def note(part, rows, histories):
        items = np.stack([keys[bags.ids] for bags in histories.bags.values()], axis=1)
        for item, earlier, signals in zip(rows.item, items, histories.signals, strict=True):
            signs = signals[:, 0]
            shown[item] = (part, earlier[signs != 0].tolist(), signs[signs != 0].tolist())

    for batch in trainer.objective.batches(0, 0):
        note("train", batch.rows, batch.histories)
    for share in trainer.worker.validation_rows(LabelledRows, 1000):
        note("valid", share.rows, trainer.objective._lookups(share.rows, SplitPart.VALID)[1])
    return shown


@pytest.mark.parametrize("split_by", ["time", "random"])
def test_no_row_sees_its_future_its_own_moment_or_a_later_part(here, split_by):
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {
            "user": random.integers(5, size=400),
            "item": np.arange(400),  # so that an item names its row
            "at": START + random.integers(150, size=400),  # with many ties, and in no order
            "click": random.integers(2, size=400),
        }
    )
    log.to_csv(here.data / "log.csv", index=False)
    split = {"by": split_by, "valid": 0.25, "test": 0.4}
    run = here.prepare(
        shop.but(
            JOB, data={"split": split, "allow": "unique_items"}, train={"refit": False, "epochs": 1}
        )
    )
    (shown,) = on_ranks(1, shown_in_training, run)
    log["key"] = keys_of(log.item.tolist())
    log["part"] = [shown.get(key, ["test"])[0] for key in log.key]
    assert set(log.part) == {"train", "valid", "test"}

    def before(row, parts):
        earlier = log[(log.user == row.user) & (log["at"] < row.at) & log.part.isin(parts)]
        return earlier.sort_values("at", kind="stable")[::-1][:6]

    stale_rows = 0
    for row in log[log.part != "test"].itertuples():
        _, items, signs = shown[row.key]
        wanted = before(row, {"train", row.part})
        if row.part == "train" and items != wanted.key.tolist():  # from a stale snapshot
            stale_rows += 1
            earlier = log[(log.user == row.user) & (log["at"] < row.at) & (log.part == "train")]
            assert set(items) <= set(earlier.key)
            continue
        assert signs == (2 * wanted.click - 1).tolist()
        is_trained = (wanted.part == "train").to_numpy()  # the others read the fallback row
        assert np.array(items)[is_trained].tolist() == wanted.key[is_trained].tolist()

    assert 0.2 < stale_rows / (log.part == "train").sum() < 0.6

    here.finish(run)
    predictor = here.load("m").predictor
    rows, _ = predictor.encode(predictor.served.scorer, log.iloc[:, :3].to_dict("records"), None)
    for row, items, signals in zip(
        log.itertuples(), rows.history_items, rows.history_signals, strict=True
    ):
        assert items[signals[:, 0] != 0].tolist() == before(row, set(log.part)).key.tolist()


def test_live_events_and_a_request_s_history_change_the_next_score(moody, tmp_path, trained):
    shutil.copytree(moody[0].path / "models", tmp_path / "models")
    live = Live(Home(tmp_path, moody[0].data), "m")
    later = START + 600 * 81

    def likes_even(user, **more):
        even, odd = (live.predict(user=user, item=item, **more).scores[0] for item in ("i8", "i9"))
        return even - odd

    for user in ("u1", "stranger"):
        live.had(user, "i0", "i2", "i4", "i6", time=later, type="1")
        assert likes_even(user) > 0.3
        live.had(user, "i0", "i2", "i4", "i6", "i10", "i12", time=later + 60, type="0")
        assert likes_even(user) < -0.3 < 0.3 < likes_even(user, at=later + 30)
        listed = live.recommend(user, exclude_seen=False, k=5)
        assert not listed.fallback and all(int(id[1:]) % 2 for id in listed.ids)
        assert listed.scores[0] == pytest.approx(
            live.predict(user=user, item=listed.ids[0]).scores[0], abs=1e-5
        )

    live.forget("u1")
    assert likes_even("u1") == likes_even("nobody")
    for parity in (0, 1):
        history = [f"i{n + parity}" for n in (0, 2, 4, 6)]
        assert all(int(id[1:]) % 2 == parity for id in live.recommend(history=history, k=4).ids)
        reranked = trained.load("buys").recommender.recommend(
            UserQuery(history=history),
            ItemQuery(4, candidates=[f"i{n}" for n in range(20)]),
            live.model.predictor,
        )
        assert all(int(id[1:]) % 2 == parity for id in reranked.ids)


def test_a_view_and_its_click_are_one_positive_event_live_and_after_a_job(moody, tmp_path):
    shutil.copytree(moody[0].path / "models", tmp_path / "models")
    home = Home(tmp_path, moody[0].data)
    live = Live(home, "m")
    later = START + 600 * 81
    live.had("new", "i1", "i2", time=later, type="0")
    live.had("new", "i1", time=later, type="1")
    assert live.had("other", "i1", type="skip").unknown_types == ["skip"]
    assert [entry["type"] for entry in live.profile("new").history] == ["0", "1", "0"]

    def signs(served):
        row = EncodedRows(1, {}, no_numbers(1))
        rows = served.data.log.with_events_before(row, keys_of(["new"]), np.full(1, np.nan), 3)
        return rows.history_signals[0, :, 0].tolist()

    assert signs(live.model.served) == [-1, 1, 0]
    job = shop.but(JOB, data={"events": True}, train={"warm_start": "live", "epochs": 1})
    assert "The live log gave 3 events." in str(home.train(job).notes)
    assert signs(Live(home, "m").model.served) == [-1, 1, 0]


def test_a_log_with_an_order_and_no_clock_has_histories_too(moody):
    home, _ = moody
    job = {key: value for key, value in JOB.items() if key != "time"} | {"order": "at"}
    job = shop.but(job, name="ordered", data={"split": {"by": "time"}}, train={"refit": False})
    assert home.train(job).main_value("served", "valid") > 0.8
    live = Live(home, "ordered")
    live.had("u1", "i1", "i3", "i5", "i7", "i11")
    even, odd = (live.predict(user="u1", item=item, at=0).scores[0] for item in ("i8", "i9"))
    assert odd > even + 0.3


def test_it_is_on_for_a_binary_label_with_a_time_and_says_what_it_lacks():
    def length(job):
        return family_of(parse_job(job)).history_length

    timed = shop.CLICKS | {"time": "at"}
    assert length(timed) and not length(shop.CLICKS) and not length(shop.STARS | {"time": "at"})
    assert not length(shop.but(timed, features={"item.history": "ids"}))
    with pytest.raises(InputError, match="model.history: needs `user`, `item`, and `time`"):
        length(shop.but(shop.CLICKS, model={"history": 5}))
