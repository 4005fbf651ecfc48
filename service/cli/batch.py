"""`shardrec predict`: a model's scores for a whole file."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from recommender.data.frame import Frame, fold
from recommender.errors import InputError, counted, percent, quoted
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.models.protocols import RowScores
from recommender.tasks import HERE, Tasks
from service.cli.batch_model import BatchModel
from service.cli.output import write_rows
from service.registry.loaded import LoadedModel
from training.ingest.later_files import open_for_version, with_time_formats
from training.read.chunk import text_table
from training.read.paths import DataRoot
from training.read.source import FileSource
from training.read.staging import Staging

_ROWS_A_TASK = 1 << 18
_MOST_ROWS_A_TASK = 1 << 21
_Block = tuple[pa.Table, RowScores]


def predict(
    tasks: Tasks,
    batch_model: BatchModel,
    pattern: str,
    output: str | None,
    spreadsheet: bool,
    as_json: bool,
) -> None:
    model = batch_model.loaded
    unknown = _UnknownShares()
    with Staging(DataRoot(Path.cwd())) as staging:
        sources = _open(staging, pattern, model)
        blocks = map(
            unknown.add, _all_blocks(tasks, _for_these_files(batch_model, sources), sources)
        )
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
    """Counts, per feature, the rows whose value is missing or unknown to the model."""

    def __init__(self) -> None:
        self._rows = 0
        self._unknown: Counter[str] = Counter()

    def add(self, block: _Block) -> _Block:
        _, scored = block
        self._rows += len(scored.scores)
        for name, is_unknown in scored.unknown.items():
            self._unknown[name] += int(np.broadcast_to(is_unknown, len(scored.scores)).sum())
        return block

    def report(self) -> None:
        shares = [
            f"{quoted(name)} in {percent(count / self._rows)}"
            for name, count in self._unknown.most_common()
            if count
        ]
        if shares:
            rows = counted(self._rows, "row")
            print(f"Of {rows}, missing or unknown: {', '.join(shares)}.", file=sys.stderr)


def _print_reply(model: LoadedModel, blocks: Iterator[_Block]) -> None:
    whole = model.predictor.predict([])
    for _, scored in blocks:
        whole.extend(model.predictor.prediction(scored))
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


def _for_these_files(batch_model: BatchModel, sources: list[FileSource]) -> BatchModel:
    model = batch_model.loaded
    columns = {name for name in model.schema.columns if model.schema.value_kind(name) == "time"}
    if model.served.reads_events and model.schema.events.has_clock:
        columns.add(str(model.schema.events.order_column))
    return batch_model.with_schema(with_time_formats(model.spec, model.schema, sources, columns))


def _all_blocks(tasks: Tasks, model: BatchModel, sources: list[FileSource]) -> Iterator[_Block]:
    """Yield blocks of the original rows with their scores. Raise at the first bad row."""
    if tasks is HERE:
        for source in sources:
            yield from _scored_blocks(model, source)
        return
    cut = [source.pieces(1 + source.estimated_rows // _ROWS_A_TASK) for source in sources]
    # A task returns its rows all at once, so a large file that cannot be split is scored locally.
    cut = [
        pieces if source.estimated_rows <= _MOST_ROWS_A_TASK * len(pieces) else []
        for source, pieces in zip(sources, cut, strict=True)
    ]
    results = tasks.stream("predict", partial(_scored_piece, model), list(chain(*cut)))
    for source, pieces in zip(sources, cut, strict=True):
        done = 0
        is_whole = bool(pieces)
        for blocks in islice(results, len(pieces)):
            is_whole &= blocks is not None
            if is_whole and blocks:
                yield from blocks
                done += sum(len(rows) for rows, _ in blocks)
        if not is_whole:
            # Read from the start: a piece cannot tell a bad row's line number, or whether the
            # file was split inside a quoted value.
            print(f"{source.file.name} is scored on this node alone.", file=sys.stderr)
            yield from _scored_blocks(model, source, skipped=done)


def _scored_piece(model: BatchModel, piece: FileSource) -> list[_Block] | None:
    with suppress(InputError):
        return list(_scored_blocks(model, piece))
    return None


def _scored_blocks(
    batch_model: BatchModel, source: FileSource, skipped: int = 0
) -> Iterator[_Block]:
    model = batch_model.loaded.served
    scorer = model.scorer
    wanted = list(model.input_columns)
    for chunk in source.chunks():
        assert chunk.original is not None
        if chunk.unreadable:
            raise InputError(chunk.bad_rows({})[0].message)
        for start in range(skipped, len(chunk.table), ROWS_AT_ONCE):
            frame = Frame.of(chunk.table.slice(start, ROWS_AT_ONCE), wanted)
            encoded = model.encode(frame)
            if frame.problems:
                problems = {start + row: problem for row, problem in frame.problems.items()}
                raise InputError(chunk.bad_rows(problems)[0].message)
            yield chunk.original.slice(start, ROWS_AT_ONCE), scorer.score(encoded)
        skipped = max(0, skipped - len(chunk.table))


def _output_header(sources: list[FileSource], added: list[str]) -> dict[str, str]:
    """Map each column's folded name to its spelling in the first file that has it.

    A column whose name clashes with one in `added` gets the prefix `input_`.
    """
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
