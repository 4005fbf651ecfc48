"""Stores what a ranking version's training rows look like, so that a server can measure drift."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows, LabelledRows
from recommender.files import replacing
from recommender.inference.served import ServedModel
from recommender.log.histories import SplitPart
from recommender.store import layout
from recommender.store.drift import DriftReference
from recommender.store.vocabulary import Vocabulary
from training.evaluate.evaluators import ScorerEvaluator, target_scores
from training.prepared import PreparedData
from training.stages.version import UnfinishedVersion
from training.table_options import table_options

_ROWS = 20_000


def write_drift_reference(version: UnfinishedVersion) -> None:
    if version.data.schema.has_label:
        validation = version.evaluator("valid")
        # A model is overconfident on its training rows, so take the scores from held-out rows.
        held_out = validation.sample(_ROWS)[0] if isinstance(validation, ScorerEvaluator) else None
        path = version.folder / layout.DRIFT
        write = partial(
            _write, version.spec, version.served(), version.job.prepared, held_out, path
        )
        version.tasks.run("drift", write)


def _write(
    spec: JobSpec,
    model: ServedModel,
    prepared: PreparedData,
    held_out: EncodedRows | None,
    path: Path,
) -> None:
    # The shards are shuffled, so the first examples are a fair sample.
    rows = LabelledRows.load(prepared.shard_file("train", 0)).slice(0, _ROWS)
    vocabulary = Vocabulary(prepared.vocabulary_file)
    rows = replace(rows, bags=vocabulary.with_keys(rows.bags, prepared.family.slots))
    scored: EncodedRows = held_out or rows
    if held_out is None and model.history_length:
        assert rows.user is not None and rows.time is not None
        log = model.data.log.up_to(SplitPart.PAST)
        scored = log.with_events_before(rows, rows.user, rows.time, model.history_length)
    tables = table_options(spec, prepared.family)
    thinned = [
        feature.name
        for feature in model.schema.features
        if any(
            tables[slot.table].min_count > 1 or tables[slot.table].max_rows
            for slot in feature.slots
        )
    ]
    scores = target_scores(model, scored)[:, 0]
    with replacing(path) as unfinished:
        DriftReference.of(model.schema, rows, scores, thinned).save(unfinished)
