"""Reads JSON Lines: one object per line. Numbers are kept as the text that the file has."""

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
_MAX_LITERAL = 1 << 20  # Python's parser needs about 100 times the text's size in memory

Record = dict[str, str | None]
NumberedRecords = list[tuple[int, Record | None]]
"""Pairs of a line number and its record. The record is None if the line is not a valid one."""


def cell_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def as_record(value: Any) -> Record | None:
    """Return a JSON object as a record of texts, or None for any other value.

    An object that contains a lone surrogate also gives None, because Arrow cannot store it.
    """
    if not isinstance(value, dict):
        return None
    record = {name: cell_text(member) for name, member in value.items()}
    if has_undecodable_bytes("".join(filter(None, [*record, *record.values()]))):
        return None
    return record


def parse_line(line: str) -> Record | None:
    """Return the line's record, or None if it is invalid.

    The `repr` of a Python dict is accepted too, because some "JSON" data sets are written that way.
    """
    try:
        if line.startswith("{'") and len(line) <= _MAX_LITERAL:
            line = json.dumps(ast.literal_eval(line))
        return as_record(DECODER.decode(line))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


class JsonLinesReader(TextReader):
    """Reads a JSON Lines file. The records' keys are the columns."""

    def __init__(self, file: DataFile, form: Format, expected: Collection[str]) -> None:
        super().__init__(file, form)
        self._unit = "line"
        names: dict[str, None] = {}
        # Writers leave out keys that have no value, so a column may first appear late in the file.
        for records, _ in self._blocks(self._header_encoding, HEADER_BYTES):
            for _, record in records:
                names |= dict.fromkeys(record or ())
            require_few_columns(file.name, len(names))
            if all(are_within(expected, names)):
                break
        self.columns = list(names)

    def _blocks(self, encoding: str, size: int) -> Iterator[tuple[NumberedRecords, int]]:
        """Yield the records of each block of about `size` bytes, and its last line's number."""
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
    """Return the folded names of the columns that could hold `path`: itself and its prefixes.

    For `a.b[].c`, they are `a`, `a.b`, `a.b[]` and `a.b[].c`.
    """
    path = fold(path)
    return {path, *(path[: step.start()] for step in re.finditer(r"\.|\[]", path))}


def are_within(paths: Iterable[str], columns: Iterable[str]) -> list[bool]:
    folded = set(map(fold, columns))
    return [not folded.isdisjoint(columns_behind(path)) for path in paths]
