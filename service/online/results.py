"""What `GET /online` says. These names are public: none may be renamed or removed."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from recommender.errors import NotFoundError, counted, quoted
from recommender.store.report import Report
from service.online.rates import Rate
from service.online.store import ListStore, VersionCounts
from service.registry.pointer import Pointer
from service.registry.traffic import MAX_SPLIT_VERSIONS, Split

MAX_TYPES = 20
LEAST_USERS = 30  # of each version, for a verdict
_FALSE_ALARMS = 0.05


class EventRate(Report):
    """The lists that led to one type of event."""

    type: str | None
    lists: int
    rate: float
    """Their share of the version's lists. `low` and `high` are its 95% interval."""
    low: float
    high: float


class VersionResult(Report):
    """What one version has served, and what came of it."""

    version: int
    lists: int
    users: int
    anonymous_lists: int
    """Those of `lists` whose request named no user."""
    uncounted_lists: int
    """Others that led to an event, but that no process has counted. They are left out."""
    events: list[EventRate]


class Comparison(Report):
    """One version's rate less that of another."""

    type: str | None
    version: int
    against: int
    difference: float
    low: float
    high: float
    """With a chance of 95%, all of these intervals hold together, at every look."""
    verdict: Literal["higher", "lower", "undecided"]


class OnlineResults(Report):
    """Of one traffic split, or of all lists."""

    name: str
    split: Split | None
    versions: list[VersionResult]
    comparisons: list[Comparison]
    summary: list[str]
    """The same in sentences."""


def online_results(
    store: ListStore, name: str, pointer: Pointer, split_id: int | None
) -> OnlineResults:
    """Of the split that is named, or else of the running one, or else of all lists."""
    split = pointer.split
    if split_id is not None:
        split = next((each for each in pointer.splits if each.id == split_id), None)
        if split is None:
            raise NotFoundError(
                f"{name} has had no such split. `GET /traffic` lists them.", "split"
            )
    if split:
        return results_of(name, split, store.counts(name, split.shares, split.id), pointer.live)

    versions = {*store.versions(name, MAX_SPLIT_VERSIONS), *pointer.history[-1:]}
    results = results_of(name, None, store.counts(name, versions, None), pointer.live)
    if pointer.splits:
        results.summary.append(f"The last split has its results at ?split={pointer.splits[-1].id}.")
    return results


def results_of(
    name: str, split: Split | None, counts: Mapping[int, VersionCounts], live: int | None
) -> OnlineResults:
    types = _commonest_types(counts)
    rates = {
        version: {kind: Rate.of(each.users_by_lists, each.credited.get(kind, {})) for kind in types}
        for version, each in counts.items()
        if each.users_by_lists
    }
    versions = [
        _version_result(version, each, rates.get(version, {})) for version, each in counts.items()
    ]
    # A split's baseline is its oldest version, so that its results read the same once it has ended.
    baseline = live if split is None and live in rates else min(rates, default=0)
    comparisons = _compare(rates, counts, baseline)
    summary = _summary(split, versions, comparisons, rates)
    return OnlineResults(
        name=name, split=split, versions=versions, comparisons=comparisons, summary=summary
    )


def _commonest_types(counts: Mapping[int, VersionCounts]) -> list[str]:
    totals: Counter[str] = Counter()
    for of_version in counts.values():
        for kind, histogram in sorted(of_version.credited.items()):
            totals[kind] += sum(credited * users for (_, credited), users in histogram.items())
    return [kind for kind, _ in totals.most_common(MAX_TYPES)]


def _version_result(version: int, counts: VersionCounts, rates: dict[str, Rate]) -> VersionResult:
    events = []
    for kind, rate in rates.items():
        low, high = rate.interval(_FALSE_ALARMS)
        events.append(
            EventRate(type=kind or None, lists=rate.credited, rate=rate.value, low=low, high=high)
        )
    return VersionResult(
        version=version,
        lists=sum(had * users for had, users in counts.users_by_lists.items()),
        users=sum(counts.users_by_lists.values()) - counts.anonymous,
        anonymous_lists=counts.anonymous,
        uncounted_lists=counts.uncounted,
        events=events,
    )


def _compare(
    rates: dict[int, dict[str, Rate]], counts: Mapping[int, VersionCounts], baseline: int
) -> list[Comparison]:
    pairs = [(version, kind) for version in rates if version != baseline for kind in rates[version]]
    comparisons = []
    for version, kind in pairs:
        ours = rates[version][kind]
        theirs = rates[baseline][kind]
        # Bonferroni's correction, or one of many types of event would differ by chance.
        low, high = ours.interval_over(theirs, _FALSE_ALARMS / len(pairs))
        comparison = Comparison(
            type=kind or None,
            version=version,
            against=baseline,
            difference=ours.value - theirs.value,
            low=low,
            high=high,
            verdict="undecided",
        )
        fewest_users = min(
            sum(counts[each].users_by_lists.values()) for each in (version, baseline)
        )
        if fewest_users >= LEAST_USERS and not low <= 0 <= high:
            comparison.verdict = "higher" if low > 0 else "lower"
        comparisons.append(comparison)
    return comparisons


def _summary(
    split: Split | None,
    versions: list[VersionResult],
    comparisons: list[Comparison],
    rates: dict[int, dict[str, Rate]],
) -> list[str]:
    if not rates:
        whose = " Only requests that name a `user` take part in a split." if split else ""
        return [f"No list has been counted yet.{whose}"]
    sentences = [_sentence(each, rates) for each in comparisons]
    if not any(rates.values()):
        sentences.append("No list has led to an event yet. Send a reply's `list` with its events.")
    elif len(rates) == 1:
        sentences.append(f"Only version {min(rates)} has served lists, so none can be compared.")
    if comparisons and split is None:
        sentences.append(
            "These lists were not split at random, so a difference may be one between days or "
            "users, and not between versions. A traffic split makes a fair test."
        )
    uncounted = sum(each.uncounted_lists for each in versions)
    if uncounted:
        sentences.append(
            f"Left out: {counted(uncounted, 'list')} with an event, which no process has counted "
            "yet. If that lasts, see the logs of the replicas."
        )
    return sentences


def _sentence(comparison: Comparison, rates: dict[int, dict[str, Rate]]) -> str:
    kind = comparison.type or ""
    event = quoted(kind) if kind else "an event"
    ours, theirs = comparison.version, comparison.against
    if comparison.difference < 0:
        ours, theirs = theirs, ours
    figures = f"{rates[ours][kind].value:.2%} of lists against {rates[theirs][kind].value:.2%}"
    if comparison.verdict == "undecided":
        return f"Versions {ours} and {theirs} cannot be told apart yet by {event}: {figures}."
    return f"Version {ours} leads to {event} more often than version {theirs}: {figures}."
