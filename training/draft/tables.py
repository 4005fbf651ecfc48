"""Groups the files given to `init` into tables, and names the columns of headerless files."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recommender.config.job import Format, Query
from recommender.errors import InputError, counted, quoted
from training.draft.document import Draft
from training.draft.paths import leaf_paths
from training.read.compression import raw_blocks
from training.read.datafile import DataFile
from training.read.delimited import DelimitedReader
from training.read.jsonlines import JsonLinesReader
from training.read.patterns import has_wildcard
from training.read.source import FileSource, ReadOptions, open_reader
from training.read.staging import Staging, is_path_into_file

MAX_SIDE_TABLES = 16
_MOST_LISTED_FILES = 10


@dataclass(frozen=True)
class HeaderChoices:
    """What the user has specified about each table's header, keyed by the table's path."""

    has_header: Mapping[str, bool] = field(default_factory=dict)
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    """Names for the columns of a table that has no header."""
    named: Sequence[str] = ()
    """Columns that were given a role. A first row that holds one of them is a header."""

    def names_for(self, path: str | Query, file: DataFile) -> list[str] | None:
        """Return names for the columns of a file without a header, or None if it has one."""
        name = path if isinstance(path, str) else ""
        if name in self.columns:
            given, found = self.columns[name], _names_if_headless(file, (), is_certain=True)
            if found and len(found) != len(given):
                message = f"{file.name} has {counted(len(found), 'column')}. Give a name for each."
                raise InputError(message, "columns")
            return given
        has_header = self.has_header.get(name)
        return None if has_header else _names_if_headless(file, self.named, has_header is False)


@dataclass(frozen=True)
class Table:
    """Files that hold one kind of row, and the paths or queries that named them."""

    paths: list[str | Query]
    sources: list[FileSource]
    made_up_names: list[str] | None
    """The column names of a table without a header, or None if it has one."""

    @property
    def name(self) -> str:
        return self.paths[0] if isinstance(self.paths[0], str) else "the query"

    @property
    def is_named_by_sheet(self) -> bool:
        return any(each.file.sheet and each.file.name == self.name for each in self.sources[:1])

    @property
    def subject(self) -> str:
        """A name that hints at what the rows are: the file's, or that of the queried table."""
        path = self.paths[0]
        if isinstance(path, Query):
            return " ".join(re.findall(r"\bfrom\s+(\S+)", path.sql, re.IGNORECASE)[:1])
        return PurePosixPath(path).name

    @property
    def written_paths(self) -> Any:
        """The paths in the form that a job file uses: a single value or a list."""
        paths = [path if isinstance(path, str) else path.model_dump() for path in self.paths]
        return paths if len(paths) > 1 else paths[0]

    def first_rows(self, count: int) -> pa.Table | None:
        """Return up to `count` rows of the first file that has any."""
        for source in self.sources:
            parts, rows = [], 0
            for chunk in source.chunks():
                parts.append(chunk.table)
                rows += len(chunk.table)
                if rows >= count:
                    break
            if rows:
                return pa.concat_tables(parts, promote_options="default").slice(0, count)
        return None

    @property
    def has_numbered_columns(self) -> bool:
        return self.made_up_names is not None and all(map(is_numbered, self.made_up_names))

    def short_name(self, folder: str = "") -> str:
        """Return a name for a model: that of the file, or of the folder that holds the files.

        Files that lie directly in the data root give the common stem of their names, or else
        `folder`.
        """
        path = self.paths[0]
        if isinstance(path, Query):
            stem = path.connection
        elif self.is_named_by_sheet:
            stem = PurePosixPath(path).parent.stem
        else:
            named = PurePosixPath(path).parent if len(self.paths) > 1 else PurePosixPath(path)
            fixed = [part for part in named.parts if not has_wildcard(part)]
            files = [PurePosixPath(each.file.name).name.split(".")[0] for each in self.sources]
            stems = {re.sub(r"[-_ ]*\d.*", "", file) for file in files}
            shared = stems.pop() if len(stems) == 1 else ""
            stem = fixed[-1].split(".")[0] if fixed else shared or folder or files[0]
        return re.sub(r"[^A-Za-z0-9_-]+", "-", stem).strip("-_")[:64] or "model"

    def format(self, missing: list[str]) -> dict[str, Any]:
        """Return the table's `format` options.

        The sheet is named, so that the job still reads the same one if the workbook gains a sheet.
        """
        named = {path for path in self.paths if isinstance(path, str)}
        files = [source.file for source in self.sources]
        sheets = {file.sheet for file in files if file.sheet is None or file.name not in named}
        form = {"sheet": sheets.pop() if len(sheets) == 1 else None, "missing": missing}
        return {key: value for key, value in form.items() if value}


def is_numbered(column: str) -> bool:
    """Return whether this is a name that a column gets when its file has no header."""
    return re.fullmatch(r"column_\d+", column) is not None


def open_tables(
    staging: Staging, paths: Sequence[str | Query], key: str, headers: HeaderChoices, draft: Draft
) -> list[Table]:
    """Return the tables in the order of their paths. Files with the same columns are one table."""
    tables: list[Table] = []
    for path in paths:
        files = staging.files([path], key)
        for table in _tables_of(path, files, headers, tables[-1] if tables else None, draft):
            earlier = next((each for each in tables if _are_one_table(each, table)), None)
            if earlier is None:
                tables.append(table)
            else:
                earlier.paths.extend(table.paths)
                earlier.sources.extend(table.sources)
    for table in tables:
        if not table.sources:
            raise InputError(f"{table.name} has no rows.")
        for source in table.sources:
            _require_one_table(table, source)
    if len(tables) > 1 + MAX_SIDE_TABLES:
        raise InputError(f"names more than {MAX_SIDE_TABLES} side tables.", key)
    return tables


def _tables_of(
    path: str | Query,
    files: list[DataFile],
    headers: HeaderChoices,
    earlier: Table | None,
    draft: Draft,
) -> list[Table]:
    """Return one table, or those of an archive or a workbook with the largest first."""
    sheets = [file for file in files if file.sheet is not None]
    books = [list(group) for _, group in groupby(sheets, lambda file: file.name.rpartition("/")[0])]
    if len(books) == len(sheets):
        whole = _open_table(path, files, headers, earlier)
        is_one = all(_have_one_layout(whole.sources[0], each) for each in whole.sources)
        return [whole] if is_one else _tables_in_archive(path, files, headers, draft) or [whole]
    longest = [max(book, key=_count_lines) for book in books]
    if len(books) > 1 or len(sheets) < len(files) or not is_path_into_file(sheets[0].name):
        draft.remark(f"Of each workbook in {path}, only the longest sheet is read.")
        files = [file for file in files if file.sheet is None or file in longest]
        return [_open_table(path, files, headers, earlier)]

    main = _open_table(longest[0].name, longest, headers, earlier)
    tables = []
    for sheet in sheets:
        try:
            table = _open_table(sheet.name, [sheet], headers, main)
            if table.first_rows(1) is not None:
                tables.append(table)
        except InputError as error:  # the sheet may be a report or a note, not a table
            draft.remark(f"A sheet is left out: {error}")
    tables.sort(key=lambda table: table.name != main.name and not _are_one_table(main, table))
    return tables or [main]


def _tables_in_archive(
    path: str | Query, files: list[DataFile], headers: HeaderChoices, draft: Draft
) -> list[Table]:
    """Return a table for each member of one archive, or nothing if the path names something else.

    Members whose names differ only in their digits, as daily files do, are one table.
    """
    prefix = f"{path}/"
    if not (is_path_into_file(prefix) and all(file.name.startswith(prefix) for file in files)):
        return []
    by_pattern: dict[str, list[DataFile]] = {}
    for file in files:
        pattern = re.sub(r"\d+", "[0-9]*", file.name.removeprefix(prefix))
        by_pattern.setdefault(prefix + pattern, []).append(file)
    if len(by_pattern) > 1 + MAX_SIDE_TABLES:
        return []
    tables = []
    for pattern, members in by_pattern.items():
        try:
            name = pattern if len(members) > 1 else members[0].name
            tables.append(_open_table(name, members, headers, None))
        except InputError as error:  # an archive may also hold pictures and documents
            draft.remark(f"A file in the archive is left out: {error}")
    tables = [table for table in tables if table.sources]
    return sorted(tables, key=lambda table: -sum(source.size for source in table.sources))


def _count_lines(file: DataFile) -> int:
    return sum(block.count(b"\n") for block in raw_blocks(file))


def _are_one_table(one: Table, other: Table) -> bool:
    """Return whether two paths belong to one table, as when a shell has expanded a glob."""
    shapes = {re.sub(r"\d+", "0", table.name) for table in (one, other)}
    are_sheets = one.is_named_by_sheet or other.is_named_by_sheet  # Sheet1, Sheet2
    if len(shapes) == 1 and isinstance(one.paths[0], str) and not are_sheets:
        return True
    if not (one.sources and other.sources) or one.made_up_names:
        return False
    return set(one.sources[0].columns) == set(other.sources[0].columns)


def _open_table(
    path: str | Query, files: list[DataFile], headers: HeaderChoices, earlier: Table | None
) -> Table:
    """Open the files as a table. Columns are spelt as in the `earlier` table or the first file."""
    files = [file for file in files if file.size]
    names = headers.names_for(path, files[0]) if files else None
    spellings = earlier.sources[0].columns if earlier and earlier.sources else []
    sources: list[FileSource] = []
    for file in files:
        source = FileSource(file, ReadOptions(columns=names, spellings=spellings))
        if source.columns and not sources:
            paths = leaf_paths(source, headers.named)
            spellings = [*source.columns, *paths, *spellings]
            if paths:
                source = FileSource(file, ReadOptions(columns=names, spellings=spellings))
        if source.columns:
            sources.append(source)
    return Table([path], sources, names)


def _have_one_layout(first: FileSource, other: FileSource) -> bool:
    """Return whether two files have compatible columns.

    This allows for columns that were added over time, and for JSON omitting empty ones.
    """
    ours, theirs = set(first.columns), set(other.columns)
    is_json = isinstance(other.reader, JsonLinesReader)
    return ours <= theirs or theirs <= ours or (is_json and 2 * len(ours & theirs) > len(ours))


def _require_one_table(table: Table, other: FileSource) -> None:
    first = table.sources[0]
    if _have_one_layout(first, other):
        return
    ours, theirs = set(first.columns), set(other.columns)
    largest_first = sorted(table.sources, key=lambda source: -source.size)
    listed = shlex.join(source.file.name for source in largest_first[:_MOST_LISTED_FILES])
    raise InputError(
        f"{first.file.name} and {other.file.name} hold different tables: only the first has "
        f"{quoted(min(ours - theirs))}. Name the log's files, and after them each side table. "
        f"The largest files are: {listed}"
    )


def _names_if_headless(file: DataFile, named: Sequence[str], is_certain: bool) -> list[str] | None:
    """Return `column_1`, `column_2`, ... for a delimited file without a header, or else None.

    The first row is data if `is_certain`, or if at least half of its cells are numbers, times or
    values that recur in the rows below.
    """
    reader = open_reader(file, ReadOptions())
    if not isinstance(reader, DelimitedReader):
        return None
    first = [cell.strip() for cell in reader.dialect.header]
    names = [f"column_{place}" for place in range(1, len(first) + 1)]
    if is_certain:
        return names or None
    if not first or any(name in first for name in named):
        return None
    source = FileSource(file, ReadOptions(Format(skip_lines=reader.dialect.skipped), names))
    rows = pa.concat_tables([chunk.table for chunk in islice(source.chunks(), 2)])
    rows_below = rows.select(names).slice(1, 5000)  # without the columns that its folders give
    like_data = [
        _looks_like_data(cell, column)
        for cell, column in zip(first, rows_below.columns, strict=True)
        if cell
    ]
    # In concatenated files the header recurs too, but as a whole row.
    repeats = [row for row in rows_below.to_pylist() if [v.strip() for v in row.values()] == first]
    if repeats and not any(map(_is_number_or_time, first)):
        return None
    return names if like_data.count(True) >= like_data.count(False) else None


def _is_number_or_time(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d.,:/ T-]*", cell) is not None


def _looks_like_data(cell: str, values_below: pa.ChunkedArray) -> bool:
    return _is_number_or_time(cell) or cell in pc.utf8_trim_whitespace(values_below).to_pylist()
