"""Whether a new version beats the live one, on the new one's validation rows."""

from pathlib import Path

from recommender.features.schema import Schema
from recommender.inference.predict import Predictor
from recommender.inference.version import Bundle
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import MAIN_METRIC
from training.evaluate.evaluators import evaluator_for


def is_better(new: Path, schema: Schema, live: Path, scratch: Path) -> tuple[bool, str]:
    """The answer, and a sentence that gives the figures."""
    try:
        old = Manifest.read(live)
        old.verify(live)
    except DamagedError as error:
        return True, f"Promoted without a comparison. {error}"
    title = f"version {old.result.version}"
    if old.model.task != schema.task:
        return False, f"Not promoted: {title} has another task, so they cannot be compared."
    verdicts = []
    for folder, own in ((new, schema), (live, old.model)):
        predictor = Predictor(Bundle.open(folder, own))
        judge = evaluator_for(new, schema, "valid", predictor, scratch)
        verdicts.append(judge(predictor) if judge else None)
    ours, theirs = verdicts
    if not (ours and theirs) or ours.quality is None or theirs.quality is None:
        return False, f"Not promoted: the validation rows cannot tell it from {title}."
    better = ours.quality > theirs.quality
    return better, (
        f"{'Promoted' if better else 'Not promoted'}: {MAIN_METRIC[schema.task]} {ours.main:.5f} "
        f"against {theirs.main:.5f} for {title}, on the same validation rows."
    )
