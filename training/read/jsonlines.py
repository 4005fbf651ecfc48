"""Records as JSON objects, one a line. Numbers are kept as the text that they were written in."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from recommender.config.job import Format
from recommender.data.frame import fold
from training.read.chunk import Chunk, require_few_columns, rows_a_chunk, text_table
from training.read.compression import BLOCK_BYTES
from training.read.datafile import DataFile
from training.read.text import HEADER_BYTES, has_undecodable_bytes, line_blocks
from training.read.text_reader import TextReader

DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda name: None)
_MAX_LITERAL = 1 << 20  # Python's parser takes a hundred times the text's size

Record = dict[str, str | None]
NumberedRecords = list[tuple[int, Record | None]]
"""Each with its line. None stands for something that is no record."""


def cell_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def as_record(value: Any) -> Record | None:
    """None unless it is an object in valid text. Arrow could not store half a surrogate pair."""
    if not isinstance(value, dict):
        return None
    record = {name: cell_text(member) for name, member in value.items()}
    if has_undecodable_bytes("".join(filter(None, [*record, *record.values()]))):
        return None
    return record


def parse_line(line: str) -> Record | None:
    """Some data sets that are called JSON hold what Python prints for a dict."""
    try:
        if line.startswith("{'") and len(line) <= _MAX_LITERAL:
            line = json.dumps(ast.literal_eval(line))
        return as_record(DECODER.decode(line))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


class JsonLinesReader(TextReader):
    """The records' keys are the columns."""

    def __init__(self, file: DataFile, form: Format, expected: Collection[str]) -> None:
        super().__init__(file, form)
        self._unit = "line"
        names: dict[str, None] = {}
        # Writers leave out keys that have no value, so a column may first show far down.
        for records, _ in self._blocks(self._header_encoding, HEADER_BYTES):
            for _, record in records:
                names |= dict.fromkeys(record or ())
            require_few_columns(file.name, len(names))
            if all(are_within(expected, names)):
                break
        self.columns = list(names)

    def _blocks(self, encoding: str, size: int) -> Iterator[tuple[NumberedRecords, int]]:
        """Yield the records in about each `size` bytes, and the number of the last line."""
        end = 0
        for block in line_blocks(self._file, encoding, size):
            texts = block.split("\n")[:-1]
            lines = enumerate(texts, end + 1)
            end += len(texts)
            yield [(number, parse_line(text)) for number, text in lines if text.strip()], end

    def chunks(self) -> Iterator[Chunk]:
        step = rows_a_chunk(len(self.columns))
        for records, end in self._blocks(self._encoding, BLOCK_BYTES):
            for start in range(0, max(1, len(records)), step):
                yield replace(self._chunk(records[start : start + step]), end=end)

    def _chunk(self, records: NumberedRecords) -> Chunk:
        rows = [record for _, record in records if record is not None]
        lines = [number for number, record in records if record is not None]
        reason = "it is not one JSON object in valid text"
        unreadable = [(number, reason) for number, record in records if record is None]
        table = text_table(self.columns, [[row.get(name) for row in rows] for name in self.columns])
        return Chunk(table, self._file.name, np.array(lines, np.int64), unreadable, self._unit)


def columns_behind(path: str) -> set[str]:
    """The folded names of the columns that it could be, or be a dotted path into."""
    path = fold(path)
    return {path, *(path[: step.start()] for step in re.finditer(r"\.|\[]", path))}


def are_within(paths: Iterable[str], columns: Iterable[str]) -> list[bool]:
    folded = set(map(fold, columns))
    return [not folded.isdisjoint(columns_behind(path)) for path in paths]
