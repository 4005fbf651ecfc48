"""A generated shop with a known right answer: user u likes the items i with i % 4 == u % 4."""

import numpy as np
import pandas as pd

USERS, ITEMS, GROUPS = 240, 160, 4
SIDES = [{"path": "items.csv", "key": "item"}, {"path": "users.csv", "key": {"user": "id"}}]
CLICKS = {
    "name": "clicks",
    "task": "binary",
    "data": {"train": "log.csv", "split": {"valid": 0.2, "test": 0.1}, "joins": SIDES},
    "label": "click",
    "user": "user",
    "item": "item",
    "features": {"tags": "ids", "price": "number", "city": "id", "at": "time", "wait": "number"},
    "train": {"epochs": 3},
}
STARS = CLICKS | {"name": "stars", "task": "regression", "label": "stars"}
NARROW = STARS | {
    "name": "narrow",
    "data": {"train": "many.csv", "split": {"valid": 0.4}},
    "features": {},
    "model": {"layers": [8], "linear": False},
    "train": {"epochs": 1},
    "export": {"bits": 4, "keep": 0.9, "columns": "auto", "remap": "perfect", "max_drop": 1},
}
"""Its file is `log(6000, users=2000)`, which has enough users and validation rows to narrow."""
BOTH = {key: value for key, value in CLICKS.items() if key not in ("task", "label")} | {
    "name": "both",
    "labels": {
        "click": {"task": "binary", "column": "click"},
        "stars": {"task": "regression", "column": "stars"},
    },
}
BUYS = {
    "name": "buys",
    "task": "retrieval",
    "data": CLICKS["data"] | {"filter": [{"column": "click", "in": [1]}]},
    "user": "user",
    "item": "item",
    "features": {"tags": "ids", "price": "number", "city": "id"},
    "model": {"type": "two_tower", "dim": 16},
    "train": {"epochs": 3},
}

NEXT = {
    "name": "next",
    "task": "retrieval",
    "data": {"train": "walks.csv", "split": {"by": "last", "test": 0.1}, "joins": SIDES},
    "user": "user",
    "item": "item",
    "time": "at",
    "features": {"tags": "ids", "price": "number", "city": "id"},
    "model": {"dim": 16, "max_length": 8},
    "train": {"epochs": 3},
}
SEQUENCE = NEXT | {"model": NEXT["model"] | {"type": "sequence"}}


def group(id):
    return int(id[1:]) % GROUPS


def log(rows=12_000, seed=0, users=USERS):
    random = np.random.default_rng(seed)
    user, item = random.integers(users, size=rows), random.integers(ITEMS, size=rows)
    likes = user % GROUPS == item % GROUPS
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in user],
            "item": [f"i{n}" for n in item],
            "at": 1_700_000_000 + np.arange(rows) * 611,
            "wait": random.exponential(5, rows).round(2),
            "click": (random.random(rows) < np.where(likes, 0.9, 0.03)).astype(int),
            "stars": (100 + 20 * likes + random.normal(0, 2, rows)).round(1),
            "unused": "x",
        }
    )


def follower(id):
    """The item that comes after this one in most walks."""
    return f"i{(int(id[1:]) + GROUPS) % ITEMS}"


def walks(length=14, seed=0, users=USERS):
    """Each user goes from an item of their group to its follower, and now and then skips one."""
    random = np.random.default_rng(seed)
    user = np.arange(users)[:, None]
    steps = np.where(random.random((users, length)) < 0.85, 1, 2).cumsum(axis=1)
    item = (user % GROUPS + GROUPS * (random.integers(ITEMS, size=(users, 1)) + steps)) % ITEMS
    at = 1_700_000_000 + 86400 * np.arange(length) + user
    columns = {"user": [f"u{n}" for n in user.repeat(length)], "item": [f"i{n}" for n in item.flat]}
    return pd.DataFrame(columns | {"at": at.ravel(), "wait": 1})


def write(folder):
    walks().sample(frac=1, random_state=0).to_csv(folder / "walks.csv", index=False)
    log().to_csv(folder / "log.csv", index=False)
    numbers = range(ITEMS + 8)  # the last eight are in no row of the log
    items = {
        "item": [f"i{n}" for n in numbers],
        "title": [f"<b>Item</b> {n}" for n in numbers],
        "tags": [f"g{n % GROUPS}|t{n % 7}" for n in numbers],
        "price": [1.5 + n for n in numbers],
    }
    pd.DataFrame(items).to_csv(folder / "items.csv", index=False)
    users = {"id": [f"u{n}" for n in range(USERS)], "city": [f"c{n % 5}" for n in range(USERS)]}
    pd.DataFrame(users).to_csv(folder / "users.csv", index=False)
    return folder


def but(job, **sections):
    """The job with these keys of its sections changed."""
    return job | {k: job.get(k, {}) | v if isinstance(v, dict) else v for k, v in sections.items()}
