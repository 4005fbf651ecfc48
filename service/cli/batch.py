"""`shardrec predict`: a model's scores for a whole file."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from recommender.config.job import JobSpec
from recommender.data.frame import Frame, fold
from recommender.errors import InputError, counted, percent, quoted
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.models.protocols import RowScores
from service.cli.output import write_rows
from service.home import home_folder
from service.live.opening import open_log
from service.live.settings import has_log
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from training.ingest.later_files import open_for_version, with_time_formats
from training.read.chunk import text_table
from training.read.paths import DataRoot
from training.read.source import FileSource
from training.read.staging import Staging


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
    model: LoadedModel, pattern: str, output: str | None, spreadsheet: bool, as_json: bool
) -> None:
    unknown = _UnknownShares()
    with Staging(DataRoot(Path.cwd())) as staging:
        sources = _open(staging, pattern, model)
        blocks = _scored_blocks(_for_these_files(model, model.spec, sources), sources, unknown)
        if as_json:
            _print_reply(model, blocks)
        else:
            names = ["score", *(f"score.{name}" for name in model.schema.label_names)]
            header = _output_header(sources, names)
            tables = (
                _with_scores(
                    rows, header, names, [scored.scores, *model.predictor.outputs(scored).values()]
                )
                for rows, scored in blocks
            )
            no_rows = _with_scores(text_table([], []), header, names, [np.empty(0)] * len(names))
            write_rows(chain([next(tables, no_rows)], tables), output, spreadsheet)
    unknown.report()


class _UnknownShares:
    """Counts, by feature, the rows whose value the model does not know."""

    def __init__(self) -> None:
        self._rows = 0
        self._unknown: Counter[str] = Counter()

    def add(self, scored: RowScores) -> None:
        self._rows += len(scored.scores)
        for name, is_unknown in scored.unknown.items():
            self._unknown[name] += int(np.broadcast_to(is_unknown, len(scored.scores)).sum())

    def report(self) -> None:
        shares = [
            f"{quoted(name)} in {percent(count / self._rows)}"
            for name, count in self._unknown.most_common()
            if count
        ]
        if shares:
            rows = counted(self._rows, "row")
            print(f"Of {rows}, missing or unknown: {', '.join(shares)}.", file=sys.stderr)


def _print_reply(model: LoadedModel, blocks: Iterator[tuple[pa.Table, RowScores]]) -> None:
    whole = model.predictor.predict([])
    for _, scored in blocks:
        prediction = model.predictor.prediction(scored)
        whole.scores.extend(prediction.scores)
        whole.unknown.extend(prediction.unknown)
        whole.pruned.extend(prediction.pruned)
        for name, scores in prediction.outputs.items():
            whole.outputs[name].extend(scores)
    print(json.dumps({"version": model.version, **whole.as_json()}))


def _open(staging: Staging, pattern: str, model: LoadedModel) -> list[FileSource]:
    schema = model.schema
    logged = model.served.input_columns - schema.joined_columns
    needed = [name for name in schema.columns if name in logged]
    sources = open_for_version(staging, pattern, "FILE", model.spec, schema, needed)
    for source in sources:
        absent = ", ".join(quoted(name) for name in needed if name not in source.columns)
        if absent:
            print(f"{source.file.name} lacks {absent}: scored as missing.", file=sys.stderr)
    return sources


def _for_these_files(model: LoadedModel, spec: JobSpec, sources: list[FileSource]) -> ServedModel:
    columns = {name for name in model.schema.columns if model.schema.value_kind(name) == "time"}
    if model.served.history_length and model.schema.events.has_clock:
        columns.add(str(model.schema.events.order_column))
    schema = with_time_formats(spec, model.schema, sources, columns)
    if schema is model.schema:
        return model.served
    reopened = LoadedModel(model.folder, schema=schema)
    _catch_up(reopened)
    return reopened.served


def _scored_blocks(
    model: ServedModel, sources: list[FileSource], unknown: _UnknownShares
) -> Iterator[tuple[pa.Table, RowScores]]:
    """Rows as their file has them, with their scores. The first bad row ends it."""
    scorer = model.scorer
    wanted = list(model.input_columns)
    for chunk in chain.from_iterable(source.chunks() for source in sources):
        assert chunk.original is not None
        if chunk.unreadable:
            raise InputError(chunk.bad_rows({})[0].message)
        for start in range(0, len(chunk.table), ROWS_AT_ONCE):
            frame = Frame.of(chunk.table.slice(start, ROWS_AT_ONCE), wanted)
            encoded = model.encode(frame)
            if frame.problems:
                problems = {start + row: problem for row, problem in frame.problems.items()}
                raise InputError(chunk.bad_rows(problems)[0].message)
            scored = scorer.score(encoded)
            unknown.add(scored)
            yield chunk.original.slice(start, ROWS_AT_ONCE), scored


def _output_header(sources: list[FileSource], added: list[str]) -> dict[str, str]:
    """By folded name, each column as the first file spells it. It gives way to an `added` one."""
    header: dict[str, str] = {}
    for source in sources:
        for name in source.file_columns:
            header.setdefault(fold(name), name)
    for name in header.keys() & map(fold, added):
        free_name = f"input_{name}"
        while free_name in header:
            free_name = f"input_{free_name}"
        header[name] = free_name
    return header


def _with_scores(
    rows: pa.Table, header: dict[str, str], names: list[str], scores: list[np.ndarray]
) -> pa.Table:
    by_fold = dict(zip(map(fold, rows.column_names), rows.columns, strict=True))
    blank = pa.nulls(len(scores[0]), pa.string())
    columns = {name: by_fold.get(folded, blank) for folded, name in header.items()}
    return pa.table(columns | dict(zip(names, scores, strict=True)))
