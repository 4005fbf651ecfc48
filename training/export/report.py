"""The report of the compression stage."""

from dataclasses import dataclass

from recommender.store.result import Compression, Search, TableReport


@dataclass(frozen=True)
class CompressionReport:
    """The fields of a version's result that describe how it is stored."""

    compression: Compression
    tables: list[TableReport]
    search: Search | None
    notes: list[str]
