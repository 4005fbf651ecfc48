"""Whether a new version beats the live one, on the new one's validation rows."""

from pathlib import Path

from recommender.inference.served import ServedModel
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import MAIN_METRIC
from training.evaluate.evaluators import evaluator_for
from training.evaluate.metrics import Evaluation


def is_better(
    new_folder: Path, new: Manifest, live_folder: Path, scratch: Path
) -> tuple[bool, str]:
    """The answer, and a sentence that gives the figures."""
    try:
        live = Manifest.read(live_folder)
        live.verify(live_folder)
    except DamagedError as error:
        return True, f"Promoted without a comparison. {error}"
    title = f"version {live.result.version}"
    if live.data.task != new.data.task:
        return False, f"Not promoted: {title} has another task, so they cannot be compared."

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
        f"for {title}, on the same validation rows."
    )
