"""The `text` and `vector` types, for ranking and for retrieval."""

import json
import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.errors import InputError
from recommender.features.sentences import sentence_model
from recommender.features.text import MAX_TEXT_LENGTH, words
from recommender.features.vector import MAX_VECTOR_LENGTH, parse_vector
from recommender.inference.query import ItemQuery, UserQuery
from tests.support import shop

TOPICS = ("Green TEA, loose", "claw hammer", "teddy bear", "red lipstick")
NEW = [f"i{n}" for n in range(shop.ITEMS, shop.ITEMS + 8)]
JOINED = {"joins": [{"path": "described.parquet", "key": "item"}]}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def described(here):
    shop.write(here.data)
    numbers = range(shop.ITEMS + 8)
    noise = np.random.default_rng(0).normal(0, 0.1, (len(numbers), 5))
    items = {
        "item": [f"i{n}" for n in numbers],
        "title": [f"{TOPICS[n % shop.GROUPS]} no. {n}" for n in numbers],
        "image": [list(np.eye(5)[n % shop.GROUPS] + noise[n]) if n else None for n in numbers],
    }
    pd.DataFrame(items).to_parquet(here.data / "described.parquet")
    return here


@pytest.mark.parametrize("features", [{"title": "text"}, {"image": "vector"}], ids=str)
@pytest.mark.parametrize(
    "job", [shop.CLICKS, shop.BUYS | {"model": {"dim": 16}}], ids=["binary", "auto"]
)
def test_new_items_are_placed_by_it(described, job, features):
    described.train(shop.but(job | {"name": "m", "features": features}, data=JOINED))
    reply = described.load("m").recommender.recommend(UserQuery("u1"), ItemQuery(2, candidates=NEW))
    assert sorted(reply.ids) == ["i161", "i165"]


def test_a_request_may_give_its_own_and_a_bad_one_is_refused_by_name(described):
    features = {"title": "text", "image": "vector"}
    job = shop.but(shop.CLICKS | {"features": features}, data=JOINED)
    described.train(job)
    assert described.train(shop.but(job, train={"warm_start": 1, "epochs": 1})).parent == 1
    predict = described.load("clicks").predictor.predict
    rows = [{"title": TOPICS[n], "image": np.eye(5)[n].tolist()} for n in (1, 2)]
    liked, other = predict(rows, {"user": "u1"}).scores
    assert liked > other
    assert {"title", "image"} <= set(predict([{"title": " \ud800"}]).unknown[0])
    for row, message in (
        ({"image": [1, 2]}, r"rows\[0\].image: .* has 2 numbers, where the others have 5"),
        ({"image": [1, 2, 3, 4, "x"]}, "finite numbers"),
        ({"image": [0] * (MAX_VECTOR_LENGTH + 1)}, "more than 4,096"),
        ({"title": "x" * (MAX_TEXT_LENGTH + 1)}, r"rows\[0\].title: .* more than 1,000,000"),
    ):
        with pytest.raises(InputError, match=message):
            predict([row])

    pd.DataFrame({"item": ["i1"], "title": ["a"], "image": ["1 2"]}).to_parquet(
        described.data / "described.parquet"
    )
    with pytest.raises(InputError, match="features.image: has 2 numbers, and had 5"):
        described.train(shop.but(job, train={"warm_start": 1}))


def test_a_version_of_the_library_that_runs_a_folder_s_code_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(__version__="5.1.0"))
    with pytest.raises(InputError, match="sentence-transformers>=6"):
        sentence_model("some/folder", None, "encoder")


@pytest.mark.slow
def test_a_pretrained_encoder_knows_what_words_mean_from_a_hub_or_a_folder(described):
    try:
        sentence_model(ENCODER, None, "features.title.encoder")._model.save(
            str(described.data / "mini")
        )
    except InputError as error:
        if os.environ.get("REQUIRE_TOOLS"):
            raise
        pytest.skip(str(error))
    scores = []
    for encoder in (ENCODER, "mini"):
        features = {"title": {"type": "text", "encoder": encoder}}
        described.train(shop.but(shop.BUYS | {"features": features}, data=JOINED))
        rows = [{"title": title} for title in ("a mallet for nails", "plush stuffed animal")]
        scores.append(described.load("buys").predictor.predict(rows, {"user": "u1"}).scores)
    stored = [described.load("buys", n).schema.by_name["title"].settings for n in (1, 2)]
    assert re.fullmatch("[0-9a-f]{40}", stored[0].revision) and stored[1].revision is None
    assert scores[0][0] > scores[0][1] and scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "../no/folder"}, "neither a folder nor a hub's name"),
        ({"encoder": "some/model"}, "needs shardrec's `text` extra"),
        ({"encoder": ENCODER, "dim": 8}, "title.dim: does not apply"),
        ({"type": "vector"}, "holds no vector: a value is not a list"),
    ],
)
def test_what_cannot_work_is_refused(described, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    job = shop.BUYS | {"features": {"title": {"type": "text"} | options}}
    with pytest.raises(InputError, match=message):
        described.train(shop.but(job, data=JOINED))


def test_words_in_several_scripts():
    assert words("Café-CAFE\u0301 Ｘ２, straße") == ["café", "x2", "strasse"]
    assert words("緑茶ポット 500ml") == ["緑茶", "茶ポ", "ポッ", "ット", "500ml"]
    assert words("हिन्दी किताब") == ["हिन्दी", "किताब"]


@given(st.text())
def test_spacing_and_repeats_change_no_word(text):
    assert words(f" {text}\n{text} ") == words(text)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20))
def test_a_vector_reads_the_same_however_it_is_written(numbers):
    texts = [json.dumps(numbers), json.dumps(list(map(str, numbers))), str(np.array(numbers))]
    texts += [mark.join(map(str, numbers)) for mark in "|;, "]
    for form in (numbers, *texts, "{" + texts[-2] + "}"):
        np.testing.assert_allclose(parse_vector(form), numbers, rtol=1e-6, atol=1e-7)


@given(st.text() | st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists))
def test_anything_is_a_finite_vector_or_missing_or_refused(value):
    try:
        vector = parse_vector(value)
    except ValueError:
        return
    assert vector is None or (vector.ndim == 1 and np.isfinite(vector).all())
