"""What a blend learns from the validation rows: which sources it uses, and their rankers."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from recommender.models.blend.ranker import Ranker
from recommender.models.sources import PopularityOrder
from recommender.store.result import SourceReport

# The trained models count as stale when at least 3 of the 20 most popular items were not in their
# training data.
_POPULAR_ITEMS = 20
_UNTRAINED_ITEMS = 3


@dataclass(frozen=True)
class BlendChoices:
    """A blend's sources and rankers. A ranker's columns follow the order of `reports`."""

    reports: list[SourceReport]
    ranker: Ranker
    """The ranker of the `used` sources."""
    counting_ranker: Ranker | None = None
    """The ranker of all sources but the trained models, which serves when those are stale.

    It exists only if the job has a replay and the blend uses a trained model.
    """
    needs_all_links: bool = field(default=True, kw_only=True)
    """Whether the ranker would lose more than `export.max_drop` without the stored links."""

    @property
    def used(self) -> list[str]:
        return [report.name for report in self.reports if report.used]

    def for_trend(
        self, trend: PopularityOrder, is_trained: np.ndarray, models: Container[str]
    ) -> tuple[list[str], Ranker]:
        """Return the sources and the ranker to serve with now. `is_trained` is bool [items].

        A trained model keeps favouring the items that it knows after their popularity has passed.
        The ranker cannot learn that, because the validation rows follow the training rows too
        closely.
        """
        if self.counting_ranker:
            popular = trend.first(_POPULAR_ITEMS)
            if (~is_trained[popular] & (trend.counts[popular] > 0)).sum() >= _UNTRAINED_ITEMS:
                counting = [each.name for each in self.reports if each.name not in models]
                return counting, self.counting_ranker
        return self.used, self.ranker
