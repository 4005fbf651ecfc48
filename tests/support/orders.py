"""A generated order export with known right answers.

Products come in sets of four, which are bought together and in order. Each customer keeps to a few
sets. The Christmas sets sell only in the last days.
"""

import numpy as np
import pandas as pd

CATEGORIES = ["tea", "bags", "lights", "garden", "toys", "christmas"]
SKUS = ["22423", "22697", "22698", "22699", *(str(23000 + n) for n in range(116))]
SETS = np.array(SKUS).reshape(-1, 4)
CUSTOMERS = [str(17850 + n) for n in range(150)]
DAYS = 60
LAST_DAY = pd.Timestamp("2011-12-09")
JOB = {
    "name": "shop",
    "task": "retrieval",
    "data": {"train": "orders.csv", "joins": [{"path": "products.csv", "key": "sku"}]},
    "user": "customer",
    "item": "sku",
    "time": "ordered_at",
    "basket": "order_no",
    "repeats": True,
    "model": {"type": "linear"},
}


def category(sku):
    return CATEGORIES[SKUS.index(sku) // 4 % len(CATEGORIES)]


def orders(count=900, seed=0, days=DAYS, last_day=LAST_DAY):
    random = np.random.default_rng(seed)
    is_christmas = np.array([category(each[0]) == "christmas" for each in SETS])
    usual = np.flatnonzero(~is_christmas)
    lines = []
    for number, age in enumerate(np.sort(random.uniform(0, days, count))[::-1]):
        customer = random.integers(len(CUSTOMERS))
        chosen = usual[(customer + 7 * random.choice(4, 2, replace=False)) % len(usual)].tolist()
        if age < 5:
            chosen.append(random.choice(np.flatnonzero(is_christmas)[:2]))
        at = (last_day - pd.Timedelta(days=age)).floor("s")
        for sku in SETS[chosen].ravel():
            if random.random() < 0.85:
                lines.append((f"{seed}-{number}", CUSTOMERS[customer], sku, 1, at))
    return pd.DataFrame(lines, columns=["order_no", "customer", "sku", "quantity", "ordered_at"])


def later_orders():
    return orders(100, seed=1, days=4, last_day=LAST_DAY + pd.Timedelta(days=5))


def write(folder):
    orders().to_csv(folder / "orders.csv", index=False)
    later_orders().to_csv(folder / "later-orders.csv", index=False)
    products = {
        "sku": SKUS,
        "title": [f"{category(sku)} set{n // 4} piece{n % 4}" for n, sku in enumerate(SKUS)],
        "category": list(map(category, SKUS)),
        "price": [1 + n % 20 for n in range(len(SKUS))],
        "stock": [0 if n % 10 == 9 else 5 for n in range(len(SKUS))],
    }
    pd.DataFrame(products).to_csv(folder / "products.csv", index=False)
    return folder
