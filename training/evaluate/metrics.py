"""Exact metrics over all rows, with the per-user terms that a paired test of two models needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, distinct, is_among
from recommender.features.schema import Target
from recommender.models.ndcg import ndcg
from recommender.models.neural.objective import Answers, ValidationRankings, ValidationScores
from recommender.store.comparison import PairedTest
from recommender.store.result import Metrics, Segment


@dataclass(frozen=True)
class Evaluation:
    """One model's result on one set of held-out rows."""

    metrics: Metrics
    main: float | None
    """The task's main metric."""
    influence: np.ndarray
    """Each user's first-order effect on `quality`. For AUC this is DeLong's method.

    One user's rows are correlated, so their effects are summed.
    """
    support: int
    """The sample size, in rows or users. For AUC, it is the number of rows of the rarer class."""
    lower_is_better: bool = False
    reason: str | None = None
    """Why `main` is None."""
    by_label: Mapping[str, "Evaluation"] = field(default_factory=dict)
    """The evaluation for each of a job's `labels`. The fields above are the first label's."""
    without_events: "Evaluation | None" = None
    """The evaluation without live events, if a model that reads histories is judged both ways."""

    def of_label(self, name: str | None) -> "Evaluation":
        return self if name is None else self.by_label[name]

    @property
    def quality(self) -> float | None:
        """The main metric, with its sign set so that more is better."""
        if self.main is not None and self.lower_is_better:
            return -self.main
        return self.main

    @property
    def standard_error(self) -> float:
        return float(np.linalg.norm(self.influence))

    def segment(self, is_member: np.ndarray) -> Segment:
        """Return the main metric over a subset of users. The metric must be a mean over users."""
        assert self.main is not None
        values = (self.main + self.influence * len(self.influence))[is_member]
        error = float(values.std() / len(values) ** 0.5)
        return Segment(users=len(values), metric=max(0.0, values.mean()), standard_error=error)

    def against(self, other: "Evaluation", name: str = "") -> PairedTest:
        """Return a paired test against `other`, which is on the same rows and is called `name`."""
        assert self.quality is not None and other.quality is not None
        gain = self.quality - other.quality
        return PairedTest.of(name, gain, self.influence - other.influence, self.support)


def evaluate_validation(targets: Sequence[Target], shares: Answers) -> Evaluation | None:
    """Evaluate all workers' validation results together. Return None if they have no users."""
    rankings = [share for share in shares if isinstance(share, ValidationRankings)]
    if rankings:
        top = np.concatenate([share.top for share in rankings])
        wanted = Bags.concat([share.wanted for share in rankings])
        return evaluate_rankings(top, wanted, rankings[0].item_count) if len(top) else None
    scored = ValidationScores.concat(shares)
    columns = []
    for number, target in enumerate(targets):
        outputs = scored.outputs[:, number]
        if scored.linear_outputs is not None:
            difference = scored.linear_outputs[:, number] - outputs
            outputs = outputs + target.calibration.linear_share * difference
        columns.append(target.scores(outputs))
    return evaluate_targets(targets, np.stack(columns, axis=1), scored.labels, scored.users)


def evaluate_targets(
    targets: Sequence[Target], scores: np.ndarray, labels: np.ndarray, users: np.ndarray
) -> Evaluation:
    """Evaluate scores against labels, both [rows, targets].

    Standard errors are clustered by user. A row whose user is `MISSING_KEY` is its own cluster.
    """
    clusters = clusters_of(users)
    evaluations = []
    for number, target in enumerate(targets):
        by_row = evaluate_scores(target.task, scores[:, number], labels[:, number])
        evaluations.append(replace(by_row, influence=np.bincount(clusters, by_row.influence)))
    pairs = zip(targets, evaluations, strict=True)
    return replace(evaluations[0], by_label={each.name: own for each, own in pairs if each.name})


def clusters_of(users: np.ndarray) -> np.ndarray:
    """Number the users from 0. Each `MISSING_KEY` gets a number of its own."""
    is_alone = users == MISSING_KEY
    clusters = np.empty(len(users), np.int64)
    clusters[is_alone] = np.arange(is_alone.sum())
    clusters[~is_alone] = is_alone.sum() + np.unique(users[~is_alone], return_inverse=True)[1]
    return clusters


def overall(targets: Sequence[Target], evaluation: Evaluation) -> Evaluation:
    """Return the evaluation that training and tuning optimise.

    For several labels, it is the mean of their qualities. An RMSE is divided by its label's
    standard deviation, so that a label's units do not affect its weight.
    """
    terms = []
    for target in targets:
        own = evaluation.of_label(target.name)
        if own.quality is not None:
            terms.append((own.quality / target.deviation, own.influence / target.deviation))
    if len(targets) < 2 or not terms:
        return evaluation
    qualities, influences = zip(*terms, strict=True)
    return Evaluation(
        {}, float(np.mean(qualities)), np.mean(influences, axis=0), evaluation.support
    )


def evaluate_scores(task: str, scores: np.ndarray, labels: np.ndarray) -> Evaluation:
    """Evaluate one target's scores. Rows whose label is NaN are ignored."""
    rows = ~np.isnan(labels)
    influence = np.zeros(len(labels), np.float32)
    if not rows.any():
        names = ["auc", "logloss", "calibration"] if task == "binary" else ["rmse", "mae"]
        return Evaluation(dict.fromkeys(names), None, influence, 0, reason="no row has the label")
    if task == "binary":
        evaluation = _binary(scores[rows], labels[rows] > 0)
    else:
        evaluation = _regression(scores[rows] - labels[rows])
    influence[rows] = evaluation.influence
    return replace(evaluation, influence=influence)


def _binary(scores: np.ndarray, is_positive: np.ndarray) -> Evaluation:
    """Return AUC, log loss and calibration.

    AUC is the Mann-Whitney statistic: the mean share of negatives that score below a positive.
    """
    positives = int(is_positive.sum())
    negatives = len(scores) - positives
    likelihoods = np.where(is_positive, scores, 1 - scores)
    metrics: Metrics = {
        "auc": None,
        "logloss": float(-np.log(likelihoods.clip(1e-15)).mean()),
        "calibration": float(scores.sum() / positives) if positives else None,
    }
    influence = np.zeros(len(scores), np.float32)
    if not positives or not negatives:
        return Evaluation(metrics, None, influence, 0, reason=f"every label is {min(positives, 1)}")

    negatives_beaten = _share_beaten(scores[is_positive], scores[~is_positive])
    positives_beaten = _share_beaten(scores[~is_positive], scores[is_positive])
    auc = float(negatives_beaten.mean())
    influence[is_positive] = (negatives_beaten - auc) / positives
    influence[~is_positive] = (positives_beaten.mean() - positives_beaten) / negatives
    return Evaluation(metrics | {"auc": auc}, auc, influence, min(positives, negatives))


def _share_beaten(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """Return the share of `rivals` below each score. A tie counts as half."""
    order = np.argsort(scores)  # searching for sorted values is much faster
    rising = scores[order]
    rivals = np.sort(rivals)
    beaten = np.empty(len(scores))
    beaten[order] = (rivals.searchsorted(rising) + rivals.searchsorted(rising, "right")) / 2
    return beaten / len(rivals)


def _regression(errors: np.ndarray) -> Evaluation:
    squares = errors**2
    rmse = float(np.sqrt(squares.mean()))
    influence = (squares.mean() - squares) / (2 * len(errors) * (rmse or 1))
    metrics: Metrics = {"rmse": rmse, "mae": float(np.abs(errors).mean())}
    return Evaluation(metrics, rmse, influence, len(errors), lower_is_better=True)


def evaluate_rankings(top: np.ndarray, wanted: Bags, item_count: int) -> Evaluation:
    """Return NDCG@10, recall@10 and catalogue coverage.

    `top` is [users, 10] catalogue positions, padded with -1. `wanted` has each user's relevant
    items, where -1 is an item that the model lacks and that always counts as a miss.
    """
    # Each (user, item) pair as one number, so that one search finds all hits.
    stride = int(max(top.max(), wanted.ids.max())) + 2
    top_pairs = np.arange(len(top))[:, None] * stride + top
    hits = is_among(top_pairs.ravel(), np.sort(wanted.owners * stride + wanted.ids))
    hits = hits.reshape(top.shape) & (top >= 0)

    ndcgs = ndcg(hits, wanted.lengths)
    mean = float(ndcgs.mean())
    metrics: Metrics = {
        "ndcg@10": mean,
        "recall@10": float((hits.sum(axis=1) / wanted.lengths).mean()),
        "coverage": len(distinct(top[top >= 0])) / item_count,
    }
    return Evaluation(metrics, mean, (ndcgs - mean) / len(top), len(top))
