"""A simulated log of shown lists, in which the true relevance and the position bias are known."""

import numpy as np
import pandas as pd
from scipy.special import expit

START = 1_700_000_000
JOB = {
    "name": "shown",
    "task": "binary",
    "data": {"train": "log.csv"},
    "label": "click",
    "user": "user",
    "item": "item",
    "list": "request_id",
    "position": "slot",
    "features": {"margin": "number"},
}


def biased_log(seed=0, lists=4000, items=150, length=8):
    """Return the log, and each item's relevance.

    The site has ordered its lists mostly by margin, which says nothing of relevance. A place is
    looked at with a chance of one over its number, and an item that is looked at is clicked with
    the chance of its relevance.
    """
    random = np.random.default_rng(seed)
    relevance = expit(random.normal(-1, 0.8, items))
    margin = random.uniform(1, 20, items).round(2)
    shown = np.argsort(random.random((lists, items)), axis=1)[:, :length]
    order = np.argsort(-margin[shown] + random.normal(0, 3, shown.shape), axis=1)
    shown = np.take_along_axis(shown, order, 1).ravel()
    slots = np.tile(np.arange(1, length + 1), lists)
    log = pd.DataFrame(
        {
            "request_id": np.repeat([f"r{number}" for number in range(lists)], length),
            "user": np.repeat(
                [f"u{number}" for number in random.integers(300, size=lists)], length
            ),
            "at": np.repeat(START + 60 * np.arange(lists), length),
            "item": [f"i{number}" for number in shown],
            "margin": margin[shown],
            "slot": slots,
            "click": (random.random(len(shown)) < relevance[shown] / slots).astype(int),
        }
    )
    names = [f"i{number}" for number in range(items)]
    return log, pd.DataFrame({"item": names, "margin": margin, "relevance": relevance})
