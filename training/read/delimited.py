"""Reads CSV, TSV and the like. Arrow parses well-formed blocks, and `RecordSplitter` the rest."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from recommender.config.job import Format
from recommender.data.frame import fold
from recommender.errors import InputError, counted, quoted
from training.read.chunk import Chunk, require_few_columns, text_table
from training.read.datafile import DataFile
from training.read.dialect import sniff
from training.read.records import STAND_IN, RecordSplitter
from training.read.spaces import with_single_spaces
from training.read.text import has_undecodable_bytes, line_blocks
from training.read.text_reader import TextReader

_SAMPLE_BYTES = 1 << 18


class DelimitedReader(TextReader):
    """Reads a delimited text file, and reports each malformed row by its line."""

    def __init__(
        self, file: DataFile, form: Format, columns: Sequence[str] | None, expected: Collection[str]
    ) -> None:
        """Detect the file's dialect and read its header.

        `columns` names the columns of a file without a header. Otherwise the `expected` column
        names help to locate the header.
        """
        super().__init__(file, form)
        sample = next(line_blocks(file, self._header_encoding, _SAMPLE_BYTES), "")
        if "\x00" in sample[:1000]:
            raise InputError(f"{file.name} is in no format that can be read. Export it as CSV.")
        self.dialect = sniff(file.name, sample, form, columns, expected)
        header = [name.strip() for name in columns or self.dialect.header]
        while header and not header[-1]:
            header.pop()
        require_few_columns(file.name, len(header))
        self.columns = [name or f"column_{place}" for place, name in enumerate(header, 1)]
        self._folded_header = [fold(name) for name in header]
        self._named_by = "`columns` names" if columns else "the header has"

    def chunks(self) -> Iterator[Chunk]:
        if not self.columns:
            return
        span = self._file.span or range(self._file.size)
        skipped = 0 if span.start else self.dialect.skipped
        totals: list[str] = []
        blocks = self._blocks_below(skipped)
        if span.stop == self._file.size:
            blocks = self._without_totals(blocks, totals)
        line = skipped + 1
        for block in blocks:
            table = self._read_with_arrow(block)
            if table is not None:
                chunk = Chunk(table, self._file.name, np.arange(line, line + table.num_rows))
                line += table.num_rows
            else:
                chunk, line_count = self._read_strictly(block, blocks, line)
                line += line_count
            yield replace(chunk, end=line - 1, totals_rows=len(totals))

    def _without_totals(self, blocks: Iterator[str], totals: list[str]) -> Iterator[str]:
        """Move a last line such as `Total,,1250` into `totals`, unless other rows start like it."""
        last = next(blocks, "")
        for block in blocks:
            yield last
            last = block
        mark = re.escape(self.dialect.separator)
        label = rf'^[{mark}"]*(grand |sub)?(totals?|sum|summe|gesamt(summe|ergebnis)?):?"?{mark}'
        above, feed, line = last.rstrip(f"\n {self.dialect.separator}").rpartition("\n")
        is_totals = re.fullmatch(rf'(?i){label}[{mark}"\d\s.,%$£€()+-]*', line)
        if is_totals and not re.search(f"(?im){label}", above):
            totals.append(line)
            last = above + feed or "\n"
        if last:
            yield last

    def _blocks_below(self, to_skip: int) -> Iterator[str]:
        """Yield the file's blocks after `to_skip` lines, with the header as a block of its own.

        Header lines are dropped by the slow, strict parser, so this keeps the rows below the header
        on the fast path.
        """
        blocks = line_blocks(self._file, self._encoding)
        if self.dialect.has_runs_of_spaces:
            blocks = map(with_single_spaces, blocks)
        for block in blocks:
            *lines, rest = block.split("\n", to_skip + 1)
            if len(lines) > to_skip:
                yield lines[to_skip] + "\n"
                if rest:
                    yield rest
                break
            to_skip -= len(lines)
        yield from blocks

    def _read_with_arrow(self, block: str) -> pa.Table | None:
        """Parse a block on the fast path, or return None if it needs the strict parser.

        Arrow tolerates stray quotes and cannot report line numbers, so it is used only for
        well-formed rows.
        """
        separator = self.dialect.separator
        if len(separator.encode()) > 1:
            if '"' in block or STAND_IN in block:
                return None
            block = block.replace(separator, STAND_IN)
            separator = STAND_IN
        if has_undecodable_bytes(block) or ('"' in block and not self._has_standard_quoting(block)):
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
        if table.num_rows != block.count("\n") or self._has_blank_or_header_row(table):
            return None
        return table

    def _has_blank_or_header_row(self, table: pa.Table) -> bool:
        """Return whether any row is blank or repeats the header.

        For speed, a row is checked in full only if its first cell is blank or is the first column's
        name.
        """
        first_column = table.column(0)
        first_name = self._folded_header[0]
        name_pattern = "[_ ]+".join(re.escape(word) for word in first_name.split("_"))
        pattern = rf"^[\s\x{{feff}}]*({name_pattern})?\s*$"
        matches = pc.match_substring_regex(first_column, pattern, ignore_case=True)
        first_cells = first_column.filter(matches).unique().to_pylist()
        if not any(fold(cell.lstrip("\ufeff")) in ("", first_name) for cell in first_cells):
            return False
        rows = zip(*(column.to_pylist() for column in table.filter(matches)), strict=True)
        return any(self._is_blank_or_header(list(row)) for row in rows)

    def _has_standard_quoting(self, block: str) -> bool:
        """Return whether every field is unquoted or quoted as in RFC 4180, and is on one line."""
        if self.dialect.backslashes and "\\" in block:
            return False
        mark = f"\\x{ord(self.dialect.separator):02x}"
        field = f'("([^"\\n]|"")*"|[^"{mark}\\n]*)'
        pattern = f"\\A({field}({mark}{field})*\\n)*\\z"
        return bool(pc.match_substring_regex(pa.array([block]), pattern)[0].as_py())

    def _is_blank_or_header(self, fields: list[str]) -> bool:
        if not "".join(fields).strip():
            return True
        if fold(fields[0].lstrip("\ufeff")) != self._folded_header[0]:
            return False
        other_fields = fields[1 : len(self._folded_header)]
        return [fold(field) for field in other_fields] == self._folded_header[1:]

    def _fits(self, fields: list[str]) -> bool:
        """Return whether there is a field for each column, and any extra fields are blank."""
        width = len(self.columns)
        return len(fields) >= width and not "".join(fields[width:]).strip()

    def _read_strictly(self, block: str, blocks: Iterator[str], line: int) -> tuple[Chunk, int]:
        """Parse a block with `RecordSplitter`, and return the chunk and the number of lines read.

        A quoted value may continue into later `blocks`, which are then consumed too.
        """
        splitter = RecordSplitter(
            block.split("\n")[:-1],
            self.dialect.separator,
            self.dialect.backslashes,
            more=lambda: next(blocks, "").split("\n")[:-1],
        )
        width = len(self.columns)
        rows = []
        lines = []
        unreadable = []
        for record in splitter.records(self._fits):
            if record.problem:
                unreadable.append((line + record.line, record.problem))
            elif self._is_blank_or_header(record.fields):
                continue
            elif self._fits(record.fields):
                rows.append(record.fields[:width])
                lines.append(line + record.line)
            else:
                text = quoted(splitter.lines[record.line])
                values = counted(len(record.fields), "value")
                why = f"{text} has {values}, but {self._named_by} {width}"
                unreadable.append((line + record.line, why))
        columns = list(zip(*rows, strict=True)) if rows else [()] * width
        table = text_table(self.columns, columns)
        chunk = Chunk(table, self._file.name, np.array(lines, np.int64), unreadable)
        return chunk, len(splitter.lines)
