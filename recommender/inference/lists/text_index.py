"""Finds items by the words in their columns, with Tantivy's BM25.

Each column is indexed twice: as English stems for normal matches, and unstemmed for prefix and
typo matches. Case, accents and punctuation are ignored in both.
"""

import re
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import tantivy
from tantivy import Occur, Query
from xxhash import xxh32_intdigest

from embeddings.keys import keys_of, to_nfc
from recommender.data.frame import fold
from recommender.inference.lists.columns import ItemColumns
from recommender.inference.lists.recent import RecentValues
from recommender.inference.query import MAX_MATCHES
from recommender.store.version_data import VersionData

MAX_QUERY_LENGTH = 200
_MAX_COLUMNS = 32
_QUERY_TOKENS = 24  # later tokens are ignored
_READ_CHARACTERS = 4000  # only this many characters of each value are indexed
_ITEMS_AT_ONCE = 1 << 14
_WRITER_BYTES = 32_000_000
_REMEMBERED = 64
_SHORTEST_TYPO = 4  # letters. One edit turns a shorter word into too many others.
_SHORTEST_START = 3
_TITLE_WEIGHT = 3.0
_PREFIX_WEIGHT = 0.01
_TITLE = re.compile("title|name|headline")
_QUANTITY = re.compile(r"-?\d{1,5}([.,]\d+)?|true|false", re.I)  # a longer number may be a code
_INNER_MARK = re.compile(r"(?<=\w)[-'\u2019._](?=\w)")
_APOSTROPHE = re.compile("['\u2019]")
# These scripts put no spaces between words, so each of their characters is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_TOKEN = rf"[{_UNSPACED}]|[\p{{L}}\p{{N}}\p{{M}}--[{_UNSPACED}]]+"


def _analyzer(*more: tantivy.Filter) -> tantivy.TextAnalyzer:
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(_TOKEN))
    kind = tantivy.Filter
    for each in (kind.remove_long(100), kind.lowercase(), kind.ascii_fold(), *more):
        builder = builder.filter(each)
    return builder.build()


@dataclass(frozen=True)
class Matches:
    """The items that match a query. Both arrays are [matches]."""

    positions: np.ndarray
    """Sorted."""
    relevance: np.ndarray
    """The BM25 score divided by the best match's, or infinity if the query is the item's id."""


class TextIndex:
    """An index in memory. The first search builds it, and later ones add what has changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._index: tantivy.Index | None = None
        self._names: list[str] = []
        self._revision = -1
        self._hashes = np.empty(0, np.int64)
        """[items]: a hash of each item's texts, so that a new stock level causes no reindexing."""
        self._found: RecentValues[Matches] = RecentValues(_REMEMBERED)
        self._written, self._stems = _analyzer(), _analyzer(tantivy.Filter.stemmer("english"))
        self._content = _analyzer(tantivy.Filter.stopword("english"))

    @property
    def is_built(self) -> bool:
        return self._index is not None

    def find(
        self,
        data: VersionData,
        columns: ItemColumns,
        text: str,
        searched: Collection[str] | None = None,
        as_typed: bool = False,
    ) -> Matches:
        """Return the items that have all words of the text or, if none does, more than half.

        `searched` holds the column names, normalised by `fold`, to search besides the id. With
        `as_typed` (search as you type), every word must match, but may match as a prefix.
        """
        assert data.catalogue is not None
        with self._lock:
            self._update(data, columns)
            numbers = tuple(
                number
                for number, name in enumerate(self._names)
                if searched is None or fold(name) in searched or not number
            )
            key = (text, numbers, as_typed)
            found = self._found.get_or_make(key, lambda: self._search(*key))
        # A request on newer live data may have indexed items that this catalogue lacks.
        is_known = found.positions < len(data.catalogue)
        positions, relevance = found.positions[is_known], found.relevance[is_known]
        (exact,) = data.catalogue.find(keys_of([text]))
        if exact < 0:
            return Matches(positions, relevance)
        others = positions != exact
        place = positions[others].searchsorted(exact)
        return Matches(
            np.insert(positions[others], place, exact), np.insert(relevance[others], place, np.inf)
        )

    def _search(self, text: str, numbers: Sequence[int], as_typed: bool) -> Matches:
        assert self._index is not None
        searcher = self._index.searcher()
        clauses: list[tuple[Occur, Query]] = []
        stop_words: list[tuple[Occur, Query]] = []  # such as "for". They only add to the score.
        room = _QUERY_TOKENS
        for word in dict.fromkeys(to_nfc(text).split()):
            # `t-shirt` is `tshirt`, or `t` and `shirt`. `men's` is only `mens`.
            spellings = sorted({_APOSTROPHE.sub("", word), _INNER_MARK.sub("", word)})
            forms = [self._written.analyze(each)[: max(room, 0)] for each in spellings]
            room -= max(map(len, forms))
            queries = [
                Query.boolean_query(
                    [
                        (Occur.Must, self._token(searcher, each, numbers, as_typed))
                        for each in tokens
                    ]
                )
                for tokens in forms
                if tokens
            ]
            if queries:
                kind = clauses if as_typed or self._content.analyze(word) else stop_words
                kind.append((Occur.Should, Query.disjunction_max_query(queries)))
        if not clauses:
            clauses, stop_words = stop_words, []
        hits: list = []
        fewest = len(clauses) if as_typed else len(clauses) // 2 + 1
        for required in range(len(clauses), max(fewest, 1) - 1, -1):
            query = Query.boolean_query(
                [(Occur.Must, Query.boolean_query(clauses, required)), *stop_words]
            )
            if hits := searcher.search(query, MAX_MATCHES, count=False).hits:
                break
        scores = np.array([score for score, _ in hits])
        addresses = [address for _, address in hits]
        positions = np.array(searcher.fast_field_values("position", addresses), np.int64)
        order = np.argsort(positions)
        return Matches(positions[order], scores[order] / scores.max(initial=1e-9))

    def _token(
        self, searcher: tantivy.Searcher, token: str, numbers: Sequence[int], as_typed: bool
    ) -> Query:
        """Return a query for a token's stem. If no item has it, also match a prefix or one typo."""
        assert self._index is not None
        schema = self._index.schema
        (stem,) = self._stems.analyze(token) or [token]
        is_known = any(searcher.doc_freq(f"stems{number}", stem) for number in numbers)
        may_be_typo = len(token) >= _SHORTEST_TYPO and token.isalpha() and not is_known
        by_column = []
        for number in numbers:
            stems, written = f"stems{number}", f"written{number}"
            ways = [Query.term_query(schema, stems, stem, "freq")]
            if as_typed or (not is_known and len(token) >= _SHORTEST_START):
                start = Query.fuzzy_term_query(schema, written, token, 0, prefix=True)
                ways.append(Query.boost_query(start, _PREFIX_WEIGHT if is_known else 2.0))
            if may_be_typo:
                ways.append(Query.fuzzy_term_query(schema, written, token))
                ways.append(Query.fuzzy_term_query(schema, stems, token))
                if len(stem) >= _SHORTEST_TYPO:
                    ways.append(Query.fuzzy_term_query(schema, stems, stem))
            weight = _TITLE_WEIGHT if _TITLE.search(fold(self._names[number])) else 1.0
            by_column.append(Query.boost_query(Query.disjunction_max_query(ways), weight))
        return Query.disjunction_max_query(by_column)

    def _update(self, data: VersionData, columns: ItemColumns) -> None:
        changes = data.item_changes
        if changes.revision <= self._revision:
            return
        kinds = {name: data.schema.value_kind(name) for name in data.item_column_names}
        names = [name for name, kind in kinds.items() if kind not in ("number", "time", "vector")]
        if self._index is None or names[:_MAX_COLUMNS] != self._names:
            self._start(names[:_MAX_COLUMNS])
        assert self._index is not None
        is_text = [
            not number or kinds[name] == "text" or bool(_TITLE.search(fold(name)))
            for number, name in enumerate(self._names)
        ]
        changed = np.flatnonzero(changes.revised_at > self._revision)
        hashes = np.pad(self._hashes, (0, len(changes.revised_at) - len(self._hashes)))
        writer = None
        for start in range(0, len(changed), _ITEMS_AT_ONCE):
            some = changed[start : start + _ITEMS_AT_ONCE]
            for position, row in zip(some.tolist(), columns.fields(some, self._names), strict=True):
                texts = list(map(_indexed, row.values(), is_text))
                digest = 1 + xxh32_intdigest("\x00".join(texts).encode())
                if digest != hashes[position]:
                    writer = writer or self._index.writer(_WRITER_BYTES, 1)
                    if hashes[position]:
                        writer.delete_documents_by_term("position", position)
                    writer.add_document(_document(position, texts))
                    hashes[position] = digest
        if writer:
            writer.commit()
            writer.wait_merging_threads()
            self._index.reload()
            self._found = RecentValues(_REMEMBERED)
        self._hashes, self._revision = hashes, changes.revision

    def _start(self, names: list[str]) -> None:
        """Create an empty index. Fields are numbered, because column names come from user input."""
        builder = tantivy.SchemaBuilder()
        builder.add_integer_field("position", indexed=True, fast=True)
        for number in range(len(names)):
            builder.add_text_field(f"stems{number}", tokenizer_name="stems", index_option="freq")
            builder.add_text_field(
                f"written{number}", tokenizer_name="written", index_option="basic"
            )
        self._index = tantivy.Index(builder.build())
        self._index.config_reader("manual")
        self._index.register_tokenizer("stems", self._stems)
        self._index.register_tokenizer("written", self._written)
        self._names, self._revision, self._hashes = names, -1, np.empty(0, np.int64)


def _indexed(value: str | None, is_text: bool) -> str:
    """Return the text to index for a value.

    A word with punctuation inside is also appended without it: `t-shirt` adds `tshirt`.
    """
    if not value or (not is_text and _QUANTITY.fullmatch(value)):
        return ""
    text = to_nfc(value[:_READ_CHARACTERS])
    if not _INNER_MARK.search(text):
        return text
    joined = [_INNER_MARK.sub("", word) for word in text.split() if _INNER_MARK.search(word)]
    return " ".join([text, *joined])


def _document(position: int, texts: list[str]) -> tantivy.Document:
    document = tantivy.Document()
    document.add_integer("position", position)
    for number, text in enumerate(texts):
        if text:
            document.add_text(f"stems{number}", text)
            document.add_text(f"written{number}", text)
    return document
