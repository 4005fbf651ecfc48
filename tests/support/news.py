"""A simulated news site, on which what is shown decides what is read.

A reader clicks a shown article with the chance 1 - exp(-rate), where the rate is

    0.08 x quality x taste for its section x 2^(-age / 6 h) / log2(1 + place) x 0.6^(times ignored)

Quality is log-normal and hidden, and a reader's tastes are Dirichlet with a mean of 1. Nobody reads
an article twice. Every policy meets the same articles, readers, visits and random draws.
"""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd

START = 1_700_000_000
HOUR = 3600
SECTIONS = ["world", "politics", "business", "sport", "culture", "science", "health", "travel"]
PAGE = 10
_TICK = 300  # the site publishes, and sends its events, every five minutes
JOB = {
    "name": "news",
    "task": "retrieval",
    "data": {"train": "events.csv", "joins": [{"path": "articles.csv", "key": "article"}]},
    "user": "reader",
    "item": "article",
    "time": "at",
    "item_time": "published_at",
    "position": "slot",
    "event": {"column": "event", "weights": {"click": 1, "impression": 0}},
    "features": {"section": "id"},
}


class NewsSite:
    def __init__(self, readers=2000, visits_an_hour=150, articles_an_hour=6, days=5, seed=0):
        self._random = random = np.random.default_rng(seed)
        count = 24 * (days + 1) * articles_an_hour
        self.published = START + np.sort(random.uniform(-24, 24 * days, count) * HOUR).round()
        self.sections = random.integers(len(SECTIONS), size=count)
        self._quality = random.lognormal(0, 0.7, count)
        self._tastes = len(SECTIONS) * random.dirichlet([0.3] * len(SECTIONS), readers)
        activity = random.lognormal(0, 1, readers)
        self._activity = activity / activity.sum()
        self._visits_a_tick = visits_an_hour * _TICK / HOUR
        self.now = START
        self.read = defaultdict(list)
        self.lately = np.zeros(count)
        """Clicks, with a half-life of an hour."""
        self.first_shown = np.full(count, np.inf)
        self._ignored = Counter()
        self.events = []

    @property
    def article_count(self):
        return int(self.published.searchsorted(self.now, "right"))

    def articles(self, first=0):
        numbers = np.arange(first, self.article_count)
        columns = {"article": numbers, "section": np.take(SECTIONS, self.sections[numbers])}
        return pd.DataFrame(columns | {"published_at": self.published[numbers].astype(int)})

    def write(self, folder):
        names = {
            "user": "reader",
            "item": "article",
            "time": "at",
            "type": "event",
            "position": "slot",
        }
        pd.DataFrame(self.events).rename(columns=names).to_csv(folder / "events.csv", index=False)
        self.articles().to_csv(folder / "articles.csv", index=False)

    def run(self, policy, hours, server=None):
        """Return each page's clicks. `policy` gives a reader's page, and `server` is told all."""
        clicks = []
        for _ in range(hours * HOUR // _TICK):
            sent, known = len(self.events), self.article_count
            count = self._random.poisson(self._visits_a_tick)
            readers = self._random.choice(len(self._activity), count, False, self._activity)
            times = self.now + np.sort(self._random.integers(_TICK - 30, size=count))
            pages = [policy(self, reader) for reader in readers.tolist()]
            self.lately *= 2 ** (-_TICK / HOUR)
            clicks += map(self._visit, readers.tolist(), times.tolist(), pages)
            self.now += _TICK
            if server:
                server.record(self.events[sent:], self.articles(known))
        return clicks

    def _visit(self, reader, time, page):
        clicks = 0
        for place, (article, draw) in enumerate(
            zip(page, self._random.random(PAGE), strict=True), 1
        ):
            event = {"user": reader, "item": article, "position": place}
            self.events.append(event | {"time": time, "type": "impression"})
            self.first_shown[article] = min(self.first_shown[article], time)
            rate = 0.08 * self._quality[article] * self._tastes[reader, self.sections[article]]
            rate *= 2 ** ((self.published[article] - time) / (6 * HOUR)) / np.log2(1 + place)
            rate *= 0.6 ** self._ignored[reader, article]
            if article not in self.read[reader] and draw < -np.expm1(-rate):
                self.events.append(event | {"time": time + 10 + place, "type": "click"})
                self.read[reader].append(article)
                self.lately[article] += 1
                clicks += 1
            else:
                self._ignored[reader, article] += 1
        return clicks

    def shown_in_first_hour(self, since):
        """Return the share, among the articles from `since` that are an hour old."""
        is_judged = (self.published >= since) & (self.published <= self.now - HOUR)
        return float((self.first_shown - self.published <= HOUR)[is_judged].mean())


def _best(site, reader, scores):
    scores = scores[: site.article_count].astype(float)
    scores[site.read[reader]] = -np.inf
    return np.argsort(-scores, kind="stable")[:PAGE].tolist()


def newest_first(site, reader):
    return _best(site, reader, site.published)


def most_read(site, reader):
    """A tenth of the pages are the newest, or no new article would ever be read."""
    if (reader + site.now // _TICK) % 10 == 0:
        return newest_first(site, reader)
    return _best(site, reader, site.lately)


def newest_in_sections(site, reader):
    """The reader's sections are the two in which they have read most."""
    favourites = [
        section for section, _ in Counter(site.sections[site.read[reader]]).most_common(2)
    ]
    return _best(site, reader, site.published + START * np.isin(site.sections, favourites))


class Served:
    """The policy of a model. `call(method, route, **body)` reaches its routes."""

    def __init__(self, call, **request):
        self._call = call
        self._request = request

    def __call__(self, site, reader):
        listed = self._call("POST", "recommend", user=reader, k=PAGE, **self._request)
        return [int(item["id"]) for item in listed["items"]]

    def record(self, events, articles):
        """The reply to a change of items comes once all earlier writes have been applied."""
        self._call("POST", "events", events=events)
        items = [{"id": row.pop("article"), "fields": row} for row in articles.to_dict("records")]
        self._call("PATCH", "items", items=items)


def small_site():
    """Return a site that has shown the newest articles for two days."""
    site = NewsSite(readers=150, visits_an_hour=40, articles_an_hour=2, days=3)
    site.run(newest_first, 48)
    return site
