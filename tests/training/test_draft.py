import numpy as np
import pytest

from recommender.config.loader import read_job
from recommender.errors import InputError
from tests.support import shop
from training.draft.job import draft_job


def drafted(here, monkeypatch, log, label=None, user=None, item=None, **options):
    monkeypatch.chdir(here.data)
    log.to_csv("my log.csv", index=False, **options)
    (path := here.data / "job.yaml").write_text(text := draft_job("my log.csv", label, user, item))
    spec = read_job(path)
    assert here.prepared(spec.stored()).rows.train > 0.8 * len(log.dropna())
    return spec, text


def test_types_are_guessed_and_useless_columns_left_out_with_the_reason(here, monkeypatch):
    log = shop.log(2000)
    log = log.assign(
        order=[f"o{n}" for n in log.index],
        paid=log.click * log.wait + log.click,
        zip=log.index % 50,
    )
    log["a: #b"] = [f"x{n % 3};y{n % 5}" for n in log.index]
    spec, text = drafted(here, monkeypatch, log)
    assert (spec.task, spec.label.column, spec.user, spec.item) == (
        "binary",
        "click",
        "user",
        "item",
    )
    types = {name: options.type for name, options in spec.features.items()}
    assert types == {"at": "time", "wait": "number", "stars": "number", "zip": "id", "a: #b": "ids"}
    assert spec.features["a: #b"].separator == ";"
    for name, reason in (
        ("unused", "constant"),
        ("order", "unique per row"),
        ("paid", "gives the label away"),
    ):
        assert any(f"# {name}:" in line and reason in line for line in text.splitlines())


def test_a_file_without_a_header_gets_names(here, monkeypatch):
    spec, _ = drafted(
        here, monkeypatch, shop.log(500)[["click", "user", "wait"]], header=False, sep="\t"
    )
    assert (
        spec.data.columns == ["column_1", "column_2", "column_3"]
        and spec.label.column == "column_1"
    )


def test_without_a_label_the_task_is_retrieval(here, monkeypatch):
    log = shop.log(500)[["user", "item", "wait"]].set_axis(
        ["CustomerID", "StockCode", "Quantity"], axis=1
    )
    spec, _ = drafted(here, monkeypatch, log)
    assert (spec.task, spec.user, spec.item, spec.features) == (
        "retrieval",
        "CustomerID",
        "StockCode",
        {},
    )


def test_a_label_with_blanks_or_words(here, monkeypatch):
    log = shop.log(500).assign(stars=lambda log: log.stars.mask(log.index % 9 == 0))
    assert drafted(here, monkeypatch, log, label="Stars")[0].task == "regression"
    log = log.assign(click=np.where(log.click, "won", "lost"))
    assert drafted(here, monkeypatch, log, label="click")[0].label.among == ["won"]


def test_it_asks_when_it_cannot_tell(here, monkeypatch):
    with pytest.raises(InputError, match="--label"):
        drafted(here, monkeypatch, shop.log(50)[["at", "wait"]])


def test_a_user_and_an_item_alone_ask_for_retrieval(here, monkeypatch):
    log = shop.log(1000)
    assert drafted(here, monkeypatch, log, user="user", item="item")[0].task == "retrieval"


def test_labels_that_r_left_blank_are_filtered_out(here, monkeypatch):
    log = shop.log(1000).assign(click=lambda log: log.click.where(log.index % 50 > 0))
    spec, _ = drafted(here, monkeypatch, log, na_rep="NA")
    assert (spec.task, spec.data.filter[0].not_in) == ("binary", [None, "NA"])


def test_low_ratings_are_drafted_as_seen_and_not_liked(here, monkeypatch):
    log = shop.walks()[["user", "item"]].assign(stars=lambda log: log.index % 5 + 1)
    spec, *_ = drafted(here, monkeypatch, log, user="user", item="item")
    assert spec.event.weights == {"1": 0, "2": 0, "3": 1, "4": 1, "5": 1}
