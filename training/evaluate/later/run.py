"""Evaluates versions side by side, and summarises which differences are significant."""

from dataclasses import replace
from pathlib import Path

from recommender.store.comparison import LEAST_USERS
from recommender.store.evaluation import Contender, LaterEvaluation
from recommender.store.result import MAIN_METRIC
from recommender.store.version import StoredVersion
from training.evaluate.later.interactions import evaluate_interactions
from training.evaluate.later.labelled import evaluate_labelled
from training.evaluate.later.rows import LaterFiles
from training.evaluate.metrics import Evaluation
from training.read.staging import Staging


def evaluate_later(folders: list[Path], staging: Staging, path: str) -> LaterEvaluation:
    """Evaluate the versions in `folders` on the files at `path`.

    Live data is not applied to the versions, because it would contain the rows being evaluated.
    """
    versions = list(map(StoredVersion, folders))
    files = LaterFiles(versions, staging, path)
    for version in versions:
        version.manifest.verify(version.folder)
        version.data = replace(version.data, schema=files.schema_for(version))
    task = versions[0].schema.task
    evaluate = evaluate_labelled if versions[0].schema.has_label else evaluate_interactions
    outcome = evaluate(files, versions)
    first, *_ = outcome.evaluations.values()
    numbers = {f"version {version.number}": version.number for version in versions}
    contenders = []
    for name, evaluation in outcome.evaluations.items():
        contender = Contender(
            name=name,
            version=numbers.get(name),
            metrics=evaluation.metrics,
            standard_error=None if evaluation.main is None else evaluation.standard_error,
            segments=outcome.segments.get(name, {}),
        )
        if evaluation is not first and evaluation.main is not None and first.main is not None:
            contender.difference = evaluation.main - first.main
            test = evaluation.against(first)
            contender.difference_error = test.standard_error
            contender.verdict = test.verdict
        contenders.append(contender)

    metric = MAIN_METRIC[task]
    verdicts = [f"The {metric.upper()} is null: {first.reason}."]
    if first.main is not None and min(first.support, outcome.users or first.support) < LEAST_USERS:
        verdicts = [f"With under {LEAST_USERS} users or rows per class, no difference can be told."]
    elif first.main is not None:
        verdicts = _verdicts(outcome.evaluations, list(numbers), metric)
    return LaterEvaluation(
        name=versions[0].spec.name,
        task=task,
        metric=metric,
        path=path,
        rows=files.counts,
        users=outcome.users,
        contenders=contenders,
        notes=[*verdicts, *files.notes, *files.unknown_id_notes(), *outcome.notes],
    )


def _verdicts(evaluations: dict[str, Evaluation], versions: list[str], metric: str) -> list[str]:
    """Return verdicts on each version against the first, and the best against the best baseline."""

    def best(names: list[str]) -> str:
        return max(names, key=lambda name: evaluations[name].quality or 0.0)

    baselines = [name for name in evaluations if name not in versions]
    pairs = [[versions[0], other] for other in versions[1:]] + [[best(versions), best(baselines)]]
    sentences = []
    for pair in pairs:
        winner = best(pair)
        (loser,) = set(pair) - {winner}
        test = evaluations[winner].against(evaluations[loser])
        names = [name if name in versions else f"the baseline `{name}`" for name in (winner, loser)]
        figures = test.figures(metric)
        sentence = f"{names[0]} and {names[1]} cannot be told apart: they differ by {figures}."
        if test.verdict == "better":
            sentence = f"{names[0]} beats {names[1]} by {figures}."
        sentences.append(sentence[0].upper() + sentence[1:])
    return sentences
