"""Evaluates a version as it is served, and compares it with its components and with baselines."""

from collections import defaultdict
from dataclasses import dataclass, field

from recommender.inference.served import ServedModel
from recommender.store.comparison import PairedTest
from recommender.store.result import (
    MAIN_METRIC,
    SHORT_HISTORY,
    FeatureImportance,
    LabelReport,
    ListsReport,
    Metrics,
    ReliabilityBin,
    ReplayReport,
    Result,
    Segment,
)
from training.evaluate.metrics import Evaluation
from training.evaluate.retrieval import RetrieverEvaluator, Rule

_PART_NAMES = {"valid": "validation", "test": "test"}


@dataclass
class Measurements:
    """The quality metrics of a `Result`. Nested dicts are keyed by name, then by held-out part."""

    metrics: dict[str, dict[str, Metrics]] = field(default_factory=lambda: defaultdict(dict))
    standard_errors: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    against_baseline: dict[str, PairedTest] = field(default_factory=dict)
    segments: dict[str, dict[str, Segment]] = field(default_factory=lambda: defaultdict(dict))
    replay: dict[str, ReplayReport] = field(default_factory=dict)
    lists: dict[str, ListsReport] = field(default_factory=dict)
    reliability: dict[str, list[ReliabilityBin]] = field(default_factory=dict)
    importance: list[FeatureImportance] = field(default_factory=list)
    by_label: dict[str, "Measurements"] = field(default_factory=lambda: defaultdict(Measurements))
    """The measurements for each of a job's `labels`. The fields above are the first label's."""
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, part: str, evaluation: Evaluation) -> None:
        self.metrics[name][part] = evaluation.metrics
        if evaluation.main is not None:
            self.standard_errors[name][part] = evaluation.standard_error
        for label, own in evaluation.by_label.items():
            self.by_label[label].add(name, part, own)

    def compare(
        self,
        part: str,
        served: Evaluation,
        rules: dict[str, Evaluation],
        metric: str,
        target: str | None = None,
    ) -> None:
        """Test the served model against the best baseline, and add a note if the baseline wins."""
        name = max(rules, key=lambda name: rules[name].quality or 0)
        test = served.against(rules[name], name)
        for each in self.of_target(target):
            each.against_baseline[part] = test
        self._note_loss(f"On the {_PART_NAMES[part]} rows", test, metric)

    def add_replay(self, part: str, report: ReplayReport) -> None:
        self.replay[part] = report
        self._note_loss(
            f"With the {_PART_NAMES[part]} rows sent as live events",
            report.against_baseline,
            MAIN_METRIC["retrieval"],
        )

    def _note_loss(self, where: str, test: PairedTest, metric: str) -> None:
        if round(test.gain, 4) < 0:
            verdict = "The rule is the better choice"
            if test.verdict == "undecided":
                verdict = "That is no clear difference"
            self.notes.append(
                f"{where}, the simple rule `{test.against}` is ahead of this model by "
                f"{test.figures(metric)}. {verdict}."
            )

    def of_target(self, name: str | None) -> list["Measurements"]:
        """Return the `Measurements` that a target's metrics go into. Call `add` first."""
        if name is None:
            return [self]
        is_main = name == next(iter(self.by_label))
        return [self, self.by_label[name]] if is_main else [self.by_label[name]]

    def take_validation_from(self, result: Result | LabelReport) -> None:
        """Copy the validation metrics from an earlier result.

        A refitted model has trained on the validation rows, and so cannot be scored on them.
        """
        pairs: list[tuple[dict[str, dict], dict[str, dict]]] = [
            (self.metrics, result.metrics),
            (self.standard_errors, result.standard_errors),
        ]
        if isinstance(result, Result):
            pairs.append((self.segments, result.segments))
            if "valid" in result.replay:
                self.replay["valid"] = result.replay["valid"]
            if "valid" in result.lists:
                self.lists["valid"] = result.lists["valid"]
            for name, report in result.labels.items():
                self.by_label[name].take_validation_from(report)
        for ours, theirs in pairs:
            for name, by_part in theirs.items():
                if "valid" in by_part:
                    ours[name]["valid"] = by_part["valid"]
        if "valid" in result.reliability:
            self.reliability["valid"] = result.reliability["valid"]
        if "valid" in result.against_baseline:
            self.against_baseline["valid"] = result.against_baseline["valid"]
        self.importance = result.importance


def measure_retrieval(
    measurements: Measurements,
    part: str,
    evaluator: RetrieverEvaluator,
    model: ServedModel,
    rules: dict[str, Rule],
) -> None:
    """Add the metrics of the model, its components and the baselines on one held-out part."""
    served = evaluator(model)
    measurements.add("served", part, served)

    others: dict[str, ServedModel | Rule] = {**model.parts, **rules}
    evaluations = {name: evaluator(other) for name, other in others.items()}
    for name, evaluation in evaluations.items():
        measurements.add(name, part, evaluation)

    lengths = evaluator.users.history.items.lengths
    members = {
        "short_history": (lengths > 0) & (lengths <= SHORT_HISTORY),
        "strangers": lengths == 0,
    }
    for name, segment in evaluator.segments(model, served, members).items():
        measurements.segments[name][part] = segment
    measurements.notes += evaluator.notes
    measurements.compare(
        part, served, {name: evaluations[name] for name in rules}, MAIN_METRIC["retrieval"]
    )
