"""What compression tells of its work."""

from dataclasses import dataclass

from recommender.store.result import Compression, Search, TableReport


@dataclass(frozen=True)
class CompressionReport:
    """The parts of a version's result that tell how it is stored."""

    compression: Compression
    tables: list[TableReport]
    search: Search | None
    notes: list[str]
