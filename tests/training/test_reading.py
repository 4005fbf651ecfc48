"""Files in any form give the rows that were written."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime
from decimal import Decimal
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recommender.config.job import Format
from recommender.data.values import parse_list, parse_time
from recommender.errors import InputError
from service.cli.output import write_rows
from training.read.local import LocalFile
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.text import line_blocks

NAMES = ["user", "item name", "note"]
CELL = st.text("ab07 ,;|:\t\"'\né€=-", max_size=8).map(str.strip)
TABLES = st.lists(st.tuples(CELL, CELL, CELL).filter(any), min_size=1, max_size=12)


def read(path, **options):
    source = FileSource(LocalFile.at(path, path.name), ReadOptions(**{"expected": NAMES} | options))
    chunks = list(source.chunks())
    rows = [tuple(v or "" for v in row.values()) for c in chunks for row in c.table.to_pylist()]
    return source.columns, rows, [bad.message for chunk in chunks for bad in chunk.bad_rows({})]


def read_text(tmp_path, text, **options):
    (path := tmp_path / "f.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(path, **options)


@settings(max_examples=400)
@given(
    rows=TABLES,
    separator=st.sampled_from([",", ";", "\t", "|", "::"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    codec=st.sampled_from([None, "gzip", "zstd"]),
    title=st.sampled_from(["", "Sales, by day\n\n", "Export{0}{0}\n"]),
    flags=st.sets(st.sampled_from(["quote all", "shout", "gaps", "no last break"])),
)
def test_a_table_in_a_random_form_reads_back(
    tmp_path_factory, rows, separator, encoding, ending, codec, title, flags
):
    def cell(text):
        needs = "quote all" in flags or set(text) & set(f'"\n{separator}')
        return '"' + text.replace('"', '""') + '"' if needs else text

    header = [f" {name.upper()}" for name in NAMES] if "shout" in flags else NAMES
    gap = f"\n{separator * 2}\n" if "gaps" in flags else ""
    text = title.format(separator) + gap.join(
        separator.join(map(cell, r)) + "\n" for r in [header, *rows]
    )
    raw = (text[:-1] if "no last break" in flags else text).replace("\n", ending).encode(encoding)
    path = tmp_path_factory.getbasetemp() / "random.txt"
    path.write_bytes(pa.compress(raw, codec, asbytes=True) if codec else raw)
    try:
        result = read(path)
    except InputError as error:
        # Random punctuation with no byte order mark need not look like any text.
        assert encoding in ("utf-16-be", "cp1252") and "format.encoding" in str(error)
        result = read(path, format=Format(encoding=encoding))
    assert result == (NAMES, rows, [])


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("rows_before", [0, 3, 900_000])
def test_western_text_needs_no_setting_however_late_its_first_accent(
    tmp_path, encoding, rows_before
):
    text = "user,item name,note\n" + "u1,tea,\n" * rows_before + "u2,Crème brûlée,5 €\n"
    _, rows, bad = read_text(tmp_path, text.encode(encoding))
    assert (len(rows), rows[-1], bad) == (rows_before + 1, ("u2", "Crème brûlée", "5 €"), [])


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1251", "чай"), ("shift_jis", "お茶"), ("gb18030", "绿茶")]
)
def test_another_code_page_is_refused_until_it_is_named(tmp_path, encoding, word):
    raw = ("user,item name,note\n" + "".join(f"u{n},{word},1\n" for n in range(50))).encode(
        encoding
    )
    with pytest.raises(InputError, match="f.csv does not look like UTF-8.*`format.encoding`"):
        read_text(tmp_path, raw)
    assert read_text(tmp_path, raw, format=Format(encoding=encoding))[1][0] == ("u0", word, "1")


def test_a_damaged_accent_costs_a_utf_8_file_only_its_row(tmp_path):
    raw = ("user,item name,note\n" + "u1,Paris,\nu2,Köln,\n" * 500).encode() + b"u0,caf\xe9,\n"
    _, rows, bad = read_text(tmp_path, raw)
    assert ({row[1] for row in rows}, len(bad)) == ({"Paris", "Köln"}, 1)


def test_windows_1252_that_begins_like_utf_8(tmp_path):
    text = "user,item name,note\nu0,NESCAFÉ®,\n" + "u1,Paris,\nu2,Köln,\n" * 50
    _, rows, bad = read_text(tmp_path, text.encode("cp1252"))
    assert ({row[1] for row in rows}, bad) == ({"NESCAFÉ®", "Paris", "Köln"}, [])


def test_utf_16_with_no_mark_and_half_a_surrogate_pair(tmp_path):
    text = "user,item name,note\n" + "u1,green tea,\n" * 5000 + "u2,\ud83d,\n"
    raw = text.encode("utf-16-le", "surrogatepass")
    _, rows, bad = read_text(tmp_path, raw, format=Format(encoding="utf-16"))
    assert (len(rows), len(bad)) == (5000, 1)


def test_a_byte_order_mark_outweighs_the_setting(tmp_path):
    raw = "user,item name,note\nu1,é,\n".encode("utf-8-sig")
    assert read_text(tmp_path, raw, format=Format(encoding="cp1251"))[1] == [("u1", "é", "")]


@given(TABLES, st.sampled_from(["csv", "tsv", "csv.gz", "jsonl", "parquet"]))
def test_what_we_write_loads_back(tmp_path_factory, rows, suffix):
    path = tmp_path_factory.getbasetemp() / f"out.{suffix}"
    write_rows(
        [pa.table(list(map(list, zip(*rows, strict=True))), NAMES)], str(path), spreadsheet=False
    )
    names, loaded, bad = read(path)
    assert (names, len(loaded), bad) == (NAMES, len(rows), [])
    for text, cell in zip(chain(*rows), chain(*loaded), strict=True):
        may_run = suffix not in ("jsonl", "parquet") and text.strip()[:1] in set("=+-@")
        assert cell == text or (may_run and cell == f"'{text}")


def test_for_a_spreadsheet_text_stays_text(tmp_path):
    risky = ["=1+1", "+1", "-2", "@A1", "007", "1e3", "1/2", "TRUE", "MARCH1", "\t=1"]
    write_rows(
        [pa.table({"=id": [*risky, "plain"], "score": [-0.5] * 11})], f"{tmp_path}/o.csv", True
    )
    header, *rows = csv.reader(io.StringIO((tmp_path / "o.csv").read_text("utf-8-sig")))
    assert header == ["'=id", "score"]
    assert rows == [*([f"'{text}", "-0.5"] for text in risky), ["plain", "-0.5"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_blocks_may_end_anywhere(tmp_path, encoding):
    text = "plain text first\r\nthen é and ü\r\n\r\nlast é"
    (path := tmp_path / "f").write_bytes(text.encode(encoding))
    for size in range(4, 40):
        assert (
            "".join(line_blocks(LocalFile.at(path, "f"), encoding, size))
            == text.replace("\r", "") + "\n"
        )


def test_a_quoted_break_across_blocks_and_a_late_bad_line(tmp_path):
    text = "user,item name,note\n" + f'a,"{"x" * 500}\n{"y" * 500}",c\n' * 9000 + "short\n"
    _, rows, bad = read_text(tmp_path, text)
    assert len(rows) == 9000 and len(set(rows)) == 1
    assert bad == ["f.csv, line 18002: 'short' has 1 value, but the header has 3."]


@pytest.mark.parametrize(
    ("line", "row"),
    [
        (r'1,"say \"hi\", ok",2', ("1", 'say "hi", ok', "2")),
        ('1,5" disk,2', ("1", '5" disk', "2")),
        ('1,"Heat" (1995),2', ("1", '"Heat" (1995)', "2")),
        (r'1,"C:\dir\",2', ("1", "C:\\dir\\", "2")),
        ("1,2,3,,", ("1", "2", "3")),
        ("user,item name,note\n1,2,3", ("1", "2", "3")),
    ],
)
def test_odd_but_clear_rows(tmp_path, line, row):
    assert read_text(tmp_path, f"user,item name,note\n{line}\nx,y,z\n")[1:] == (
        [row, ("x", "y", "z")],
        [],
    )


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b"1,2", "2 values"),
        (b"1,2,3,4", "4 values"),
        (b'1,"open,3', "quote"),
        (b"1,\xff,3", "not valid text"),
    ],
)
def test_a_bad_row_is_reported_and_its_neighbours_are_read(tmp_path, line, why):
    _, rows, (bad,) = read_text(
        tmp_path,
        "user,item name,note\né,é,é\n".encode() + line + b'\nx,"y",z\n',
        format=Format(encoding="utf-8"),
    )
    assert rows == [("é", "é", "é"), ("x", "y", "z")]
    assert bad.startswith("f.csv, line 3: ") and why in bad


def test_decimal_commas_follow_the_file_and_settings_decide(tmp_path):
    options = {"expected": ["a"], "numeric": ["a"]}
    assert read_text(tmp_path, "a;b\n1.234;1,5\n2,5;x\n", **options)[1] == [
        ("1234", "1,5"),
        ("2.5", "x"),
    ]
    form = Format(decimal=",", missing=["NULL"], skip_lines=1)
    assert read_text(tmp_path, "a\na;b\n1,234;NULL\n", format=form, **options)[1] == [("1.234", "")]


def test_json_lines_keep_numbers_as_written(tmp_path):
    lines = ['{"user": 9007199254740993, "item name": [1.50, "a"]}', "", "oops", '{"note": true}']
    assert read_text(tmp_path, "\n".join(lines))[1:] == (
        [("9007199254740993", json.dumps(["1.50", "a"]), ""), ("", "", "true")],
        ["f.csv, line 3: it is not one JSON object in valid text."],
    )


def test_parquet_types(tmp_path):
    moment = datetime(2024, 3, 13, 10, tzinfo=UTC)
    columns = {
        "list": [["a|b", 'q"', None], None],
        "decimal": [Decimal("1.50"), None],
        "time": pa.array([moment, None], pa.timestamp("ns", "Europe/Paris")),
        "dictionary": pa.array(["x", None]).dictionary_encode(),
        "float": [1e16, float("nan")],
    }
    pq.write_table(pa.table(columns), tmp_path / "f")
    (members, decimal, time, word, number), blank = read(tmp_path / "f")[1]
    assert (parse_list(members, "|"), parse_time(time)) == (["a|b", 'q"', None], moment.timestamp())
    assert (decimal, word, number, blank) == ("1.50", "x", "10000000000000000", ("",) * 5)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (gzip.compress(b"user\n" * 999, mtime=0)[:-12], "damaged or cut short"),
        (b"PAR1 and no more", "damaged or cut short"),
        (b"user,User\n1,2", "two columns named"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, raw, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, raw)


@pytest.mark.parametrize(
    "path", ["../secret.csv", "/etc/passwd", "link.csv", "folder", "*.csv", "home/log", "../*"]
)
def test_a_confined_root_cannot_be_left(tmp_path, path):
    (tmp_path / "secret.csv").touch()
    for name in ("folder", "home"):
        (tmp_path / "root" / name).mkdir(parents=True)
    (tmp_path / "root/home/log").touch()
    for name in ("link.csv", "folder/link.csv"):
        (tmp_path / "root" / name).symlink_to(tmp_path / "secret.csv")
    with pytest.raises(InputError, match="outside the data root"):
        DataRoot(tmp_path / "root", True, tmp_path / "root/home").files(path, "data.train")
