"""The base class of the text format readers: it detects the encoding and splits the file."""

from copy import copy
from functools import cached_property
from typing import Self

from recommender.config.job import Format
from training.read.datafile import DataFile
from training.read.text import HEADER_BYTES, cut_at_lines, encoding_of


class TextReader:
    """A reader of a text file. Each piece numbers its lines from 1; `Chunk.end` counts them."""

    rows: int | None = None
    """Always None, because a text file does not store its row count."""

    def __init__(self, file: DataFile, form: Format) -> None:
        self._file = file
        self._stated_encoding = form.encoding
        self._header_encoding = encoding_of(file, form.encoding, HEADER_BYTES)

    @cached_property
    def _encoding(self) -> str:
        """The encoding, detected lazily: the search for non-ASCII would slow a header check."""
        return encoding_of(self._file, self._stated_encoding)

    def pieces(self, count: int) -> list[Self]:
        pieces = []
        for file in cut_at_lines(self._file, self._encoding, count):
            pieces.append(copy(self))
            pieces[-1]._file = file
        return pieces
