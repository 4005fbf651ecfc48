"""CSV and its kin. Arrow reads the well-formed blocks, and `RecordSplitter` the others."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from recommender.config.job import Format
from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from training.read.chunk import Chunk, require_few_columns, text_table
from training.read.datafile import DataFile
from training.read.dialect import sniff
from training.read.records import STAND_IN, RecordSplitter
from training.read.text import UNDECODABLE, line_blocks

_SAMPLE_BYTES = 1 << 18


class DelimitedReader:
    def __init__(
        self, file: DataFile, form: Format, columns: Sequence[str] | None, expected: Collection[str]
    ) -> None:
        self._file, self._encoding = file, form.encoding
        sample = next(line_blocks(file, form.encoding, _SAMPLE_BYTES), "")
        if "\x00" in sample[:1000]:
            raise InputError(f"{file.name} is not CSV, JSON Lines or Parquet. Export it as one.")
        self.dialect = sniff(sample, form, columns, expected)
        header = [name.strip() for name in columns or self.dialect.header]
        while header and not header[-1]:
            header.pop()
        require_few_columns(file.name, len(header))
        self.columns = [name or f"column_{place}" for place, name in enumerate(header, 1)]
        self._header = [fold(name) for name in header]
        self._named_by = "`columns` names" if columns else "the header has"

    def chunks(self) -> Iterator[Chunk]:
        if not self.columns:
            return
        blocks = line_blocks(self._file, self._encoding)
        head: list[str] = []
        for block in blocks:
            head += block.split("\n", self.dialect.skipped + 1 - len(head))
            if len(head) > self.dialect.skipped + 1:
                break
            head.pop()
        # The header goes through the strict path, which drops every line that repeats it.
        line, own = self.dialect.skipped + 1, head[self.dialect.skipped :]
        blocks = chain(filter(None, [own[0] + "\n", *own[1:]] if own else []), blocks)
        for block in blocks:
            if (table := self._quickly(block)) is not None:
                yield Chunk(table, self._file.name, np.arange(line, line + table.num_rows))
                line += table.num_rows
            else:
                chunk, count = self._strictly(block, blocks, line)
                yield chunk
                line += count

    def _quickly(self, block: str) -> pa.Table | None:
        """Arrow forgives stray quotes and cannot name a line, so it gets only rows beyond doubt."""
        separator = self.dialect.separator
        if len(separator.encode()) > 1:
            if '"' in block or STAND_IN in block:
                return None
            block, separator = block.replace(separator, STAND_IN), STAND_IN
        if UNDECODABLE in block or ('"' in block and not self._plainly_quoted(block)):
            return None
        try:
            table = csv.read_csv(
                pa.BufferReader(block.encode()),
                csv.ReadOptions(column_names=self.columns, use_threads=False, block_size=1 << 27),
                csv.ParseOptions(delimiter=separator),
                csv.ConvertOptions(column_types=dict.fromkeys(self.columns, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != block.count("\n"):
            return None
        # Rows that begin as an empty row or a second header would are looked at one by one.
        firsts = [fold(value.lstrip("\ufeff")) for value in self._suspects(table.column(0))]
        if "" in firsts or self._header[0] in firsts:
            suspects = pc.is_in(table.column(0), pa.array(self._suspects(table.column(0))))
            rows = zip(*(column.to_pylist() for column in table.filter(suspects)), strict=True)
            if any(self._is_no_row(list(row)) for row in rows):
                return None
        return table

    def _suspects(self, column: pa.ChunkedArray) -> list[str]:
        words = [re.escape(word) for word in self._header[0].split("_")]
        pattern = rf"^[\s\x{{feff}}]*({r'[_ ]+'.join(words)})?\s*$"
        found = column.filter(pc.match_substring_regex(column, pattern, ignore_case=True))
        return list(found.unique().to_pylist())

    def _plainly_quoted(self, block: str) -> bool:
        if self.dialect.backslashes and "\\" in block:
            return False
        mark = f"\\x{ord(self.dialect.separator):02x}"
        field = f'("([^"\\n]|"")*"|[^"{mark}\\n]*)'
        pattern = f"\\A({field}({mark}{field})*\\n)*\\z"
        return bool(pc.match_substring_regex(pa.array([block]), pattern)[0].as_py())

    def _is_no_row(self, fields: list[str]) -> bool:
        if not "".join(fields).strip():
            return True
        if fold(fields[0].lstrip("\ufeff")) != self._header[0]:
            return False
        return [fold(field) for field in fields[1 : len(self._header)]] == self._header[1:]

    def _fits(self, fields: list[str]) -> bool:
        width = len(self.columns)
        return len(fields) >= width and not "".join(fields[width:]).strip()

    def _strictly(self, block: str, blocks: Iterator[str], line: int) -> tuple[Chunk, int]:
        splitter = RecordSplitter(
            block.split("\n")[:-1],
            self.dialect.separator,
            self.dialect.backslashes,
            more=lambda: next(blocks, "").split("\n")[:-1],
        )
        rows, lines, unreadable, width = [], [], [], len(self.columns)
        for record in splitter.records(self._fits):
            if record.problem:
                unreadable.append((line + record.line, record.problem))
            elif self._is_no_row(record.fields):
                continue
            elif self._fits(record.fields):
                rows.append(record.fields[:width])
                lines.append(line + record.line)
            else:
                text = quoted(splitter.lines[record.line])
                why = f"{text} has {len(record.fields)} values, but {self._named_by} {width}"
                unreadable.append((line + record.line, why))
        table = text_table(self.columns, list(zip(*rows, strict=True)) or [()] * width)
        chunk = Chunk(table, self._file.name, np.array(lines, np.int64), unreadable)
        return chunk, len(splitter.lines)
