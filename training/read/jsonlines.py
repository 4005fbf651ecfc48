"""JSON Lines. Numbers are kept as the text that they were written in."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from recommender.config.job import Format
from recommender.data.frame import fold
from training.read.chunk import Chunk, require_few_columns, rows_a_chunk, text_table
from training.read.datafile import DataFile
from training.read.text import line_blocks

_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda name: None)


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _parse_row(line: str) -> dict[str, str | None] | None:
    """None unless the line is one JSON object in valid text."""
    try:
        row = _DECODER.decode(line)
        texts = {name: _text(value) for name, value in row.items()}
        if "\\u" in line or not line.isascii():
            # Encoding raises on half a surrogate pair, which Arrow could not store.
            "".join(filter(None, [*texts, *texts.values()])).encode()
    except (ValueError, RecursionError, AttributeError):
        return None
    return texts


class JsonLinesReader:
    """Reads one JSON object a line. Its keys are the columns."""

    def __init__(self, file: DataFile, form: Format, expected: Collection[str]) -> None:
        self._file = file
        self._encoding = form.encoding
        names: dict[str, None] = {}
        # Writers leave out keys that have no value, so a column may first show far down.
        for block in line_blocks(file, form.encoding, 1 << 20):
            for line in block.split("\n"):
                names |= dict.fromkeys(_parse_row(line) or ())
            require_few_columns(file.name, len(names))
            if {fold(name) for name in expected} <= {fold(name) for name in names}:
                break
        self.columns = list(names)

    def chunks(self) -> Iterator[Chunk]:
        first_line = 1
        step = rows_a_chunk(len(self.columns))
        for block in line_blocks(self._file, self._encoding):
            texts = block.split("\n")[:-1]
            for start in range(0, len(texts), step):
                yield self._chunk(texts[start : start + step], first_line + start)
            first_line += len(texts)

    def _chunk(self, texts: list[str], first_line: int) -> Chunk:
        rows = []
        lines = []
        unreadable = []
        for number, text in enumerate(texts, first_line):
            row = _parse_row(text)
            if row is not None:
                rows.append(row)
                lines.append(number)
            elif text.strip():
                unreadable.append((number, "it is not one JSON object in valid text"))
        columns = [[row.get(name) for row in rows] for name in self.columns]
        table = text_table(self.columns, columns)
        return Chunk(table, self._file.name, np.array(lines, np.int64), unreadable)
