"""Finds the items whose text holds some words, without reading the whole catalogue."""

import sqlite3
import threading
from collections.abc import Callable

import numpy as np

from recommender.store.version_data import VersionData

_ITEMS_AT_ONCE = 1 << 14
_TRIGRAM = 3


class WordIndex:
    """SQLite's trigram index, in memory. The first search builds it, and later ones update it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._revision = 0
        self._ranks = np.empty(0, np.int64)
        """By position, each item's rowid: its rank by popularity when the index was built."""

    def find(
        self,
        data: VersionData,
        texts_of: Callable[[np.ndarray], list[str]],
        words: list[str],
        most: int,
    ) -> np.ndarray:
        """Return the positions of the most popular items whose text has every word."""
        pieces = {word[n : n + _TRIGRAM] for word in words for n in range(len(word) - _TRIGRAM + 1)}
        tests = ["instr(text, ?)"] * len(words)
        values = list(words)
        if pieces:
            tests.append("items MATCH ?")
            values.append(" ".join('"' + piece.replace('"', '""') + '"' for piece in pieces))
        query = f"SELECT position FROM items WHERE {' AND '.join(tests)} ORDER BY rowid LIMIT ?"
        with self._lock:
            rows = self._current(data, texts_of).execute(query, [*values, most]).fetchall()
        positions = np.array(rows, np.int64).ravel()
        # A later request may have added items that this state of the live data lacks.
        return np.asarray(positions[positions < len(data.item_changes.revised_at)])

    def _current(
        self, data: VersionData, texts_of: Callable[[np.ndarray], list[str]]
    ) -> sqlite3.Connection:
        assert data.catalogue is not None
        changes = data.item_changes
        database = self._database
        if database is None:
            database = sqlite3.connect(":memory:", check_same_thread=False)
            database.execute(
                "CREATE VIRTUAL TABLE items USING fts5(text, position UNINDEXED, "
                "tokenize='trigram case_sensitive 1', detail=none)"
            )
            changed = np.argsort(-data.catalogue.popularity, kind="stable")
            self._ranks = np.argsort(changed)
        elif changes.revision > self._revision:
            changed = np.flatnonzero(changes.revised_at > self._revision)
            self._ranks = np.append(self._ranks, np.arange(len(self._ranks), len(data.catalogue)))
        else:
            return database
        with database:
            for start in range(0, len(changed), _ITEMS_AT_ONCE):
                some = changed[start : start + _ITEMS_AT_ONCE]
                rows = zip(self._ranks[some].tolist(), texts_of(some), some.tolist(), strict=True)
                database.executemany(
                    "REPLACE INTO items (rowid, text, position) VALUES (?, ?, ?)", rows
                )
        self._database = database
        self._revision = changes.revision
        return database
