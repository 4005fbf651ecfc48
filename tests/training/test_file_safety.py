"""Files that change, hide, or cost more than their size."""

import gzip
import os
import tracemalloc

import pandas as pd
import pytest

from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.tasks import HERE
from tests.support import shop
from tests.support.growth import assert_linear
from training.ingest.inputs import check_inputs, open_inputs
from training.prepared import PreparedData
from training.read.compression import BLOCK_BYTES
from training.read.paths import DataRoot
from training.read.records import RecordSplitter
from training.read.source import FileSource, ReadOptions
from training.read.staging import Staging
from training.read.text import _with_line_feeds
from training.stages.prepare import prepare

JOB = parse_job(shop.BUYS | {"data": {"train": "days"}, "features": {}})
WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "gzip": lambda rows, path: path.write_bytes(gzip.compress(rows.to_csv(index=False).encode())),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "parquet": lambda rows, path: rows.to_parquet(path),
}


def source(folder, name):
    (file,) = DataRoot(folder).files(name, "data.train")
    return FileSource(file, ReadOptions())


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("change", ["replaced", "rewritten", "time kept", "removed"])
def test_a_file_that_changes_under_a_job_is_named(tmp_path, form, change):
    rows, path = shop.log(500)[["user", "item"]], tmp_path / "days/b"
    path.parent.mkdir()
    for name in "ab":
        WRITERS[form](rows, path.with_name(name))
    inputs, before = open_inputs(JOB, Staging(DataRoot(tmp_path))), path.stat()

    if change == "removed":
        path.unlink()
    else:
        target = path if change == "rewritten" else tmp_path / "upload"
        WRITERS[form](rows[["item", "user"]], target)
        target.replace(path)
        if change == "time kept":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="days/b changed while it was being read"):
        prepare(HERE, JOB, inputs, PreparedData(tmp_path / "prepared"), None)


@pytest.mark.parametrize("rows_after", [1, 3 * BLOCK_BYTES // 4])
def test_a_file_that_is_rewritten_in_mid_read_is_named(tmp_path, rows_after):
    (path := tmp_path / "log.csv").write_text("u,i\n" + "a,b\n" * (BLOCK_BYTES // 2))
    chunks = source(tmp_path, "log.csv").chunks()
    next(chunks)
    path.write_text("i,u\n" + "b,a\n" * rows_after)
    with pytest.raises(InputError, match="log.csv changed"):
        list(chunks)


def test_a_growing_log_is_read_as_it_was_when_the_job_began(tmp_path):
    (path := tmp_path / "log.csv").write_text("u,i\na,1\nb,2\n")
    log = source(tmp_path, "log.csv")
    with path.open("a") as file:
        file.write("c,3\nhalf a li")
    assert [u for chunk in log.chunks() for u in chunk.table["u"].to_pylist()] == ["a", "b"]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_too_many_columns_are_refused_before_they_take_memory(tmp_path, form):
    WRITERS[form](pd.DataFrame([range(10_001)] * 3).add_prefix("c"), tmp_path / "wide")
    tracemalloc.start()
    with pytest.raises(InputError, match="wide has more than 10,000 columns"):
        source(tmp_path, "wide")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * (tmp_path / "wide").stat().st_size


def test_quotes_that_never_close_and_runs_of_carriage_returns_take_linear_time():
    def split(lines):
        return list(RecordSplitter(lines, ",").records(lambda fields: len(fields) == 2))

    assert_linear(split, lambda n: ['a","b'] * n, 200)
    assert_linear(_with_line_feeds, lambda n: "a\r\r\n" + "\r" * n + "b", 2000)
    records = split(['a","b'] * 300 + ["c,d", '"two', 'lines",e'])
    assert [record.fields for record in records[-2:]] == [["c", "d"], ["two\nlines", "e"]]


@pytest.mark.parametrize("path", [".env", ".secrets/key", ".secrets/*", "sub/../.env", "link"])
def test_a_server_reads_no_hidden_file(tmp_path, path):
    for folder in (".secrets", "sub"):
        (tmp_path / folder).mkdir()
    for name in (".env", ".secrets/key"):
        (tmp_path / name).write_text("PASSWORD=hunter2\n")
    (tmp_path / "link").symlink_to(".env")
    spec = parse_job(shop.but(JOB.stored(), data={"train": path}))
    with pytest.raises(InputError, match="data.train: .* hidden file") as caught:
        check_inputs(spec, DataRoot(tmp_path, confined=True))
    assert "hunter2" not in str(caught.value)
    assert DataRoot(tmp_path).files(path, "data.train")  # a user's own command may


def test_a_hint_names_no_hidden_file_and_the_root_itself_may_be_hidden(tmp_path):
    (root := tmp_path / ".data").mkdir()
    for name in (".env.production", "log.csv"):
        (root / name).touch()
    with pytest.raises(InputError, match=r"no file matches 'env.production'.$"):
        DataRoot(root, confined=True).files("env.production", "data.train")
    assert DataRoot(root, confined=True).files(".", "data.train")[0].name == "log.csv"


def test_a_file_that_kubernetes_has_mounted_is_not_hidden(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/items.csv").touch()
    (tmp_path / "items.csv").symlink_to("..data/items.csv")
    assert DataRoot(tmp_path, confined=True).files("items.csv", "data.train")


def test_a_path_of_endless_depth_is_refused(tmp_path):
    with pytest.raises(InputError, match="more than 64 folders deep"):
        DataRoot(tmp_path).files("*/" * 1500 + "log.csv", "data.train")
