"""The simple rules that a retrieval model is reported beside."""

import numpy as np

from recommender.log.histories import SplitPart
from recommender.models.protocols import CandidateSource, Retriever
from recommender.models.simple_rules import OwnItems, PopularItems
from recommender.models.sources import PopularityOrder, SourceRetriever
from recommender.store.version_data import VersionData
from training.evaluate.retrieval import RetrieverEvaluator, Rule

_OWN_STRETCH = 4  # people's own habits outlast the shop's trends


def simple_rules(
    data: VersionData, last: int, validation: RetrieverEvaluator | None
) -> dict[str, Rule]:
    """By name, those that apply to this log. They count the entries up to the part `last`.

    Each half-life is the best on the validation rows, so that no rule is a straw man.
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


def _variants(data: VersionData, last: int) -> dict[str, list[Retriever]]:
    events = data.schema.events
    log = data.log.up_to(last)
    lives, counts = log.half_lives, log.counts.rows
    popular = PopularityOrder(counts[0])

    sources: dict[str, list[CandidateSource]] = {"popularity": [PopularItems(counts[:1])]}
    if lives:
        sources["recent_popularity"] = [
            PopularItems(np.stack([row, counts[0]])) for row in counts[1:]
        ]
    if events.counts_repeats:
        own_lives = [*lives[2:], *(life * _OWN_STRETCH for life in lives[-1:])]
        lately = counts[-1]
        sources["own_items"] = [OwnItems(lately, [life], by_events=False) for life in own_lives]
        sources["own_items"].append(OwnItems(lately, []))
    return {
        name: [SourceRetriever(source, popular) for source in variants]
        for name, variants in sources.items()
    }
