"""Archives, workbooks and Arrow's files give the rows that their CSV would."""

import gzip
import io
import lzma
import tarfile
import uuid
import zipfile
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from recommender.config.loader import parse_job
from recommender.errors import InputError
from tests.support import shop
from tests.support.tables import CASES, read_chunks, read_rows, write_workbook
from training.ingest.inputs import check_inputs
from training.read import compression, staging
from training.read.paths import DataRoot
from training.read.patterns import selects

NAMES = ["user", "item"]
TEXT = "user,item\nu1,i1\nu2,i2\n"
ROWS = [{"user": "u1", "item": "i1"}, {"user": "u2", "item": "i2"}]
SHEET = [NAMES, ["u1", "i1"], ["u2", "i2"]]


def packed(kind, members):
    raw = io.BytesIO()
    members = {
        name: text.encode() if isinstance(text, str) else text for name, text in members.items()
    }
    if kind == "zip":
        with zipfile.ZipFile(raw, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return raw.getvalue()
    with tarfile.open(fileobj=raw, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    if kind == "xz":
        return lzma.compress(raw.getvalue(), preset=0)
    return raw.getvalue() if kind == "tar" else pa.compress(raw.getvalue(), kind, asbytes=True)


KINDS = ["zip", "tar", "gzip", "xz", "zstd"]


@pytest.mark.parametrize("name", ["array_pretty.json", "log.csv.zip", "log.tar.gz"])
def test_the_reported_containers_hold_one_log(name):
    rows = read_rows(CASES, f"containers/{name}")
    assert len(rows) == 200 and rows == read_rows(CASES, "containers/log.csv.xz")


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_is_read_like_a_folder(tmp_path, kind):
    members = {
        "./logs/day=2/b.csv.gz": gzip.compress(b"item;user\ni2;u2\n"),
        "./logs/day=1/a.csv": "user,item\nu1,i1\n",
        "__MACOSX/logs/._a.csv": b"\x00\x05",
        "logs/README.txt": "About this data",
    }
    (tmp_path / "export").write_bytes(packed(kind, members))
    assert read_rows(tmp_path, "export") == [ROWS[0] | {"day": "1"}, ROWS[1] | {"day": "2"}]


@pytest.mark.parametrize(("kind", "name"), [("zip", "shop.zip"), ("gzip", "shop.tar.gz")])
def test_a_path_goes_on_into_an_archive(tmp_path, kind, name):
    members = {"data/orders.csv": TEXT, "data/items.csv": "item,title\ni1,Tea\n"}
    (tmp_path / name).write_bytes(packed(kind, members))
    assert read_rows(tmp_path, f"{name}/**/ord*") == ROWS
    with pytest.raises(
        InputError, match="holds no 'data/order.csv'. Did you mean 'data/orders.csv'"
    ):
        read_rows(tmp_path, f"{name}/data/order.csv")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_no_name_in_an_archive_becomes_a_path(tmp_path, kind):
    outside = tmp_path / "outside.csv"
    (tmp_path / "a").write_bytes(packed(kind, {str(outside): TEXT, "../../up.csv": TEXT}))
    assert read_rows(tmp_path, "a") == ROWS
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    (tmp_path / "secret.csv").write_text(TEXT)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("log.csv")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path / "secret.csv")
        archive.addfile(link)
    with pytest.raises(InputError, match="a.tar holds no data file"):
        read_rows(tmp_path, "a.tar")


@pytest.mark.parametrize("kind", ["zip", "gzip", "xz", "plain xz"])
def test_what_expands_too_far_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(compression, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    text = b"user,item\n" + b"u,i\n" * (1 << 20)
    raw = lzma.compress(text, preset=0) if kind == "plain xz" else packed(kind, {"a.csv": text})
    (tmp_path / "bomb").write_bytes(raw)
    with pytest.raises(InputError, match="bomb expands to more than 1 MiB.* 200 times its size"):
        read_rows(tmp_path, "bomb")


def test_an_archive_in_an_archive_is_named(tmp_path):
    (tmp_path / "a.zip").write_bytes(packed("zip", {"b.zip": packed("zip", {"c.csv": TEXT})}))
    with pytest.raises(InputError, match="a.zip/b.zip is an archive in an archive"):
        read_rows(tmp_path, "a.zip")


@pytest.mark.parametrize("kind", [*KINDS, "feather", "xlsx"])
@settings(max_examples=20)
@given(share=st.floats(0.05, 0.999))
def test_a_container_that_is_cut_short_never_gives_fewer_rows(tmp_path_factory, kind, share):
    folder = tmp_path_factory.getbasetemp()
    log = shop.log(300)[NAMES]
    if kind == "feather":
        log.to_feather(folder / "whole")
    elif kind == "xlsx":
        write_workbook(folder / "whole", Log=[NAMES, *log.values.tolist()])
    else:
        parts = {f"{n}.csv": log[n : n + 100].to_csv(index=False) for n in (0, 100, 200)}
        (folder / "whole").write_bytes(packed(kind, parts))
    whole = (folder / "whole").read_bytes()
    (folder / "cut").write_bytes(whole[: max(600 * (kind == "tar"), int(share * len(whole)))])
    try:
        assert read_rows(folder, "cut") == log.to_dict("records")
    except InputError as error:
        assert "damaged" in str(error)


def test_a_large_archive_is_left_to_the_job_and_not_unpacked_at_submission(tmp_path, monkeypatch):
    (tmp_path / "a.zip").write_bytes(packed("zip", {"a.csv": "who,what\nu,i\n"}))
    spec = parse_job(shop.BUYS | {"data": {"train": "a.zip"}, "features": {}})
    with pytest.raises(InputError, match="a.zip/a.csv has no column 'user'"):
        check_inputs(spec, DataRoot(tmp_path))
    monkeypatch.setattr(staging, "_CHECKED_BYTES", 10)
    assert check_inputs(spec, DataRoot(tmp_path)) is None


@pytest.mark.parametrize(
    ("pattern", "selected"),
    [
        ("a", ["a/1.csv", "a/b/2.csv"]),
        ("a/*.csv", ["a/1.csv"]),
        ("**/2.csv", ["a/b/2.csv"]),
        ("a/**/*.csv", ["a/1.csv", "a/b/2.csv"]),
        ("a/_SUCCESS", ["a/_SUCCESS"]),
        ("a?/[x].csv", ["ab/[x].csv"]),
        ("**/" * 40 + "nothing", []),
    ],
)
def test_patterns_over_flat_names(pattern, selected):
    names = ["a/1.csv", "a/b/2.csv", "a/_SUCCESS", "a/_tmp/3.csv", "ab/[x].csv"]
    assert [name for name in names if selects(pattern, name)] == selected


def test_a_sheet_as_people_keep_it(tmp_path):
    rows = [
        ["Orders, March"],
        [],
        [None, "User", "Item\nname", "at", "price", "gift"],
        [None, 17850, "007", datetime(2024, 3, 4, 5, 6), 2.55, True],
        [],
        [None, 12345678901234, 'two\nlines, "é"', datetime(2024, 3, 5), "=1+1", None],
    ]
    write_workbook(tmp_path / "book", Orders=rows)
    expected = ["user", "item name", "at", "price", "gift"]
    (chunk,) = [chunk for chunk in read_chunks(tmp_path, "book", expected) if len(chunk.table)]
    assert [list(row.values()) for row in chunk.table.select(expected).to_pylist()] == [
        ["17850", "007", "2024-03-04 05:06:00", "2.55", "true"],
        ["12345678901234", 'two\nlines, "é"', "2024-03-05", "=1+1", ""],
    ]
    assert chunk.place(chunk.lines[1]) == "book/Orders, row 6"


def test_the_sheet_is_the_one_with_the_jobs_columns_or_is_asked_for(tmp_path):
    sheets = {"Notes": [["Read me"]], "Empty": [], "2023": SHEET, "Old": SHEET}
    write_workbook(tmp_path / "a.xlsx", hidden=["Old"], **sheets)
    assert read_rows(tmp_path, "a.xlsx", NAMES) == ROWS
    write_workbook(tmp_path / "b.xlsx", **sheets)
    with pytest.raises(InputError, match="sheets '2023', 'Old'. Name one .* `format.sheet`"):
        read_rows(tmp_path, "b.xlsx", NAMES)
    assert read_rows(tmp_path, "b.xlsx", NAMES, sheet=["2023", "old"]) == ROWS * 2
    assert read_rows(tmp_path, "b.xlsx/Old", NAMES) == ROWS
    with pytest.raises(InputError, match="has no sheet 'Olde'. Did you mean 'Old'"):
        read_rows(tmp_path, "b.xlsx", NAMES, sheet="Olde")


def test_a_workbook_in_a_zip_and_an_opendocument_one(tmp_path):
    write_workbook(tmp_path / "a.xlsx", Log=SHEET)
    (tmp_path / "a.zip").write_bytes(packed("zip", {"a.xlsx": (tmp_path / "a.xlsx").read_bytes()}))
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, r))}</table:table-row>" for r in SHEET
    )
    table = f'<table:table table:name="Log">{rows}</table:table>'
    content = f"<office:spreadsheet>{table}</office:spreadsheet>"
    parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "content.xml": content}
    (tmp_path / "a.ods").write_bytes(packed("zip", parts | {"META-INF/manifest.xml": "<m/>"}))
    assert read_rows(tmp_path, "a.zip") == read_rows(tmp_path, "a.ods") == ROWS


def test_a_small_workbook_that_spans_billions_of_cells_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "far.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "user")
        sheet.write(1_000_000, 16_000, "stray")
    with pytest.raises(InputError, match="more than 100 million cells"):
        read_rows(tmp_path, "far.xlsx")


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_feather_and_arrow_streams(tmp_path, new_writer):
    table = pa.Table.from_pylist(ROWS)
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with new_writer(tmp_path / "f", table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=1)
    assert read_rows(tmp_path, "f") == ROWS


def test_a_binary_id_has_one_spelling_and_a_decimal_no_exponent(tmp_path):
    id = uuid.UUID(int=7)
    columns = {
        "id": [b"abc", b"\xff\x00"],
        "sum": pa.array([Decimal(0), Decimal("1e-9")], pa.decimal128(38, 18)),
        "uuid": pa.array([id.bytes, None], pa.uuid()),
    }
    pq.write_table(pa.table(columns), tmp_path / "mixed")
    pq.write_table(pa.table(columns)[:1], tmp_path / "alone")
    first, second = read_rows(tmp_path, "mixed")
    assert [first] == read_rows(tmp_path, "alone") == [{"id": "abc", "sum": "0", "uuid": str(id)}]
    assert second == {"id": "ff00", "sum": "0.000000001000000000", "uuid": None}
