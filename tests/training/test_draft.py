import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.config.job import Query
from recommender.config.loader import parse_job, read_job
from recommender.data.event_names import weight_of
from recommender.errors import InputError
from tests.support import news, shop
from tests.support.drafts import draft_of, order_lines
from tests.support.jobs import Home
from tests.support.tables import CASES, with_header, write_workbook
from training.draft.document import Draft


@pytest.fixture
def cases(tmp_path):
    return Home(tmp_path / "home", CASES)


def drafted(here, log, label=None, user=None, item=None, **options):
    log.to_csv(here.data / "my log.csv", index=False, **options)
    draft = draft_of(here, "my log.csv", label=label, user=user, item=item)
    assert draft.prepared.rows.train > 0.6 * len(log.dropna())
    return parse_job(draft.job), draft.text


def test_types_are_guessed_and_useless_columns_left_out_with_the_reason(here):
    log = shop.log(2000)
    log = log.assign(
        order=[f"o{n}" for n in log.index],
        paid=log.click * log.wait + log.click,
        zip=log.index % 50,
    )
    log["a: #b"] = [f"x{n % 3};y{n % 5}" for n in log.index]
    spec, text = drafted(here, log)
    assert (spec.task, spec.label.column, spec.user, spec.item) == (
        "binary",
        "click",
        "user",
        "item",
    )
    types = {name: options.type for name, options in spec.features.items()}
    assert types == {"at": "time", "wait": "number", "stars": "number", "zip": "id", "a: #b": "ids"}
    assert spec.features["a: #b"].separator == ";"
    for name, reason in (
        ("unused", "constant"),
        ("order", "unique per row"),
        ("paid", "gives the label away"),
    ):
        assert any(f"# {name}:" in line and reason in line for line in text.splitlines())


def test_a_file_without_a_header_gets_names(here):
    spec, _ = drafted(here, shop.log(500)[["click", "user", "wait"]], header=False, sep="\t")
    assert (
        spec.data.columns == ["column_1", "column_2", "column_3"]
        and spec.label.column == "column_1"
    )


def test_without_a_label_the_task_is_retrieval(here):
    log = shop.log(500)[["user", "item", "wait"]].set_axis(
        ["CustomerID", "StockCode", "Quantity"], axis=1
    )
    spec, _ = drafted(here, log)
    assert (spec.task, spec.user, spec.item, spec.features) == (
        "retrieval",
        "CustomerID",
        "StockCode",
        {},
    )


def test_a_label_with_blanks_or_words(here):
    log = shop.log(500).assign(stars=lambda log: log.stars.mask(log.index % 9 == 0))
    assert drafted(here, log, label="Stars")[0].task == "regression"
    log = log.assign(click=np.where(log.click, "won", "lost"))
    assert drafted(here, log, label="click")[0].label.among == ["won"]


def test_it_asks_when_it_cannot_tell(here):
    with pytest.raises(InputError, match="--label"):
        drafted(here, shop.log(50)[["at", "wait"]])


def test_a_user_and_an_item_alone_ask_for_retrieval(here):
    log = shop.log(1000)
    assert drafted(here, log, user="user", item="item")[0].task == "retrieval"


def test_labels_that_r_left_blank_are_filtered_out(here):
    log = shop.log(1000).assign(click=lambda log: log.click.where(log.index % 50 > 0))
    spec, _ = drafted(here, log, na_rep="NA")
    assert (spec.task, spec.data.filter[0].not_in) == ("binary", [None])
    assert spec.data.format.missing == ["NA"]


def test_low_ratings_are_drafted_as_seen_and_not_liked(here):
    log = shop.walks()[["user", "item"]].assign(stars=lambda log: log.index % 5 + 1)
    spec, *_ = drafted(here, log, user="user", item="item")
    assert spec.event.weights == {"1": 0, "2": 0, "3": 1, "4": 1, "5": 1}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (
            "column-names/log.inter",
            {"user": "user_id:token", "label": "rating:float", "time": "timestamp:float"},
        ),
        (
            "column-names/plays.tsv",
            {"item": "artistID", "weight": {"column": "weight", "transform": "log1p"}},
        ),
        (
            "column-names/instacart.csv",
            {"user": "order_id", "item": "product_id", "order": "add_to_cart_order"},
        ),
        ("na-user-and-empty-join/views.csv", {"user": "session_id", "time": "eventdate"}),
        ("leak-by-blank/leak.csv", {"label": "clicked", "features": {"shown_at": "time"}}),
        ("float-list-as-ids/emb.parquet", {"features": {"emb": "vector"}}),
        ("headerless-text-row/people.csv", {"task": "binary", "label": "column_9"}),
        ("space-separated/space.txt", {"user": "column_1", "item": "column_2"}),
        ("nested-json/nested.jsonl", {"user": "userId", "item": "properties.product_id"}),
        (
            "ad-id-as-time/ads.csv",
            {
                "features": {
                    "pid": "id",
                    "brand": "id",
                    "click_sequence": {"type": "ids", "separator": "^"},
                }
            },
        ),
        (
            "nested-json/ga4.jsonl",
            {
                "item": "items[].item_id",
                "time": "event_timestamp",
                "event": {
                    "column": "event_name",
                    "weights": {"add_to_cart": 3, "purchase": 10, "view_item": 1},
                },
            },
        ),
        (
            "reviews/reviews.jsonl",
            {
                "user": "reviewerID",
                "label": "overall",
                "features": {
                    "reviewTime": {"type": "time", "format": "%m %d, %Y"},
                    "style.Size:": "id",
                    "style.Color:": "id",
                },
            },
        ),
    ],
)
def test_the_reported_files(cases, path, expected):
    job = draft_of(cases, path).job
    assert {key: job.get(key) for key in expected} == expected


def test_side_tables_whose_keys_do_not_match_are_left_out_with_a_key_from_each(cases):
    draft = draft_of(
        cases, "na-user-and-empty-join/views.csv", "na-user-and-empty-join/articles.csv"
    )
    assert "joins" not in draft.job["data"]
    assert any("'0700100001', and the table '700100001'" in note for note in draft.notes)


def test_one_star_keeps_an_item_out_and_side_tables_bring_features(cases):
    paths = [f"shop-requests/{name}.csv" for name in ("log", "items", "users")]
    job = draft_of(cases, *paths, user="user", item="sku").job
    assert job["event"] == {"column": "stars", "weights": {"1": 0, "4": 1, "5": 1}}
    assert [join["key"] for join in job["data"]["joins"]] == ["sku", "user"]
    assert job["features"].items() >= {"tags": "ids", "price": "number", "segment": "id"}.items()


@pytest.mark.parametrize("form", ["days", "workbook", "sqlite"])
def test_an_order_export_gets_its_filter_time_basket_repeats_and_text(here, monkeypatch, form):
    lines = order_lines()
    if form == "days":
        paths = [f"2011-{month:02}.csv" for month in range(1, 5)]
        for month, path in enumerate(paths, 1):
            lines[lines.InvoiceDate.dt.month == month].to_csv(here.data / path, index=False)
        (here.data / paths[-1]).write_text("")
    elif form == "workbook":
        paths = ["shop.xlsx"]
        rows = with_header(lines.assign(CustomerID=lines.CustomerID.fillna(-1)))
        write_workbook(here.data / "shop.xlsx", About=[["Orders of 2011"]], Orders=rows)
    else:
        paths = [Query(sql="SELECT * FROM lines", connection="shop")]
        monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", f"sqlite:///{here.data}/shop.db")
        with closing(sqlite3.connect(here.data / "shop.db")) as writer:
            lines.to_sql("lines", writer, index=False)
    draft = draft_of(here, *paths)
    job = draft.job
    assert job.pop("data")["filter"][-1] == {"column": "Quantity", "at_least": 1}
    assert job | {"name": ""} == {
        "name": "",
        "task": "retrieval",
        "user": "CustomerID",
        "item": "StockCode",
        "time": "InvoiceDate",
        "basket": "InvoiceNo",
        "repeats": True,
        "features": {"Description": {"type": "text", "of": "item"}},
    }
    dropped = draft.prepared.checks.dropped
    unusable = (lines.Quantity < 0) | lines.CustomerID.isna()
    assert len(dropped) == 2 and sum(each.rows for each in dropped) == unusable.sum()


def test_an_unnamed_count_with_a_long_tail_is_a_number(here):
    random = np.random.default_rng(0)
    counts = np.append(random.lognormal(7, 2, 999).astype(int), 1_618_112)
    log = pd.DataFrame(
        {"y": counts % 2, "count": counts // 2, "id": random.integers(300, size=1000)}
    )
    spec, _ = drafted(here, log, header=False, sep="\t")
    assert [options.type for options in spec.features.values()] == ["number", "id"]


@pytest.mark.parametrize("start", [1_700_000_000, 20240101])
def test_one_zero_does_not_make_times_numbers(here, start):
    log = shop.log(500)[["user", "item", "click"]].assign(date=start + np.arange(500) // 20)
    log.loc[7, "date"] = 0
    spec, _ = drafted(here, log)
    assert (spec.time.column, spec.features["date"].type) == ("date", "time")
    assert spec.data.filter[0].not_in == [None, "0"]


def test_a_date_with_two_readings_is_left_out_with_the_setting_that_decides(here):
    log = shop.log(200)[["user", "item"]].assign(date=[f"0{1 + n % 9}/04/2024" for n in range(200)])
    spec, text = drafted(here, log)
    assert spec.time is None and "format: day_first" in text


def test_markers_of_missing_values_and_a_country_called_na(here):
    log = shop.log(600)[["user", "item", "click", "wait"]].assign(country=["NA", "ZA"] * 300)
    assert drafted(here, log)[0].data.format.missing == []
    log = log.astype({"wait": object})
    log.loc[::9, "wait"] = "-"
    log.loc[::4, "user"] = "guest"
    spec, _ = drafted(here, log)
    assert (spec.data.format.missing, spec.features["wait"].type) == (["-", "guest"], "number")


def test_types_of_event_are_weighed_by_their_names(here):
    types = ["Product Viewed", "addtocart", "remove_from_cart", "transaction", "impression", "odd"]
    log = shop.log(1200)[["user", "item", "at"]].assign(action=types * 200)
    spec, _ = drafted(here, log)
    weights = {
        "Product Viewed": 1,
        "addtocart": 3,
        "remove_from_cart": 0,
        "transaction": 10,
        "odd": 1,
    }
    assert spec.event.weights == weights | {"impression": 0} and not spec.data.filter


def test_facts_about_the_item_take_no_role(here):
    log = shop.log(1500)[["user", "item"]]
    number = log.item.str[1:].astype(int)
    log = log.assign(rating=number % 5, weight=100 + number, release_date=1.6e9 + 86400 * number)
    spec, _ = drafted(here, log)
    assert (spec.task, spec.time, spec.weight, spec.event) == ("retrieval", None, None, None)


@pytest.mark.parametrize(
    ("name", "weight"),
    [("Product Added", 3), ("not_interested", 0), ("unsubscribe", 0), ("checkout_failed", None)],
)
def test_the_weight_of_a_type(name, weight):
    assert weight_of(name) == weight


def test_without_a_header_times_are_passed_over_and_types_known_by_their_values(here):
    log = shop.log(1200)[["user", "at", "item"]].assign(what=["pv", "pv", "cart", "buy"] * 300)
    spec, _ = drafted(here, log, header=False)
    assert (spec.user, spec.time.column, spec.item) == ("column_1", "column_2", "column_3")
    assert spec.event.weights == {"buy": 10, "cart": 3, "pv": 1}


def test_a_common_zero_is_no_rating(here):
    log = shop.log(1200)[["user", "item"]].assign(rating=[0, 0, 0, 0, 1, 2, 4, 4, 4, 5, 5, 5] * 100)
    log.to_csv(here.data / "log.csv", index=False)
    rated = draft_of(here, "log.csv")
    assert rated.prepared.rows.filtered == 400 and "at_least: 4" in rated.text
    weights = draft_of(here, "log.csv", user="user", item="item").job["event"]["weights"]
    assert weights == {"0": 1, "1": 0, "2": 0, "4": 1, "5": 1}


def test_a_web_shops_export_with_states_prices_and_accountants_negatives(here):
    lines = order_lines().dropna().rename(columns={"InvoiceNo": "Name"})
    states = np.array(["paid", "paid", "partially_refunded", "wc-cancelled", "Refunded"])
    lines = lines.assign(
        Status=states[lines.Name % 5],
        Quantity=[f"({-count})" if count < 0 else count for count in lines.Quantity],
        Price=[f"{code[:-1]},50 €" for code in lines.StockCode],
        Currency=np.where(lines.Name.duplicated(), "", "EUR"),
    )
    lines.to_csv(here.data / "log.csv", index=False)
    job = draft_of(here, "log.csv").job
    excluded = [condition["not_in"] for condition in job["data"]["filter"]]
    assert excluded == [["(2)"], ["Refunded", "wc-cancelled"]]
    assert job["basket"] == "Name" and list(job["features"]) == ["Description", "Price"]
    assert job["features"]["Price"]["type"] == "number"


def test_the_types_that_mongodb_wraps_values_in_are_seen_through(here):
    log = shop.log(300)
    rows = {
        "userId": [{"$oid": user} for user in log.user],
        "productId": [{"$oid": item} for item in log.item],
        "createdAt": [{"$date": {"$numberLong": str(1700000000000 + n)}} for n in log.index],
    }
    pd.DataFrame(rows).to_json(here.data / "log.json", orient="records", lines=True)
    job = draft_of(here, "log.json").job
    assert (job["user"], job["item"]) == ("userId.$oid", "productId.$oid")
    assert job["time"] == "createdAt.$date.$numberLong"


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\x00"), min_size=1))
def test_any_name_or_comment_stays_text_in_the_job_file(tmp_path_factory, text):
    draft = Draft()
    draft.remark(text)
    for key, value in {"name": "m", "task": "retrieval", "user": f"u{text}", "item": text}.items():
        draft.set(key, value, text)
    draft.set("train", [text], text, "data")
    draft.leave_out(text, {"type": text}, text, "features")
    (path := tmp_path_factory.getbasetemp() / "job.yaml").write_text(draft.text)
    assert read_job(path) == parse_job(draft.job)


def test_context_that_helps_is_drafted_and_what_comes_with_the_item_is_not(here):
    random = np.random.default_rng(0)
    user = np.arange(1200).repeat(4)
    item = 3 * random.integers(20, size=len(user)) + (user + (random.random(len(user)) < 0.2)) % 3
    columns = {"user_id": user, "item_id": item, "time": 1_700_000_000 + np.arange(len(user))}
    columns |= {"edition": np.take(["north", "south", "west"], user % 3)}
    columns |= {"device": random.choice(["phone", "desk"], 1200)[user]}
    columns |= {"size": np.take(list("SMLXY"), (item + random.integers(2, size=len(user))) % 5)}
    columns |= {"published_at": pd.Timestamp("2023-01-01") + pd.to_timedelta(item, "D")}
    pd.DataFrame(columns).to_csv(here.data / "log.csv", index=False)
    draft = draft_of(here, "log.csv")
    assert draft.job["features"] == {"edition": "id"} and draft.job["item_time"] == "published_at"
    assert draft.job["data"]["split"] == {"by": "time"}
    assert "device: id  # left out: it does not help" in draft.text
    assert "size: id  # left out: it describes neither" in draft.text


def test_a_news_site_s_impressions_and_publication_times_are_drafted(here):
    news.small_site().write(here.data)
    job = draft_of(here, "events.csv", "articles.csv").job
    assert job["event"]["weights"] == {"click": 1, "impression": 0}
    assert job["item_time"] == "published_at" and "filter" not in job["data"]
