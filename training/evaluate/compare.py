"""Whether a new version beats the live one, on the new one's validation rows."""

import math
from pathlib import Path

from recommender.inference.served import ServedModel
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import MAIN_METRIC, Result, SplitReport
from training.evaluate.evaluators import evaluator_for
from training.evaluate.metrics import Evaluation
from training.evaluate.report import NOISE


def is_better(
    new_folder: Path, new: Manifest, live_folder: Path, scratch: Path
) -> tuple[bool, str]:
    """The answer, and a sentence that gives the figures.

    If `new` is refitted, `new_folder` holds it as it was before that.
    """
    try:
        live = Manifest.read(live_folder)
        live.verify(live_folder)
    except DamagedError as error:
        return True, f"Promoted without a comparison. {error}"
    title = f"version {live.result.version}"
    if live.data.task != new.data.task:
        return False, f"Not promoted: {title} has another task, so they cannot be compared."
    mains = [*live.data.targets[:1], *new.data.targets[:1]]
    if any(each.name for each in mains) and mains[0].label != mains[1].label:
        return False, f"Not promoted: {title} has another main label, so they cannot be compared."

    is_same_model = live.result.training == new.result.training  # in another compression
    if not is_same_model and _may_have_learnt(live.result.split, new.result.split):
        return _by_own_validation(new.result, live.result)

    new_model = ServedModel.open(new_folder, new.data.load(), new.components)

    def evaluate(model: ServedModel) -> Evaluation | None:
        evaluator = evaluator_for(new_folder, new_model.data, "valid", model, scratch)
        return evaluator(model) if evaluator else None

    ours = evaluate(new_model)
    theirs = evaluate(ServedModel.open(live_folder, live.data.load(), live.components))
    if not (ours and theirs) or ours.quality is None or theirs.quality is None:
        return False, f"Not promoted: the validation rows cannot tell it from {title}."
    wins = ours.quality > theirs.quality
    decision = "Promoted" if wins else "Not promoted"
    return wins, (
        f"{decision}: {MAIN_METRIC[new.data.task]} {ours.main:.5f} against {theirs.main:.5f} "
        f"for {title}, on the same validation rows. {_noise(*ours.drop_from(theirs))}"
    )


def _noise(difference: float, error: float) -> str:
    side = "within" if abs(difference) <= NOISE * error else "beyond"
    return f"The difference is {side} the noise: its standard error is {error:.5f}."


def _may_have_learnt(live: SplitReport, new: SplitReport) -> bool:
    """Whether the live version's refit may have covered some of the new one's validation rows."""
    if live.valid_until is None or new.valid_from is None:
        return live.refit
    return live.refit and live.valid_until >= new.valid_from


def _by_own_validation(new: Result, live: Result) -> tuple[bool, str]:
    """On rows that it has learnt, the live version would always win. Here newer data wins a tie."""
    title = f"version {live.version}"
    ours = new.main_value("served", "valid")
    theirs = live.main_value("served", "valid")
    if ours is None or theirs is None:
        return False, f"Not promoted: the validation rows cannot tell it from {title}."
    error = math.hypot(*(each.standard_errors["served"]["valid"] for each in (new, live)))
    drop = ours - theirs if new.task == "regression" else theirs - ours
    wins = drop <= NOISE * error
    return wins, (
        f"{'Promoted' if wins else 'Not promoted'}: {new.main_metric} {ours:.5f} against "
        f"{theirs:.5f} for {title}, each on its own validation rows, because {title} has learnt "
        f"from these. {_noise(drop, error)}"
    )
