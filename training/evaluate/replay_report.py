"""Evaluates a model on a replay, against baselines that see the same live events.

If impressions show which list a user chose from, only that list is ranked. Ranking all items would
reward whichever method best imitates the lists that the site happened to show.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from embeddings.bags import Bags
from recommender.inference.served import ServedModel
from recommender.log.counts import DecayedCounts
from recommender.log.links import Links
from recommender.store.result import ReplayReport
from recommender.store.stored_links import count_links
from recommender.tasks import Tasks
from training.evaluate.baselines import live_rules
from training.evaluate.metrics import Evaluation, evaluate_rankings
from training.evaluate.replay import Replay
from training.evaluate.retrieval import Rule

SERVED = "served"


@dataclass(frozen=True)
class _StoredCounts:
    """The baselines' counts and item-to-item links at the start of the replay."""

    counts: DecayedCounts
    links: Links


def judge_replay(
    replay: Replay, model: ServedModel, tasks: Tasks, with_rules: bool
) -> dict[str, Evaluation]:
    """Return the model's evaluation as `served`, and with `with_rules` each baseline's by name.

    The result is empty if no user is queried. Each baseline uses the half-life that does best on
    these same rows, which favours the baseline.
    """
    stored = None
    if with_rules:
        log, half_lives = model.data.log, model.half_lives
        stored = _StoredCounts(log.counted(half_lives), count_links(model.data, log, half_lives))
    parts = tasks.map("replay", partial(_top_lists, model, stored), replay.parts())
    users = np.concatenate([users for users, _, _ in parts])
    if not len(users):
        return {}
    wanted = Bags.concat([wanted for _, wanted, _ in parts])
    _, user_of_step = np.unique(users, return_inverse=True)
    item_count = len(model.data.log.items.keys)
    best: dict[str, Evaluation] = {}
    for name, variant in dict.fromkeys(key for _, _, tops in parts for key in tops):
        lists = np.concatenate([top for _, _, tops in parts for top in tops[name, variant]])
        by_step = evaluate_rankings(lists, wanted, item_count)
        influence = np.bincount(user_of_step, by_step.influence)
        if name not in best or (by_step.main or 0) > (best[name].main or 0):
            best[name] = replace(by_step, influence=influence, support=len(influence))
    return best


def _top_lists(
    model: ServedModel, stored: _StoredCounts | None, replay: Replay
) -> tuple[np.ndarray, Bags, dict[tuple[str, int], list[np.ndarray]]]:
    """Return the queried users, their relevant items, and the top lists by (name, variant)."""
    users, wanted = [np.empty(0, np.int64)], [Bags.empty(0)]
    tops: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)
    for moment, served, evaluator in replay.states(model):
        asked = evaluator.asked()
        if not len(asked):
            continue
        shown = moment.shown_positions(served)
        has_list = shown.lengths[asked] > 1
        groups = [(evaluator, asked[~has_list])] if not has_list.all() else []
        groups += [
            (replace(evaluator, allowed=np.unique(shown.ids_of(user))), np.array([user]))
            for user in asked[has_list].tolist()
        ]
        asked = np.concatenate([members for _, members in groups])
        users.append(moment.users[asked])
        wanted.append(evaluator.answers.take(asked))
        contenders: dict[str, Sequence[ServedModel | Rule]] = {SERVED: [served]}
        if stored and served.live:
            counts, links = (
                served.live.counts_now(stored.counts),
                served.live.links_now(stored.links),
            )
            contenders |= live_rules(served.schema.events, served.half_lives, counts.rows, links)
        for name, variants in contenders.items():
            for number, contender in enumerate(variants):
                tops[name, number] += [
                    each.top_lists(contender, [members]) for each, members in groups
                ]
    return np.concatenate(users), Bags.concat(wanted), tops


def report_replay(replay: Replay, model: ServedModel, tasks: Tasks) -> ReplayReport | None:
    evaluations = judge_replay(replay, model, tasks, with_rules=True)
    if not evaluations:
        return None
    served = evaluations[SERVED]
    rule = max(evaluations.keys() - {SERVED}, key=lambda name: (evaluations[name].main or 0, name))
    return ReplayReport(
        users=served.support,
        metrics={name: each.metrics for name, each in evaluations.items()},
        standard_errors={name: each.standard_error for name, each in evaluations.items()},
        against_baseline=served.against(evaluations[rule], rule),
    )
