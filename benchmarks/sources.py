"""Training from files, S3 and PostgreSQL, and the quality of the jobs that `init` drafts."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import psycopg
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
from xxhash import xxh3_64_hexdigest

from benchmarks import next_protocols
from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.jobs import generate
from benchmarks.next_items import next_job, served_ndcg
from recommender.inference.query import ItemQuery, UserQuery
from service.registry.loaded import LoadedModel
from tests.support.postgres import Postgres
from tests.support.s3 import S3Server
from tests.support.tables import with_header, write_workbook

_SEEDS = (0, 1, 2)
_RETAIL_TYPES = (
    '"InvoiceNo" text, "StockCode" text, "Description" text, "Quantity" int, '
    '"InvoiceDate" timestamp, "UnitPrice" numeric, "CustomerID" float, "Country" text'
)


@dataclass(frozen=True)
class _Stores:
    """An S3 server and a PostgreSQL on loopback, and a bench whose jobs reach them."""

    bench: Bench
    s3: S3Server
    database: str

    def holding(self, csv: Path, name: str, types: str) -> dict[str, object]:
        """Load a CSV file into both stores, and return the `data.train` value for each."""
        with (
            csv.open("rb") as file,
            self.s3.client.open_output_stream(f"shop/{name}.csv") as upload,
            psycopg.connect(self.database) as connection,
        ):
            connection.execute(f"CREATE UNLOGGED TABLE {name} ({types})")
            with connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv, HEADER)") as copy:
                while block := file.read(8 << 20):
                    upload.write(block)
                    copy.write(block)
        return {
            "s3": f"s3://shop/{name}.csv",
            "postgresql": {"sql": f"SELECT * FROM {name}", "connection": "shop"},
        }


@contextmanager
def _stores(bench: Bench) -> Iterator[_Stores]:
    with S3Server() as s3, Postgres() as postgres:
        database = postgres.new_database()
        variables = s3.environment() | {"SHARDREC_CONNECTION_SHOP": database}
        yield _Stores(replace(bench, variables=variables), s3, database)


def _retail_days(bench: Bench) -> list[Path]:
    """Return Online Retail's raw daily files up to 31 October."""
    days = sorted((bench.data / "online-retail").glob("*.csv*"))
    return [path for path in days if path.name < "2011-11"]


def same_model(bench: Bench) -> Json:
    """Train on Online Retail from four sources, and hash each model's lists to compare them."""
    days = [
        pd.read_csv(path, dtype={"InvoiceNo": str, "StockCode": str})
        for path in _retail_days(bench)
    ]
    lines = pd.concat(days).reset_index(drop=True).reset_index(names="line")
    lines.to_csv(bench.work / "retail.csv", index=False)
    typed = lines.assign(InvoiceDate=pd.to_datetime(lines.InvoiceDate)).astype(object)
    write_workbook(bench.work / "retail.xlsx", Lines=with_header(typed.where(typed.notna(), None)))
    job = yaml.safe_load(_init(bench, bench.work / "retail.csv"))
    figures: Json = {}
    with _stores(bench) as stores:
        trains = {"csv": bench.work / "retail.csv", "workbook": bench.work / "retail.xlsx"}
        remote = stores.holding(trains["csv"], "retail", f"line int, {_RETAIL_TYPES}")
        remote["postgresql"] = {"sql": "SELECT * FROM retail ORDER BY line", "connection": "shop"}
        for source, train in (trains | remote).items():
            trained = stores.bench.train(
                job | {"name": source, "data": job["data"] | {"train": train}}
            )
            model = LoadedModel(bench.folder(trained.result))
            users = lines.CustomerID.dropna().astype(int).astype(str).unique().tolist()
            lists = model.recommender.for_users(users, ItemQuery(), UserQuery())
            served = json.dumps([lists.ids_by_user, lists.scores.tolist()]).encode()
            figures[source] = {
                "validation": trained.metric(part="valid"),
                "digest of every customer's list and scores": xxh3_64_hexdigest(served),
                "seconds preparing": trained.stages["launching"] - trained.stages["preparing"],
            }
    return figures


def source_memory(bench: Bench) -> Json:
    """Measure a job's memory on a generated click log, read from S3 and from PostgreSQL."""
    figures: Json = {"s3": {}, "postgresql": {}}
    with _stores(bench) as stores:
        for millions in (2, 20):
            folder = bench.work / f"long{millions}"
            job = generate(folder, 3, 50_000, millions * 10**6, files=2 * millions)
            job |= {"user": "c0", "item": "c1", "train": {"epochs": 1}}
            csv = bench.work / "long.csv"
            pyarrow.csv.write_csv(pq.read_table(folder), csv)
            types = "c0 bigint, c1 bigint, c2 bigint, label int, row int"
            for source, train in stores.holding(csv, folder.name, types).items():
                trained = stores.bench.train(job | {"data": {"train": train}}, watched=True)
                assert trained.memory
                figures[source][f"{millions} million"] = {
                    "rows": trained.result["rows"],
                    "preparing": trained.stages["launching"] - trained.stages["preparing"],
                    "most anonymous bytes in a process": trained.memory.anonymous_bytes,
                    "most anonymous bytes in all": trained.memory.total_bytes,
                }
                shutil.rmtree(bench.folder(trained.result).parent)
            csv.unlink()
    return figures


def _init(bench: Bench, *arguments: object) -> str:
    command = [SHARDREC, "init", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def drafted_month(bench: Bench) -> Json:
    """Compare the job that `init` drafts from raw files with a written one on cleaned files.

    Each is trained with three seeds, and is otherwise unchanged.
    """
    folder = next_protocols.prepare("retail-month", bench.data, bench.work)
    jobs = {
        "drafted": yaml.safe_load(_init(bench, *_retail_days(bench))),
        "by hand": next_job(folder),
    }
    figures: Json = {}
    for name, job in jobs.items():
        for seed in _SEEDS:
            trained = bench.train(job | ({"train": {"seed": seed}} if seed else {}))
            recommender = LoadedModel(bench.folder(trained.result)).recommender
            figures[f"{name}, seed {seed}"] = {
                "all items": served_ndcg(recommender, folder, new_only=False),
                "new items": served_ndcg(recommender, folder, new_only=True),
            }
    return figures


def drafted_others(bench: Bench) -> Json:
    """Run `init` and then `train` on four data sets, with no flags and no edits."""
    files = {
        "amazon-beauty": ["interactions.csv.gz", "items.csv.gz"],
        "diginetica": ["train.csv.gz"],
        "census-income": ["census-income.test.gz"],
        "ml-latest-small": ["ratings.csv", "movies.csv"],
    }
    figures = {}
    for name, paths in files.items():
        job = yaml.safe_load(_init(bench, *(bench.data / name / path for path in paths)))
        trained = bench.train(job)
        metrics = trained.result["metrics"]
        figures[name] = {
            "task": job["task"],
            "validation": {model: parts.get("valid") for model, parts in metrics.items()},
            "notes": trained.result["notes"],
            "seconds": trained.stages["end"],
        }
    return figures
