"""The baselines ("simple rules") that a retrieval model is compared with in its report."""

import numpy as np

from recommender.features.schema import EventSettings
from recommender.log.half_lives import HalfLives
from recommender.log.histories import SplitPart
from recommender.log.links import Links
from recommender.models.protocols import CandidateSource, Retriever
from recommender.models.simple_rules import FollowingItems, OwnItems, PopularItems
from recommender.models.sources import PopularityOrder, SourceRetriever
from recommender.store.version_data import VersionData
from training.evaluate.retrieval import RetrieverEvaluator, Rule

_OWN_STRETCH = 4  # also try 4 times the half-life: personal habits outlast a shop's trends


def simple_rules(
    data: VersionData, last: int, validation: RetrieverEvaluator | None
) -> dict[str, Rule]:
    """Return the baselines that apply to this log, by name. They count events up to part `last`.

    Each uses the half-life that does best on the validation rows, so that the comparison is fair.
    """
    rules = _variants(data, last)
    if validation is None:
        return {name: Rule(variants[len(variants) // 2]) for name, variants in rules.items()}
    tried = _variants(data, SplitPart.PAST)
    chosen = {}
    for name, variants in rules.items():
        qualities = [validation.quality(rule) for rule in tried[name]] if variants[1:] else [0.0]
        chosen[name] = Rule(variants[int(np.argmax(qualities))])
    return chosen


def live_rules(
    events: EventSettings, half_lives: HalfLives, counts: np.ndarray, links: Links
) -> dict[str, list[Rule]]:
    """Return each rule's variants at one moment of a replay."""
    variants = _of_counts(events, half_lives, counts)
    del variants["popularity"]
    # Recommend items that often follow the user's last item, padded with currently popular ones.
    trend = PopularityOrder(counts[half_lives.trend_row(liveness=1)])
    variants["follows"] = [
        SourceRetriever(FollowingItems(links, counts.shape[1], last_only=True), trend)
    ]
    return {name: list(map(Rule, retrievers)) for name, retrievers in variants.items()}


def _variants(data: VersionData, last: int) -> dict[str, list[Retriever]]:
    """Return each baseline's variants, with counts up to part `last`.

    The half-lives always come from the training rows, so the variants match for any `last`.
    """
    log, half_lives = data.log.up_to(last), data.log.up_to(SplitPart.PAST).half_lives
    return _of_counts(data.schema.events, half_lives, log.counted(half_lives).rows)


def _of_counts(
    events: EventSettings, half_lives: HalfLives, counts: np.ndarray
) -> dict[str, list[Retriever]]:
    popular, *decayed = orders = list(map(PopularityOrder, counts))
    sources: dict[str, list[CandidateSource]] = {"popularity": [PopularItems([popular])]}
    if half_lives.counts:
        sources["recent_popularity"] = [PopularItems([order, popular]) for order in decayed]
    if events.counts_repeats:
        lives = [*half_lives.habits[::-1], *(life * _OWN_STRETCH for life in half_lives.habits[:1])]
        lately = orders[half_lives.trend_row(liveness=0)]
        sources["own_items"] = [OwnItems(lately, [life], by_events=False) for life in lives]
        sources["own_items"].append(OwnItems(lately, []))
    return {
        name: [SourceRetriever(source, popular) for source in variants]
        for name, variants in sources.items()
    }
