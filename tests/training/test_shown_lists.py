"""`list`, `position` and `data.unnest`, and how `init` drafts them."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score, roc_auc_score

from recommender.config.job import Unnest
from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.store import layout
from tests.support import shop
from tests.support.drafts import draft_of
from tests.support.impressions import JOB, biased_log
from tests.support.jobs import in_many_partitions
from tests.support.live import Live
from training.evaluate.shown_lists import evaluate_lists, report_lists
from training.read.chunk import Chunk, text_table
from training.read.unnest import Unnester

NESTED = {
    "name": "nested",
    "task": "binary",
    "data": {
        "train": "nested.csv",
        "unnest": {"columns": ["shown", "prices"], "chosen": "clicked"},
    },
    "label": {"column": "action", "in": ["clickout"]},
    "user": "user",
    "item": "shown",
    "time": "timestamp",
    "list": "list",
    "position": "position",
    "features": {"prices": "number"},
    "model": {"history": 0},
    "train": {"epochs": 1},
}


def nested_log(lists=1500):
    """As trivago's. Half of the users look at the hotel that they go on to choose."""
    random, rows = np.random.default_rng(0), []
    for number in range(lists):
        hotels = random.choice(400, 6, replace=False) + 5000
        chosen = str(random.choice(hotels, p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.1]))
        visit = {
            "user": f"u{number}",
            "session_id": f"s{number}",
            "timestamp": 1_700_000_000 + 300 * number,
        }
        rows.append(visit | {"action": "search", "clicked": "Lyon, France"})
        if number % 2:
            rows.append(visit | {"action": "photo", "clicked": chosen})
        rows.append(
            visit
            | {"action": "clickout", "clicked": chosen, "timestamp": visit["timestamp"] + 20}
            | {"shown": "|".join(map(str, hotels)), "prices": "|".join(map(str, hotels % 97 + 40))}
        )
    return pd.DataFrame(rows)


def test_with_position_scores_follow_true_relevance_and_not_the_old_order(here):
    log, truth = biased_log()
    log.to_csv(here.data / "log.csv", index=False)
    rows = truth[["item", "margin"]].to_dict("records")
    correlations = {}
    for name, position in (("without", None), ("with", "slot")):
        result = here.train(JOB | {"name": name, "position": position})
        predict = here.load(name).predictor.predict
        correlations[name] = spearmanr(predict(rows).scores, truth.relevance).statistic
    assert correlations["with"] > 0.8 and correlations["with"] > correlations["without"] + 0.15

    assert predict(rows, {"slot": 1}) == predict(rows, {"slot": 8})
    assert "slot" not in [each.feature for each in result.importance]
    assert result.metrics["served"]["valid"]["calibration"] == pytest.approx(1, abs=0.1)
    with pytest.raises(InputError, match="position: differs from version"):
        here.train(shop.but(JOB, name="without", train={"warm_start": "live"}))


@pytest.mark.parametrize("changes", [{}, {"position": None, "user": None}])
def test_a_list_is_held_out_whole_and_reported_beside_its_shown_order(here, monkeypatch, changes):
    in_many_partitions(monkeypatch)
    biased_log(lists=1000)[0].to_csv(here.data / "log.csv", index=False)
    result = here.train(JOB | changes | {"train": {"epochs": 1}, "model": {"linear": False}})
    rows = pq.read_table(here.registry.folder("shown", None) / layout.held_out("valid")).to_pandas()
    assert set(rows.groupby("request_id").size()) == {8}
    first_clicks = rows[rows.click == "1"].slot.astype(int).groupby(rows.request_id).min()
    report = result.lists["valid"]
    assert report.lists == len(first_clicks)
    assert report.metrics["shown"]["mrr"] == pytest.approx((1 / first_clicks).mean())


@given(st.integers(0, 1000), st.integers(2, 5))
def test_the_metrics_are_the_textbooks(seed, grades):
    random = np.random.default_rng(seed)
    lists, labels = random.integers(8, size=60), random.integers(grades, size=60).astype(float)
    scores = random.random(60)
    judged = [lists == each for each in set(lists) if np.ptp(labels[lists == each])]
    by_list = [(labels[rows] - labels[rows].min(), scores[rows]) for rows in judged]
    expected = [
        (
            1 / (1 + (s > s[g == g.max()].max()).sum()),
            ndcg_score([g], [s]),
            roc_auc_score(g == g.max(), s),
        )
        for g, s in by_list
    ]
    metrics = evaluate_lists(lists, labels, lists, scores).metrics
    assert list(metrics.values()) == pytest.approx(np.mean(expected, axis=0))


def test_equal_scores_get_no_credit_for_the_shown_order():
    lists, places = np.divmod(np.arange(4000), 4)
    report = report_lists(lists, places, (places == 0) * 1.0, places * lists, np.zeros(4000))
    assert report.metrics["shown"]["mrr"] == 1
    assert report.metrics["served"]["auc"] == pytest.approx(0.5, abs=0.05)


MEMBERS = st.lists(
    st.tuples(st.sampled_from([*"abcde", "", " "]), st.sampled_from(["", "7", "8.5"])), max_size=5
)


@given(st.lists(st.tuples(MEMBERS, st.sampled_from("abcx"), st.booleans()), min_size=1, max_size=6))
def test_unnesting_keeps_each_value_with_its_item_and_skips_blank_items(rows):
    def written(values, as_json):
        return json.dumps([each or None for each in values]) if as_json else "|".join(values)

    names = ["shown", "prices", "chosen"]
    columns = [[written([pair[n] for pair in row[0]], row[2]) for row in rows] for n in (0, 1)]
    table = text_table(names, [*columns, [row[1] for row in rows]])
    unnester = Unnester(
        Unnest(columns=names[:2], chosen="chosen"), "list", "position", {"label": "0"}
    )
    (chunk,) = unnester.chunks(Chunk(table, "file", np.arange(len(rows)) + 1), names)
    expected = []
    for members, chosen, _ in rows:
        own_price = members[0][1] if members else None
        expected += [
            (item, price or None, str(place), str(int(item == chosen)))
            for place, (item, price) in enumerate(members, 1)
            if item.strip()
        ] or [(chosen, own_price or None, None, "1")]
    made = chunk.table.select(["shown", "prices", "position", "label"]).to_pylist()
    assert [tuple(row.values()) for row in made] == expected
    assert (np.diff(chunk.positions) > 0).all()


def test_every_form_of_a_nested_log_gives_the_same_rows(here, monkeypatch):
    log = nested_log(300)
    log.to_csv(here.data / "nested.csv", index=False)
    as_lists = log.assign(**{name: log[name].str.split("|") for name in ("shown", "prices")})
    as_lists.to_parquet(here.data / "nested.parquet")
    as_lists.to_json(here.data / "nested.jsonl", orient="records", lines=True)
    first = here.prepared(NESTED)
    assert (first.rows.train + first.rows.valid, first.rows.filtered) == (1800, 0)
    assert "450 rows had no 'list'" in " ".join(first.notes)
    monkeypatch.setattr("training.read.unnest._ROWS_AT_ONCE", 100)
    for name in ("nested.csv", "nested.parquet", "nested.jsonl"):
        other = here.prepared(shop.but(NESTED, data={"train": name}))
        assert (other.rows, other.data.features, other.data.targets) == (
            first.rows,
            first.data.features,
            first.data.targets,
        )


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("prices", "40|41", "line 3: 'prices' has 2 values, and 'shown' 6"),
        ("prices", "1|2|3|4|5|dear", "line 3, column 'prices'"),
        ("shown", "|".join(map(str, range(1001))), "line 3: 'shown' has over 1,000 items"),
    ],
)
def test_a_bad_list_is_named_by_its_line(here, column, value, message):
    log = nested_log(50)
    log.loc[1, column] = value
    log.to_csv(here.data / "nested.csv", index=False)
    with pytest.raises(InputError, match=message):
        here.prepare(NESTED)


def test_the_draft_of_a_nested_log_beats_the_shown_order(here):
    nested_log().to_csv(here.data / "nested.csv", index=False)
    job = draft_of(here, "nested.csv").job
    assert {key: job[key] for key in ("label", "item", "list", "position")} == {
        key: NESTED[key] for key in ("label", "item", "list", "position")
    }
    assert job["data"] == NESTED["data"] | {"filter": [{"column": "action", "not_in": ["search"]}]}
    assert not {"session_id", "clicked"} & set(job["features"])
    result = here.train(job | {"train": {"epochs": 1}})
    assert result.lists["valid"].against_shown.verdict == "better"
    assert job["features"]["own_looks_1m"]["event"] == ["photo"]

    (contender, *_) = here.evaluate("nested", "nested.csv").contenders
    assert contender.metrics["auc"] > 0.7 and contender.metrics["list.mrr"] > 0.6


def test_empty_and_padded_lists_are_drafted_and_read_as_blank_ones_are(here):
    log, lists = nested_log(300), ("shown", "prices")
    log.to_csv(here.data / "clean.csv", index=False)
    padded = log.assign(**{name: log[name].fillna("|" * 5) + "||" for name in lists})
    padded.to_csv(here.data / "padded.csv", index=False)
    arrays = log.assign(**{name: log[name].fillna("").str.findall(r"\d+") for name in lists})
    arrays.to_parquet(here.data / "arrays.parquet")
    clean = draft_of(here, "clean.csv")
    for path in ("arrays.parquet", "padded.csv"):
        other = draft_of(here, path)
        assert shop.but(other.job, name="clean", data={"train": "clean.csv"}) == clean.job
        assert other.prepared.rows == clean.prepared.rows


def test_a_list_of_labels_needs_no_chosen_column(here):
    log = biased_log(lists=300)[0].astype(str).groupby(["user", "at"], as_index=False)
    log.agg(impressions=("item", "|".join), clicks=("click", "|".join)).to_csv(
        here.data / "log.csv", index=False
    )
    draft = draft_of(here, "log.csv")
    assert draft.job["data"]["unnest"] == {"columns": ["impressions", "clicks"]}
    assert draft.job["label"] == "clicks" and draft.prepared.rows.train > 2000


def test_init_finds_a_flat_logs_roles_and_takes_no_request_count_or_stock_for_an_id(here):
    log, random = biased_log(lists=500)[0], np.random.default_rng(0)
    numbers = ["stock", "item_impressions_7d", "n_purchases", "cart_count"]
    log = log.assign(**{name: random.integers(12, size=len(log)) for name in numbers})
    log.assign(session_id="s" + log.user).to_csv(here.data / "log.csv", index=False)
    job = draft_of(here, "log.csv").job
    assert (job["list"], job["position"]) == ("request_id", "slot")
    assert [job["features"][name] for name in numbers] == ["number"] * 4
    assert not {"request_id", "session_id", "slot"} & set(job["features"])
    assert job["features"]["clicks_1d"]["type"] == "count"


def test_recorded_impressions_and_clicks_are_examples_and_other_events_are_not(here):
    nested_log(200).to_csv(here.data / "nested.csv", index=False)
    before = here.train(NESTED).rows
    events = [
        {"type": type, "item": f"500{n}"}
        for n, type in enumerate(["impression", "clickout", "photo"])
    ]
    Live(here, "nested").events([each | {"user": "u1"} for each in events])
    after = here.prepared(shop.but(NESTED, data={"events": True})).rows
    assert after.train + after.valid == before.train + before.valid + 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": {"slot": "id"}}, "features.slot: is the job's `position`"),
        ({"list": "click"}, "list: must be another column"),
        ({"task": "retrieval", "label": None}, "list: applies only to a job with a label"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        parse_job(JOB | changes)


SEEN = {"seen": {"type": "count", "by": ["user"], "window": "30s"}}
TIMED = shop.but(JOB, time="at", features=SEEN, train={"epochs": 1})


@pytest.mark.parametrize("form", ["its own time", "its own row"])
def test_a_click_that_is_logged_later_does_not_see_its_own_list(here, form):
    log = biased_log(lists=1000)[0]
    log.to_csv(here.data / "log.csv", index=False)
    expected = here.train(TIMED)
    later = log.assign(at=log["at"] + 5 * log.click)
    if form == "its own row":
        later = pd.concat([log.assign(click=0), later[log.click == 1]])
    later.to_csv(here.data / "log.csv", index=False)
    result = here.train(TIMED | {"name": "later"})
    assert result.rows.train + result.rows.valid == len(log)
    assert result.main_value("served", "valid") == pytest.approx(
        expected.main_value("served", "valid"), abs=0.06
    )
    assert {each.feature: each.drop for each in result.importance}["seen"] == 0


@pytest.mark.parametrize("changes", [{}, {"list": None, "position": None}])
def test_a_recorded_click_becomes_the_label_of_its_impression(here, changes):
    log, job = biased_log(lists=1000)[0], TIMED | changes
    log[:4000].to_csv(here.data / "log.csv", index=False)
    here.train(job)
    sent = log[4000:].rename(columns={"at": "time", "slot": "position"})
    clicks = sent[sent.click == 1].assign(type="click", time=sent.time + 5)
    events = pd.concat([sent.assign(type="impression"), clicks])[
        ["user", "item", "time", "type", "position"]
    ]
    assert not Live(here, "shown").events(events.to_dict("records")).unknown_types

    result = here.train(shop.but(job, data={"events": True}, promote="always"))
    assert result.rows.train + result.rows.valid == len(log)
    rows = pq.read_table(here.registry.folder("shown", None) / layout.held_out("valid")).to_pandas()
    assert (rows.click == "1").sum() == log.click.tail(len(rows)).sum()
    assert result.main_value("served", "valid") < 0.85
    assert bool(result.lists) == (not changes)


def test_a_count_that_gives_the_label_away_stops_the_job(here):
    log = biased_log(lists=1000)[0]
    log.assign(at=log["at"] + 5 * log.click).to_csv(here.data / "log.csv", index=False)
    with pytest.raises(InputError, match="seen"):
        here.prepare(TIMED | {"list": None})


def test_only_the_chosen_item_keeps_any_of_a_rows_labels(here):
    log = nested_log(200).assign(
        booked=1, stars=lambda log: log.index % 5, list=lambda log: log.user
    )
    log.to_csv(here.data / "nested.csv", index=False)
    labels = {
        "click": {"task": "binary"} | NESTED["label"],
        "book": {"task": "binary", "column": "booked"},
        "stars": {"task": "regression", "column": "stars"},
    }
    prepared = here.prepared(NESTED | {"task": None, "label": None, "labels": labels})
    assert (prepared.rows.train, prepared.rows.valid) == (1080, 120)
    click, book, stars = (target.mean for target in prepared.data.targets)
    assert click == book == pytest.approx(1 / 6) and stars > 1.5
