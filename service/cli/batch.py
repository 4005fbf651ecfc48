"""`shardrec predict` and `shardrec recommend`: a model's answers for a whole file, or all users."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.keys import canonical_id
from recommender.config.job import Format, JobSpec
from recommender.data.frame import Frame, fold
from recommender.errors import InputError, quoted
from recommender.features.from_job import given_time_formats
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.recommend import Recommendation, UserQuery
from recommender.inference.selection import ItemQuery
from recommender.inference.served import ServedModel
from recommender.models.protocols import RowScores
from service.cli.output import write_rows
from service.home import home_folder
from service.live.settings import has_log, open_log
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from training.prepare.inputs import numeric_columns
from training.read.chunk import text_table
from training.read.datafile import DataFile
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.text import line_blocks
from training.read.times import time_formats

_USERS_AT_ONCE = 1024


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


def _all_users(model: LoadedModel) -> Iterator[list[str]]:
    from service.live.users import all_users

    return all_users(open_log(home_folder(), writable=False), model, _USERS_AT_ONCE)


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
    """With its own header if it has one, or else as the job read its training files."""
    schema = model.schema
    training_format = spec.data.format
    joined = {name for side in schema.sides for name in side.joined}
    needed = [name for name in schema.columns if name in model.served.data.join.wanted - joined]
    with_header = ReadOptions(
        format=Format(missing=training_format.missing, encoding=_encoding(file, training_format)),
        expected=needed,
        spellings=schema.all_columns,
        numeric=numeric_columns(spec, schema),
    )
    as_in_training = replace(with_header, format=training_format, columns=spec.data.columns)

    for options in (with_header, as_in_training):
        try:
            source = FileSource(file, options, usual_decimal=training_format.decimal)
        except InputError:
            if options is with_header and spec.data.columns:
                continue  # its first row was no header
            raise
        if not source.columns:
            return source
        absent = [name for name in needed if name not in source.columns]
        if len(absent) < len(needed):
            if absent:
                names = ", ".join(map(quoted, absent))
                print(f"{file.name} lacks {names}: scored as missing.", file=sys.stderr)
            return source
    names = ", ".join(map(quoted, needed))
    raise InputError(f"{file.name} has none of the model's columns: {names}.")


def _encoding(file: DataFile, training_format: Format) -> str | None:
    """That of the training files, but only where this file's own cannot be told."""
    if training_format.encoding is not None:
        try:
            for _ in line_blocks(file, None):
                pass
        except InputError:
            return training_format.encoding
    return None


def _for_these_files(model: LoadedModel, spec: JobSpec, sources: list[FileSource]) -> ServedModel:
    """They may write their times in another form than the training files did."""
    schema = model.schema
    columns = {name for name in schema.columns if schema.value_kind(name) == "time"}
    columns -= set(given_time_formats(spec))
    chunks = chain.from_iterable(source.chunks() for source in sources)
    formats = schema.time_formats | time_formats(chunks, columns, schema.time_formats)
    if formats == schema.time_formats:
        return model.served
    schema = replace(schema, time_formats=formats)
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


def recommend(
    model: LoadedModel,
    user: str | None,
    k: int,
    output: Path | None,
    spreadsheet: bool,
    as_json: bool,
) -> None:
    """For one user, or with None for all."""
    recommender = model.recommender
    if user is None:
        groups = _all_users(model)
        tables = (_ranked(users, recommender.for_users(users, k)) for users in groups)
        write_rows(chain([_ranked([], [])], tables), output, spreadsheet)
        return

    reply = recommender.recommend(UserQuery(user), ItemQuery(k))
    if as_json:
        pairs = zip(reply.ids, reply.scores, strict=True)
        items = [{"id": id, "score": score} for id, score in pairs]
        print(json.dumps({"version": model.version, "items": items, "fallback": reply.fallback}))
        return
    if reply.fallback:
        print(f"The user {quoted(user)} is unknown, so these are popular items.", file=sys.stderr)
    write_rows([_ranked([canonical_id(user)], [reply])], output, spreadsheet)


def _ranked(users: Sequence[str | None], lists: Sequence[Recommendation]) -> pa.Table:
    user_column: list[str | None] = []
    ranks: list[int] = []
    items: list[str | None] = []
    scores: list[float] = []
    for user, recommendation in zip(users, lists, strict=True):
        user_column += [user] * len(recommendation.ids)
        ranks += range(1, len(recommendation.ids) + 1)
        items += recommendation.ids
        scores += recommendation.scores
    columns = {
        "user": pa.array(user_column, pa.string()),
        "rank": pa.array(ranks, pa.int32()),
        "item": pa.array(items, pa.string()),
        "score": pa.array(scores, pa.float64()),
    }
    return pa.table(columns)
