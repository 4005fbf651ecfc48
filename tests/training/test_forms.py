"""Each form of one log gives the model that the clean file gives."""

import json

import numpy as np
import pandas as pd
import pytest

from recommender.errors import InputError
from tests.support import shop
from tests.support.jobs import Home

LOG = shop.log(600).assign(at=lambda log: log["at"] // 60 * 60 + log.index * 6000)
LOG = LOG.assign(tags=[f"é{n % 3}|b{n % 5}" for n in LOG.index], paid=LOG.wait / 8, seen=LOG["at"])
JOB = shop.CLICKS | {
    "data": {"train": "in", "split": {"valid": 0.2}},
    "features": {"tags": "ids", "at": "time", "wait": "number"},
    "train": {"epochs": 1, "batch_size": 128},
}


def times(form):
    return {name: pd.to_datetime(LOG[name], unit="s").dt.strftime(form) for name in ("at", "seen")}


def as_csv(options=None, **columns):
    return lambda folder: LOG.assign(**columns).to_csv(
        folder / "log.csv", index=False, **options or {}
    )


def daily(folder):
    for number, part in enumerate((LOG[400:], LOG[:150], LOG[150:400])):
        part[list(np.roll(part.columns, number))].to_csv(folder / f"{number}.csv.gz", index=False)
    for name in ("_SUCCESS", ".0.csv.crc"):
        (folder / name).write_text("no data")
    (folder / "empty.csv").touch()


def hive(folder):
    typed = LOG.assign(at=pd.to_datetime(LOG["at"], unit="s"), tags=LOG.tags.str.split("|"))
    typed.astype({"user": "category"}).to_parquet(folder, partition_cols=["click"])


FORMS = {
    "daily files": daily,
    "hive parquet": hive,
    "json lines": lambda folder: LOG.to_json(folder / "log.jsonl", orient="records", lines=True),
    "european": as_csv(
        {"sep": ";", "decimal": ",", "encoding": "latin-1", "lineterminator": "\r\n"}
    ),
    "unicode text": as_csv({"sep": "\t", "encoding": "utf-16"}),
    "headers": as_csv({"header": [f" {name.title()} " for name in LOG]}),
    "yes and no": as_csv(click=LOG.click.map({1: "Yes", 0: "no"})),
    "true and false": as_csv(click=LOG.click > 0),
    "minus one": as_csv(click=2 * LOG.click - 1),
    "iso": as_csv(**times("%Y-%m-%dT%H:%M:%SZ")),
    "day first": as_csv(**times("%d/%m/%Y %H:%M")),
    "month first": as_csv(**times("%m/%d/%y %I:%M %p")),
    "milliseconds": as_csv(at=LOG["at"] * 1000, seen=LOG.seen * 1000),
    "json lists": as_csv(tags=LOG.tags.str.split("|").map(json.dumps)),
}


def model_of(folder, write):
    (folder / "in").mkdir()
    write(folder / "in")
    result = (home := Home(folder / "home", folder)).train(JOB)
    return result.rows, home.weights("clicks")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("clean"), as_csv())


@pytest.mark.parametrize("form", FORMS)
def test_same_model(tmp_path, clean, form):
    rows, weights = model_of(tmp_path, FORMS[form])
    assert rows == clean[0]
    np.testing.assert_equal(weights, clean[1])


@pytest.mark.parametrize(
    ("value", "message", "form"),
    [
        ("03/04/2024", "line 2.*format: day_first", "day_first"),
        (14102100, "line 2.*epoch.*%y%m%d%H", "%y%m%d%H"),
        (41933.0, "line 2.*epoch.*spreadsheet_days", "spreadsheet_days"),
    ],
)
def test_an_ambiguous_time_names_the_setting_that_decides_it(here, value, message, form):
    LOG.assign(at=value).to_csv(here.data / "in", index=False)
    with pytest.raises(InputError, match=message):
        here.prepare(JOB)
    here.train(shop.but(JOB, features={"at": {"type": "time", "format": form}}))
    rows = [
        {"at": "2024-04-03" if form == "day_first" else "2014-10-21"},
        {"at": "2024-03-04 05:00"},
    ]
    assert ["at" in names for names in here.load("clicks").predictor.predict(rows).unknown] == [
        False,
        True,
    ]
