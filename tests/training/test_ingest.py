"""Ingestion reads each source once, in pieces, and gives what one reading from the start would."""

import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.data.frame import Frame
from recommender.data.values import TimeReader, parse_number, parse_time
from recommender.errors import InputError
from recommender.store import layout
from tests.support import shop
from tests.support.drafts import draft_of
from tests.support.jobs import in_many_partitions
from tests.support.tables import CASES, read_chunks, read_rows
from training.read.arrow_column import frame_of
from training.read.arrow_text import table_as_text

JOB = {"name": "m", "task": "binary", "label": "click", "user": "user", "item": "item"}
JOB |= {"data": {"train": "log.*"}, "model": {"linear": False}}


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_a_bad_row_in_a_later_piece_has_its_line(here, monkeypatch, form):
    in_many_partitions(monkeypatch)
    log = shop.log(3000).astype({"click": str})
    log.loc[2500, "click"] = "perhaps"
    path = here.data / f"log.{form}"
    if form == "parquet":
        log.to_parquet(path, row_group_size=200)
    else:
        is_csv = form == "csv"
        path.write_text(
            log.to_csv(index=False) if is_csv else log.to_json(lines=True, orient="records")
        )
    place = {"csv": "line 2502", "jsonl": "line 2501", "parquet": "row 2501"}[form]
    with pytest.raises(InputError, match=f"log.{form}, {place}, column 'click'"):
        here.prepare(JOB)


def test_a_file_is_not_cut_inside_a_quoted_value(here, monkeypatch):
    in_many_partitions(monkeypatch)
    shop.log(600).assign(note="a,b,1\n" * 30).to_csv(here.data / "log.csv", index=False)
    rows = here.prepared(JOB).rows
    assert (rows.train + rows.valid, rows.bad) == (600, 0)


def test_rows_without_a_user_are_shuffled_alike_in_any_order_and_partitions(here, monkeypatch):
    def labels(log):
        log.to_csv(here.data / "log.csv", index=False)
        run = here.prepare(JOB | {"user": None, "item": None, "features": {"item": "id"}})
        return run.folder.prepared.shard_file("train", 0).read_bytes()

    log = shop.log(8000)[["item", "click"]]
    whole = labels(log)
    in_many_partitions(monkeypatch)
    assert labels(log[::-1]) == whole


def test_a_decimal_mark_holds_for_the_whole_file(here, monkeypatch):
    in_many_partitions(monkeypatch)
    log = shop.log(3000).assign(price=["1.234"] * 2999 + ["0,5"])
    log.to_csv(here.data / "log.csv", index=False, sep=";")
    summary = here.prepared(JOB | {"features": {"price": "number"}})
    assert summary.data.load().by_name["price"].statistics[0].mean == pytest.approx(
        np.log1p(1234), abs=0.01
    )


TEXTS = st.sampled_from(["", " 7", "7.0", "007", "1e3", "é", "a b", "NA", "-1", "inf", "true"])
TIMES = st.datetimes(datetime(1960, 1, 1), datetime(2100, 1, 1))
COLUMNS = st.one_of(
    st.lists(values | st.none(), min_size=1, max_size=6).map(
        lambda each, kind=kind: pa.array(each, kind)
    )
    for values, kind in [
        (st.integers(-(2**63), 2**63 - 1), pa.int64()),
        (st.integers(10**9, 2 * 10**9), pa.int64()),
        (st.floats(), pa.float64()),
        (TIMES, pa.timestamp("us")),
        (TIMES, pa.timestamp("us", "UTC")),
        (TEXTS | TIMES.map(str) | st.integers().map(str), pa.string()),
    ]
)


@given(COLUMNS, st.sampled_from([parse_number, TimeReader("epoch"), TimeReader("iso")]))
def test_a_typed_column_is_read_as_its_text_would_be(column, read):
    table = pa.table({"x": column})
    typed, text = frame_of(table), Frame.of(table_as_text(table))
    np.testing.assert_array_equal(typed.keys("x"), text.keys("x"))
    np.testing.assert_allclose(typed.numbers("x", read), text.numbers("x", read), rtol=1e-15)
    assert typed.problems.keys() == text.problems.keys()


def test_a_row_of_totals_is_left_out_and_counted(here):
    log = shop.log(500)[["user", "item", "click"]]
    (here.data / "log.csv").write_text(f"{log.to_csv(index=False)}Total,,{log.click.sum()}\n")
    (dropped,) = here.prepared(JOB).checks.dropped
    assert (dropped.reason, dropped.rows) == ("it is a row of totals", 1)


def test_times_that_are_missing_impossible_or_have_a_fraction(here):
    log = shop.log(500)[["user", "item"]].assign(ts=1_700_000_000 + np.arange(500) * 1000)
    log.loc[::50, "ts"] = -1
    log.to_csv(here.data / "log.csv", index=False)
    assert draft_of(here, "log.csv").job["time"] == "ts"
    with pytest.raises(ValueError):
        parse_time("1/5/2024 25:00 AM", "month_first")
    assert parse_time("1/5/2024 10:00:00.250", "month_first") % 1 == 0.25


def test_sparks_output_has_utc_instants_and_no_unfinished_files(tmp_path):
    table = pa.table({"at": pa.array([datetime(9999, 12, 31, tzinfo=UTC)])})
    for folder in ("out/day=1", "out/_temporary/0"):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(
            table,
            tmp_path / folder / "a.parquet",
            use_deprecated_int96_timestamps=True,
            store_schema=False,
        )
    (row,) = read_rows(tmp_path, "out/**/*.parquet")
    assert datetime.fromisoformat(row["at"]) == datetime(9999, 12, 31, tzinfo=UTC)


@pytest.fixture
def delta(tmp_path):
    return shutil.copytree(CASES / "delta-folder/orders", tmp_path / "orders")


@pytest.mark.parametrize("path", ["orders", "orders/*.parquet", "{}/*.parquet"])
def test_a_delta_table_gives_its_current_rows(delta, path):
    rows = read_rows(delta.parent, path.format(delta))
    assert len(rows) == 560 and "u7" not in {row["user_id"] for row in rows}


def test_a_delta_table_is_read_from_its_checkpoint(delta):
    for commit in (delta / "_delta_log").iterdir():
        commit.unlink()
    added = pa.table({"add": [{"path": "part-00000-bbbb-c000.snappy.parquet"}]})
    pq.write_table(added, delta / f"_delta_log/{1:020}.checkpoint.parquet")
    assert len(read_rows(delta.parent, "orders")) == 560


@pytest.mark.parametrize(
    ("file", "action", "message"),
    [
        (".hoodie/hoodie.properties", {}, "is a Hudi table"),
        ("metadata/v1.metadata.json", {}, "is an Iceberg table"),
        (f"_delta_log/{3:020}.json", {}, "is incomplete"),
        (f"_delta_log/{2:020}.json", {"add": {"path": "gone.parquet"}}, "lacks its file"),
        (f"_delta_log/{2:020}.json", {"add": {"path": "../a.parquet"}}, "outside its folder"),
        (f"_delta_log/{2:020}.json", {"add": {"path": "a", "deletionVector": 1}}, "deletion vec"),
        (f"_delta_log/{2:020}.json", [], "damaged"),
    ],
)
def test_a_table_that_would_give_wrong_rows_is_refused(delta, file, action, message):
    (delta / file).parent.mkdir(exist_ok=True)
    (delta / file).write_text(json.dumps(action))
    with pytest.raises(InputError, match=message):
        read_chunks(delta.parent, "orders")


def drafted_case(home, case, *paths, **roles):
    shutil.copytree(CASES / case, home.data, dirs_exist_ok=True)
    return draft_of(home, *paths, **roles)


def test_a_status_on_an_orders_first_line_filters_all_its_lines(here, monkeypatch):
    in_many_partitions(monkeypatch)
    paths = ("orders_export.csv", "products_export.csv")
    draft = drafted_case(here, "shopify-cancelled-lines", *paths)
    assert draft.job["data"]["fill_down"] == "Name" and draft.prepared.rows.filtered == 62
    catalogue = pd.read_parquet(here.prepare(draft.job).folder.prepared.kept / layout.CATALOGUE)
    assert "BAD-1" not in catalogue.to_numpy()


@pytest.mark.parametrize("roles", [{}, {"user": "customer_id", "item": "product_id"}])
def test_an_order_lines_number_is_not_drafted_as_the_item(here, roles):
    paths = ("sales_order_item.csv", "sales_order.csv")
    job = drafted_case(here, "magento-line-id", *paths, **roles).job
    assert (job["user"], job["basket"]) == ("customer_id", "order_id")
    assert job["item"] in ("sku", "product_id")
    assert {each["column"] for each in job["data"]["filter"]} >= {"status"}


def test_a_sample_weight_is_drafted_as_the_weight(here):
    job = drafted_case(here, "sample-weight", "clicks.csv").job
    assert job["weight"] == "sample_weight"
    here.train(job)
    rows = pd.read_csv(here.data / "clicks.csv")[["user_id", "item_id"]].to_dict("records")
    assert np.mean(here.load("clicks").predictor.predict(rows[:1000]).scores) < 0.08
