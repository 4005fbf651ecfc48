"""Reads evaluation files with the joins, filters and labels of the first version's job."""

from collections.abc import Iterator

import numpy as np

from recommender.config.job import JobSpec
from recommender.data.frame import fold
from recommender.errors import InputError, counted, quoted, suggest
from recommender.features.schema import Schema
from recommender.store.evaluation import EvaluatedRows
from recommender.store.forgotten import NOBODY
from recommender.store.version import StoredVersion
from recommender.store.version_data import VersionData
from training.ingest.chunk_encoder import ChunkEncoder, EncodedChunk
from training.ingest.inputs import named_columns, time_columns
from training.ingest.later_files import open_for_version, with_time_formats
from training.read.chunk import Chunk
from training.read.source import FileSource
from training.read.staging import Staging

_MOSTLY = 0.5


class LaterFiles:
    """The evaluation files. The constructor reads only their headers, and checks the columns."""

    def __init__(self, versions: list[StoredVersion], staging: Staging, path: str) -> None:
        first = versions[0]
        for other in versions[1:]:
            if _roles(other.schema) != _roles(first.schema):
                raise InputError(
                    f"version {other.number} has another task, label, `user` or `item` than "
                    f"version {first.number}, so they cannot be compared.",
                    "versions",
                )
        self.path = path
        self._spec = first.spec
        self._schema = first.schema
        needed = _logged_columns(first)
        self.sources = open_for_version(staging, path, "path", first.spec, first.schema, needed)
        for source in self.sources:
            self._require_roles(source, needed)

        self._absent = [
            name for name in needed if any(name not in source.columns for source in self.sources)
        ]
        self.counts = EvaluatedRows()
        self._unknown: dict[str, tuple[int, object]] = {}
        """Per column, the number of rows whose id the first version lacks, and one such id."""
        self.notes = []
        present = set.intersection(*({*map(fold, each.columns)} for each in self.sources))
        for version in versions:
            unused = (version.spec.weight and version.spec.weight.column, version.spec.basket)
            read = [name for name in _logged_columns(version) if name not in unused]
            absent = [quoted(name) for name in read if fold(name) not in present]
            if absent:
                self.notes.append(
                    f"The files lack {', '.join(absent)}, which the job of version "
                    f"{version.number} read. It is evaluated without that data."
                )

    def schema_for(self, version: StoredVersion) -> Schema:
        columns = time_columns(version.spec, version.schema)
        return with_time_formats(version.spec, version.schema, self.sources, columns)

    def chunks(
        self, data: VersionData, spec: JobSpec | None = None
    ) -> Iterator[tuple[Chunk, EncodedChunk]]:
        """Yield each chunk with its encoded rows. Each pass resets `counts`.

        `data` is the first version's, unless another version's `spec` is passed with it.
        """
        spec = spec or self._spec
        changes: dict[str, object] = {"weight": None}  # as in a job, metrics are unweighted
        if spec.order_column in self._absent:
            changes |= {"time": None, "order": None}
        if spec.basket in self._absent:
            changes["basket"] = None
        changes["event_id"] = None
        encode = ChunkEncoder(spec.model_copy(update=changes), data.schema, data.sides, NOBODY)
        counts = self.counts = EvaluatedRows()
        self._unknown = {}
        for number, source in enumerate(self.sources):
            for chunk in source.chunks():
                encoded = encode(chunk, number, is_train=spec.order_column not in self._absent)
                counts.used += int(encoded.is_kept.sum())
                counts.filtered += encoded.dropped.total()
                counts.bad += len(encoded.bad)
                if counts.bad > spec.data.max_bad_rows:
                    raise InputError(encoded.bad[0].message)
                if encoded.is_kept.any():
                    self._count_unknown(data, encoded)
                    yield chunk, encoded
        if not (counts.used or counts.filtered):
            raise InputError(f"{quoted(self.path)} has no row to judge by.", "path")
        if not counts.used:
            filtered = counted(counts.filtered, "row")
            message = f"has no row to judge by: the job's filter or a blank id drops {filtered}."
            raise InputError(f"{quoted(self.path)} {message}", "path")

    def unknown_id_notes(self) -> list[str]:
        """Return a warning for each id column in which most ids are unknown to the first version.

        A spreadsheet may have rewritten the ids, and every metric is then close to chance.
        """
        kept = self.counts.used + self.counts.learnt
        return [
            f"In {rows / kept:.0%} of the rows, {quoted(name)} is an id that the first version "
            f"lacks, such as {quoted(example)}."
            for name, (rows, example) in self._unknown.items()
            if rows > _MOSTLY * kept
        ]

    def _count_unknown(self, data: VersionData, encoded: EncodedChunk) -> None:
        if data.histories is None or data.catalogue is None:
            return
        for name, places in (
            (str(data.schema.user), data.histories.find(encoded.rows.user)),
            (str(data.schema.item), data.catalogue.find(encoded.rows.item)),
        ):
            rows = np.flatnonzero(encoded.is_kept & (places < 0))
            if len(rows):
                earlier, _ = self._unknown.get(name, (0, None))
                self._unknown[name] = (earlier + len(rows), encoded.joined.texts(name)[rows[0]])

    def _require_roles(self, source: FileSource, logged: list[str]) -> None:
        spec = self._spec
        roles: list[str | None] = [*spec.label_columns[:1]] or [spec.user, spec.item]
        if spec.event:
            roles.append(spec.event.column)
        for name in roles:
            if name in logged and name not in source.columns:
                hint = suggest(name, source.columns)
                raise InputError(f"{source.file.name} has no column {quoted(name)}. {hint}", "path")


def _roles(schema: Schema) -> tuple[object, ...]:
    labels = [(target.task, target.label) for target in schema.targets]
    return schema.task, labels, schema.user, schema.item


def _logged_columns(version: StoredVersion) -> list[str]:
    """Return the columns that the job names and that do not come from a side table."""
    schema = version.schema
    joined = set(schema.joined_columns)
    if not schema.has_label:  # the catalogue describes the item
        joined |= set(schema.item_columns)
    named = named_columns(version.spec, schema)
    return [name for name in schema.columns if name in named and name not in joined]
