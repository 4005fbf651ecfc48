"""The `text` type: a bag of hashed words, or with `encoder` a pretrained sentence embedding."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import regex

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, id_key
from embeddings.tables import Slot
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS
from recommender.config.section import Section, Text
from recommender.data.frame import Frame
from recommender.data.rows import SharedBags
from recommender.errors import InputError, quoted
from recommender.features.sentences import hub_revision, sentence_model
from recommender.features.vector import DenseEncoder, VectorSettings

MAX_TEXT_LENGTH = 1_000_000
READ_CHARACTERS = 4000
_REMEMBERED_LENGTH = 300
_ENCODER_SECONDS = 0.02
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# These scripts put no spaces between words. Pairs of characters stand in for their words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc"
_WORD = regex.compile(rf"([{_UNSPACED}]+)|[\w--[{_UNSPACED}]]+", regex.VERSION1)


class TextOptions(Section):
    """The job-file keys of a `text` feature."""

    encoder: Text | None = None
    """A sentence-transformers model: its name on the Hugging Face hub, or its folder."""


class TextSettings(VectorSettings):
    """A `text` feature's settings. Words use `table`, and an `encoder` uses the statistics."""

    table: str
    dim: int
    encoder: str | None
    folder: str | None = None
    """Where the job found `encoder`, if it is a folder."""
    revision: str | None = None
    """The hub commit that the job used. A later one may give different vectors."""


class TextEncoder(DenseEncoder[TextSettings]):
    """Encodes the first `READ_CHARACTERS` of a text as hashed words or as a sentence embedding."""

    type_name = "text"
    value_kind = "text"
    Options = TextOptions
    table_keys = TABLE_KEYS | VOCABULARY_KEYS
    Settings = TextSettings

    def settled(self, values: Iterable[str], find_folder: Callable[[str], Path | None]) -> Self:
        name = self.settings.encoder
        if name is None:
            return self
        folder = find_folder(name)
        if folder is None and not _HUB_NAME.fullmatch(name):
            message = f"{quoted(name)} is neither a folder nor a hub's name, such as owner/model."
            raise InputError(message, self._encoder_field)
        revision = None
        if folder is None:
            revision = self.settings.revision or hub_revision(name, self._encoder_field)
        place = {"folder": str(folder) if folder else None, "revision": revision}
        found = self.settings.model_copy(update=place)
        feature = type(self)(self.name, found, self.of_item)
        (vector,) = feature._embeddings(["a"])
        return feature._with_length(len(vector))

    def continuing(self, parent: Self) -> Self:
        settings = self.settings.model_copy(update={"revision": parent.settings.revision})
        return type(self)(self.name, settings, self.of_item)

    @property
    def layout(self) -> tuple[object, ...]:
        return *super().layout, self.settings.encoder

    @property
    def seconds_a_value(self) -> float:
        return _ENCODER_SECONDS if self.settings.encoder else 0.0

    @cached_property
    def slots(self) -> list[Slot]:
        if self.settings.encoder:
            return []
        return [Slot(self.name, self.settings.table, self.settings.dim, "mean")]

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        if self.settings.encoder:
            return []
        words = Bags.of([word_keys(text) for text in frame.parse(self.name, _as_text, "")])
        return [SharedBags.of_column(words.or_else(MISSING_KEY), frame.column(self.name))]

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        if not self.settings.encoder:
            return []
        texts = frame.parse(self.name, _as_text, "")
        given = [text for text in texts if text]
        by_text = dict(zip(given, self._embeddings(given), strict=True))
        return self._number_columns(frame, [by_text.get(text) for text in texts])

    def _embeddings(self, texts: list[str]) -> list[np.ndarray]:
        if not texts:
            return []  # without loading the model
        name = self.settings.folder or str(self.settings.encoder)
        return sentence_model(name, self.settings.revision, self._encoder_field).encode(texts)

    @property
    def _encoder_field(self) -> str:
        return f"features.{self.name}.encoder"


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        raise ValueError("is not text")
    text = "" if value is None else str(value).strip()
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"has more than {MAX_TEXT_LENGTH:,} characters")
    return text[:READ_CHARACTERS].encode(errors="replace").decode()  # JSON allows lone surrogates


def words(text: str) -> list[str]:
    """Return the distinct words, with case and width normalised. Stored tables depend on this."""
    found = []
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
        unspaced = match[1]
        if unspaced:
            found += [unspaced[start : start + 2] for start in range(max(1, len(unspaced) - 1))]
        else:
            found.append(match[0])
    return list(dict.fromkeys(found))


def word_keys(text: str) -> tuple[int, ...]:
    # Cache only short texts, such as titles, which repeat often through side tables.
    keys = _word_keys if len(text) <= _REMEMBERED_LENGTH else _word_keys.__wrapped__
    return keys(text)


@lru_cache(maxsize=1 << 15)
def _word_keys(text: str) -> tuple[int, ...]:
    return tuple(map(id_key, words(text)))
