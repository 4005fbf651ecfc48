"""Writes a page of positions as a reply, with its ids, fields and reasons."""

from collections.abc import Sequence

import numpy as np

from recommender.inference.lists.columns import ItemColumns, require_modest_size
from recommender.inference.lists.cursor import MAX_SHOWN, write_cursor
from recommender.inference.lists.rules import Page
from recommender.inference.lists.selection import Selection
from recommender.inference.query import Because, ItemQuery, Recommendation
from recommender.models.protocols import Reason
from recommender.store.catalogue import Catalogue
from recommender.store.live_log import Fields


class ReplyWriter:
    """Builds list replies for one version, in one state of its live data."""

    def __init__(self, catalogue: Catalogue, columns: ItemColumns) -> None:
        self._catalogue = catalogue
        self._columns = columns

    def reply(
        self,
        page: Page,
        reasons: list[Reason],
        is_fallback: bool,
        selection: Selection,
        query: ItemQuery,
        unknown: list[str],
    ) -> Recommendation:
        listed = Recommendation(
            ids=self._catalogue.ids(page.positions),
            scores=page.scores.tolist(),
            fallback=is_fallback,
            fields=self.fields(page.positions, query),
            because=self.because(reasons, page, query.fields) if query.because else None,
            unknown=unknown,
            unmatched=selection.unmatched,
            next=self._cursor(page, query),
        )
        of_reasons = [each.fields for each in listed.because or ()]
        require_modest_size([*(listed.fields or ()), *of_reasons], "fields")
        return listed

    def _cursor(self, page: Page, query: ItemQuery) -> str | None:
        count = len(query.shown) + len(page.skipped) + len(page.positions)
        if query.k != len(page.positions) or count > MAX_SHOWN:
            return None
        keys = self._catalogue.keys
        shown = np.array(query.shown, np.int64)
        return write_cursor(np.concatenate([shown, keys[page.skipped], keys[page.positions]]))

    def fields(self, positions: np.ndarray, query: ItemQuery) -> list[Fields] | None:
        return self._columns.fields(positions, query.fields) if query.fields else None

    def because(self, reasons: list[Reason], page: Page, names: Sequence[str]) -> list[Because]:
        for place, rule in page.placed_by.items():
            reasons[place] = Reason(rule)
        behind = np.unique([reason.item for reason in reasons if reason.item >= 0]).astype(np.int64)
        ids = dict(zip(behind.tolist(), self._catalogue.ids(behind), strict=True))
        fields = {}
        if names and len(behind):
            fields = dict(zip(ids, self._columns.fields(behind, names), strict=True))
        return [Because(each.source, ids.get(each.item), fields.get(each.item)) for each in reasons]
