"""Events in order: how they are read, split and stored, and that held-out ones reach no model."""

import numpy as np
import pandas as pd
import pytest

from embeddings.keys import id_key
from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from recommender.log.histories import SEEN_ONLY, SplitPart
from recommender.log.questions import HeldOutPart
from recommender.models.registry import family_of
from tests.support import shop
from tests.support.jobs import arrays

JOB = {
    "name": "m",
    "task": "retrieval",
    "data": {"train": "log.csv", "split": {"valid": 0}},
    "user": "user",
    "item": "item",
    "time": "at",
    "model": {"type": "linear"},
}
BY_ORDER = JOB | {"time": None, "order": "at", "data": {"train": "log.csv"}}


def write(home, rows, columns="user item at", name="log.csv"):
    pd.DataFrame(rows, columns=columns.split()).to_csv(home.data / name, index=False)


def history(home, user, part=None):
    data = home.load("m").served.data
    found = data.histories.find(np.array([id_key(user)]))
    entries = data.histories.entries(found, *([] if part is None else [part, part]))
    return "".join(data.catalogue.ids(data.histories.items[entries.ids]))


def test_a_history_keeps_order_time_repeats_and_type(here):
    rows = [("a", "z", "2024-01-03", "buy"), ("a", "y", "2024-01-01", "view")]
    write(here, [*rows, ("a", "x", "2024-01-01", "view")], "user item at kind", "log-1.csv")
    more = [("a", "w", "2024-01-01", "hate"), ("a", "y", "2024-01-04", "buy"), rows[0]]
    write(here, more, "user item at kind", "log-2.csv")
    event = {"column": "kind", "weights": {"view": 1, "buy": 5, "hate": -1}}
    time = {"column": "at", "timezone": "Asia/Tokyo"}
    result = here.train(shop.but(JOB | {"event": event, "time": time}, data={"train": "log-*"}))

    assert history(here, "a") == "yxwzy"  # equal times keep their order in the files
    stored = here.load("m").served.data.histories
    entries = stored.in_time_order(np.arange(len(stored.items)))
    assert stored.weights[entries].tolist() == [1, 1, SEEN_ONLY, 10, 5]
    assert stored.types[entries[-1]] == id_key("buy")
    assert stored.times[:].min() == pd.Timestamp("2024-01-01", tz="Asia/Tokyo").timestamp()
    assert "1 row repeated a user, item and time, and was merged" in result.notes[0]


def test_last_holds_out_each_users_last_steps_and_never_their_first(here):
    rows = [("a", item, 9 - place) for place, item in enumerate("edcba")]
    write(here, [*rows, ("b", "a", 1), ("b", "c", 1), ("c", "a", 5)])
    assert here.train(shop.but(BY_ORDER, data={"split": {"test": 0.1}})).split.by == "last"
    parts = (SplitPart.TRAIN, SplitPart.VALID, SplitPart.TEST)
    assert [[history(here, user, part) for part in parts] for user in "abc"] == [
        ["abc", "d", "e"],
        ["a", "", "c"],
        ["a", "", ""],
    ]


def test_last_holds_out_a_whole_basket(here):
    rows = [("a", "a", 1, "one"), ("a", "b", 2, "two"), ("a", "c", 3, "two"), ("b", "b", 1, "two")]
    write(here, rows, "user item at order")
    here.train(BY_ORDER | {"basket": "order"})
    assert (history(here, "a", SplitPart.VALID), history(here, "b", SplitPart.VALID)) == ("bc", "")


def test_sessions_that_are_cut_by_time_are_judged_on_their_own_earlier_clicks(here):
    log = shop.walks(length=5, users=600)
    log.assign(at=1_700_000_000 + 20 * log.index).to_csv(here.data / "log.csv", index=False)
    split = {"by": "time", "column": "at"}
    result = here.train(shop.but(JOB | {"time": None}, data={"split": split | {"valid": 0.1}}))
    served, popular = (result.main_value(name, "valid") for name in ("served", "popularity"))
    assert served > 0.7 > 5 * popular and not result.split.refit
    assert any("their own earlier ones" in note for note in result.notes)

    log = here.load("m").served.data.log
    held_out = HeldOutPart(log.stored, SplitPart.VALID, log.settings)
    asked = held_out.questions(held_out.users)
    assert set(asked.shown.lengths) == {4} and set(asked.wanted.lengths) == {1}
    assert not (asked.shown.ids == asked.wanted.ids[asked.shown.owners]).any()


def files_of(home, version):
    folder = home.registry.folder("next", version) / "components"
    return {path.relative_to(folder): arrays(path) for path in folder.rglob("*.safetensors")}


def with_other_items(home, steps_back):
    """The walks, in which each user's event that is so far from their last has another item."""
    log = shop.walks()
    is_changed = log.groupby("user").cumcount(ascending=False) == steps_back
    log.loc[is_changed, "item"] = np.roll(log.item[is_changed], 1)
    log.to_csv(home.data / "walks.csv", index=False)


@pytest.mark.slow
def test_no_test_event_reaches_a_weight_a_count_or_a_choice(here):
    shop.write(here.data)
    with_other_items(here, steps_back=None)
    first = here.train(shop.NEXT)
    with_other_items(here, steps_back=0)
    second = here.train(shop.NEXT)
    np.testing.assert_equal(files_of(here, 2), files_of(here, 1))
    for name in first.metrics:
        assert second.metrics[name]["valid"] == first.metrics[name]["valid"]
    # Had a test event been among the history that it is scored against, it would be found.
    assert second.main_value("served", "test") < 0.1 < 0.7 < first.main_value("served", "test")


@pytest.mark.slow
def test_no_validation_event_reaches_what_is_scored_against_it(here):
    shop.write(here.data)
    job = shop.but(shop.NEXT, train={"epochs": 1, "refit": False}, repeats=True)
    with_other_items(here, steps_back=None)
    here.train(job)
    with_other_items(here, steps_back=1)
    result = here.train(job)
    for path, tensors in files_of(here, 1).items():
        changed = files_of(here, 2)[path]
        if path.parts[0] == "sequence":
            np.testing.assert_equal(changed, tensors)
        if path.name == "blend.safetensors":
            for name in (
                "counts",
                "audiences",
                "repeats",
                "exposure/first_times",
                "links/segments/weights",
            ):
                np.testing.assert_equal(changed[name], tensors[name])
    # These events cannot be foreseen, so any source, rule or blend that finds them has seen them.
    assert all(result.main_value(name, "valid") < 0.1 for name in result.metrics)


@pytest.mark.parametrize("model", [{"type": "linear"}, {"dim": 16}, {"type": "two_tower"}])
def test_a_refit_learns_from_the_validation_rows_but_is_not_scored_on_them(here, model):
    log = shop.walks(length=6).drop(columns="wait")
    late = [
        (user, item, 1_790_000_000 + n)
        for user in log.user.unique()[:80]
        for n, item in enumerate("xy")
    ]
    write(here, [*log.itertuples(index=False), *late])
    job = JOB | {"data": {"train": "log.csv"}, "model": model}
    if model != {"type": "linear"}:
        job["train"] = {"epochs": 1}
    results = [here.train(shop.but(job, train={"refit": False})), here.train(job)]
    assert [result.split.refit for result in results] == [False, True]
    assert results[0].metrics == results[1].metrics and results[1].training.restarts == 0

    before, after = (
        here.load("m", version).recommender.recommend(UserQuery(history=["x"]), ItemQuery(1))
        for version in (1, 2)
    )
    assert before.fallback and (after.ids, after.fallback) == (["y"], False)


def test_a_ranking_model_is_split_by_its_time_and_refitted(home):
    job = shop.but(shop.CLICKS, data={"split": {}}, train={"epochs": 2}, time="at")
    result = home.train(job)
    assert (result.split.by, result.split.refit, result.training.epochs) == ("time", True, 2)
    assert result.split.valid_from > shop.log()["at"].quantile(0.89)
    assert (
        home.prepared(
            shop.but(job, train={"warm_start": 1}, data={"split": {"valid": 0.05}})
        ).rows.valid
        == 0
    )
    again = home.export("clicks", bits=4)
    assert again.metrics["served"]["valid"] == result.metrics["served"]["valid"]


def test_a_warm_start_keeps_the_type_and_counts_no_event_twice(here):
    log = shop.walks(length=6)
    job = JOB | {"data": {"train": "log.csv"}, "model": {"dim": 8}, "train": {"epochs": 1}}
    write(here, log[log.groupby("user").cumcount() < 5])
    here.train(shop.but(job, model={"type": "sequence"}))
    write(here, log[log.groupby("user").cumcount() > 2])
    result = here.train(shop.but(job, train={"warm_start": "live"}))
    assert [component.type for component in here.load("m").manifest.components] == ["sequence"]
    assert history(here, "u7") == "".join(log.query("user == 'u7'").item)
    assert 0 < result.rows.valid <= shop.USERS
    assert here.load("m").served.data.catalogue.popularity.sum() == len(log)


@pytest.mark.parametrize("parent_time", [None, "at"])
def test_a_parent_without_times_or_types_puts_no_held_out_event_in_a_history(here, parent_time):
    log = shop.walks(length=6).assign(kind="buy")
    log.to_csv(here.data / "log.csv", index=False)
    job = JOB | {"data": {"train": "log.csv"}, "model": {"type": "two_tower", "dim": 8}}
    here.train(job | {"time": parent_time, "train": {"epochs": 1, "refit": False}})
    event = {"column": "kind", "weights": {"buy": 1}}
    here.train(job | {"event": event, "repeats": True, "train": {"epochs": 1, "warm_start": 1}})
    assert len(here.load("m").served.data.histories.items) == len(log)


def test_a_dislike_follows_the_step_before_it_and_outlives_a_warm_start(here):
    rows = [("a", item, n, kind) for n, (item, kind) in enumerate(zip("wxyz", "+-+-", strict=True))]
    write(here, rows, "user item at kind")
    job = BY_ORDER | {"model": {"type": "two_tower"}, "train": {"epochs": 1}}
    here.train(job | {"event": {"column": "kind", "weights": {"+": 1, "-": -1}}})
    assert history(here, "a", SplitPart.VALID) == "yz"
    write(here, [("b", "w", 1)])
    here.train(shop.but(job, train={"warm_start": 1}))
    assert (here.load("m").served.data.histories.weights[:] == SEEN_ONLY).sum() == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"order": "n"}, "order: give `time` or `order`"),
        ({"time": None, "data": {"split": {"by": "last"}}}, "`by: last` needs"),
        ({"time": None, "data": {"split": {"by": "time"}}}, "`by: time` needs"),
        ({"data": {"split": {"by": "time", "column": "day"}}}, "differs from the job's `time`"),
        ({"time": None, "model": {"type": "sequence"}}, "needs the job's `time` or `order`"),
        ({"model": {"type": "sequence", "heads": 3}}, "model.heads: must divide"),
        ({"event": {"column": "kind", "weights": {"a": 0}}}, "weight is above 0"),
        ({"event": {"column": "kind", "weights": {"1": 1, "1.0": 2}}}, "one type twice"),
        (
            {"event": {"column": "kind", "weights": dict.fromkeys(map(str, range(1001)), 1)}},
            "1,?000",
        ),
        (
            {"task": "binary", "label": "y", "event": {"column": "k", "weights": {"a": 1}}},
            "only to retrieval",
        ),
    ],
)
def test_settings_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        family_of(parse_job(shop.but(JOB, **changes)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"event": {"column": "kind", "weights": {"view": 1}}},
            r"line 3.*'veiw'.*Did you mean 'view'\? Fix it",
        ),
        ({"event": {"column": "gap", "weights": {"2024-01-01": 1}}}, "line 3.*is blank"),
        ({"weight": "kind"}, "line 2.*`event.weights`"),
        ({"time": "gap"}, "line 3.*the time is missing"),
        ({"time": None, "order": "kind"}, "line 2.*'view' is not a number"),
    ],
)
def test_a_bad_value_is_named_with_its_line(here, changes, message):
    write(
        here,
        [("a", "x", 1, "view", "2024-01-01"), ("a", "y", 2, "veiw", "")],
        "user item at kind gap",
    )
    with pytest.raises(InputError, match=message):
        here.train(JOB | changes)


@pytest.mark.parametrize("rows", [[("a", "x", 1)], [("a", "x", 1), ("a", "x", 2), ("b", "x", 2)]])
def test_a_log_with_nothing_to_validate_on_still_trains_and_serves(here, rows):
    write(here, rows)
    job = BY_ORDER | {"model": {"dim": 8}, "train": {"epochs": 1}}
    for each in (job, shop.but(job, train={"warm_start": 1})):
        assert here.train(each).metrics["served"] == {}
        recommend = here.load("m").recommender.recommend
        assert recommend(UserQuery("a", exclude_seen=False), ItemQuery()).ids == ["x"]
        assert recommend(UserQuery("a"), ItemQuery()).ids == []
