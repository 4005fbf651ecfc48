"""Feature types and their options."""

import numpy as np
import pandas as pd
import pytest

from embeddings.keys import id_key
from recommender.config.loader import parse_job
from recommender.data.frame import Column, Frame
from recommender.features.encoding import encode
from recommender.inference.lookup import look_up
from recommender.models.registry import family_of
from tests.support import shop

PLAIN = {"name": "m", "task": "binary", "label": "y", "data": {"train": "log.csv", "allow": "leak"}}


@pytest.mark.parametrize(
    ("zone", "time", "hour", "weekday"),
    [
        ("UTC", "2024-03-10T23:30:00Z", 23, 6),
        ("Asia/Tokyo", "2024-03-10T23:30:00Z", 8, 0),
        ("Asia/Tokyo", 1710113400, 8, 0),
        ("Asia/Tokyo", "2024-03-10 23:30", 23, 6),  # without an offset it is already local
        ("America/New_York", "2024-01-15T12:00:00Z", 7, 0),
        ("America/New_York", "2024-07-15T12:00:00Z", 8, 0),
    ],
)
def test_hour_and_weekday_are_those_of_the_features_zone(zone, time, hour, weekday):
    job = PLAIN | {"features": {"at": {"type": "time", "timezone": zone}}}
    schema = family_of(parse_job(job)).schema
    bags = encode(schema, schema.features, Frame(1, {"at": Column([time])})).bags
    assert (bags["at.hour"].ids[0], bags["at.weekday"].ids[0]) == (id_key(hour), id_key(weekday))


def test_a_zone_is_stored_with_the_model_and_holds_for_filters(here):
    times = pd.date_range("2024-03-01", periods=4000, freq="37min", tz="UTC")
    at_night = times.tz_convert("Asia/Tokyo").hour < 6
    log = pd.DataFrame({"at": times.strftime("%Y-%m-%dT%H:%M:%SZ"), "y": at_night})
    log.to_csv(here.data / "log.csv", index=False)
    job = PLAIN | {"features": {"at": {"type": "time", "timezone": "Asia/Tokyo"}}}
    result = here.train(shop.but(job, data={"filter": {"column": "at", "at_least": "2024-03-02"}}))

    assert result.rows.filtered == (times < pd.Timestamp("2024-03-02", tz="Asia/Tokyo")).sum()
    rows = [{"at": "2025-01-01 03:00"}, {"at": "2025-01-01T03:00:00Z"}]
    night, noon = here.load("m").predictor.predict(rows).scores
    assert night > 0.8 and noon < 0.2


def test_max_rows_keeps_the_most_frequent_ids_and_all_of_a_parents(here):
    def train(counts, **more):
        ids = np.repeat(list(counts), list(counts.values()))
        pd.DataFrame({"u": ids, "y": np.arange(len(ids)) % 2}).to_csv(here.data / "log.csv")
        features = {"u": {"max_rows": more.pop("max_rows")}}
        job = shop.but(PLAIN, data={"split": {"valid": 0}}, features=features, train=more)
        (table,) = here.train(shop.but(job, train={"epochs": 1})).tables
        (has_row,) = look_up(here.load("m").served, "u", [list("abcdef")]).found
        return table.rows - 1, "".join(np.array(list("abcdef"))[has_row])

    assert train({"a": 5, "b": 40, "c": 9, "d": 30}, max_rows=2) == (2, "bd")
    assert train({"e": 70, "f": 90, "b": 1}, max_rows=3, warm_start="live") == (3, "bdf")
