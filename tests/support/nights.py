"""Thirty nights of the nightly job in docs/shop.md, with a third of the exports broken.

It uses the REST API alone. A test runs it on generated orders, and a benchmark on real ones.
"""

import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd

NIGHTS = 30
DAY = pd.Timedelta(days=1)
DISCOUNTS = 1 / np.log2(np.arange(2, 12))
_PAGE = (Path(__file__).parents[2] / "docs/shop.md").read_text()
JOB = json.loads(re.search(r"\$shop/schedule -d '(.*?)'\n", _PAGE, re.DOTALL)[1])["job"]


def _as_guests(orders):
    is_guest = pd.factorize(orders.order_no)[0] % 5 < 3
    return orders.assign(customer=orders.customer.where(~is_guest, "guest"))


def _rounded(orders):
    return orders.assign(customer=[f"{int(id) // 100 * 1e10:.5E}" for id in orders.customer])


# By name: the file, and what happens to it.
DAMAGE = {
    "first 2% of the orders": ("orders", lambda rows: rows[: len(rows) // 50]),
    "a fifth of the lines": ("orders", lambda rows: rows[::5]),
    "half of the customers": ("orders", lambda rows: rows[rows.customer.astype(int) % 2 == 0]),
    "a week old": ("orders", lambda rows: rows[rows.ordered_at < rows.ordered_at.max() - 7 * DAY]),
    "guests": ("orders", _as_guests),
    "rounded ids": ("orders", _rounded),
    "line numbers for items": (
        "orders",
        lambda rows: rows.assign(sku=[f"l{n}" for n in rows.index]),
    ),
    "5% of the products": ("products", lambda rows: rows[: len(rows) // 20]),
    "other product keys": ("products", lambda rows: rows.assign(sku="x" + rows.sku)),
    "blank stock": ("products", lambda rows: rows.assign(stock="")),
}


def simulate(http, folder, orders, products, first_night, judged_days=7, seed=0):
    """Return a record of each night. `orders` must go on for `judged_days` after the last."""

    def call(method, route, body=None):
        reply = http.request(method, f"/v1/{route}", json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def train(night, damage=None):
        tables = {"orders": orders[orders.ordered_at < night], "products": products}
        if damage:
            name, change = DAMAGE[damage]
            tables[name] = change(tables[name])
        for name, table in tables.items():
            table.to_csv(folder / f"{name}.csv", index=False)
        job = call("POST", "jobs", JOB | {"keep_versions": None})  # the first one must stay
        while job["state"] in ("queued", "running"):
            time.sleep(0.1)
            job = call("GET", f"jobs/{job['id']}")
        return job

    def ndcgs(version, wanted):
        gains = []
        for user, items in wanted.items():
            body = {"user": user, "filter": {"column": "stock", "at_least": 1}, "preview": True}
            listed = call("POST", f"models/shop/recommend?version={version}", body)["items"]
            hits = [item["id"] in items for item in listed]
            gains.append(hits @ DISCOUNTS[: len(hits)] / DISCOUNTS[: len(items)].sum())
        return np.array(gains)

    assert train(first_night)["result"]["promoted"]
    random = np.random.default_rng(seed)
    damages = random.permutation([*DAMAGE, *[""] * (NIGHTS - len(DAMAGE))]).tolist()
    records = []
    for number, damage in enumerate(damages, 1):
        night = first_night + number * DAY
        today = orders[orders.ordered_at.between(night - DAY, night, "left")]
        events = today[["customer", "sku", "order_no", "ordered_at"]].astype(str)
        events = events.set_axis(["user", "item", "basket", "time"], axis=1)
        call("POST", "models/shop/events", {"events": events.to_dict("records")})
        job = train(night, damage)

        # The version that is served now, against the first, on the orders of the next days.
        live = call("GET", "model-summaries")["models"][0]["live"]
        later = orders[orders.ordered_at.between(night, night + judged_days * DAY, "left")]
        wanted = later.groupby("customer").sku.agg(set)
        first = ndcgs(1, wanted)
        gains = ndcgs(live, wanted) - first
        result = job["result"] or {"promoted": False, "held": [job["error"]]}
        records.append(
            {
                "damage": damage,
                "promoted": result["promoted"],
                "held": result["held"],
                "first": first.mean(),
                "gain": gains.mean(),
                "error": gains.std() / len(gains) ** 0.5,
            }
        )
    return records


def summary(records):
    sound = [each for each in records if not each["damage"]]
    return {
        "sound": len(sound),
        "sound and promoted": sum(each["promoted"] for each in sound),
        "broken and promoted": [
            each["damage"] for each in records if each["damage"] and each["promoted"]
        ],
        "nights worse than the first": sum(
            bool(each["gain"] < -2 * each["error"]) for each in records
        ),
    }
