"""The checks of `promote: auto` and `if_better`, and their reasons for holding a version back."""

from dataclasses import dataclass, field
from pathlib import Path

from recommender.features.schema import Schema
from recommender.store.comparison import PairedTest
from recommender.store.manifest import DamagedError
from recommender.store.result import MAIN_METRIC, Result
from recommender.store.version import StoredVersion
from training.evaluate.promotion.data_losses import data_losses
from training.evaluate.promotion.same_rows import is_retraining, score_both

# Two runs of the same job differ by chance. The paired test ignores this training noise, and on
# many rows it would reject half of all sound versions. So a drop must also exceed this share.
_TRAINING_NOISE = 0.01  # of the metric, or of AUC - 0.5
_ROWS = ("on the same validation rows", "with the same validation rows sent as live events")
_HOW = ("It", "With live events, it")


@dataclass
class Decision:
    """The promotion decision, for the new version's result. It is promoted if `held` is empty."""

    held: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    against_live: PairedTest | None = None
    against_live_replayed: PairedTest | None = None


def decide(new: StoredVersion, live_folder: Path, must_win: bool, scratch: Path) -> Decision:
    """Compare the new version with the live one, and decide whether to promote it.

    With `must_win`, as for `if_better`, even a score that is lower within the noise holds it back.
    """
    try:
        live = StoredVersion(live_folder)
        live.manifest.verify(live_folder)
    except DamagedError as error:
        return Decision(notes=[f"Promoted without a comparison. {error}"])
    title = f"version {live.number}"

    difference = _other_question(new.schema, live.schema)
    if difference:
        reason = f"{title.capitalize()} has another {difference}, so they cannot be compared."
        return Decision(held=[reason]) if must_win else Decision(notes=[reason])

    decision = Decision(held=list(data_losses(new, live, title)))
    if decision.held:  # on a broken export, the validation rows are broken too
        return decision

    leaks = live.result.checks.leaks if live.result.checks else []
    if any(leak.feature not in new.schema.by_name for leak in leaks):
        return Decision(notes=[f"The scores are not compared: {title} reads a leaked feature."])

    metric = MAIN_METRIC[new.schema.task]
    scores = score_both(new, live, scratch)
    tests = [pair and pair[0].against(pair[1], title) for pair in scores]
    decision.against_live, decision.against_live_replayed = tests
    # A version may be served with or without live events, so both comparisons count.
    total_gain = sum(test.gain for test in tests if test)
    for pair, test, rows in zip(scores, tests, _ROWS, strict=True):
        if pair and test:
            ours, theirs = pair
            assert theirs.main is not None
            side = "within" if test.verdict == "undecided" else "beyond"
            sentence = (
                f"Its {metric} is {ours.main:.5f} against {theirs.main:.5f} for {title}, {rows}. "
                f"The difference is {side} the noise: its standard error is "
                f"{test.standard_error:.5f}."
            )
            above_chance = theirs.main - 0.5 if metric == "auc" else theirs.main
            is_worse = test.verdict == "worse" and -test.gain > _TRAINING_NOISE * above_chance
            is_worse |= must_win and max(total_gain, test.gain) < 0
            (decision.held if is_worse else decision.notes).append(sentence)
    if not any(tests):
        sentence = f"Too few validation rows are new to both this version and {title} to compare."
        is_unproven = must_win and not is_retraining(new, live)
        (decision.held if is_unproven else decision.notes).append(sentence)

    for rule, of_live, test, how in zip(
        _lost_to(new.result), _lost_to(live.result), tests, _HOW, strict=True
    ):
        if rule and of_live is None and (test is None or test.gain < 0):
            decision.held.append(
                f"{how} loses to the simple rule `{rule.against}` by {rule.figures(metric)}, and "
                f"{title} does better."
            )
    return decision


def _other_question(new: Schema, live: Schema) -> str | None:
    """Return "task" or "main label" if the versions differ in it, or else None."""
    if new.task != live.task:
        return "task"
    if [each.label for each in new.targets[:1]] != [each.label for each in live.targets[:1]]:
        return "main label"
    return None


def _lost_to(result: Result) -> list[PairedTest | None]:
    """Return the validation tests that a baseline won significantly: [without, with] live events.

    An element is None if no baseline won that test.
    """
    replay = result.replay.get("valid")
    tests = [result.against_baseline.get("valid"), replay.against_baseline if replay else None]
    # A ranking model's `linear` baseline is part of the model itself, so it does not count.
    return [
        test if test and test.verdict == "worse" and test.against != "linear" else None
        for test in tests
    ]
