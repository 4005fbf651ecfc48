"""`shardrec predict`: a model's scores for a whole file."""

import json
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from recommender.config.job import JobSpec
from recommender.data.frame import Frame, fold
from recommender.errors import InputError, quoted
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.models.protocols import RowScores
from service.cli.output import write_rows
from service.home import home_folder
from service.live.settings import has_log, open_log
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from training.prepare.later_files import open_for_version, with_time_formats
from training.read.chunk import text_table
from training.read.datafile import DataFile
from training.read.paths import DataRoot
from training.read.source import FileSource


def load(name: str, version: int | None) -> LoadedModel:
    """With the live data as it is now. Without its database, a hidden item could be listed."""
    model = LoadedModel(Registry(home_folder()).folder(name, version))
    _catch_up(model)
    return model


def _catch_up(model: LoadedModel) -> None:
    if has_log(home_folder()):
        from service.live.follower import LogCursor

        log = open_log(home_folder(), writable=False)
        LogCursor().advance(log, model, log.heads().get(model.name, 0))


def predict(
    model: LoadedModel, pattern: str, output: Path | None, spreadsheet: bool, as_json: bool
) -> None:
    spec = model.spec
    opened = [_open(file, model, spec) for file in DataRoot(Path.cwd()).files([pattern], "FILE")]
    sources = [source for source in opened if source.columns]
    if not sources:
        raise InputError(f"{pattern} is empty.")
    blocks = _scored_blocks(_for_these_files(model, spec, sources), sources)

    if as_json:
        scores: list[float] = []
        unknown: list[list[str]] = []
        pruned: list[list[str]] = []
        for _, scored in blocks:
            prediction = model.predictor.prediction(scored)
            scores += prediction.scores
            unknown += prediction.unknown
            pruned += prediction.pruned
        reply = {"version": model.version, "scores": scores, "unknown": unknown, "pruned": pruned}
        print(json.dumps(reply))
        return

    header = _output_header(sources)
    tables = (_with_scores(rows, scored.scores, header) for rows, scored in blocks)
    no_rows = _with_scores(text_table([], []), np.empty(0), header)
    write_rows(chain([next(tables, no_rows)], tables), output, spreadsheet)


def _open(file: DataFile, model: LoadedModel, spec: JobSpec) -> FileSource:
    schema = model.schema
    logged = model.served.data.join.wanted - schema.joined_columns
    needed = [name for name in schema.columns if name in logged]
    source = open_for_version(file, spec, schema, needed)
    absent = [name for name in needed if name not in source.columns]
    if source.columns and absent:
        names = ", ".join(map(quoted, absent))
        print(f"{file.name} lacks {names}: scored as missing.", file=sys.stderr)
    return source


def _for_these_files(model: LoadedModel, spec: JobSpec, sources: list[FileSource]) -> ServedModel:
    columns = {name for name in model.schema.columns if model.schema.value_kind(name) == "time"}
    schema = with_time_formats(spec, model.schema, sources, columns)
    if schema is model.schema:
        return model.served
    reopened = LoadedModel(model.folder, schema=schema)
    _catch_up(reopened)
    return reopened.served


def _scored_blocks(
    model: ServedModel, sources: list[FileSource]
) -> Iterator[tuple[pa.Table, RowScores]]:
    """Rows as their file has them, with their scores. The first bad row ends it."""
    scorer = model.scorer
    wanted = list(model.data.join.wanted)
    for chunk in chain.from_iterable(source.chunks() for source in sources):
        assert chunk.original is not None
        if chunk.unreadable:
            raise InputError(chunk.bad_rows({})[0].message)
        for start in range(0, len(chunk.table), ROWS_AT_ONCE):
            frame = Frame.of(chunk.table.slice(start, ROWS_AT_ONCE), wanted)
            encoded = scorer.encode(frame)
            if frame.problems:
                problems = {start + row: problem for row, problem in frame.problems.items()}
                raise InputError(chunk.bad_rows(problems)[0].message)
            yield chunk.original.slice(start, ROWS_AT_ONCE), scorer.score(encoded)


def _output_header(sources: list[FileSource]) -> dict[str, str]:
    """By folded name, each column as the first file that has it spells it."""
    header: dict[str, str] = {}
    for source in sources:
        for name in source.file_columns:
            header.setdefault(fold(name), name)
    if "score" in header:
        free_name = "input_score"
        while free_name in header:
            free_name = f"input_{free_name}"
        header["score"] = free_name
    return header


def _with_scores(rows: pa.Table, scores: np.ndarray, header: dict[str, str]) -> pa.Table:
    by_fold = dict(zip(map(fold, rows.column_names), rows.columns, strict=True))
    blank = pa.nulls(len(scores), pa.string())
    columns = {name: by_fold.get(folded, blank) for folded, name in header.items()}
    return pa.table(columns | {"score": scores})
