"""Drafts of several tables: which is the log, and by what keys the others join it."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from recommender.config.job import Query
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from service.registry.loaded import LoadedModel
from tests.support.drafts import draft_of, order_lines
from tests.support.tables import CASES, with_header, write_workbook
from training.draft import sample
from training.draft.job import DraftRequest, draft_job
from training.read.paths import DataRoot


def test_keys_are_found_by_the_tables_name_by_values_and_through_another_table(here):
    random = np.random.default_rng(0)
    tables = {
        "log": {
            "user_id": random.integers(50, size=900),
            "product_id": random.integers(40, size=900),
        },
        "products": {"id": range(50), "maker": [f"m{n % 5}" for n in range(50)]},
        "makers": {"code": [f"m{n}" for n in range(5)], "land": list("aabbc")},
        "tags": {"product_id": list(range(40)) * 3, "tag": "x"},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(here.data / f"{name}.csv", index=False)
    draft = draft_of(here, *(f"{name}.csv" for name in tables))
    keys = [join["key"] for join in draft.job["data"]["joins"]]
    assert keys == [{"product_id": "id"}, {"maker": "code"}]
    assert any("many rows for each 'product_id'" in note for note in draft.notes)


def test_a_folder_of_different_tables_is_not_taken_for_one():
    with pytest.raises(InputError, match="hold different tables.* are: shop-requests/log.csv "):
        draft_job(DataRoot(CASES), DraftRequest(["shop-requests"]))


def test_small_numbers_that_match_either_role_go_by_what_the_table_is_called(here):
    random = np.random.default_rng(0)
    log = {"user_id": random.integers(50, size=900), "item_id": random.integers(30, size=900)}
    pd.DataFrame(log).to_csv(here.data / "log.csv", index=False)
    plots = [
        f'["A tale of {n} people who set out to sea.", "It ends well for all of them."]'
        for n in range(50)
    ]
    pd.DataFrame({"id": range(50), "plot": plots}).to_csv(here.data / "movies.csv", index=False)
    job = draft_of(here, "log.csv", "movies.csv").job
    assert (job["data"]["joins"][0]["key"], job["features"]) == (
        {"item_id": "id"},
        {"plot": "text"},
    )


def shop_tables():
    """As a shop's database has them: each with its `id`, and the customer on the order."""
    lines = order_lines().dropna().query("Quantity > 0")
    orders = lines.drop_duplicates("InvoiceNo")
    return {
        "order_lines": pd.DataFrame(
            {
                "id": range(len(lines)),
                "order_id": lines.InvoiceNo,
                "product_id": lines.StockCode.str[1:-1].astype(int),
            }
        ),
        "products": pd.DataFrame({"id": range(90), "brand": [f"b{n % 7}" for n in range(90)]}),
        "customers": pd.DataFrame({"id": range(17000, 17040), "region": list("nesw") * 10}),
        "orders": pd.DataFrame(
            {
                "id": orders.InvoiceNo,
                "customer_id": orders.CustomerID.astype(int),
                "created_at": orders.InvoiceDate,
                "status": np.where(orders.InvoiceNo % 10, "paid", "cancelled"),
            }
        ),
    }


def test_the_customer_and_the_time_come_from_the_table_of_orders(here, monkeypatch):
    tables = shop_tables()
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", f"sqlite:///{here.data}/shop.db")
    with closing(sqlite3.connect(here.data / "shop.db")) as writer:
        for name, table in tables.items():
            table.to_sql(name, writer, index=False)
    queries = [Query(sql=f"SELECT * FROM {name}", connection="shop") for name in tables]
    job = draft_of(here, *queries).job
    roles = [job[role] for role in ("user", "item", "time", "basket")]
    assert roles == ["customer_id", "product_id", "created_at", "order_id"]
    keys = [join["key"] for join in job["data"]["joins"]]
    assert keys == [{"order_id": "id"}, {"product_id": "id"}, {"customer_id": "id"}]
    assert job["data"]["filter"] == [{"column": "status", "not_in": ["cancelled"]}]

    result = here.train(job | {"train": {"epochs": 1}})
    model = LoadedModel(here.registry.folder("shop", result.version))
    listed = model.recommender.recommend(UserQuery("17001"), ItemQuery())
    assert listed.ids[0] in {str(item) for item in range(3, 15)}


def test_orders_beyond_the_sample_do_not_pass_for_lines_without_a_customer(here, monkeypatch):
    tables = shop_tables()
    tables["order_lines"].to_csv(here.data / "lines.csv", index=False)
    (here.data / "orders").mkdir()
    for day in range(4):
        tables["orders"][day::4].to_csv(here.data / f"orders/{day}.csv", index=False)
    monkeypatch.setattr(sample, "MAX_ROWS", 100)
    draft = draft_of(here, "lines.csv", "orders")
    assert draft.job["time"] == "created_at" and "are not used" not in draft.text


def test_sheets_with_the_same_columns_are_the_log_and_others_its_side_tables(here):
    lines = order_lines().dropna()
    products = lines[["StockCode", "Description"]].drop_duplicates()
    lines = lines.drop(columns="Description")
    sheets = {
        "Report": [["total", "total"], [1, 2]],
        "Sheet1": with_header(products),
        "Sheet2": with_header(lines[:400]),
        "Sheet3": with_header(lines[400:]),
    }
    write_workbook(here.data / "shop.xlsx", **sheets)
    draft = draft_of(here, "shop.xlsx")
    data = draft.job["data"]
    assert (draft.job["name"], data["train"]) == ("shop", ["shop.xlsx/Sheet2", "shop.xlsx/Sheet3"])
    assert data["joins"] == [{"path": "shop.xlsx/Sheet1", "key": "StockCode"}]
    assert "shop.xlsx/Report" in draft.text


def test_of_several_workbooks_the_longest_sheets_are_read_and_that_is_said(here):
    lines = order_lines().dropna()
    for number in range(2):
        rows = with_header(lines[number::2])
        write_workbook(here.data / f"{number}.xlsx", Totals=[["sum"], [1]], Lines=rows)
    draft = draft_of(here, "*.xlsx")
    assert draft.job["data"]["format"] == {"sheet": "Lines"} and "longest sheet" in draft.text


def test_when_it_cannot_tell_it_shows_what_unnamed_columns_hold(here):
    (here.data / "f").write_text("".join(f"u{n % 9},1,2,3,4,i{n % 7}\n" for n in range(50)))
    with pytest.raises(InputError, match=r"'column_6' \('i0'\)"):
        draft_of(here, "f")


def test_text_files_in_partition_folders_are_drafted(tmp_path):
    (tmp_path / "day=1").mkdir()
    log = pd.DataFrame({"user": np.arange(500) % 50, "item": np.arange(500) % 31})
    log.to_csv(tmp_path / "day=1/log.csv", index=False)
    assert draft_job(DataRoot(tmp_path), DraftRequest(["day=*/*.csv"])).job["user"] == "user"
