"""A row stays on its side of the random split: across releases, and across a model's jobs."""

import tarfile
from dataclasses import replace

import pandas as pd
import pytest

from recommender.store import layout
from tests.support import shop
from tests.support.jobs import Home
from tests.support.processes import REPOSITORY
from training.ingest.lineage import hashing_of

RANKING = {
    "name": "m",
    "task": "binary",
    "label": "click",
    "user": "user",
    "item": "item",
    "data": {"train": "log.csv", "split": {"valid": 0.1, "test": 0.05}},
    "train": {"epochs": 1},
}
FEATURES = {
    "tags": {"type": "ids", "separator": ";"},
    "day": {"type": "time", "format": "%d %m %Y"},
}
JOBS = {
    "ranking": RANKING,
    "features": RANKING | {"features": FEATURES},
    "seed": shop.but(RANKING, data={"split": {"valid": 0.1, "test": 0.05, "seed": 7}}),
    "retrieval": RANKING | {"task": "retrieval", "label": None},
}
# The validation and test rows that formats 1 and 6 drew, and that their models keep.
GOLDEN = {
    "ranking": ([3, 9, 12, 14, 30, 32, 46, 53, 66, 82, 86, 97], [25, 35, 44, 64]),
    "features": ([6, 14, 52, 66, 71, 80, 100, 103], [10, 24, 49, 79, 111]),
    "seed": (
        [12, 14, 19, 24, 28, 39, 46, 55, 56, 61, 76, 77, 109, 112, 115],
        [0, 7, 17, 41, 68, 82, 105, 111],
    ),
    "retrieval": ([6, 12, 16, 29, 33, 39, 69, 74, 75, 77, 85, 108], [10, 52, 88]),
}


def varied(rows=120):
    """A value of each kind that the hash reads in its own way."""
    return pd.DataFrame(
        {
            "n": n,
            "user": f"u{n % 17}",
            "item": n % 23,
            "click": ["yes", "no", "1", "-1"][n % 4],
            "tags": f"a{n % 3};b{n % 5}",
            "list": ["", "x|y", '["x", 2]', "['it\\'s' 'y']"][n % 4],
            "day": f"{n % 28 + 1:02} 03 2024",
            "at": ["2024-03-05T10:00:00", "05/03/2024", "1709632800000", ""][n % 4],
            "price": ["1,5", "2.25", "NA", "caf\u00e9"][n % 4],
        }
        for n in range(rows)
    )


def sides(home, job, column="n"):
    kept = home.prepare(job).folder.prepared.kept
    parts = (pd.read_parquet(kept / layout.held_out(part)) for part in ("valid", "test"))
    return tuple(sorted(part[column].astype(int)) for part in parts)


def write(home, log):
    log.to_csv(home.data / "log.csv", index=False)


def train_as_released(home, job):
    """Leave a version whose split has the row hash of formats 1 and 6."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "training.ingest.lineage.hashing_of", lambda *job: replace(hashing_of(*job), revision=1)
        )
        home.train(job)
    assert home.load("m").schema.row_hashing.revision == 1


@pytest.mark.parametrize("name", JOBS)
def test_a_released_model_keeps_its_split(here, name):
    write(here, varied())
    train_as_released(here, JOBS[name])
    assert sides(here, JOBS[name]) == GOLDEN[name]


def test_a_rows_side_does_not_depend_on_the_rows_around_it(here):
    log = varied(400).assign(slot=lambda log: "512_" + log.n.astype(str))  # float() reads these
    write(here, log)
    alone = sides(here, RANKING)
    write(here, pd.concat([log, log[:1].assign(n=400, slot="banner")]))
    assert tuple([n for n in part if n < 400] for part in sides(here, RANKING)) == alone


@pytest.mark.parametrize(("first", "later"), [("ranking", "features"), ("features", "ranking")])
def test_new_columns_and_features_move_no_row(here, first, later):
    write(here, varied())
    train_as_released(here, JOBS[first])
    for extra in ("referrer", "campaign"):  # the second job hands the first one's split on
        log = pd.read_csv(here.data / "log.csv", dtype=str, keep_default_na=False)
        write(here, log.assign(**{extra: log.index % 11}).rename(columns={"price": "Price"}))
        assert sides(here, JOBS[later]) == GOLDEN[first]
        assert not [note for note in here.train(JOBS[later]).notes if "trained on" in note]
    assert sides(here, JOBS[first] | {"name": "another"}) != GOLDEN[first]


@pytest.mark.parametrize("order", [1, -1], ids=["added", "dropped"])
def test_a_feature_that_needs_a_marker_and_a_decimal_mark_moves_no_row(here, order):
    write(here, varied().assign(sold=["no value", "1,000", "2,500", "7"] * 30))
    form = {"missing": ["no value"], "decimal": "."}
    jobs = (
        RANKING,
        shop.but(RANKING, data={"format": form, "allow": "leak"}, features={"sold": "number"}),
    )
    first, later = jobs[::order]
    before = sides(here, first)
    assert sides(here, later) != before
    here.train(first)
    assert sides(here, later) == before


def test_a_warm_start_keeps_the_split_of_its_parent_not_of_the_live_version(here):
    write(here, varied())
    train_as_released(here, RANKING)
    train_as_released(here, JOBS["seed"])
    write(here, varied().assign(extra="x"))
    assert sides(here, shop.but(RANKING, train={"warm_start": 1})) == GOLDEN["ranking"]
    assert sides(here, JOBS["seed"]) == GOLDEN["seed"]


def test_a_version_of_the_first_release_hands_its_split_on(tmp_path):
    with tarfile.open(REPOSITORY / "tests/fixtures/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    home = Home(tmp_path / "home", tmp_path / "data")
    version = home.load("clicks")
    stored = pd.read_parquet(version.folder / layout.held_out("valid"))
    write(home, pd.read_csv(home.data / "log.csv", dtype=str).assign(referrer="mail"))
    assert sides(home, version.manifest.job, "at")[0] == sorted(stored["at"].astype(int))


@pytest.mark.parametrize(
    ("dropped", "split", "cause"),
    [
        (["price"], {}, "The log no longer has the column 'price'"),
        ([], {"seed": 1}, "`split.seed` has changed"),
        ([], {"test": 0.2}, "A larger share is held out"),
    ],
)
def test_where_rows_must_move_the_job_says_so(here, dropped, split, cause):
    write(here, varied())
    here.train(RANKING)
    write(here, varied().drop(columns=dropped))
    job = shop.but(RANKING, data={"split": RANKING["data"]["split"] | split})
    (note,) = [note for note in here.prepared(job).notes if "version 1 has trained on" in note]
    assert note.startswith(cause)
