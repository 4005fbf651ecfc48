"""Measures how well scores rank each shown list, compared with the order in which it was shown."""

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.store.result import ListsReport, Metrics
from training.evaluate.metrics import Evaluation, clusters_of


def report_lists(
    lists: np.ndarray,
    positions: np.ndarray,
    labels: np.ndarray,
    users: np.ndarray,
    scores: np.ndarray,
) -> ListsReport | None:
    """Compare the model's order within lists with the shown order. Every array is [rows].

    Rows without positions are assumed to be in the shown order. Return None if no list has
    differing labels.
    """
    turns = np.lexsort((np.arange(len(lists)), positions)).argsort()
    served = evaluate_lists(lists, labels, users, scores)
    shown = evaluate_lists(lists, labels, users, -turns)
    if served is None or shown is None:
        return None
    both = {"served": served, "shown": shown}
    return ListsReport(
        lists=served.support,
        metrics={name: each.metrics for name, each in both.items()},
        standard_errors={name: each.standard_error for name, each in both.items()},
        against_shown=served.against(shown, "shown"),
    )


def evaluate_lists(
    lists: np.ndarray, labels: np.ndarray, users: np.ndarray, scores: np.ndarray
) -> Evaluation | None:
    """Return mean MRR, NDCG and AUC over the lists whose labels differ. MRR is the main metric.

    A row's gain is its label minus the lowest label in its list. For AUC and MRR, the relevant rows
    are those with the list's highest label.
    """
    # Shuffle first. Otherwise tied scores would keep the shown order, and get credit for it.
    rows = np.flatnonzero((lists != MISSING_KEY) & ~np.isnan(labels))
    rows = np.random.default_rng(0).permutation(rows)
    rows = rows[np.lexsort((-scores[rows], lists[rows]))]
    if not len(rows):
        return None
    _, starts, owners, sizes = np.unique(
        lists[rows], return_index=True, return_inverse=True, return_counts=True
    )
    ranks = 1 + np.arange(len(rows)) - starts[owners]
    gains = labels[rows] - np.minimum.reduceat(labels[rows], starts)[owners]
    highest = np.maximum.reduceat(gains, starts)
    is_judged = highest > 0
    if not is_judged.any():
        return None

    def by_list(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values)[is_judged]

    is_relevant = gains == highest[owners]
    relevant = by_list(is_relevant)
    misordered = by_list(ranks * is_relevant) - relevant * (relevant + 1) / 2
    discounts = 1 / np.log2(1 + ranks)
    ideal_gains = gains[np.lexsort((-gains, owners))]
    reciprocal_ranks = np.maximum.reduceat(is_relevant / ranks, starts)[is_judged]
    mrr = float(reciprocal_ranks.mean())
    metrics: Metrics = {
        "mrr": mrr,
        "ndcg": float(np.mean(by_list(gains * discounts) / by_list(ideal_gains * discounts))),
        "auc": float(np.mean(1 - misordered / (relevant * (sizes[is_judged] - relevant)))),
    }
    effects = (reciprocal_ranks - mrr) / len(reciprocal_ranks)
    # A list with several users is assigned to the user of its first row, whatever the scores.
    owners_of_lists = users[np.minimum.reduceat(rows, starts)[is_judged]]
    influence = np.bincount(clusters_of(owners_of_lists), effects)
    return Evaluation(metrics, mrr, influence, len(reciprocal_ranks))
