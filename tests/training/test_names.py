"""Two things of one name are kept apart, or refused by that name."""

import shutil

import pandas as pd
import pytest

from recommender.config.filters import Condition
from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from recommender.models.registry import family_of
from tests.support import shop


@pytest.fixture
def files(here, data):
    """A home with its own copy of the shop's files, and a way to add columns to one."""
    for name in ("log.csv", "items.csv", "users.csv"):
        shutil.copy(data / name, here.data)

    def add_columns(name, **columns):
        pd.read_csv(here.data / name).assign(**columns).to_csv(here.data / name, index=False)

    return here, add_columns


@pytest.mark.parametrize("job", [shop.CLICKS, shop.BUYS], ids=["binary", "retrieval"])
def test_an_items_uploader_is_not_the_user(files, trained, job):
    home, add_columns = files
    add_columns("items.csv", user=lambda items: [f"u{n % 3}" for n in items.index])
    result, model = home.train(job), home.load(job["name"])

    assert result.metrics["fp32"] == trained.registry.version(job["name"], 1).metrics["fp32"]
    assert [f.name for f in model.schema.item_features] == ["item", "tags", "price"]
    assert "'user' is read from the log alone, not from `data.joins[0]`." in result.notes
    assert {"user", "city"} <= set(model.predictor.predict([{"item": "i1"}]).unknown[0])

    by_uploader = ItemQuery(filter=[Condition(column="user", **{"in": ["u2"]})], fields=["user"])
    reply = model.recommender.recommend(UserQuery("u1"), by_uploader)
    assert {int(id[1:]) % 3 for id in reply.ids} == {2} and reply.fields == [{"user": "u2"}] * 10


def test_of_says_what_a_logged_feature_describes(files):
    home, add_columns = files
    add_columns(
        "log.csv",
        country=lambda log: log.user.str[-1].where(log.index % 2 == 0),
        shelf=lambda log: log.item.str[-1],
        paid=lambda log: log.wait.round(),
    )
    pd.DataFrame({"country": range(10), "region": "north"}).to_csv(home.data / "regions.csv")
    features = {"country": {"of": "user"}, "shelf": {"of": "context"}, "region": "id"}
    features["paid"] = {"type": "number", "of": "item"}
    joins = [*shop.SIDES, {"path": "regions.csv", "key": "country"}]
    job = shop.but(shop.BUYS, features=features, data={"joins": joins}, train={"epochs": 1})
    home.train(job)
    pd.read_csv(home.data / "log.csv").query("user != 'u7'").to_csv(home.data / "log.csv")
    home.train(shop.but(job, train={"warm_start": "live"}))

    for version in (1, 2):
        model = home.load("buys", version)
        assert [f.name for f in model.schema.item_features] == ["item", "tags", "price", "paid"]
        rows = [{"user": "u7", "item": "i1"}, {"user": "u7", "item": "i1", "country": 7}]
        reply = model.predictor.predict(rows)
        assert "shelf" in model.predictor.predict([{"user": "new", "item": "i1"}]).unknown[0]
        assert reply.unknown[0] == [] and reply.scores[0] == reply.scores[1]

    changed = shop.but(job, features={"shelf": {"of": "item"}}, train={"warm_start": "live"})
    with pytest.raises(InputError, match=r"features.shelf.of: in the version that `warm_start`"):
        home.train(changed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": {"city": {"of": "item"}}}, "by its side table, it does not describe"),
        ({"features": {"tags": {"type": "ids", "of": "user"}}}, "by its side table, it describes"),
        ({"features": {"user": {"of": "item"}}}, "this column is the job's `user`"),
        ({"features": {"city": {"of": "user"}}, "item": None}, "needs `user` and `item`"),
    ],
)
def test_an_of_that_cannot_hold_is_refused(files, changes, message):
    home, _ = files
    with pytest.raises(InputError, match=rf"features\.\w+\.of: {message}"):
        home.train(shop.but(shop.CLICKS, **changes))


def test_a_logged_feature_is_about_the_item_only_if_it_follows_the_item(files):
    home, add_columns = files
    add_columns("items.csv", country="where it was made", wait=1)
    add_columns(
        "log.csv",
        country=lambda log: log.user.str[-1],
        price=lambda log: log.item.str[1:].astype(int) + log.wait / 10,
    )
    job = shop.but(shop.BUYS, features={"country": "id", "wait": "number"}, train={"epochs": 1})
    for train in ({}, {"warm_start": "live"}):
        home.train(shop.but(job, train=train))
        model = home.load("buys")
        assert [f.name for f in model.schema.item_features] == ["item", "tags", "price"]
        assert "country" in model.predictor.predict([{"item": "i1"}]).unknown[0]
    visitor = UserQuery("u1", context={"country": "1"})
    reply = model.recommender.recommend(visitor, ItemQuery(1, fields=["country"]))
    assert reply.fields == [{"country": "where it was made"}]


def test_a_users_favourite_is_not_the_item(files):
    home, add_columns = files
    add_columns("users.csv", item="i0")
    add_columns("log.csv", item=lambda log: log.item.mask(log.index < 100), click=1)
    assert home.prepared(shop.BUYS).rows.filtered == 100


@pytest.mark.parametrize(("role", "column"), [("label", "stars"), ("weight", "wait")])
def test_an_items_column_is_not_an_events_label_or_weight(files, role, column):
    home, add_columns = files
    add_columns("items.csv", **{column: 4.5})
    add_columns("log.csv", **{column: lambda log: log[column].mask(log.index == 0)})
    with pytest.raises(InputError, match=f"log.csv, line 2, column '{column}'.* missing"):
        home.prepare(shop.STARS | {role: column, "features": {}})


def test_a_user_who_comes_only_from_a_side_table_still_does(here):
    pd.DataFrame({"order": range(9), "item": "a"}).to_csv(here.data / "log.csv", index=False)
    pd.DataFrame({"order": range(9), "user": [*"xyz"] * 3}).to_csv(here.data / "o.csv", index=False)
    data = {"train": "log.csv", "split": {"valid": 0}, "joins": [{"path": "o.csv", "key": "order"}]}
    assert here.prepared(shop.BUYS | {"data": data, "features": {}}).table_rows["user"] == 4


def test_a_feature_in_both_the_users_and_the_items_table_is_refused(files):
    home, add_columns = files
    add_columns("items.csv", city="made here")
    with pytest.raises(InputError, match=r"data.joins\[1\]: has a column 'city', as .*Rename"):
        home.prepare(shop.CLICKS)
    assert home.prepared(shop.CLICKS | {"features": {"tags": "ids"}}).rows.train  # unused is fine


@pytest.mark.parametrize(
    ("job", "features", "message"),
    [
        (shop.CLICKS, {"at.hour": "id"}, "features.at.hour: .*the time feature 'at'"),
        (shop.CLICKS, {"at.weekday": {"table": "city"}}, "features.at.weekday: .*Rename"),
        (shop.CLICKS, {"city": {"table": "at.hour", "dim": 8}}, "features.city.dim: must be 16"),
        (shop.BUYS, {"item.history": "ids"}, "features.item.history: .*the user's history"),
    ],
)
def test_a_feature_named_like_a_derived_one_is_refused(files, job, features, message):
    home, add_columns = files
    add_columns("log.csv", **{"at.hour": 1, "at.weekday": 1, "item.history": "i1"})
    with pytest.raises(InputError, match=message):
        home.prepare(shop.but(job, features=features))


@pytest.mark.parametrize(
    ("links", "table"),
    [
        ({"a": "b", "b": "c", "c": "item"}, "item"),
        ({"c": "shared", "a": "b", "b": "c"}, "shared"),
        ({"a": "b", "b": "a"}, "a"),
        ({"a": "b", "b": "c", "c": "a"}, "a"),
    ],
)
def test_table_names_are_followed_to_their_end(links, table):
    features = {name: {"table": other} for name, other in links.items()}
    schema = family_of(parse_job(shop.CLICKS | {"features": features})).schema
    assert {schema.by_name[name].slots[0].table for name in links} == {table}
