"""`shardrec predict` and `shardrec recommend`: a model's answers for a whole file, or all users."""

import json
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.keys import canonical_id
from recommender.config.job import Format, JobSpec
from recommender.data.frame import Frame, fold
from recommender.errors import InputError, quoted
from recommender.inference.predict import ROWS_AT_ONCE, Prediction
from recommender.inference.recommend import Recommendation, UserQuery
from recommender.inference.selection import ItemQuery
from recommender.store import layout
from service.cli.output import write_rows
from service.home import home_folder
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from training.prepare.inputs import numeric_columns
from training.read.chunk import Chunk, text_table
from training.read.datafile import DataFile
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.times import time_formats

_USERS_AT_ONCE = 1024


def load(name: str, version: int | None) -> LoadedModel:
    return LoadedModel(Registry(home_folder()).folder(name, version))


def predict(
    model: LoadedModel, pattern: str, output: Path | None, spreadsheet: bool, as_json: bool
) -> None:
    schema, spec = model.manifest.model, JobSpec.model_validate(model.manifest.job)
    sources = [_open(file, model, spec) for file in DataRoot(Path.cwd()).files([pattern], "FILE")]
    if not (sources := [source for source in sources if source.columns]):
        raise InputError(f"{pattern} is empty.")
    # The file may write its times in another form than the training files did.
    given = {name: own.format for name, own in spec.features.items() if own.format}
    times = {feature.name for feature in schema.features if feature.type == "time"} - set(given)
    chunks = chain.from_iterable(source.chunks() for source in sources)
    formats = schema.time_formats | time_formats(
        chunks, times & set(schema.columns), schema.time_formats
    )
    predictor = model.with_schema(schema.but(time_formats=formats))
    names = {fold(name): name for source in reversed(sources) for name in source.own_names}
    order = dict.fromkeys(fold(name) for source in sources for name in source.own_names)
    header = {key: names[key] for key in order}
    if "score" in header:
        renamed = ("input_" * times + "score" for times in count(1))
        header["score"] = next(name for name in renamed if name not in header)
    replies: list[Prediction] = []

    def scored(chunk: Chunk) -> Iterator[pa.Table]:
        assert chunk.original is not None
        if chunk.unreadable:
            raise InputError(chunk.bad_rows({})[0].message)
        for start in range(0, len(chunk.table), ROWS_AT_ONCE):
            frame = Frame.of(chunk.table.slice(start, ROWS_AT_ONCE), list(predictor.join.wanted))
            scores = predictor.scores(inputs := predictor.inputs(frame))
            if problems := {start + row: problem for row, problem in frame.problems.items()}:
                raise InputError(chunk.bad_rows(problems)[0].message)
            if as_json:
                replies.append(Prediction(scores.tolist(), predictor.unknown(inputs)))
            rows = chunk.original.slice(start, ROWS_AT_ONCE)
            own = dict(zip(map(fold, rows.column_names), rows.columns, strict=True))
            blank = pa.nulls(len(rows), pa.string())
            yield pa.table(
                {name: own.get(key, blank) for key, name in header.items()} | {"score": scores}
            )

    tables = (table for source in sources for chunk in source.chunks() for table in scored(chunk))
    if as_json:
        deque(tables, 0)
        scores = [score for own in replies for score in own.scores]
        unknown = [names for own in replies for names in own.unknown]
        print(json.dumps({"version": model.version, "scores": scores, "unknown": unknown}))
        return
    empty = text_table(list(header.values()), [[]] * len(header)).append_column(
        "score", [np.empty(0)]
    )
    write_rows(chain([next(tables, empty)], tables), output, spreadsheet)


def _open(file: DataFile, model: LoadedModel, spec: JobSpec) -> FileSource:
    """With its own header if it has one, or else as the job read its training files."""
    schema, form = model.manifest.model, spec.data.format
    joined = {name for side in schema.sides for name in side.joined}
    needed = [name for name in schema.columns if name in model.predictor.join.wanted - joined]
    own = ReadOptions(
        Format(missing=form.missing), None, needed, schema.all_columns, numeric_columns(spec)
    )
    for reading in (own, replace(own, format=form, columns=spec.data.columns)):
        try:
            source = FileSource(file, reading, usual_decimal=form.decimal)
        except InputError:
            if reading is not own or not spec.data.columns:
                raise
            continue
        absent = [name for name in needed if name not in source.columns]
        if len(absent) < len(needed) or not source.columns:
            if absent and source.columns:
                print(
                    f"{file.name} lacks {', '.join(map(quoted, absent))}: scored as missing.",
                    file=sys.stderr,
                )
            return source
    raise InputError(
        f"{file.name} has none of the model's columns: {', '.join(map(quoted, needed))}."
    )


def recommend(
    model: LoadedModel,
    user: str | None,
    k: int,
    output: Path | None,
    spreadsheet: bool,
    as_json: bool,
) -> None:
    recommender = model.recommender
    if user is None:
        batches = pq.ParquetFile(model.folder / layout.USERS).iter_batches(_USERS_AT_ONCE)
        groups = (batch.column(0).to_pylist() for batch in batches)
        tables = (_ranked(users, recommender.for_users(users, k)) for users in groups)
        return write_rows(chain([_ranked([], [])], tables), output, spreadsheet)
    found = recommender.recommend(UserQuery(user), ItemQuery(k))
    if as_json:
        items = [
            {"id": id, "score": score} for id, score in zip(found.ids, found.scores, strict=True)
        ]
        return print(
            json.dumps({"version": model.version, "items": items, "fallback": found.fallback})
        )
    if found.fallback:
        print(f"The user {quoted(user)} is unknown, so these are popular items.", file=sys.stderr)
    write_rows([_ranked([canonical_id(user)], [found])], output, spreadsheet)


def _ranked(users: Sequence[str | None], found: Sequence[Recommendation]) -> pa.Table:
    columns = {
        "user": pa.array(
            [u for u, own in zip(users, found, strict=True) for _ in own.ids], pa.string()
        ),
        "rank": pa.array(
            [rank for own in found for rank in range(1, len(own.ids) + 1)], pa.int32()
        ),
        "item": pa.array([id for own in found for id in own.ids], pa.string()),
        "score": pa.array([score for own in found for score in own.scores], pa.float64()),
    }
    return pa.table(columns)
