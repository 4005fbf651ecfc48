"""Runs the ingest stage: each task reads some pieces of the sources, and writes partitions."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, mix
from recommender.config.job import JobSpec
from recommender.errors import InputError, quoted
from recommender.features.encoder import number_count, slots_of
from recommender.features.schema import Schema
from recommender.log.histories import HELD_OUT, SplitPart
from recommender.log.identity import EventKeys
from recommender.log.visitors import SignIn
from recommender.store.forgotten import ForgottenUsers
from recommender.store.side_tables import SideTable, load_sides
from recommender.tasks import Tasks
from training.ingest.checks import CheckTotals
from training.ingest.chunk_encoder import ChunkEncoder, EncodedChunk
from training.ingest.fingerprint import fingerprints
from training.ingest.infer_schema import too_many_bad_rows
from training.ingest.inputs import JobInputs, named_columns
from training.ingest.lineage import hashing_of
from training.ingest.log import (
    TEXT,
    IngestedLog,
    Origin,
    cut_into_parts,
    held_out_columns,
    shuffle_keys,
)
from training.ingest.partitions import MAX_PARTITIONS, Partitions, PartitionWriter, as_table
from training.ingest.recorded_events import LogSource
from training.ingest.sign_ins import (
    NO_ACCOUNTS,
    VisitorAccounts,
    distinct_pairs,
    live_pairs,
    with_their_visitors,
)
from training.read.arrow_column import ArrowColumn
from training.read.arrow_text import as_text
from training.read.chunk import BadRow, Chunk
from training.read.records import UNCLOSED_QUOTE

# Partitions are 32 MiB until there are 16, so that a modest log can use a few machines. They then
# grow to 256 MiB, which a task can comfortably hold, before their number grows again.
_SMALL_PARTITION_BYTES = 32 << 20
_SMALL_PARTITIONS = 16
_PARTITION_BYTES = 256 << 20
_BYTES_A_ROW = 80  # not counting the row's features and text
_MAX_TASKS = 128


@dataclass(frozen=True)
class Piece:
    """A source or a slice of one. `part` is its key under `data`: train, valid or test."""

    part: str
    source: LogSource
    number: int
    """The piece's index among all pieces."""
    continues: bool
    """Whether the previous piece belongs to the same file."""


def partition_count(inputs: JobInputs) -> int:
    size = sum(_bytes(inputs, source) for sources in inputs.logs.values() for source in sources)
    small = min(_SMALL_PARTITIONS, 1 + size // _SMALL_PARTITION_BYTES)
    return min(MAX_PARTITIONS, max(small, size // _PARTITION_BYTES))


def _bytes(inputs: JobInputs, source: LogSource) -> int:
    """Estimate how many bytes a source will take in the partitions."""
    schema = inputs.family.schema
    features = schema.features if schema.has_label else schema.context_features
    values = 8 * len(slots_of(features)) + 4 * number_count(features) + 8 * len(source.columns)
    return source.estimated_rows * (_BYTES_A_ROW + values) + source.size


def share_out(inputs: JobInputs, cuts_files: bool = True) -> list[list[Piece]]:
    """Return each task's pieces, in file order. The tasks get about equal numbers of bytes."""
    sources = [(part, source) for part, sources in inputs.logs.items() for source in sources]
    sizes = [_bytes(inputs, source) for _, source in sources]
    bytes_a_task = (1 + sum(sizes)) / min(_MAX_TASKS, partition_count(inputs))
    shares: dict[int, list[Piece]] = {}
    count = 0
    done = 0.0
    for (part, source), size in zip(sources, sizes, strict=True):
        pieces: Sequence[LogSource] = source.pieces(round(size / bytes_a_task) if cuts_files else 1)
        for place, piece in enumerate(pieces):
            task = math.floor((done + size / len(pieces) / 2) / bytes_a_task)
            shares.setdefault(task, []).append(Piece(part, piece, count, place > 0))
            count += 1
            done += size / len(pieces)
    return list(shares.values())


def write_partitions(
    tasks: Tasks, inputs: JobInputs, reader: "PieceReader"
) -> tuple[IngestedLog, CheckTotals, pa.Table]:
    """Ingest the sources, and return the log, the totals for the data checks, and the sign-ins.

    Raise InputError if there are more than `data.max_bad_rows` bad rows.
    """
    try:
        return _write_partitions(tasks, share_out(inputs), reader, partition_count(inputs))
    except _CutInQuotesError:
        return _write_partitions(
            tasks, share_out(inputs, cuts_files=False), reader, partition_count(inputs)
        )


class _CutInQuotesError(Exception):
    """Raised when a text file may have been split inside a multi-line value. It is reread whole."""


def _write_partitions(
    tasks: Tasks, shares: list[list[Piece]], reader: "PieceReader", count: int
) -> tuple[IngestedLog, CheckTotals, pa.Table]:
    # A new folder each time, since tasks of an abandoned attempt may still be writing.
    folder = Path(tempfile.mkdtemp(prefix="log-", dir=reader.scratch))
    schema = reader.schema
    slots = slots_of(schema.features if schema.has_label else schema.context_features)
    log = IngestedLog(
        Partitions(folder / "rows", count),
        Partitions(folder / "originals", count),
        [slot.name for slot in slots],
    )
    pieces = [piece for share in shares for piece in share]
    reader, pairs = reader.with_accounts(tasks, shares)
    results = tasks.stream("ingest", partial(reader.read, log), shares)
    totals = CheckTotals(bad=list(reader.bad))
    lines_before = 0
    for piece, (seen, lines) in zip(pieces, chain.from_iterable(results), strict=True):
        is_cut = any(each.continues for each in pieces[piece.number + 1 : piece.number + 2])
        if is_cut and any(UNCLOSED_QUOTE in row.problem for row in seen.bad):
            raise _CutInQuotesError
        lines_before *= piece.continues
        seen.bad = [replace(row, line=lines_before + row.line) for row in seen.bad]
        lines_before += lines
        totals.absorb(seen)
        if len(totals.bad) > reader.spec.data.max_bad_rows:
            _require_readable_columns(reader, totals)
            raise too_many_bad_rows(totals.bad, reader.spec.data.max_bad_rows)
    return log, totals, pairs


def _require_readable_columns(reader: "PieceReader", totals: CheckTotals) -> None:
    """Raise InputError for the job key that names a column, if most of its values are bad.

    The job then probably names the wrong column, and allowing bad rows would not help.
    """
    rows = totals.bad[len(reader.bad) :]
    named = named_columns(reader.spec, reader.schema)
    for column, count in Counter(row.column for row in rows).most_common(1):
        if column in named and count > max(totals.kept, 1):
            first = next(row for row in rows if row.column == column)
            message = (
                f"most values of {quoted(column)} cannot be read, so check that it is the right "
                f"column. The first is in {first.message}"
            )
            raise InputError(message, named[column])


@dataclass(frozen=True)
class PieceReader:
    """Reads, encodes and writes pieces. It holds everything that an ingest task needs."""

    spec: JobSpec
    schema: Schema
    sides_folder: Path
    scratch: Path
    forgotten: ForgottenUsers
    bad: list[BadRow]
    """The side tables' bad rows, which count towards `max_bad_rows`."""
    keeps_filtered: bool
    """Whether to write filtered rows too, as they may have copies. See `Origin.FILTERED`."""
    keeps_originals: bool
    sign_ins: Sequence[SignIn] = ()
    """The sign-ins from the live log."""
    accounts: VisitorAccounts = NO_ACCOUNTS

    def with_accounts(
        self, tasks: Tasks, shares: list[list[Piece]]
    ) -> tuple["PieceReader", pa.Table]:
        """Return a reader that knows the visitors' accounts, and the sign-ins as a `PAIRS` table.

        For a job with `visitor`, this takes an extra pass over its files.
        """
        live, reader = (
            live_pairs(self.sign_ins, self.schema.events.has_clock),
            replace(self, sign_ins=()),
        )
        filed = tasks.map("sign-ins", reader._pairs, shares) if self.spec.visitor else []
        pairs = distinct_pairs([live, *filed])
        forgotten = with_their_visitors(self.forgotten, pairs)
        return replace(reader, accounts=VisitorAccounts.of(pairs), forgotten=forgotten), pairs

    def _pairs(self, pieces: list[Piece]) -> pa.Table:
        encode = self._encoder(load_sides(self.sides_folder, self.schema))
        chunks = (chunk for piece in pieces for chunk in piece.source.chunks(typed=True))
        return distinct_pairs(
            distinct_pairs([encode.sign_ins(each)]) for each in chunks if len(each.table)
        )

    def _encoder(self, sides: list[SideTable]) -> ChunkEncoder:
        return ChunkEncoder(self.spec, self.schema, sides, self.forgotten, self.accounts)

    def read(self, log: IngestedLog, pieces: list[Piece]) -> list[tuple[CheckTotals, int]]:
        """Write the pieces to `log`, and return each one's check totals and number of lines."""
        sides = load_sides(self.sides_folder, self.schema)
        encode = self._encoder(sides)
        results: list[tuple[CheckTotals, int]] = []
        with (
            PartitionWriter(log.partitions, pieces[0].number) as writer,
            PartitionWriter(log.originals, pieces[0].number) as originals,
        ):
            for piece in pieces:
                seen = CheckTotals()
                lines = 0
                for chunk in piece.source.chunks(typed=True):
                    encoded = encode(chunk, piece.number, is_train=piece.part == "train")
                    seen.add(self.spec, self.schema, sides, chunk, encoded)
                    lines = chunk.end
                    if len(seen.bad) > self.spec.data.max_bad_rows:
                        return [*results, (seen, lines)]
                    if len(chunk.table):
                        self._write(piece, chunk, encoded, writer, originals)
                results.append((seen, lines))
        return results

    def _write(
        self,
        piece: Piece,
        chunk: Chunk,
        encoded: EncodedChunk,
        writer: PartitionWriter,
        originals: PartitionWriter,
    ) -> None:
        spec, schema, rows = self.spec, self.schema, encoded.rows
        if schema.has_label:
            hashes = fingerprints(
                schema, hashing_of(spec, schema), piece.source, chunk, encoded.logged
            )
            rows = replace(rows, hash=hashes)
            if rows.list is not None:  # so that a whole list falls on one side of the split
                hashes = np.where(rows.is_example, mix(rows.list), hashes)
        else:  # hash the user-item pair, so that its repeats fall on one side of the split
            hashes = EventKeys(rows.user, rows.item).hashes()
        may_be_held_out = np.full(rows.size, piece.part != "train" or any(spec.data.shares))
        if piece.part != "train":
            rows = replace(rows, part=np.full(rows.size, HELD_OUT[piece.part], np.uint8))
        elif spec.split_by == "random":
            valid, test = spec.data.shares
            uniform = (mix(hashes, spec.data.split.seed) >> np.uint64(11)) / 2**53
            rows = replace(rows, part=cut_into_parts(uniform, 1 - valid - test, 1 - test))
            may_be_held_out = rows.part != SplitPart.TRAIN

        # Partition by user, else by event id, list or row hash. Rows without a user are then
        # spread evenly, while equal rows and copies of an event still share a partition.
        keys = shuffle_keys(hashes, spec.train.seed)
        for ids in (rows.list, rows.event_id, rows.user):
            keys = keys if ids is None else np.where(ids == MISSING_KEY, keys, ids)

        may_be_held_out |= chunk.is_recorded and schema.has_label  # see `attribution.py`
        table = as_table(rows)
        if schema.has_catalogue:
            for role, name in (("_user", schema.user), ("_item", schema.item)):
                column = ArrowColumn.in_frame(encoded.joined, str(name))
                table = table.append_column(TEXT + role, column.ids.take(column.index))
            for place, name in enumerate(schema.item_columns):
                array = ArrowColumn.in_frame(encoded.logged, name).array
                table = table.append_column(f"{TEXT}{place}", as_text(array))
        is_cancelling = self.keeps_filtered & (rows.origin == Origin.FILTERED)
        writer.add(table, keys, encoded.is_kept | is_cancelling)

        # Held-out rows are stored as text, so that any version can be scored on them.
        wanted = np.flatnonzero(may_be_held_out & encoded.is_kept & self.keeps_originals)
        texts = {}
        for place, name in enumerate(held_out_columns(schema)):
            # Evaluation finds a row by its user and item, which a table of orders may have given.
            frame = encoded.joined if name in (schema.user, schema.item) else encoded.logged
            texts[str(place)] = as_text(ArrowColumn.in_frame(frame, name).array.take(wanted))
        originals.add(pa.table(texts | {"place": rows.place[wanted]}), keys[wanted])
