"""What a person reads about users and items: names, labels, and the values of a column."""

import pytest

from tests.support import shop
from tests.support.jobs import copy_of
from tests.support.site import site_of


@pytest.fixture
def site(tmp_path, trained):
    with site_of(copy_of(tmp_path, trained)) as site:
        yield site


def found(site, text):
    users = site.call("GET", "models/stars/users", params={"q": text, "limit": 1000})["users"]
    return {user["id"] for user in users}


def test_a_user_is_found_by_a_field_as_it_is_now(site):
    assert found(site, "C3") == {f"u{n}" for n in range(3, shop.USERS, 5)}
    changes = [
        {"id": "u3", "fields": {"city": "Oslo"}},
        {"id": "new", "fields": {"email": "Ops@shop.example"}},
    ]
    site.call("PATCH", "models/stars/users", {"users": changes})
    site.call("DELETE", "users/u8", status=204)
    assert found(site, "c3") == {f"u{n}" for n in range(13, shop.USERS, 5)}
    assert (found(site, "oslo"), found(site, "ops@")) == ({"u3"}, {"new"})


@pytest.mark.parametrize(("model", "column"), [("stars", "stars"), ("clicks", "click")])
def test_a_history_has_each_rows_label(site, model, column):
    log = shop.log().query("user == 'u1'").drop_duplicates("item", keep=False)
    history = site.call("GET", f"models/{model}/users/u1")["history"]
    labels = {entry["item"]: entry["label"] for entry in history}
    assert [labels[item] for item in log["item"]] == log[column].tolist()


def test_a_warm_start_keeps_its_parents_labels(site):
    before = site.call("GET", "models/stars/users/u1")["history"]
    site.write("new.csv", shop.log(3000, seed=1).query("user != 'u1'"))
    job = shop.but(shop.STARS, data={"train": "new.csv"}, train={"warm_start": 1, "epochs": 1})
    site.home.train(job)
    after = site.call("GET", "models/stars/users/u1?version=2")["history"]
    assert sorted(after, key=str) == sorted(before, key=str)


def test_each_suggested_value_selects_as_many_items_as_it_says(site):
    lists = {"i1": ["GB", "DE"], "i2": "GB|FR", "i3": "['GB', 'a; b']", "i4": "x" * 300}
    for id, value in lists.items():
        site.change(id, "buys", sold_in=value)
    for column in ("tags", "sold_in"):
        values = site.call("GET", f"models/buys/item-values?column={column}")["values"]
        for each in values:
            condition = {"column": column, "in": [each["value"]]}
            assert len(site.listed(model="buys", filter=condition)) == each["items"]
    assert values[0] == {"value": "GB", "items": 3}
    assert {each["value"] for each in values} == {"GB", "DE", "FR", "a; b"}
    refusal = site.call("GET", "models/buys/item-values?column=tag", status=422)
    assert "Did you mean 'tags'" in refusal["detail"]


def test_a_key_gets_no_values_of_a_field_that_it_may_not_read(site):
    limited = site.using(site.key("catalogue", fields=["title"])["key"])
    assert limited.call("GET", "models/buys/item-values?column=title&limit=1")["values"]
    limited.call("GET", "models/buys/item-values?column=price", status=403)
