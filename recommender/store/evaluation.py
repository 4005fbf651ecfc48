"""The report of an evaluation on later rows. These names are public and stored: rename none."""

from typing import Literal

from recommender.store.report import Report
from recommender.store.result import Metrics, Segment


class EvaluatedRows(Report):
    """The number of rows in the files, by how they were handled."""

    used: int = 0
    filtered: int = 0
    learnt: int = 0
    """Rows that were left out because a version already has them in its histories."""
    bad: int = 0


class Contender(Report):
    """The results of one version or baseline on the evaluated rows."""

    name: str
    version: int | None
    """None for a baseline."""
    metrics: Metrics
    standard_error: float | None
    """The standard error of the main metric. If rows have users, it is clustered by user."""
    difference: float | None = None
    """This contender's main metric minus the first contender's."""
    difference_error: float | None = None
    """The standard error of `difference`, from a paired comparison on the same rows."""
    verdict: Literal["better", "worse", "undecided"] | None = None
    """How this contender compares with the first one."""
    segments: dict[str, Segment] = {}
    """For retrieval, the main metric for `known_users`, and with `repeats` on `new_items`."""


class LaterEvaluation(Report):
    """A comparison of a model's versions and the baselines, on rows that none was trained on."""

    name: str
    task: str
    metric: str
    """The name of the main metric."""
    path: str
    rows: EvaluatedRows
    users: int | None
    contenders: list[Contender]
    notes: list[str]
