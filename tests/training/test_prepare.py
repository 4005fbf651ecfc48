import numpy as np
import pandas as pd
import pytest

from embeddings.keys import id_key
from recommender.errors import InputError
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery, UserQuery
from recommender.log.histories import Histories, SplitPart
from recommender.store import layout
from tests.support import shop
from tests.support.jobs import arrays, in_many_partitions

PLAIN = {
    "name": "m",
    "task": "binary",
    "label": "y",
    "user": "u",
    "item": "i",
    "train": {"epochs": 1},
}
PLAIN["data"] = {"train": "log.csv", "split": {"valid": 0}}


def write(home, *lines, name="log.csv"):
    (home.data / name).write_text("\n".join(lines))


def held_out(run, part):
    return pd.read_parquet(run.folder.prepared.kept / layout.held_out(part))


def test_ids_that_look_alike_stay_apart_and_come_back_unchanged(here):
    ids = ["007", "7", "1e3", "NA", str(2**53), str(2**53 + 1), "0", "-1", "unknown"]
    write(here, "u,i,y", *(f"a,{id},{n % 2}" for n, id in enumerate([*ids, "", "7.0"])))
    result, model = here.train(PLAIN), here.load("m")
    assert (result.rows.train, result.tables[1].rows) == (11, len(ids) + 1)
    assert sorted(model.recommender.recommend(UserQuery(), ItemQuery(99)).ids) == sorted(ids)
    reply = look_up(model.served, "i", [[id] for id in [*ids, None]])
    assert reply.found == [[True]] * len(ids) + [[False]]
    assert len(np.unique(reply.vectors, axis=0)) == len(ids) + 1


def test_a_text_id_after_many_integers(here):
    write(here, "u,i,y", *(f"1,{n % 9},1" for n in range(50_000)), "1,text,0")
    assert here.prepared(PLAIN).table_rows["i"] == 11


def test_strange_numbers_give_a_finite_model(here):
    values = ["-3", "", "inf", "1e30", "2", "-inf", "NaN", "1e400"]
    write(here, "u,i,y,x", *(f"a,b,{n % 2},{x}" for n, x in enumerate(values)))
    result = here.train(PLAIN | {"features": {"x": "number"}})
    scores = here.load("m").predictor.predict([{"x": x} for x in values]).scores
    assert np.isfinite([*scores, *(point.loss for point in result.training.curve)]).all()


def test_side_table_keys(here):
    write(here, "u,i,y", "a,1,1", "a,2,0", "a,3,1")
    write(here, "i,kind", "1,first", "2,x", "1.0,last", name="side.csv")

    def job(**options):
        joins = [{"path": "side.csv", "key": "i", **options}]
        return shop.but(PLAIN, data={"joins": joins}, features={"kind": "id"})

    with pytest.raises(
        InputError, match="key '1' is in both side.csv, line 2 and side.csv, line 4"
    ):
        here.prepare(job())
    for kept in ("first", "last"):
        assert here.train(job(duplicates=kept)).rows.train == 3
        assert look_up(here.load("m").served, "kind", [["first", "last"]]).found == [
            [kept == "first", kept == "last"]
        ]
    assert here.load("m").predictor.predict([{"u": "a", "i": 3}]).unknown == [["kind"]]


def test_bad_rows_are_refused_or_counted(here):
    write(here, "u,i,y", "a,1,1", "a,2,maybe", "a,3", "a,4,0", "skip,5,maybe")
    job = shop.but(PLAIN, data={"filter": [{"column": "u", "not_in": ["skip"]}]})
    with pytest.raises(InputError, match="log.csv, line 3, column 'y': 'maybe'.*max_bad_rows"):
        here.prepare(job)
    prepared = here.prepared(shop.but(job, data={"max_bad_rows": 2}))
    assert dict(prepared.rows) == {"train": 2, "valid": 0, "test": 0, "filtered": 1, "bad": 2}
    assert "line 3" in prepared.notes[0] and "line 4" in prepared.notes[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"features": {"prize": "number"}},
            "features.prize: log.csv has no column 'prize'. Did you mean 'price'",
        ),
        ({"data": {"train": "logs.csv"}}, "data.train: no file matches.*Did you mean 'log.csv'"),
        ({"data": {"train": "ftp://127.0.0.1/log.csv"}}, "is a URL"),
        ({"data": {"valid": "log.csv", "split": {}}}, "a training file too"),
        (
            {"data": {"filter": [{"column": "wait", "at_most": -1}]}},
            "all 12,000 rows were filtered",
        ),
        ({"label": "stars"}, "line 2, column 'stars'.*at_least"),
    ],
)
def test_a_job_that_does_not_fit_its_data(home, changes, message):
    with pytest.raises(InputError, match=message):
        home.prepare(shop.but(shop.CLICKS, **changes))


def test_only_training_rows_make_vocabularies_and_statistics(here):
    write(here, "u,i,y,x", "a,1,1,0", "a,1,0,0", "b,1,0,0")
    write(here, "u,i,y,x", "c,2,1,1000", name="valid.csv")
    features = {"x": "number", "u": {"min_count": 2}}
    prepared = here.prepared(
        PLAIN | {"data": {"train": "log.csv", "valid": "valid.csv"}, "features": features}
    )
    assert (
        prepared.table_rows == {"u": 2, "i": 2}
        and prepared.data.load().by_name["x"].settings.mean == 0
    )


def test_a_random_split_keeps_each_row_on_its_side_as_the_log_grows(here):
    job, log, sides = shop.CLICKS | {"data": {"train": "log.csv"}, "features": {}}, shop.log(), []
    for rows in (log[:6000], log[::-1]):
        rows.to_csv(here.data / "log.csv", index=False)
        sides.append(set(held_out(here.prepare(job), "valid")["at"].astype(int)))
    assert 500 < len(sides[0]) < 700
    assert sides[0] == sides[1] & set(log["at"][:6000])


def test_a_time_split_holds_out_the_latest_rows(home):
    run = home.prepare(
        shop.but(shop.CLICKS, data={"split": {"by": "time", "column": "at", "test": 0.05}})
    )
    times = shop.log()["at"].tolist()
    assert held_out(run, "valid")["at"].astype(int).tolist() == times[10_200:11_400]
    assert held_out(run, "test")["at"].astype(int).tolist() == times[11_400:]


@pytest.mark.parametrize(
    "job", [shop.CLICKS, shop.BUYS, shop.NEXT], ids=["binary", "pairs", "events"]
)
def test_the_number_of_partitions_changes_nothing(home, monkeypatch, job):
    whole = home.prepare(job).folder.prepared
    in_many_partitions(monkeypatch)
    pieces = home.prepare(job).folder.prepared
    assert whole.summary.partitions == 1 < pieces.summary.partitions
    assert whole.summary.model_dump(exclude={"partitions"}) == pieces.summary.model_dump(
        exclude={"partitions"}
    )
    for path in whole.path.rglob("*.safetensors"):
        np.testing.assert_equal(arrays(pieces.path / path.relative_to(whole.path)), arrays(path))
    for name in (layout.CATALOGUE, layout.USERS):
        tables = [pd.read_parquet(prepared.kept / name) for prepared in (whole, pieces)]
        assert tables[0].equals(tables[1])
    assert tables[0].user.is_monotonic_increasing


def test_retrieval_merges_repeats_before_it_splits(here):
    write(here, "u,i,t", "a,1,1", "a,2,2", "a,1,3", ",9,4", "b,1,5", "a,1,6", "a,3,7", "b,,8")
    split = {"by": "time", "column": "t", "valid": 0.34}
    run = here.prepare(shop.but(PLAIN, task="retrieval", label=None, data={"split": split}))
    assert dict(run.folder.prepared.summary.rows) == {
        "train": 3,
        "valid": 1,
        "test": 0,
        "filtered": 2,
        "bad": 0,
    }
    histories = Histories(run.folder.prepared.kept / layout.HISTORIES)
    user = histories.find(np.array([id_key("a")]))
    assert (len(histories.of(user, last=SplitPart.PAST).ids), len(histories.of(user).ids)) == (2, 3)


def test_a_log_column_that_describes_the_item_goes_into_the_catalogue(here):
    log = shop.log().assign(
        brand=lambda log: "b" + log.item.str[-1], device=lambda log: log.index % 2
    )
    log.to_csv(here.data / "log.csv", index=False)
    here.train(
        shop.BUYS
        | {
            "data": {"train": "log.csv"},
            "features": {"brand": "id", "device": "id"},
            "train": {"epochs": 1},
        }
    )
    model = here.load("buys")
    reply = model.recommender.recommend(
        UserQuery("u1", context={"device": 1}), ItemQuery(fields=["brand"])
    )
    assert model.schema.item_columns == ["brand"]
    assert reply.fields == [{"brand": f"b{id[-1]}"} for id in reply.ids]


def test_a_tolerated_bad_side_value_is_missing_and_hides_no_bad_row(here):
    write(here, "u,i,y", "a,1,1", "b,1,0", "a,2,0", "b,2,garbage")
    write(here, "i,price", "1,5", "2,TBD", name="items.csv")
    data = {"joins": [{"path": "items.csv", "key": "i"}], "max_bad_rows": 2}
    rows = here.train(shop.but(PLAIN, data=data, features={"price": "number"})).rows
    assert (rows.train, rows.bad) == (3, 2)
    assert here.load("m").predictor.predict([{"u": "a", "i": 2}]).unknown == [["price"]]


def test_an_item_keeps_the_value_that_most_of_its_rows_have(here):
    lines = [f"u{n},{n % 2},{n % 3 % 2},{20 + n % 2}" for n in range(400)]
    write(here, "u,i,y,price", "x,0,1,100", *lines)
    here.train(PLAIN | {"features": {"price": "number"}})
    wishes = ItemQuery(candidates=[0], fields=["price"])
    assert here.load("m").recommender.recommend(UserQuery(), wishes).fields == [{"price": "20"}]


def test_a_split_that_equal_rows_upset_is_noted(here):
    write(here, "u,i,y", *["a,1,1", "b,1,0"] * 500)
    (note,) = here.prepared(shop.but(PLAIN, data={"split": {"valid": 0.1}})).notes[-1:]
    assert "not 10.0%" in note and "equal in every column" in note
