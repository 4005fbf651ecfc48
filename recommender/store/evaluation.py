"""What an evaluation on later rows reports. These names are public and stored: rename none."""

from typing import Literal

from recommender.store.report import Report
from recommender.store.result import Metrics, Segment


class EvaluatedRows(Report):
    """The files' rows, by what became of them."""

    used: int = 0
    filtered: int = 0
    learnt: int = 0
    """Left out, because a version has them in its histories."""
    bad: int = 0


class Contender(Report):
    """A version or a baseline, on those rows."""

    name: str
    version: int | None
    """None for a baseline."""
    metrics: Metrics
    standard_error: float | None
    """Of the main metric. Where rows have users, it takes those as independent."""
    difference: float | None = None
    """Its main metric less the first contender's."""
    difference_error: float | None = None
    """The standard error of that, from the same rows in pairs."""
    verdict: Literal["better", "worse", "undecided"] | None = None
    """Against the first contender."""
    segments: dict[str, Segment] = {}
    """For retrieval, the main metric for `known_users`, and with `repeats` on `new_items`."""


class LaterEvaluation(Report):
    """Versions of one model and the baselines, on rows that none has learnt."""

    name: str
    task: str
    metric: str
    """The main one."""
    path: str
    rows: EvaluatedRows
    users: int | None
    contenders: list[Contender]
    notes: list[str]
