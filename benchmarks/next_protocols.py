"""Write the files of the next-item and next-month protocols.

Each has `past.csv`, which is all that a job gets, and `future.csv`, on which it is evaluated. Their
rows are in event order. With `earlier`, the same protocol is cut one window or one event sooner, so
it contains no test data. Defaults are chosen on those files.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.protocols import ml1m_ratings, retail_lines

Cut = tuple[pd.DataFrame, pd.DataFrame]
_MONTH = pd.Timedelta(days=30)


def _next_month(log: pd.DataFrame, day: str, earlier: bool) -> Cut:
    """Split at `day`. The future is the next 30 days, for users that appear in the past."""
    start = pd.Timestamp(day) - int(earlier) * _MONTH
    past = log[log.time < start]
    future = log[(log.time >= start) & (log.time < start + _MONTH)]
    return past, future[future.user.isin(past.user)]


def _next_item(log: pd.DataFrame, earlier: bool) -> Cut:
    """Split off each user's last event as the future."""
    steps_back = log.groupby("user").cumcount(ascending=False)
    return log[steps_back > earlier], log[steps_back == earlier]


def _ml1m(data: Path, shuffled: bool = False) -> pd.DataFrame:
    """Return ML-1M by time. Ratings in the same second keep the file's order unless `shuffled`."""
    ratings = ml1m_ratings(data)
    if shuffled:
        ratings = ratings.sample(frac=1, random_state=0)
    ratings = ratings.sort_values("timestamp", kind="stable")
    ratings["time"] = pd.to_datetime(ratings.timestamp, unit="s")
    return ratings[["user", "item", "time"]]


def retail_log(data: Path) -> pd.DataFrame:
    lines = retail_lines(data)
    log = pd.DataFrame({"user": lines.CustomerID.astype(int), "item": lines.StockCode})
    log["time"] = pd.to_datetime(lines.InvoiceDate)
    log["basket"] = lines.InvoiceNo
    return log.sort_values("time", kind="stable")


def retail_month(data: Path, earlier: bool) -> Cut:
    return _next_month(retail_log(data), "2011-11-01", earlier)


def ta_feng_month(data: Path, earlier: bool) -> Cut:
    lines = pd.read_csv(data / "ta-feng" / "ta_feng.csv.zip", dtype=str)
    log = pd.DataFrame({"user": lines.CUSTOMER_ID, "item": lines.PRODUCT_ID})
    log["time"] = pd.to_datetime(lines.TRANSACTION_DT, format="%m/%d/%Y")
    return _next_month(log.sort_values("time", kind="stable"), "2001-01-29", earlier)


def ml1m_month(data: Path, earlier: bool) -> Cut:
    return _next_month(_ml1m(data), "2001-01-01", earlier)


def ml1m_next(data: Path, earlier: bool, shuffled: bool = False) -> Cut:
    log = _ml1m(data, shuffled)
    log["position"] = log.groupby("user").cumcount()
    return _next_item(log, earlier)


def beauty_next(data: Path, earlier: bool) -> Cut:
    log = pd.read_csv(data / "amazon-beauty" / "interactions.csv.gz")
    return _next_item(log.sort_values(["user", "position"]), earlier)


def diginetica(data: Path, earlier: bool) -> Cut:
    """Return the sessions and the test cases. Each case's `history` is sent without a user."""
    log = pd.read_csv(data / "diginetica" / "train.csv.gz").rename(columns={"session": "user"})
    if not earlier:
        cases = pd.read_csv(data / "diginetica" / "test.csv.gz")
        return log, cases.rename(columns={"target": "item"})
    is_late = log.user > log.user.quantile(0.95)
    cases = [
        (" ".join(map(str, clicks[:length])), clicks[length])
        for clicks in log[is_late].groupby("user").item.agg(list)
        for length in range(1, len(clicks))
    ]
    return log[~is_late], pd.DataFrame(cases, columns=["history", "item"])


PROTOCOLS: dict[str, Callable[[Path, bool], Cut]] = {
    "retail-month": retail_month,
    "ml1m-month": ml1m_month,
    "ta-feng-month": ta_feng_month,
    "ml1m-next": ml1m_next,
    "ml1m-shuffled": partial(ml1m_next, shuffled=True),
    "beauty-next": beauty_next,
    "diginetica": diginetica,
}


def prepare(name: str, data: Path, work: Path, earlier: bool = False) -> Path:
    folder = work / name / ("earlier" if earlier else "test")
    if not (folder / "future.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        past, future = PROTOCOLS[name](data, earlier)
        past.to_csv(folder / "past.csv", index=False)
        future.to_csv(folder / "future.csv", index=False)
    return folder
