"""What a job says about its data, and what it refuses."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from recommender.data.dominance import dominant_ids
from recommender.data.leakage import LEAK_R_SQUARED, explained_variance
from recommender.data.values import parse_time
from recommender.errors import InputError
from tests.support import shop
from tests.support.processes import command
from tests.support.tables import CASES, read_chunks
from training.read.times import time_formats

NA_CASE = CASES / "na-user-and-empty-join"
PAIRS = {"name": "m", "task": "retrieval", "user": "user", "item": "item"}


def summary(here, job):
    """That of a job which need not have a network."""
    return here.train(job | {"model": {"type": "linear"}})


def views_job(**join):
    joins = [{"path": str(NA_CASE / "articles.csv"), "key": "item_id"} | join]
    data = {"train": str(NA_CASE / "views.csv"), "joins": joins}
    return PAIRS | {"data": data, "user": "user_id", "item": "item_id"}


def test_dropped_rows_are_counted_under_their_first_reason(here):
    log = shop.log(400).assign(quantity=1)
    log.loc[:29, "quantity"] = -1
    log.loc[20:69, "user"] = None
    log.loc[65:74, "item"] = None
    log.to_csv(here.data / "log.csv", index=False)
    data = {"train": "log.csv", "filter": [{"column": "quantity", "at_least": 1}]}
    result = summary(here, PAIRS | {"data": data})
    assert [(each.reason, each.rows) for each in result.checks.dropped] == [
        ("'user' is missing", 40),
        ("'quantity' fails data.filter[0]", 30),
        ("'item' is missing", 5),
    ]
    assert result.rows.filtered == 75


def test_a_join_that_matches_no_key_stops_the_job_with_a_key_from_each_side(here):
    message = r"joins\[0\]: 0% .* has '0700100001', and the table '700100001'.* `min_match: 0`"
    with pytest.raises(InputError, match=message):
        summary(here, views_job())
    result = summary(here, views_job(min_match=0))
    assert [join.match_rate for join in result.checks.joins] == [0]
    assert any("0% of the rows find their 'item_id'" in note for note in result.notes)


def test_na_as_one_busy_user_is_no_user_unless_allowed(here):
    assert summary(here, views_job(min_match=0)).checks.placeholders == ["NA"]
    result = summary(here, shop.but(views_job(min_match=0), data={"allow": "placeholder_users"}))
    (dominant,) = result.checks.dominant_ids
    assert (dominant.column, dominant.id) == ("user_id", "NA") and dominant.share > 0.5
    assert any("'NA' has" in note and "format.missing" in note for note in result.notes)


def test_a_short_side_table_is_no_mistake_unless_the_job_says_so(here):
    log = shop.log(2000)
    log.to_csv(here.data / "log.csv", index=False)
    (here.data / "offers.csv").write_text("item,offer\ni1,half\n")
    join = {"path": "offers.csv", "key": "item"}
    result = summary(here, PAIRS | {"data": {"train": "log.csv", "joins": [join]}})
    (match,) = result.checks.joins
    assert (match.rows, match.matched) == (2000, (log.item == "i1").sum())
    with pytest.raises(InputError, match="`min_match` is 0.5"):
        summary(here, PAIRS | {"data": {"train": "log.csv", "joins": [join | {"min_match": 0.5}]}})


def test_a_feature_that_gives_the_label_away_by_being_blank_is_named(here):
    features = {"shown_at": "time", "click_time": "time", "dwell_seconds": "number"}
    job = {"name": "m", "task": "binary", "label": "clicked", "user": "user_id", "item": "item_id"}
    data = {"train": str(CASES / "leak-by-blank/leak.csv"), "allow": "leak"}
    prepared = here.prepared(job | {"data": data, "features": features | {"purchased": "id"}})
    assert [leak.feature for leak in prepared.checks.leaks] == ["click_time", "dwell_seconds"]
    assert "'click_time' alone gives the label away" in prepared.notes[0]


def test_a_leak_is_found_in_a_log_that_is_sorted_by_its_label(here):
    label = np.repeat([0, 1], [70_000, 2000])
    noise = np.random.default_rng(0).random(len(label))
    pd.DataFrame({"y": label, "paid": label * (1 + noise), "noise": noise}).to_parquet(
        here.data / "f"
    )
    job = {"name": "m", "task": "binary", "data": {"train": "f", "allow": "leak"}, "label": "y"}
    prepared = here.prepared(job | {"features": {"noise": "number", "paid": "number"}})
    assert [leak.feature for leak in prepared.checks.leaks] == ["paid"]


def test_what_is_unique_or_merely_useful_is_no_leak():
    random = np.random.default_rng(0)
    signal = random.normal(size=5000)
    labels = (signal + 0.3 * random.normal(size=5000) > 0).astype(float)
    assert 0.5 < explained_variance(signal, labels, is_ordered=True) < LEAK_R_SQUARED
    assert explained_variance(np.arange(5000.0), labels, is_ordered=False) < 0.01


def test_a_best_seller_is_no_dominant_id():
    zipf = {str(rank): 3000 // rank for rank in range(1, 33)}
    assert dominant_ids(zipf, 20_000) == []
    assert dominant_ids(zipf | {"guest": 9000}, 29_000) == ["guest"]
    assert dominant_ids(zipf | {"till-4": 20_000}, 40_000) == ["till-4"]


def test_sound_data_gets_no_warning_and_an_export_keeps_the_checks(trained):
    first, exported = (trained.registry.version("clicks", number) for number in (1, 2))
    assert first.checks == exported.checks
    assert [join.match_rate for join in first.checks.joins] == [1, 1]
    assert (first.checks.leaks, first.checks.dominant_ids, first.checks.strangers) == ([], [], 0)


def test_plan_shows_the_checks_without_training(here):
    data = {"train": str(CASES / "session-time-split/clicks.csv")}
    job = PAIRS | {"data": data, "user": "session", "time": "time", "model": {"type": "linear"}}
    plan = json.loads(command(here, "plan", here.job_file(job), "--json").stdout)
    assert plan["checks"]["strangers"] > 0.9 and "are cold-start users" in plan["notes"][0]
    printed = command(here, "plan", here.job_file(views_job(min_match=0) | {"model": job["model"]}))
    assert "Join on 'item_id': 0% of 248 rows match" in printed.stdout
    assert here.registry.names() == []


def test_predict_gives_the_unknown_share_of_each_feature(trained, tmp_path):
    rows = shop.log(40).assign(user="nobody")
    rows.loc[:9, "item"] = "nothing"
    rows.to_csv(tmp_path / "new.csv", index=False)
    said = command(trained, "predict", "clicks", tmp_path / "new.csv").stderr
    assert "Of 40 rows" in said and "'user' in 100%" in said and "'item' in 25.0%" in said


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        (["20240105", "20240106", "0"], [1704412800, 1704499200, math.nan]),
        (["0", "1704412800", "1704499200000"], [math.nan, 1704412800, 1704499200]),
        (["0", "2024-01-05", "2024-01-06"], [math.nan, 1704412800, 1704499200]),
        (["0", "13/01/2024"], [math.nan, 1705104000]),
        (["0", "1", "45000"], [0, 1, 45000]),
    ],
)
def test_a_zero_among_real_times_is_a_missing_one(tmp_path, values, seconds):
    (tmp_path / "f").write_text("\n".join(["at", *values]))
    form = time_formats(read_chunks(tmp_path, "f"), ["at"]).get("at")
    np.testing.assert_equal([parse_time(value, form) for value in values], seconds)


def test_a_zero_or_a_mistyped_date_in_the_jobs_time_is_a_bad_row(here):
    log = shop.log(50).assign(at=[20240101 + n % 28 for n in range(48)] + [0, 20241350])
    log.to_csv(here.data / "log.csv", index=False)
    result = summary(here, PAIRS | {"data": {"train": "log.csv", "max_bad_rows": 2}, "time": "at"})
    assert result.rows.bad == 2 and result.split.valid_from > 1.7e9


def test_revenue_after_most_purchases_and_a_comment_after_each_are_leaks(here):
    random = np.random.default_rng(0)
    label = (random.random(2000) < 0.2).astype(int)
    log = pd.DataFrame(
        {
            "y": label,
            "revenue": label * (random.random(2000) < 0.85) * random.integers(5, 500, 2000),
            "comment": np.where(label, [f"thanks for parcel n{n}" for n in range(2000)], ""),
            "good": (label + 0.3 * random.normal(size=2000)).round(2),
        }
    )
    log.to_csv(here.data / "f", index=False)
    features = {"revenue": "number", "comment": "text", "good": "number"}
    job = {"name": "m", "task": "binary", "data": {"train": "f", "allow": "leak"}, "label": "y"}
    leaks = here.prepared(job | {"features": features}).checks.leaks
    assert [leak.feature for leak in leaks] == ["revenue", "comment"]


def test_ids_that_a_spreadsheet_has_rounded_are_named(here):
    log = shop.log(300)
    log.assign(item=[f"4.0063{n % 9}E+12" for n in log.index]).to_csv(here.data / "f", index=False)
    prepared = here.prepared(PAIRS | {"data": {"train": "f", "allow": "rounded_ids"}})
    assert [each.column for each in prepared.checks.rounded_ids] == ["item"]
    assert "'4.00630E+12'. A spreadsheet has cut" in prepared.notes[0]
