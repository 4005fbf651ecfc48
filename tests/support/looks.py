"""Simulates A/B tests at which someone looks every hour for two weeks."""

from collections import Counter

import numpy as np

from service.online.results import results_of
from service.online.store import VersionCounts
from service.registry.traffic import Split


def hourly_verdicts(random, rates, users, hours=14 * 24):
    """Yield the verdict of each hourly look. Users differ widely in visits and in clicks."""
    arms = []
    for rate in rates:
        owners = np.repeat(np.arange(users), np.ceil(random.lognormal(1, 1.3, users)).astype(int))
        chances = random.beta(0.5, 0.5 * (1 - rate) / rate, users)
        owners = random.permutation(owners)
        arms.append((owners, random.random(len(owners)) < chances[owners]))
    for hour in range(1, hours + 1):
        counts = {}
        for version, (owners, is_clicked) in enumerate(arms):
            end = len(owners) * hour // hours
            lists = np.bincount(owners[:end])
            clicks = np.bincount(owners[:end][is_clicked[:end]], minlength=len(lists))
            cells, sizes = np.unique((lists << 20 | clicks)[clicks > 0], return_counts=True)
            credited = {
                divmod(cell, 1 << 20): n
                for cell, n in zip(cells.tolist(), sizes.tolist(), strict=True)
            }
            by_lists = dict(
                zip(
                    *(each.tolist() for each in np.unique(lists[lists > 0], return_counts=True)),
                    strict=True,
                )
            )
            counts[version] = VersionCounts(by_lists, {"click": credited})
        results = results_of("m", Split(id=1, shares={0: 0.5, 1: 0.5}, since=""), counts, 0)
        yield from (each.verdict for each in results.comparisons)


def first_verdicts(rates, users, runs):
    random = np.random.default_rng(0)
    looks = (hourly_verdicts(random, rates, users) for _ in range(runs))
    return Counter(
        next((each for each in verdicts if each != "undecided"), "undecided") for verdicts in looks
    )


def spending(random, users, lift=1.0):
    """One user in ten buys. One buyer in two hundred spends a thousand times the usual."""
    sums = random.lognormal(3, 1, users) * np.where(random.random(users) < 0.005, 1000, 1)
    return np.where(random.random(users) < 0.1, lift * sums, 0)


def value_verdicts(random, lift):
    """Yield the verdict at each look of one test, as its users add up."""
    looks = np.geomspace(100, 20_000, 25).astype(int).tolist()
    arms = [spending(random, looks[-1]), spending(random, looks[-1], lift)]
    for users in looks:
        counts = {}
        for version, sums in enumerate(arms):
            spent = sums[:users][sums[:users] > 0].tolist()
            credited = {"buy": {(1, 1): len(spent)}} if spent else {}
            counts[version] = VersionCounts({1: users}, credited, values={"buy": spent})
        results = results_of("m", Split(id=1, shares={0: 0.5, 1: 0.5}, since=""), counts, 0)
        yield from (each.verdict for each in results.value_comparisons)
