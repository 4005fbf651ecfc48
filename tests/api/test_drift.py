"""What /metrics shows when the rows that are served stop looking like the training rows."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.support.jobs import Home
from tests.support.site import site_of

JOB = {
    "name": "ads",
    "task": "binary",
    "data": {"train": "log.csv"},
    "label": "click",
    "features": {
        "views": "number",
        "rare": "number",
        "device": "id",
        "tags": "ids",
        "user": {"min_count": 2},
    },
    "train": {"epochs": 2},
}


def log(rows, seed):
    random = np.random.default_rng(seed)
    views = random.poisson(5, rows)
    columns = {
        "views": views,
        "rare": random.poisson(3, rows) * (random.random(rows) < 0.1),
        "device": random.choice(["phone", "desk", "tv"], rows, p=[0.6, 0.3, 0.1]),
        "tags": random.choice(["a|b", "b", "c|d|e"], rows),
        "user": random.integers(10**6, size=rows),
    }
    return pd.DataFrame(columns | {"click": (random.random(rows) < 1 / (1 + views)).astype(int)})


@pytest.fixture(scope="module")
def ads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ads")
    log(12_000, 0).to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    home.train(JOB)
    home.export("ads", bits=8)
    return home


def gauges(site, rows, at_once=100, **body):
    records = rows.drop(columns="click").to_dict("records")
    for start in range(0, len(records), at_once):
        site.ask("ads", "predict", rows=records[start : start + at_once], **body)
    pattern = r'^shardrec_(?:feature_drift\{feature="(\w+)"|(score_\w+)\{).* (\S+)$'
    found = re.findall(pattern, site.http.get("/metrics").text, re.M)
    return {feature or name: float(value) for feature, name, value in found}


def drifting(values):
    return {name for name, value in values.items() if value > 0.1 and "mean" not in name}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda rows: rows.assign(views=rows.views * 1000), {"views", "score_drift"}),
        (lambda rows: rows.assign(rare=rows.rare * 1000), {"rare"}),
        (lambda rows: rows.assign(device=rows.device.str.upper()), {"device"}),
        (lambda rows: rows.drop(columns="tags"), {"tags"}),
    ],
)
def test_a_broken_feature_shows_by_name_and_clears_when_it_is_mended(ads, change, expected):
    with site_of(ads, role="inference") as site:
        assert set(gauges(site, log(50, 1))) == {"score_mean_expected"}
        usual = gauges(site, log(2000, 2))
        assert set(JOB["features"]) < set(usual) and not drifting(usual)
        assert usual["score_mean"] == pytest.approx(usual["score_mean_expected"], rel=0.05)

        assert (
            expected
            <= drifting(gauges(site, change(log(4000, 3)), at_once=20))
            <= {*expected, "score_drift"}
        )
        assert not drifting(gauges(site, log(12_000, 4), at_once=500))


def test_one_users_many_candidates_are_no_drift_of_the_context(ads):
    with site_of(ads, role="inference") as site:
        gauges(site, log(1000, 1))
        rows = log(3000, 2).drop(columns="device")
        assert not drifting(gauges(site, rows, at_once=500, context={"device": "tv"})) & {"device"}


def test_the_route_has_the_figures_of_the_gauges_and_names_what_has_drifted(ads):
    with site_of(ads) as site:
        before = site.call("GET", "models/ads/drift")
        values = gauges(site, log(1000, 1).assign(device="tv"), at_once=2)
        after = site.call("GET", "models/ads/drift")
    assert (before["features"], before["score"]) == ({}, None)
    assert after["drifted"] == ["device"] and after["score"] == pytest.approx(values["score_drift"])
