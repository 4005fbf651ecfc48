"""Reads JSON other than JSON Lines: an array, indented objects, or one object that is a table."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, Self

from recommender.config.job import Format
from recommender.errors import InputError
from training.read.datafile import DataFile
from training.read.jsonlines import (
    DECODER,
    JsonLinesReader,
    NumberedRecords,
    are_within,
    as_record,
    parse_line,
)
from training.read.text import text_blocks

MAX_VALUE_BYTES = 256 << 20
_GAP = re.compile(r"[\s,\ufeff]*")
_RECORDS_AT_ONCE = 1 << 15


def is_json(start: str) -> bool:
    """Return whether `start`, the beginning of a file's text, looks like JSON."""
    return "".join(start[:2000].split()).startswith(('{"', "{'", "{}", "[{", "[]"))


def is_json_lines(start: str) -> bool:
    """Return whether the JSON that begins with `start` has one object per line.

    A single line is left to `JsonDocumentReader`, because it may hold a whole table.
    """
    lines = [line.rstrip() for line in re.split("[\r\n]", start) if line.strip()][:20]
    if not lines[0].lstrip().startswith("{") or lines[0].strip() == "{":
        return False
    if lines[0].startswith("{'"):
        return True
    return len(lines) > 1 and any(parse_line(line) is not None for line in lines)


class JsonDocumentReader(JsonLinesReader):
    """Reads a JSON document. An array is streamed by member, and an object is loaded whole."""

    def __init__(self, file: DataFile, form: Format, expected: Collection[str]) -> None:
        self._expected = expected
        super().__init__(file, form, expected)
        self._unit = "record"

    def pieces(self, count: int) -> list[Self]:
        return [self]

    def _blocks(self, encoding: str, size: int) -> Iterator[tuple[NumberedRecords, int]]:
        records: NumberedRecords = []
        characters = 0
        for number, value in enumerate(self._rows(encoding, size), 1):
            record = as_record(value)
            records.append((number, record))
            characters += sum(len(text) for text in (record or {}).values() if text)
            if len(records) >= _RECORDS_AT_ONCE or characters >= size:
                yield records, 0
                records = []
                characters = 0
        yield records, 0

    def _rows(self, encoding: str, size: int) -> Iterator[Any]:
        scanner = _ValueScanner(self._file, text_blocks(self._file, encoding, size))
        values = scanner.values()
        first_two = list(islice(values, 2))
        if len(first_two) == 1 and not scanner.has_met_array:
            return iter(self._rows_of_object(first_two[0]))
        return chain(first_two, values)

    def _rows_of_object(self, document: dict[str, Any]) -> list[Any]:
        """Return the rows of a document that is one object.

        This supports the layouts of pandas' `to_json` and `to_dict`, and an API reply that wraps a
        list of rows.
        """
        members = list(document.values())
        if isinstance(document.get("columns"), list) and _are_all(document.get("data"), list):
            return [
                dict(zip(map(str, document["columns"]), row, strict=False))
                for row in document["data"]
            ]
        names_a_column = any(are_within(self._expected, document))
        if _are_all(members, dict):
            if names_a_column or _is_by_column(document):
                labels = dict.fromkeys(label for column in members for label in column)
                return [{name: document[name].get(label) for name in document} for label in labels]
            return self._keyed_rows(document)
        tables = [member for member in members if _are_all(member, dict)]
        if len(tables) == 1 and not names_a_column:
            return list(tables[0])
        if _are_all(members, list):
            if tables or len(set(map(len, members))) > 1 or not _are_names(document):
                raise InputError(
                    f"{self._file.name} is one JSON object with a list for each key, such as a "
                    "user or a table. Write an object for each row, in an array or one per line."
                )
            return [dict(zip(document, row, strict=True)) for row in zip(*members, strict=True)]
        return [document]

    def _keyed_rows(self, document: dict[str, dict[str, Any]]) -> list[Any]:
        """Return a row for each key. The key goes into the column that a join expects, or `id`."""
        fields = {name for row in document.values() for name in row}
        names = [*(self._expected if len(self._expected) == 1 else ()), "id", "key"]
        column = next((name for name in names if not any(are_within([name], fields))), "key")
        return [{column: key} | row for key, row in document.items()]


def _are_all(members: Any, kind: type) -> bool:
    return isinstance(members, list) and bool(members) and all(isinstance(m, kind) for m in members)


def _are_names(keys: Collection[str]) -> bool:
    """Return whether the keys look like column names. Ids are many, or all end in a digit."""
    return len(keys) <= 200 and sum(key[-1:].isdigit() for key in keys) < len(keys)


def _is_by_column(document: dict[str, dict[str, Any]]) -> bool:
    inner = next(iter(document.values()))
    if _are_names(document) == _are_names(inner):
        return len(inner) > len(document)
    return _are_names(document)


class _ValueScanner:
    """Feeds `json`'s decoder from blocks of text, so that one value at a time is in memory."""

    def __init__(self, file: DataFile, blocks: Iterator[str]) -> None:
        self._file = file
        self._blocks = blocks
        self._text = ""
        self._position = 0
        self._lines_before = 0
        self.has_met_array = False

    def values(self) -> Iterator[Any]:
        """Yield the top-level values, with each top-level array replaced by its members."""
        is_in_array = False
        while self._skip_gap():
            if self._text[self._position] == ("]" if is_in_array else "["):
                is_in_array = not is_in_array
                self.has_met_array = True
                self._position += 1
            else:
                yield self._decode()
        if is_in_array:
            raise self._file.damaged()

    def _skip_gap(self) -> bool:
        """Skip whitespace and commas, and return False at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._position)
            assert gap is not None
            self._position = gap.end()
            if self._position < len(self._text):
                return True
            if not self._read_more():
                return False

    def _decode(self) -> Any:
        while True:
            try:
                value, self._position = DECODER.raw_decode(self._text, self._position)
                return value
            except RecursionError:
                raise InputError(f"{self._file.name} is JSON that is nested too deeply.") from None
            except json.JSONDecodeError as error:
                line = self._lines_before + error.lineno
                # A value cut off by the block's end fails near that end, or in its last string.
                may_be_cut = len(self._text) - error.pos < 16 or "Unterminated" in error.msg
                if not (may_be_cut and self._read_more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                    message = f"{self._file.name}, line {line}: it is not valid JSON ({reason})."
                    raise InputError(message) from None

    def _read_more(self) -> bool:
        """Read more text, and return whether there was any.

        The undecoded text at least doubles, so that decoding a long value takes linear time.
        """
        self._lines_before += self._text.count("\n", 0, self._position)
        pieces = [self._text[self._position :]]
        length = len(pieces[0])
        if length > MAX_VALUE_BYTES:
            raise InputError(
                f"{self._file.name} has a JSON object of more than {MAX_VALUE_BYTES >> 20} MiB. "
                "Write an object for each row, in an array or one per line."
            )
        wanted = min(2 * length, MAX_VALUE_BYTES)
        for block in self._blocks:
            pieces.append(block)
            length += len(block)
            if length > wanted:
                break
        self._text = "".join(pieces)
        self._position = 0
        return len(pieces) > 1
