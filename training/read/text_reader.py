"""What the readers of text formats share: one encoding for the file, and pieces of it."""

from copy import copy
from functools import cached_property
from typing import Self

from recommender.config.job import Format
from training.read.datafile import DataFile
from training.read.text import HEADER_BYTES, cut_at_lines, encoding_of


class TextReader:
    """A piece numbers its lines from 1. `Chunk.end` tells how many it has."""

    rows: int | None = None
    """A text file does not say how many it has."""

    def __init__(self, file: DataFile, form: Format) -> None:
        self._file = file
        self._stated_encoding = form.encoding
        self._header_encoding = encoding_of(file, form.encoding, HEADER_BYTES)

    @cached_property
    def _encoding(self) -> str:
        """The first accent may come far down, which a check of the header need not wait for."""
        return encoding_of(self._file, self._stated_encoding)

    def pieces(self, count: int) -> list[Self]:
        pieces = []
        for file in cut_at_lines(self._file, self._encoding, count):
            pieces.append(copy(self))
            pieces[-1]._file = file
        return pieces
