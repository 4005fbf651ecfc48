"""The reply of `GET /online`. Its field names are public: do not rename or remove any."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Literal

from recommender.errors import NotFoundError, counted, quoted
from recommender.store.report import Report
from service.online.rates import Rate
from service.online.store import ALL_LISTS, ListStore, VersionCounts
from service.online.values import MeanValue, common_cap
from service.registry.pointer import Pointer
from service.registry.traffic import MAX_SPLIT_VERSIONS, Split

MAX_TYPES = 20
LEAST_USERS = 30  # the minimum per version for a verdict
_FALSE_ALARMS = 0.05


class EventRate(Report):
    """The lists that led to one type of event."""

    type: str | None
    lists: int
    rate: float
    """The share of the version's lists that led to it. `low` and `high` are its 95% interval."""
    low: float
    high: float


class EventValue(Report):
    """The `value` of the events of one type that the lists led to."""

    type: str | None
    total: float
    per_user: float
    """`total` divided by the number of users who were served a list."""
    cap: float
    capped: float
    """The mean with each user's sum clipped to `cap`. `low` and `high` are its 95% interval."""
    low: float
    high: float


class VersionResult(Report):
    """The lists that one version has served, and the events that they led to."""

    version: int
    lists: int
    users: int
    anonymous_lists: int
    """How many of `lists` were requested without a user."""
    uncounted_lists: int
    """Lists that led to an event but that no process counted as served. They are left out."""
    events: list[EventRate]
    values: list[EventValue]


class Comparison(Report):
    """One version's rate, or its capped value per user, minus that of another version."""

    type: str | None
    version: int
    against: int
    difference: float
    low: float
    high: float
    """The upper bound. All intervals hold jointly at 95%, however often you check them."""
    verdict: Literal["higher", "lower", "undecided"]


class Leader(Report):
    """In a traffic split, the version with the highest rate or capped value for one event type."""

    type: str | None
    by: Literal["rate", "value"]
    version: int
    not_beaten: list[int]
    """The versions that it is not yet significantly better than. It has won if this is empty."""


class _Results(Report):
    versions: list[VersionResult]
    comparisons: list[Comparison]
    value_comparisons: list[Comparison]
    leaders: list[Leader]
    summary: list[str]
    """The results in plain sentences."""


class ScenarioResults(_Results):
    """The online results of the lists that were requested with one scenario."""

    scenario: str


class OnlineResults(_Results):
    """The online results of one traffic split, or of all lists."""

    name: str
    split: Split | None
    scenarios: list[ScenarioResults] = []
    last_split: int | None = None
    """The id of the newest split. Give it as `split` for that test's own results."""


def online_results(
    store: ListStore, name: str, pointer: Pointer, split_id: int | None
) -> OnlineResults:
    """Return the results of the named split, or else the running one, or else of all lists."""
    split = pointer.split
    if split_id is not None:
        split = next((each for each in pointer.splits if each.id == split_id), None)
        if split is None:
            raise NotFoundError(
                f"{name} has had no such split. `GET /traffic` lists them.", "split"
            )
    if split:
        counts = store.counts(name, split.shares, split.id)
    else:
        versions = {*store.versions(name, MAX_SPLIT_VERSIONS), *pointer.history[-1:]}
        counts = store.counts(name, versions, None)

    results = results_of(name, split, counts.pop(ALL_LISTS), pointer.live)
    for scenario, of_scenario in counts.items():
        # Bonferroni correction: divide the false-positive rate among the scenarios.
        apart = results_of(name, split, of_scenario, pointer.live, _FALSE_ALARMS / len(counts))
        figures = {key: getattr(apart, key) for key in _Results.model_fields}
        results.scenarios.append(ScenarioResults(scenario=scenario, **figures))
    results.last_split = pointer.splits[-1].id if pointer.splits else None
    return results


def results_of(
    name: str,
    split: Split | None,
    counts: Mapping[int, VersionCounts],
    live: int | None,
    false_alarms: float = _FALSE_ALARMS,
) -> OnlineResults:
    types = _commonest_types(counts)
    served = {version: each for version, each in counts.items() if each.users_by_lists}
    users = {version: sum(each.users_by_lists.values()) for version, each in served.items()}
    rates = {
        version: {kind: Rate.of(each.users_by_lists, each.credited.get(kind, {})) for kind in types}
        for version, each in served.items()
    }
    values: dict[int, dict[str, MeanValue]] = {version: {} for version in counts}
    for kind in types:
        sums = {version: each.values.get(kind, []) for version, each in served.items()}
        if pooled := list(chain(*sums.values())):
            cap = common_cap(pooled)
            for version, theirs in sums.items():
                values[version][kind] = MeanValue.of(theirs, users[version], cap)
    versions = [
        _version_result(version, each, rates.get(version, {}), values[version])
        for version, each in counts.items()
    ]

    # Bonferroni's correction: with many pairs and event types, one would differ by chance.
    pairs = len(served) * (len(served) - 1) // 2 if split else len(served) - 1
    measures = max((len(rates[each]) + len(values[each]) for each in served), default=0)
    alpha = false_alarms / max(1, pairs * measures)

    def by_rate(kind: str, version: int, other: int) -> Comparison:
        rate, base = rates[version][kind], rates[other][kind]
        figures = (rate.value - base.value, *rate.interval_over(base, alpha))
        is_ample = min(users[version], users[other]) >= LEAST_USERS
        return _comparison(kind, version, other, figures, is_ample)

    def by_value(kind: str, version: int, other: int) -> Comparison:
        value, base = values[version][kind], values[other][kind]
        figures = (value.capped - base.capped, *value.interval_over(base, alpha))
        fewest = min(users[version], users[other], value.spenders + base.spenders)
        return _comparison(kind, version, other, figures, fewest >= LEAST_USERS)

    # A split's baseline is its oldest version, so that its results read the same once it has ended.
    baseline = live if split is None and live in rates else min(rates, default=0)
    others = [version for version in served if version != baseline]
    comparisons = [by_rate(kind, each, baseline) for each in others for kind in rates[each]]
    of_values = [by_value(kind, each, baseline) for each in others for kind in values[each]]

    leaders = []
    if split and others:
        for kind in rates[baseline]:
            scores = {each: rates[each][kind].value for each in served}
            leaders.append(_leader(kind, "rate", scores, by_rate))
        for kind in values[baseline]:
            scores = {each: values[each][kind].capped for each in served}
            leaders.append(_leader(kind, "value", scores, by_value))

    summary = _summary(split, versions, comparisons, rates)
    summary[len(comparisons) : len(comparisons)] = [_of_value(each, values) for each in of_values]
    if len(served) > 2:  # with two versions, the one comparison says the same
        summary[:0] = map(_of_leader, leaders)
    return OnlineResults(
        name=name,
        split=split,
        versions=versions,
        comparisons=comparisons,
        value_comparisons=of_values,
        leaders=leaders,
        summary=summary,
    )


def _leader(
    kind: str,
    by: Literal["rate", "value"],
    scores: Mapping[int, float],
    compare: Callable[[str, int, int], Comparison],
) -> Leader:
    best = max(scores, key=scores.__getitem__)
    rivals = [each for each in scores if each != best]
    not_beaten = [each for each in rivals if compare(kind, best, each).verdict != "higher"]
    return Leader(type=kind or None, by=by, version=best, not_beaten=not_beaten)


def _of_leader(leader: Leader) -> str:
    events = quoted(leader.type) if leader.type else "events"
    lead = f"Version {leader.version} has the highest {leader.by} of {events}"
    if not leader.not_beaten:
        return f"{lead}, and beats every other version."
    rivals = " or ".join(map(str, leader.not_beaten))
    return f"{lead} so far, but cannot be told apart from version {rivals} yet."


def _commonest_types(counts: Mapping[int, VersionCounts]) -> list[str]:
    totals: Counter[str] = Counter()
    for of_version in counts.values():
        for kind, histogram in sorted(of_version.credited.items()):
            totals[kind] += sum(credited * users for (_, credited), users in histogram.items())
    return [kind for kind, _ in totals.most_common(MAX_TYPES)]


def _version_result(
    version: int, counts: VersionCounts, rates: dict[str, Rate], values: dict[str, MeanValue]
) -> VersionResult:
    amounts = []
    for kind, each in values.items():
        low, high = each.interval(_FALSE_ALARMS)
        figures = {"total": each.total, "per_user": each.total / each.users, "cap": each.cap}
        amounts.append(
            EventValue(type=kind or None, **figures, capped=each.capped, low=low, high=high)
        )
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
        values=amounts,
    )


def _comparison(
    kind: str, version: int, baseline: int, figures: tuple[float, float, float], is_ample: bool
) -> Comparison:
    difference, low, high = figures
    is_decided = is_ample and not low <= 0 <= high
    return Comparison(
        type=kind or None,
        version=version,
        against=baseline,
        difference=difference,
        low=low,
        high=high,
        verdict=("higher" if low > 0 else "lower") if is_decided else "undecided",
    )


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
            "These lists were not split at random, so a difference may come from the days or "
            "the users, and not from the versions. A traffic split makes a fair test."
        )
    uncounted = sum(each.uncounted_lists for each in versions)
    if uncounted:
        sentences.append(
            f"Left out: {counted(uncounted, 'list')} with an event, which no process has counted "
            "yet. If that lasts, see the logs of the replicas."
        )
    return sentences


def _leader_first(comparison: Comparison) -> tuple[int, int]:
    if comparison.difference < 0:
        return comparison.against, comparison.version
    return comparison.version, comparison.against


def _sentence(comparison: Comparison, rates: dict[int, dict[str, Rate]]) -> str:
    kind = comparison.type or ""
    event = quoted(kind) if kind else "an event"
    ours, theirs = _leader_first(comparison)
    figures = f"{rates[ours][kind].value:.2%} of lists against {rates[theirs][kind].value:.2%}"
    if comparison.verdict == "undecided":
        return f"Versions {ours} and {theirs} cannot be told apart yet by {event}: {figures}."
    return f"Version {ours} leads to {event} more often than version {theirs}: {figures}."


def _of_value(comparison: Comparison, values: dict[int, dict[str, MeanValue]]) -> str:
    kind = comparison.type or ""
    events = quoted(kind) if kind else "events"
    ours, theirs = _leader_first(comparison)
    more, less = values[ours][kind], values[theirs][kind]
    figures = f"{more.capped:,.2f} per user against {less.capped:,.2f}, capped at {more.cap:,.2f}"
    if comparison.verdict == "undecided":
        both = f"Versions {ours} and {theirs}"
        return f"{both} cannot be told apart yet by the value of {events}: {figures}."
    return f"Version {ours} brings more value in {events} than version {theirs}: {figures}."
