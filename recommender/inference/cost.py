"""Rough upper estimates of the CPU time that a request needs, known before it runs.

A small body can ask for a lot of work: it may name a user with a long history, or a thousand rows
for a wide network. The server uses these estimates to decide which requests may run beside small
ones.
"""

from copy import copy

from recommender.config.filters import conditions_in
from recommender.inference.query import MAX_MATCHES, READ_ITEMS, ItemQuery
from recommender.inference.served import ServedModel
from recommender.models.protocols import FIRST_BLOCK
from recommender.store.version_data import VersionData

# Seconds on one core. Only their order of magnitude matters.
_TEXT_BYTE = 2e-7  # to parse and hash
_ROW = 2e-6
_WEIGHT = 5e-11  # one multiplication in the network
_TABLE_VALUE = 5e-10  # one column of a row that is pooled
_DERIVED_VALUE = 1e-6  # one count or cross of one row
_REPLY_VALUE = 5e-8
_ITEM_VALUE = 5e-7  # one item's value, tested by a filter or returned as a field
_DIVERSE_CHOICE = 1e-4
_RANKED_ITEM = 2e-5
_BASKET_ITEM = 3e-4
_INDEXED_ENTRY = 3e-7
_SCANNED_ENTRY = 1e-8
_INDEXED_ITEM = 5e-5
_QUERY_CHARACTER = 2e-4


class CostModel:
    """The estimates for one version, in seconds."""

    def __init__(self, served: ServedModel) -> None:
        works = [component.work for component in served.components.values()]
        self._scores_every_item = any(work.scores_every_item for work in works)
        self._items = len(served.data.catalogue or ())
        self._entries = len(served.data.histories.items) if served.data.histories else 0
        self._widest_table = max(work.widest_table for work in works)
        self._network = _ROW + sum(work.network_weights for work in works) * _WEIGHT
        self._network += len(served.schema.derived_features) * _DERIVED_VALUE
        history_values = sum(work.longest_pooled_history * work.widest_table for work in works)
        self._lookups = _longest_lists(served.data) * _TEXT_BYTE + history_values * _TABLE_VALUE
        self._retrieval = 0.0  # the cost of the components that `predict` does not run
        for component in served.components.values():
            seconds = component.work.multiplications_a_user * _WEIGHT
            if component.scorer:
                self._lookups += seconds
            else:
                self._retrieval += seconds
        self._lookups += sum(feature.seconds_a_value for feature in served.schema.features)

    def with_items(self, count: int) -> "CostModel":
        """Return the estimates for a catalogue that live items have grown to `count` items."""
        grown = copy(self)
        grown._items = count
        return grown

    def of_rows(self, rows: int, body_bytes: int, passes: int = 1) -> float:
        """Return the cost of looking up each row once, and running the network `passes` times."""
        return body_bytes * _TEXT_BYTE + rows * (self._lookups + passes * self._network)

    def of_lookup(self, bags: int, body_bytes: int) -> float:
        return body_bytes * _TEXT_BYTE + bags * self._widest_table * _REPLY_VALUE

    def of_list(self, query: ItemQuery, body_bytes: int) -> float:
        seconds = self.of_rows(1, 0) + self._retrieval
        if self._scores_every_item:
            scored = self._items if query.candidates is None else len(query.candidates)
            seconds += scored * self._network
        depth = len(query.shown) + query.offset + query.k
        searches = 1 + query.has_rules + query.because + depth // FIRST_BLOCK
        if self._scores_every_item:  # it costs the same for a block of any size
            searches = min(searches, 4)
        columns = len(conditions_in(query.filter)) + len(query.max_per) + bool(query.maximize)
        columns += sum(len(conditions_in(boost.filter)) for boost in query.boost)
        values = columns * self._items + len(query.fields) * query.k * (1 + query.because)
        rules = depth * (_DIVERSE_CHOICE if query.diversity else _RANKED_ITEM)
        if query.explore:
            rules += self.of_window()
        return body_bytes * _TEXT_BYTE + searches * seconds + values * _ITEM_VALUE + rules

    def of_basket(self, items: int, is_indexed: bool) -> float:
        """Return the cost that `together` adds to a list."""
        seconds = min(items, READ_ITEMS) * _BASKET_ITEM
        return seconds if is_indexed else seconds + self._entries * _INDEXED_ENTRY

    def of_text(self, text: str, is_indexed: bool) -> float:
        """Return the cost that `search` adds to a list."""
        seconds = len(text) * (_QUERY_CHARACTER + self._items * _SCANNED_ENTRY)
        seconds += min(self._items, MAX_MATCHES) * _ITEM_VALUE
        return seconds if is_indexed else seconds + self._items * _INDEXED_ITEM

    def of_window(self) -> float:
        """Return the cost that `window` or `explore` adds. Each may need a pass over the events."""
        return self._entries * _SCANNED_ENTRY + self._items * _REPLY_VALUE


def _longest_lists(data: VersionData) -> int:
    """Return the most bytes of list, text and vector values that stored tables can add to a row."""
    kinds = ("list", "text", "vector")
    lists = [feature.name for feature in data.schema.features if feature.value_kind in kinds]
    tables = list(data.sides)
    if data.catalogue is not None:
        tables.append(data.catalogue)
    return sum(table.longest(name) for table in tables for name in lists if name in table.columns)
