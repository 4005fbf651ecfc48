import numpy as np
import pytest

from recommender.errors import InputError
from recommender.inference.explain import explain
from recommender.inference.lookup import look_up

ROW = {"user": "u1", "item": "i5", "at": "2024-03-13T10:00:00Z", "wait": 1234.5}


@pytest.fixture(scope="module")
def predictor(trained):
    return trained.load("clicks").predictor


def score(predictor, row, context=None):
    return pytest.approx(predictor.predict([row], context).scores[0], abs=1e-6)


def test_a_value_comes_from_the_row_then_context_then_a_side_table(predictor):
    assert score(predictor, ROW) == score(predictor, ROW | {"city": "c1"}).expected
    other = score(predictor, ROW | {"city": "c2"})
    assert other != score(predictor, ROW).expected
    assert other == score(predictor, ROW | {"city": " "}, {"city": "c2"}).expected
    assert other == score(predictor, ROW | {"city": "c2"}, {"city": "c3"}).expected


@pytest.mark.parametrize(
    "change",
    [
        {"at": 1710324000},
        {"at": "1710324000000"},
        {"at": "13/03/2024 10:00"},
        {"at": "2024-03-13 11:00+01:00"},
        {"wait": "1.234,5"},
        {"wait": "1,234.5"},
        {"tags": ["g1", "t5"]},
        {"tags": '["t5", "g1"]'},
        {"unused": {"any": "thing"}, "title": 3},
    ],
)
def test_other_forms_of_a_value_score_the_same(predictor, change):
    assert score(predictor, ROW | change) == score(predictor, ROW).expected


def test_names_may_differ_in_case_and_spaces(predictor):
    assert (
        score(predictor, {f" {k.upper()}": v for k, v in ROW.items()})
        == score(predictor, ROW).expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"itme": 1}, r"rows\[1\].itme: .*Did you mean 'item'"),
        ({"wait": "soon"}, r"rows\[1\].wait: 'soon' is not a number"),
        ({"item": ["a"]}, r"rows\[1\].item: .*not an id"),
        ({"at": "03/04/2024"}, "day-first or month-first"),
        ({"tags": ["a"] * 10_001}, "more than 10,000"),
        ({"item": {"vector": [1]}}, "16 numbers"),
    ],
)
def test_a_bad_value_is_named(predictor, change, message):
    with pytest.raises(InputError, match=message):
        predictor.predict([ROW, ROW | change])


def test_unknown_lists_what_fell_back(predictor):
    rows = [ROW, ROW | {"tags": "g1|never"}, ROW | {"user": "new"}, ROW | {"item": "i163"}]
    assert predictor.predict(rows).unknown == [[], ["tags"], ["user", "city"], ["item"]]


def test_a_vector_replaces_the_lookup(predictor):
    vector = look_up(predictor.served, "user", [["u2"]]).vectors[0].tolist()
    swapped = ROW | {"user": {"vector": vector}, "city": "c2"}
    assert score(predictor, swapped) == score(predictor, ROW | {"user": "u2"}).expected
    assert predictor.predict([swapped]).unknown == [[]]


def test_lookup_counts_unknown_ids_and_empty_bags_as_the_fallback(predictor):
    reply = look_up(predictor.served, "tags", [[], ["g1"], ["never"], ["g1", "never"]])
    empty, known, unknown, both = reply.vectors
    np.testing.assert_allclose([empty, both], [unknown, (known + unknown) / 2], atol=1e-6)
    assert reply.found == [[], [True], [False], [True, False]]


def test_explain_credits_only_what_differs_from_the_baseline(predictor):
    (shares,) = explain(predictor, [{"user": "u1", "item": "i5"}]).contributions
    assert shares["at"] == shares["wait"] == 0
    assert max(shares, key=lambda name: abs(shares[name])) in ("user", "item", "tags")
