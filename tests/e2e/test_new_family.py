"""A family that is registered in a file of its own works through the real command and server."""

import json

import pandas as pd
import pytest

from tests.support import shop
from tests.support.jobs import Home
from tests.support.processes import REPOSITORY, command, serving

JOB = shop.BUYS | {"name": "toy", "model": {"type": "cocount"}, "features": {}, "train": {}}


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    """An environment in which every process imports the toy's file, as `registry.py` would."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import tests.support.toy_family")
    return {"PYTHONPATH": f"{folder}:{REPOSITORY}"}


@pytest.fixture(scope="module")
def toy(tmp_path_factory, data, registered):
    home = Home(tmp_path_factory.mktemp("toy") / "home", data)
    with serving(home, **registered) as server:
        id = server.call("POST", "jobs", JOB, 202)["id"]
        job = server.job_when(id, "succeeded", "failed")
        assert job["error"] is None
        yield home, server, job["result"]


def test_it_is_trained_and_evaluated_beside_popularity(toy):
    _, _, result = toy
    for part in ("valid", "test"):
        served, popular = (result["metrics"][name][part] for name in ("served", "popularity"))
        assert served["ndcg@10"] > 3 * popular["ndcg@10"] > 0
    assert (result["tables"], result["training"]["epochs"], result["promoted"]) == ([], 0, True)


def test_it_is_served_with_histories_filters_fields_and_the_fallback(toy):
    _, server, _ = toy
    cheap = [{"column": "price", "at_most": 99}]
    reply = server.ask("toy", "recommend", user="u6", k=4, filter=cheap, fields=["price"])
    had = set(shop.log().query("user == 'u6' and click == 1").item)
    assert [shop.group(item["id"]) for item in reply["items"]] == [2] * 4
    assert all(float(item["fields"]["price"]) <= 99 for item in reply["items"])
    assert not had & {item["id"] for item in reply["items"]}

    for verb, body in (("recommend", {"history": ["i3", "i7"]}), ("similar", {"item": "i3"})):
        reply = server.ask("toy", verb, k=5, **body)
        assert {shop.group(item["id"]) for item in reply["items"]} == {3} and not reply["fallback"]
    assert server.ask("toy", "recommend", user="nobody")["fallback"]
    assert server.ask("toy", "similar", item="i163")["fallback"]  # only in the side table


def test_what_it_lacks_is_refused_in_words(toy):
    _, server, _ = toy
    assert "scores no rows" in server.ask("toy", "predict", 422, rows=[{}])["detail"]
    assert "no network" in server.ask("toy", "explain", 422, rows=[{}])["detail"]
    assert (
        "no embedding tables" in server.ask("toy", "lookup", 422, feature="item", bags=[])["detail"]
    )
    for changes, field in (
        ({"train": {"epochs": 2}}, "train.epochs"),
        ({"features": {"item": {"dim": 8}}}, "features.item.dim"),
        ({"features": {"price": "number"}}, "features.price"),
        ({"model": {"dim": 8}}, "model"),
        ({"model": {"damping": "much"}}, "model.damping"),
    ):
        assert server.call("POST", "jobs", shop.but(JOB, **changes), 422)["field"] == field
    id = server.call("POST", "models/toy/export", {}, 202)["id"]
    assert "no tables to compress" in server.job_when(id, "failed")["error"]


def test_it_is_documented_and_works_on_the_command_line(toy, registered, tmp_path):
    home, server, _ = toy
    model = server.http.get("/openapi.json").json()["components"]["schemas"]["Model"]["properties"]
    assert "cocount" in model["type"]["anyOf"][0]["enum"] and "damping" in model

    output = tmp_path / "all.csv"
    command(home, "recommend", "toy", "--all-users", "-k2", "--output", output, **registered)
    lists = pd.read_csv(output)
    assert len(lists) == 2 * shop.USERS
    assert (lists.user.map(shop.group) == lists.item.map(shop.group)).mean() > 0.95

    worse = shop.but(JOB, model={"damping": 50}, promote="if_better")
    printed = command(home, "train", home.job_file(worse), **registered).stdout
    assert "held: it has not gone live" in printed and "in one process" in printed


def test_without_its_family_a_version_is_listed_and_says_why_it_cannot_be_served(toy):
    home, _, _ = toy
    assert json.loads(command(home, "models", "show", "toy", "--json").stdout)["live"] == 1
    refusal = command(home, "recommend", "toy", "--user=u1", status=1).stderr
    assert "no model type 'cocount'" in refusal
