"""JSON in its many layouts, dotted paths into it, and files whose separator is a space."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.data.values import parse_number
from recommender.errors import InputError
from tests.support import shop
from tests.support.growth import assert_linear
from tests.support.tables import CASES, read_chunks, read_rows
from training.read import json_document
from training.read.local import LocalFile
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.spaces import layout_without_columns, with_single_spaces

NAMES = ["user", "item"]
LOG = shop.log(30)[NAMES]
TEXTS = st.text('ab"\\\n ,]}{[é😀', max_size=6)
RECORDS = st.lists(st.fixed_dictionaries({"user": TEXTS, "item": TEXTS}), min_size=1, max_size=6)
ORDERS = [
    {"by": {"id": "u1"}, "at": 1, "lines": [{"sku": "a", "tags": ["x", "y"]}, {"sku": "b"}]},
    {"by": {"id": "u2"}, "at": 2, "lines": []},
    {"by": None, "at": 3, "lines": [{"sku": "c", "tags": ["z"]}]},
]


def write(folder, text, encoding="utf-8"):
    (folder / "f").write_bytes(text.encode(encoding))
    return folder


@given(
    RECORDS,
    st.sampled_from([None, 0, 2, "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["array", "one after another", "wrapped", "lines"]),
)
def test_records_in_any_layout_read_back(tmp_path_factory, records, indent, encoding, layout):
    def dump(value):
        return json.dumps(value, indent=indent, ensure_ascii=indent == 0).replace("\n", "\r\n")

    text = {
        "array": dump(records),
        "one after another": "\n".join(map(dump, records)),
        "wrapped": dump({"page": {"next": None}, "count": 2, "results": records}),
        "lines": "\n".join(map(json.dumps, records)),
    }[layout]
    assert read_rows(write(tmp_path_factory.getbasetemp(), text, encoding), "f", NAMES) == records


@given(RECORDS, st.integers(1, 40))
def test_blocks_may_end_anywhere_in_an_array(tmp_path_factory, records, size):
    records = [record | {"more": [True, None, "-12.5e3"]} for record in records]
    text = json.dumps(records, indent=1).replace('"-12.5e3"', "-12.5e3")
    file = LocalFile.at(write(tmp_path_factory.getbasetemp(), text) / "f", "f")
    blocks = (text[start : start + size] for start in range(0, len(text), size))
    assert list(json_document._ValueScanner(file, blocks).values()) == records


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "lists"])
@pytest.mark.parametrize("expected", [NAMES, []])
def test_each_layout_of_pandas(tmp_path, orient, expected):
    text = json.dumps(LOG.to_dict("list")) if orient == "lists" else LOG.to_json(orient=orient)
    rows = read_rows(write(tmp_path, text), "f", expected)
    assert pd.DataFrame(rows)[NAMES].to_dict("records") == LOG.to_dict("records")


def test_the_reported_json_files():
    assert read_rows(CASES, "pandas-to-json") == read_rows(CASES, "containers/log.csv.xz")
    items = read_rows(CASES, "json-keyed-by-id", ["sku"])
    assert [item["sku"] for item in items] == [str(number) for number in range(10)]
    assert read_rows(CASES, "json-keyed-by-id")[0] == {"id": "0", "title": "Mug 0", "brand": "b0"}
    literals = read_rows(CASES, "python-literal")
    assert (len(literals), literals[0]["title"]) == (200, "Blue mug, large")


def test_numbers_in_an_array_stay_as_written_and_a_member_that_is_no_object_is_a_bad_row(tmp_path):
    write(tmp_path, '[{"user": 9007199254740993, "item": 1.50}, 7, {"user": NaN, "item": "x"}]')
    (chunk,) = read_chunks(tmp_path, "f")
    assert chunk.table.to_pydict() == {"user": ["9007199254740993", None], "item": ["1.50", "x"]}
    assert chunk.bad_rows({})[0].message.startswith("f, record 2: ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"user": 1},\n{"user": 2}', "damaged or cut short"),
        ('[{"user": 1},\n{"user": 2 "item": 3}]', "line 2: it is not valid JSON"),
        ('{"u1": ["a", "b"], "u2": ["c"]}', "a list for each key"),
        ('{"1": ["a", "b"], "2": ["c", "d"]}', "a list for each key"),
        ('[{"user": ' + "[" * 100_000, "nested too deeply"),
    ],
)
def test_json_that_is_no_table(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_rows(write(tmp_path, text), "f")


def test_an_object_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_document, "MAX_VALUE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="JSON object of more than 1 MiB"):
        read_rows(write(tmp_path, json.dumps({"user": "x" * (4 << 20)})), "f")


@pytest.mark.parametrize("form", ["lines", "array", "parquet", "cells of a csv"])
def test_a_path_through_a_list_gives_a_row_for_each_member(tmp_path, form):
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(ORDERS), tmp_path / "f")
    elif form == "cells of a csv":
        pd.DataFrame(ORDERS).map(json.dumps).to_csv(tmp_path / "f", index=False)
    else:
        write(
            tmp_path, json.dumps(ORDERS) if form == "array" else "\n".join(map(json.dumps, ORDERS))
        )

    def values(*paths):
        return [tuple(row.values()) for row in read_rows(tmp_path, "f", list(paths))]

    assert values("By.ID", "at") == [("u1", "1"), ("u2", "2"), (None, "3")]
    assert values("by.id", "lines[].sku") == [("u1", "a"), ("u1", "b"), ("u2", None), (None, "c")]
    assert values("lines[].sku", "lines[].tags[]") == [
        *[("a", "x"), ("a", "y"), ("b", None), (None, None), ("c", "z")]
    ]


def test_a_file_of_one_order_is_one_order(tmp_path):
    write(tmp_path, json.dumps(ORDERS[0]))
    assert len(read_rows(tmp_path, "f", ["by.id", "lines[].sku"])) == 2


def test_two_lists_cannot_both_make_rows(tmp_path):
    with pytest.raises(InputError, match="different lists"):
        read_rows(write(tmp_path, '{"a": [1], "b": [2]}\n' * 2), "f", ["a[]", "b[]"])


def test_the_reported_nested_files_train_and_a_mistyped_path_gets_the_nearest(here):
    job = {"name": "n", "task": "retrieval", "model": {"type": "linear"}}
    segment = job | {"data": {"train": str(CASES / "nested-json/nested.jsonl")}, "user": "userId"}
    here.train(segment | {"item": "properties.product_id"})
    assert "p11" in here.load("n").served.data.catalogue.table["properties.product_id"].to_pylist()
    with pytest.raises(InputError, match="Did you mean 'properties.product_id'"):
        here.train(segment | {"item": "properties.productid"})
    ga4 = {"train": str(CASES / "nested-json/ga4.jsonl"), "split": {"valid": 0}}
    roles = {"user": "user_pseudo_id", "item": "items[].item_id", "time": "event_timestamp"}
    assert here.train(job | {"data": ga4} | roles).rows.train == 110


def test_members_of_one_line_keep_their_order(here):
    orders = [{"user": f"u{n}", "at": 1, "items": [f"i{k}" for k in (3, 1, 2)]} for n in range(9)]
    write(here.data, "\n".join(map(json.dumps, orders)))
    job = {"name": "n", "task": "retrieval", "data": {"train": "f"}, "user": "user"}
    result = here.train(job | {"item": "items[]", "order": "at", "model": {"type": "linear"}})
    assert (result.rows.train, result.rows.valid) == (18, 9)


@given(
    st.lists(
        st.tuples(*[st.text("ab1 -", min_size=1).map(str.strip).filter(bool)] * 2), min_size=1
    ),
    st.sampled_from(["{} {}", "{:>9} {:<9} ", " {}   {}"]),
)
def test_values_between_spaces_read_back(tmp_path_factory, rows, line):
    cells = [[f'"{value}"' if " " in value else value for value in row] for row in [NAMES, *rows]]
    folder = write(tmp_path_factory.getbasetemp(), "\n".join(line.format(*row) for row in cells))
    assert [tuple(row.values()) for row in read_rows(folder, "f", NAMES)] == rows


def test_the_reported_files_with_spaces():
    folder = CASES / "space-separated"
    assert read_rows(folder, "space.txt", NAMES, NAMES)[0] == {"user": "3", "item": "1"}
    assert read_rows(folder, "space_hdr.txt")[0] == {"user": "32", "item": "14", "rating": "4"}
    for columns in (None, NAMES):
        with pytest.raises(InputError, match="libFM"):
            read_rows(folder, "rows.libfm", columns=columns)
        with pytest.raises(InputError, match="one line for each user"):
            read_rows(folder, "sequences.txt", columns=columns)


def test_one_column_of_values_with_spaces_stays_one_column(tmp_path):
    write(tmp_path, "item name\ngreen tea\nblack tea\n")
    assert read_rows(tmp_path, "f", ["item name"])[0] == {"item name": "green tea"}
    assert read_rows(tmp_path, "f", columns=["title"])[1] == {"title": "green tea"}


def test_looking_at_spaces_takes_linear_time():
    assert_linear(with_single_spaces, lambda n: '"' + "a  " * n + "\n", 2000)
    assert_linear(layout_without_columns, lambda n: ["1" + " 1:1" * n + " " * n + "x"] * 2, 500)


def test_prices_load_as_a_spreadsheet_shows_them(tmp_path):
    (tmp_path / "f").write_text("sku;price\na;1.234 €\nb;14,99 €\nc;-3€\n")
    (file,) = DataRoot(tmp_path).files("f", "data.train")
    chunks = FileSource(file, ReadOptions(numeric=["price"])).chunks()
    prices = [price for chunk in chunks for price in chunk.table["price"].to_pylist()]
    assert list(map(parse_number, prices)) == [1234, 14.99, -3]
    assert list(map(parse_number, ["$14.99", "-$5", "£1,234.50"])) == [14.99, -5, 1234.5]
    for unclear in ("$1,234", "$", "$5€x"):
        with pytest.raises(ValueError, match="comma|not a number"):
            parse_number(unclear)
