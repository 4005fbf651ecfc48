"""Rough upper estimates of the CPU time that a request needs, known before it runs.

A few bytes can ask for much: they may name a user with a long history, or a thousand rows of a
wide network. The server decides by these estimates which requests may run beside small ones.
"""

import numpy as np

from recommender.inference.selection import ItemQuery
from recommender.inference.version import Bundle

# Seconds on one core. Only their order of magnitude matters.
_TEXT_BYTE = 2e-7  # to parse and hash
_ROW = 2e-6
_WEIGHT = 5e-11  # one multiplication in the network
_TABLE_VALUE = 5e-10  # one column of a row that is pooled
_REPLY_VALUE = 5e-8
_ITEM_VALUE = 5e-7  # one item's value, tested by a filter or returned as a field


class CostModel:
    def __init__(self, bundle: Bundle) -> None:
        self._scans_catalogue = bundle.vectors is None
        self._items = len(bundle.catalogue or ())
        self._widest_table = max(bundle.schema.table_dims.values(), default=0)
        weights = sum(parameter.numel() for parameter in bundle.network.parameters())
        self._network = _ROW + weights * _WEIGHT
        history_values = _longest_history(bundle) * self._widest_table
        self._lookups = _longest_lists(bundle) * _TEXT_BYTE + history_values * _TABLE_VALUE

    def of_rows(self, rows: int, body_bytes: int, passes: int = 1) -> float:
        """Each row is looked up once, and goes through the network `passes` times."""
        return body_bytes * _TEXT_BYTE + rows * (self._lookups + passes * self._network)

    def of_lookup(self, bags: int, body_bytes: int) -> float:
        return body_bytes * _TEXT_BYTE + bags * self._widest_table * _REPLY_VALUE

    def of_list(self, wishes: ItemQuery, body_bytes: int) -> float:
        seconds = self.of_rows(1, body_bytes)
        if self._scans_catalogue:
            scored = self._items if wishes.candidates is None else len(wishes.candidates)
            seconds += scored * self._network
        values = len(wishes.filter) * self._items + len(wishes.fields) * wishes.k
        return seconds + values * _ITEM_VALUE


def _longest_history(bundle: Bundle) -> int:
    """Only a two-tower model pools histories."""
    if bundle.schema.task != "retrieval" or bundle.histories is None:
        return 0
    return int(np.diff(bundle.histories.offsets).max(initial=0))


def _longest_lists(bundle: Bundle) -> int:
    """The most bytes of lists that stored tables can add to one row."""
    lists = [f.name for f in bundle.schema.features if f.type == "ids"]
    tables = [*bundle.sides, *([bundle.catalogue] if bundle.catalogue else [])]
    return sum(table.longest(name) for table in tables for name in lists if name in table.columns)
