"""The checks of `promote: auto` and `if_better`, and their reasons for holding a version."""

from dataclasses import dataclass, field
from pathlib import Path

from recommender.features.schema import Schema
from recommender.store.comparison import PairedTest
from recommender.store.manifest import DamagedError
from recommender.store.result import MAIN_METRIC, Result
from recommender.store.version import StoredVersion
from training.evaluate.promotion.data_losses import data_losses
from training.evaluate.promotion.same_rows import is_retraining, score_both

# Two runs of one job differ by chance too. The paired test does not see that, and on many rows it
# would hold every other sound version.
_TRAINING_NOISE = 0.01  # of the metric


@dataclass
class Decision:
    """What goes into the new version's result. It is promoted if nothing has `held` it."""

    held: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    against_live: PairedTest | None = None


def decide(new: StoredVersion, live_folder: Path, must_win: bool, scratch: Path) -> Decision:
    """With `must_win`, as for `if_better`, any lower score holds the new version."""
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
    if scores:
        ours, theirs = scores
        test = decision.against_live = ours.against(theirs, title)
        side = "within" if test.verdict == "undecided" else "beyond"
        sentence = (
            f"Its {metric} is {ours.main:.5f} against {theirs.main:.5f} for {title}, on the same "
            f"validation rows. The difference is {side} the noise: its standard error is "
            f"{test.standard_error:.5f}."
        )
        is_worse = test.gain < 0
        if not must_win:
            assert theirs.main is not None
            above_chance = theirs.main - 0.5 if metric == "auc" else theirs.main
            is_worse = test.verdict == "worse" and -test.gain > _TRAINING_NOISE * above_chance
        (decision.held if is_worse else decision.notes).append(sentence)
    else:
        sentence = f"Too few validation rows are new to both this version and {title} to compare."
        is_unproven = must_win and not is_retraining(new, live)
        (decision.held if is_unproven else decision.notes).append(sentence)

    rule = _lost_to(new.result)
    was_better = _lost_to(live.result) is None
    if decision.against_live:
        was_better &= decision.against_live.gain < 0
    if rule and was_better:
        decision.held.append(
            f"It loses to the simple rule `{rule.against}` by {rule.figures(metric)}, and "
            f"{title} does better."
        )
    return decision


def _other_question(new: Schema, live: Schema) -> str | None:
    """Return what differs, if the two versions do not answer the same question."""
    if new.task != live.task:
        return "task"
    if [each.label for each in new.targets[:1]] != [each.label for each in live.targets[:1]]:
        return "main label"
    return None


def _lost_to(result: Result) -> PairedTest | None:
    """Return the test that a simple rule has won beyond the noise, if there is one."""
    test = result.against_baseline.get("valid")
    # A ranking model's `linear` baseline is one of its own parts, and no rule.
    return test if test and test.verdict == "worse" and test.against != "linear" else None
