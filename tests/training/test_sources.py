"""Rows from a real S3 server, PostgreSQL and SQLite."""

import gzip
import os
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing

import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest

from recommender.config.job import Query
from recommender.config.loader import parse_job
from recommender.errors import InputError, ShardrecError
from recommender.tasks import HERE
from service.cli.output import write_rows
from tests.support import shop
from tests.support.processes import REPOSITORY, need
from tests.support.s3 import CuttingRelay
from tests.support.tables import read_rows, with_header, write_workbook
from training.ingest.inputs import check_inputs, open_inputs
from training.prepared import PreparedData
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.staging import Staging
from training.stages.prepare import prepare

PAIRS = shop.BUYS | {"features": {}}
LONG_LOG = b"user,item\n" + b"".join(b"u%d,%s\n" % (n, b"i" * 200) for n in range(50_000))


def reading(train, **data):
    return parse_job(PAIRS | {"data": {"train": train, **data}})


@pytest.fixture
def url(s3):
    return f"s3://shop/{uuid.uuid4().hex}"


@pytest.fixture(params=["postgresql", "sqlite"])
def database(request, tmp_path, monkeypatch):
    """The connection `shop`, and beside it one that may write. Each statement commits."""
    if request.param == "sqlite":
        address = f"sqlite:///{tmp_path}/my shop.db"
        writer = sqlite3.connect(tmp_path / "my shop.db", isolation_level=None)
        writer.execute("PRAGMA journal_mode = WAL")
    else:
        address = request.getfixturevalue("postgres").new_database()
        writer = psycopg.connect(address, autocommit=True)
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", address)
    with closing(writer):
        writer.execute('CREATE TABLE orders ("user" text, item text)')
        writer.execute("INSERT INTO orders VALUES ('u1', 'i1'), ('u2', 'i2')")
        yield writer


@pytest.fixture
def pg(postgres, monkeypatch):
    address = postgres.new_database()
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", address)
    with psycopg.connect(address, autocommit=True) as writer:
        yield writer


def query(sql):
    return Query(sql=sql, connection="shop")


def load(writer, name, types, frame):
    writer.execute(f"CREATE TABLE {name} ({types})")
    with writer.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
        copy.write(frame.to_csv(index=False, header=False))


@pytest.mark.parametrize("job", [shop.CLICKS, shop.SEQUENCE], ids=["labelled", "in order"])
def test_the_same_rows_give_the_same_model_from_every_source(here, data, s3, url, pg, job):
    log = shop.log(1500).assign(at=lambda log: pd.to_datetime(log["at"], unit="s"))
    items = pd.read_csv(data / "items.csv")
    for name, frame in {"log": log, "items": items}.items():
        frame.to_csv(here.data / f"{name}.csv", index=False)
    write_workbook(here.data / "shop.xlsx", Log=with_header(log), Items=with_header(items))
    s3.put(f"{url}/log/1.csv.gz", gzip.compress(log[:700].to_csv(index=False).encode()))
    s3.put(f"{url}/log/2.parquet", log[700:].to_parquet())
    s3.put(f"{url}/items.csv", items.to_csv(index=False).encode())
    types = (
        '"user" text, item varchar, at timestamp, wait numeric, click int, stars float, unused text'
    )
    load(pg, "log", types, log)
    load(pg, "items", "item text, title text, tags text, price numeric(9, 2)", items)

    models = []
    for train, side in [
        ("log.csv", {"path": "items.csv"}),
        ("shop.xlsx", {"path": "shop.xlsx", "format": {"sheet": "Items"}}),
        (f"{url}/log/", {"path": f"{url}/items.csv"}),
        (query("TABLE log").model_dump(), query("SELECT * FROM items;").model_dump()),
    ]:
        sources = {"train": train, "joins": [side | {"key": "item"}]}
        features = {"tags": "ids", "price": "number"} | ({"at": "time"} if "label" in job else {})
        changed = shop.but(job, data=sources, train={"epochs": 1}) | {"features": features}
        result = here.train(changed | {"name": f"m{len(models)}"})
        models.append((result.rows, result.checks, result.metrics, here.weights(result.name)))
    for model in models[1:]:
        np.testing.assert_equal(model, models[0])


def test_objects_by_name_folder_glob_and_within_an_archive(tmp_path, s3, url):
    for name in ("day=1/a b+c%20.csv", "day=2/b.csv", "day=2/_SUCCESS", "day=2/.b.csv.crc"):
        s3.put(f"{url}/log/{name}", f"file\n{name[6:]}\n".encode())
    s3.put(f"{url}/log-old/c.csv", b"file\nc\n")
    first, second = {"file": "a b+c%20.csv", "day": "1"}, {"file": "b.csv", "day": "2"}
    assert read_rows(tmp_path, f"{url}/log") == [first, second]
    assert (
        read_rows(tmp_path, f"{url}/log/*/b*") == read_rows(tmp_path, f"{url}/**/b.csv") == [second]
    )
    assert read_rows(tmp_path, f"{url}/log/day=1/a b+c%20.csv") == [first]
    write_workbook(tmp_path / "book", One=[["x"], [1]], Two=[["x"], [2]])
    s3.put(f"{url}/book.xlsx", (tmp_path / "book").read_bytes())
    assert read_rows(tmp_path, f"{url}/book.xlsx/Two") == [{"x": "2"}]
    for missing in (f"{url}/lo", "s3://no-such-bucket/log.csv"):
        with pytest.raises(InputError, match="no object matches"):
            read_rows(tmp_path, missing)


def test_a_partition_of_a_delta_table_follows_the_log_above_it(tmp_path, s3, url):
    for name in ("old", "new"):
        pd.DataFrame({"id": [name]}).to_parquet(tmp_path / "part")
        s3.put(f"{url}/t/day=1/{name}.parquet", (tmp_path / "part").read_bytes())
    s3.put(f"{url}/t/_delta_log/{0:020}.json", b'{"add": {"path": "day=1/new.parquet"}}')
    for path in ("t", "t/day=1/", "t/day=1/*.parquet"):
        assert read_rows(tmp_path, f"{url}/{path}") == [{"id": "new", "day": "1"}]


def test_a_connection_that_is_cut_in_mid_file_is_resumed(tmp_path, s3, url, monkeypatch):
    s3.put(url, LONG_LOG)
    with CuttingRelay(s3.port, after_bytes=2 << 20, cuts=3) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        users = [row["user"] for row in read_rows(tmp_path, url)]
        assert (relay.cuts, users) == (0, [f"u{n}" for n in range(50_000)])

        relay.cuts = 1000
        with pytest.raises(ShardrecError, match=f"Cannot read {url}: the connection") as caught:
            read_rows(tmp_path, url)
        assert not isinstance(caught.value, InputError)


@pytest.mark.parametrize("change", ["same size", "shorter", "removed"])
def test_an_object_that_is_replaced_in_mid_read_is_named(tmp_path, s3, url, change):
    s3.put(url, LONG_LOG)
    (file,) = DataRoot(tmp_path).files(url, "data.train")
    chunks = FileSource(file, ReadOptions()).chunks()
    next(chunks)
    if change == "removed":
        s3.client.delete_file(url.removeprefix("s3://"))
    else:
        s3.put(url, LONG_LOG.replace(b"u", b"v") if change == "same size" else b"user,item\n")
    with pytest.raises(InputError, match=f"{url} changed while it was being read"):
        list(chunks)


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, lambda log: log.to_csv().encode()])
def test_an_object_that_is_replaced_in_mid_job_is_named(tmp_path, s3, url, write):
    s3.put(url, write(shop.log(100)))
    with Staging(DataRoot(tmp_path)) as staging:
        inputs = open_inputs(reading(url), staging)
        s3.put(url, write(shop.log(100, seed=1)))
        with pytest.raises(InputError, match="changed while it was being read"):
            prepare(HERE, reading(url), inputs, PreparedData(tmp_path / "prepared"), None)


def test_an_output_appears_whole_or_not_at_all(tmp_path, s3, url):
    def failing():
        yield pa.table({"item": ["new"]})
        raise InputError("a bad row")

    write_rows([pa.table({"item": ["old"]})], f"{url}.csv.gz", spreadsheet=False)
    with pytest.raises(InputError, match="a bad row"):
        write_rows(failing(), f"{url}.csv.gz", spreadsheet=False)
    assert gzip.decompress(s3.get(f"{url}.csv.gz")) == b"item\nold\n"
    with pytest.raises(InputError, match="there is no bucket 'shpo'"):
        write_rows(failing(), "s3://shpo/a.csv", spreadsheet=False)


def test_a_wrong_key_is_named_and_not_shown(tmp_path, s3, url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(InputError, match="403 Forbidden. Check AWS_ACCESS_KEY_ID") as caught:
        read_rows(tmp_path, url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "path",
    [
        "s3://shop/other/a",
        "s3://shop/orders-2/a",
        "s3://shop/order*",
        "s3://shop/orders/../a",
        "s3://shop",
    ],
)
def test_a_server_reads_only_under_its_prefixes(tmp_path, path):
    root = DataRoot(tmp_path, confined=True, allowed_urls=("s3://shop/orders",))
    with pytest.raises(InputError, match=r"--allow-url|`\.\.`"):
        root.files(path, "data.train")


@pytest.mark.parametrize(
    "train",
    [
        "s3://key:hunter2@shop/a.csv",
        "postgresql://me:hunter2@127.0.0.1/shop",
        "https://127.0.0.1/a.csv?signature=hunter2",
        {"sql": "SELECT 1", "connection": "postgresql://me:hunter2@127.0.0.1/shop"},
        {"sql": "SELECT 1", "connection": "shop", "password": "hunter2"},
    ],
)
def test_a_secret_in_a_job_is_refused_and_not_repeated(tmp_path, train):
    with pytest.raises(InputError, match="data.train") as caught:
        check_inputs(reading(train), DataRoot(tmp_path))
    assert "hunter2" not in str(caught.value)


_COUNT_METADATA_CALLS = """
import http.server, os, pathlib, threading
paths = []
class Refuser(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        paths.append(self.path)
        self.send_error(403 if self.path.startswith("/shop") else 404)
    do_PUT = do_HEAD = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refuser)
threading.Thread(target=server.serve_forever, daemon=True).start()
for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
    os.environ[name] = f"http://127.0.0.1:{server.server_port}"
from recommender.errors import InputError
from training.read.paths import DataRoot
try:
    DataRoot(pathlib.Path()).files("s3://shop/a.csv", "FILE")
except InputError:
    print(sum(path.startswith("/latest") for path in paths))
"""


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{}, {"AWS_EC2_METADATA_DISABLED": "false"}])
def test_the_metadata_service_is_asked_only_when_turned_on(tmp_path, setting):
    """A stand-in for it counts the calls, in a namespace that has only loopback."""
    apart = [need("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*apart, need("ip"), "link", "set", "lo", "up"]).returncode:
        pytest.skip("network namespaces are not allowed here")
    script = 'ip link set lo up && exec "$0" -c "$1"'
    done = subprocess.run(
        [*apart, "sh", "-c", script, sys.executable, _COUNT_METADATA_CALLS],
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | setting,
        cwd=REPOSITORY,
        capture_output=True,
        check=True,
    )
    assert bool(int(done.stdout)) == bool(setting)


def test_a_query_as_people_write_it(tmp_path, database):
    sql = """-- the newest first
        WITH named AS (SELECT "user" AS "a ""b"" ;", item, '100%' AS share FROM orders)
        SELECT * FROM named ORDER BY item DESC; -- that's all"""
    assert read_rows(tmp_path, query(sql)) == [
        {'a "b" ;': f"u{n}", "item": f"i{n}", "share": "100%"} for n in (2, 1)
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM orders RETURNING *",
        "WITH gone AS (DELETE FROM orders RETURNING *) SELECT * FROM gone",
        "SELECT 1; COMMIT; DELETE FROM orders",
        "SELECT 1) AS a; COMMIT; DELETE FROM orders; SELECT * FROM (SELECT 1",
        "SELECT * FROM orderz",
    ],
)
def test_a_query_changes_nothing(tmp_path, database, sql):
    with pytest.raises(InputError, match="data.train: the query failed: "):
        read_rows(tmp_path, query(sql))
    assert database.execute("SELECT count(*) FROM orders").fetchone() == (2,)


def test_a_function_that_writes_is_stopped(tmp_path, pg):
    pg.execute("CREATE SEQUENCE numbers")
    with pytest.raises(InputError, match="read-only transaction"):
        read_rows(tmp_path, query("SELECT nextval('numbers')"))


def test_all_queries_of_a_job_see_one_snapshot(tmp_path, database):
    def count(staging, sql):
        (file,) = staging.files([query(sql)], "data.train")
        return sum(len(chunk.table) for chunk in FileSource(file, ReadOptions()).chunks())

    with Staging(DataRoot(tmp_path)) as staging:
        before = count(staging, "SELECT item FROM orders")
        database.execute("INSERT INTO orders VALUES ('u3', 'i3')")
        assert count(staging, "SELECT * FROM orders") == before == 2
        staging.end_snapshots()
        assert count(staging, "SELECT * FROM orders") == 3


def test_the_types_of_postgresql_come_as_their_text(tmp_path, pg):
    id = str(uuid.uuid4())
    pg.execute("CREATE TYPE size AS ENUM ('small')")
    sql = f"""SELECT '{id}'::uuid AS id, 'small'::size AS size, ARRAY['a|b', 'c'] AS tags,
        0::numeric AS zero, 9007199254740993 AS large, NULL::int AS none, true AS flag,
        '2024-03-04 05:06+02'::timestamptz AT TIME ZONE 'UTC' AS at,
        '{{"brand": {{"id": 7}}}}'::jsonb AS about"""
    (row,) = read_rows(tmp_path, query(sql))
    assert list(row.values())[:-1] == [
        *(id, "small", '["a|b","c"]', "0", "9007199254740993", None, "true", "2024-03-04 03:06:00")
    ]
    assert read_rows(tmp_path, query(sql), ["about.brand.id"]) == [{"about.brand.id": "7"}]
    assert read_rows(tmp_path, query("SELECT 12.5::money AS price")) == [{"price": "$12.50"}]


def test_a_column_of_sqlite_may_change_its_type_far_down(tmp_path, monkeypatch):
    values = [None] * 40_000 + [7, 2.5, "85123A", b"\xff"]
    with closing(sqlite3.connect(tmp_path / "a.db")) as writer, writer:
        writer.execute("CREATE TABLE t (id)")
        writer.executemany("INSERT INTO t VALUES (?)", zip(values, strict=True))
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", f"sqlite:///{tmp_path}/a.db")
    rows = read_rows(tmp_path, query("SELECT * FROM t"))
    assert [row["id"] for row in rows[39_999:]] == ["", "7", "2.5", "85123A", "ff"]


def test_a_query_that_fails_or_is_cut_in_mid_stream_gives_no_rows(tmp_path, pg, monkeypatch):
    rows = "SELECT n, repeat('x', 99) AS text, {} AS last FROM generate_series(1, 300000) n"
    with pytest.raises(InputError, match="division by zero"):
        read_rows(tmp_path, query(rows.format("1 / (300000 - n)")))
    address = os.environ["SHARDREC_CONNECTION_SHOP"]
    with CuttingRelay(pg.info.port, after_bytes=20 << 20, cuts=1) as relay:
        monkeypatch.setenv(
            "SHARDREC_CONNECTION_SHOP", address.replace(f":{pg.info.port}/", f":{relay.port}/")
        )
        with pytest.raises(ShardrecError, match="The connection 'shop' was lost"):
            read_rows(tmp_path, query(rows.format(1)))


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("postgresql://shardrec:hunter2@127.0.0.1:{port}/postgres", "password is wrong"),
        ("postgresql://shardrec:hunter2@127.0.0.1:1/postgres", "nothing listens"),
        ("postgresql://shardrec:hunter2%zz@127.0.0.1:1/postgres", "malformed"),
        ("mysql://me:hunter2@127.0.0.1/shop", "should start with postgresql://"),
        ("sqlite:////no/hunter2.db", "cannot be opened"),
        ("", "needs its URL in SHARDREC_CONNECTION_SHOP"),
    ],
)
def test_a_connection_that_fails_names_the_cause_and_no_secret(
    tmp_path, pg, monkeypatch, address, cause
):
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", address.format(port=pg.info.port))
    with pytest.raises(InputError, match=cause) as caught:
        read_rows(tmp_path, query("SELECT 1"))
    assert "hunter2" not in str(caught.value)


def test_submission_checks_a_querys_columns_and_runs_none_of_its_rows(tmp_path, pg):
    sql = "SELECT 1 / (n - n) AS user, n AS itme FROM generate_series(1, 9) n"
    with pytest.raises(InputError, match="no column 'item'. Did you mean 'itme'"):
        check_inputs(reading(query(sql).model_dump()), DataRoot(tmp_path))
