"""From a `Ranking` to a reply: the page, and its ids, fields and reasons."""

from collections.abc import Sequence

import numpy as np

from recommender.inference.lists.columns import ItemColumns, require_modest_size
from recommender.inference.lists.query import Because, ItemQuery, Recommendation
from recommender.inference.lists.ranked import RankedItems, Ranking
from recommender.inference.lists.rules import Page, page_of
from recommender.inference.lists.selection import Selection
from recommender.inference.served import ServedModel
from recommender.models.protocols import Reason
from recommender.store.live_log import Fields


class ReplyWriter:
    """For one version, in one state of its live data."""

    def __init__(self, served: ServedModel, columns: ItemColumns) -> None:
        assert served.data.catalogue is not None
        self._served = served
        self._catalogue = served.data.catalogue
        self._columns = columns

    def reply(
        self, ranking: Ranking, selection: Selection, query: ItemQuery, unknown: list[str]
    ) -> Recommendation:
        page = self.page(ranking, selection, query)
        listed = Recommendation(
            ids=self._catalogue.ids(page.positions),
            scores=page.scores.tolist(),
            fallback=ranking.is_fallback,
            fields=self.fields(page.positions, query),
            because=self.because(ranking, page, query.fields) if query.because else None,
            unknown=unknown,
            unmatched=selection.unmatched,
        )
        of_reasons = [each.fields for each in listed.because or ()]
        require_modest_size([*(listed.fields or ()), *of_reasons], "fields")
        return listed

    def page(self, ranking: Ranking, selection: Selection, query: ItemQuery) -> Page:
        ranked = RankedItems(ranking, selection.excluded, selection.allowed, len(self._catalogue))
        return page_of(ranked, selection.rules, query.offset, query.k, self._served.item_vectors)

    def fields(self, positions: np.ndarray, query: ItemQuery) -> list[Fields] | None:
        return self._columns.fields(positions, query.fields) if query.fields else None

    def because(self, ranking: Ranking, page: Page, names: Sequence[str]) -> list[Because]:
        if not len(page.positions):
            return []
        reasons = ranking.reasons(page.positions)
        for place in np.flatnonzero(page.is_pinned).tolist():
            reasons[place] = Reason("pin")
        behind = np.unique([reason.item for reason in reasons if reason.item >= 0]).astype(np.int64)
        ids = dict(zip(behind.tolist(), self._catalogue.ids(behind), strict=True))
        fields = {}
        if names and len(behind):
            fields = dict(zip(ids, self._columns.fields(behind, names), strict=True))
        return [Because(each.source, ids.get(each.item), fields.get(each.item)) for each in reasons]
