"""Products that come in variants, such as sizes and colours. See the job's `variant_of`.

Models know only items. A list pools the evidence of a product's variants in two places:

    before the model   a variant with under 10 training rows is replaced by the most trained one
    after the model    a product's probability is sqrt(best x sum) over its variants, even sold out
"""

from dataclasses import replace

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import is_among
from recommender.inference.lists.ranked import Ranking, chances_of
from recommender.models.protocols import TopItems

_FEW_ROWS = 10


class Products:
    """A catalogue's items, grouped by product. An item without variants is a product of its own."""

    def __init__(self, keys: np.ndarray, train_counts: np.ndarray) -> None:
        """Group the items. Both arrays are [items]: product keys, and numbers of training rows."""
        self.keys = keys
        self._numbers = np.unique(keys, return_inverse=True)[1]
        order = np.lexsort((-train_counts, self._numbers))
        self._variants = Bags(order, offsets_of(np.bincount(self._numbers)))
        assert self._variants.offsets is not None
        self._best_known = order[self._variants.offsets[:-1]]
        best = self._best_known[self._numbers]
        is_thin = (train_counts < _FEW_ROWS) & (train_counts < train_counts[best])
        self.stand_ins = np.where(is_thin, best, np.arange(len(keys)))
        """[items]: the position that a model is given in place of each item."""

    def with_siblings(self, positions: np.ndarray) -> np.ndarray:
        """Return the sorted positions of all variants of these items' products."""
        return np.sort(self._variants.take(np.unique(self._numbers[positions])).ids)

    def totals(self, counts: np.ndarray) -> np.ndarray:
        """Return [items]: each product's sum at its most trained variant, and 0 at the others."""
        totals = np.zeros(len(counts))
        totals[self._best_known] = np.bincount(self._numbers, counts)
        return totals

    def pooled(self, ranking: Ranking, had: np.ndarray) -> Ranking:
        """Return a ranking of products, in which each product brings all of its eligible variants.

        Within a product, the variants in `had` (the user's history) come first, and then they are
        ordered by their own scores. A rule later keeps only the first that it can list.
        """

        def search(count: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
            left_out = np.sort(excluded.ids)

            def is_eligible(positions: np.ndarray) -> np.ndarray:
                is_allowed = allowed is None or is_among(positions, allowed)
                return np.asarray(~is_among(positions, left_out) & is_allowed)

            touched = self.with_siblings(left_out)
            closed = np.setdiff1d(touched, self.with_siblings(touched[is_eligible(touched)]))
            wider = None if allowed is None else self.with_siblings(allowed)
            (found,), (scores,) = ranking.search(count, Bags.one(closed), wider)
            found, scores = found[found >= 0], scores[found >= 0]

            products, firsts, product_of = np.unique(self._numbers[found], True, True)
            chances = chances_of(scores, ranking.scale)
            gains = np.bincount(product_of, chances).clip(1e-300) / chances[firsts].clip(1e-300)
            gains **= 0.5  # variants are often bought together, so a plain sum overstates it
            pooled = {
                "logit": scores[firsts] + np.log(gains),
                "chance": scores[firsts] * gains,
                "likeness": scores[firsts],
            }[ranking.scale]

            variants = self._variants.take(products)
            variants = variants.where(is_eligible(variants.ids))
            rank_of = dict(zip(found.tolist(), range(len(found)), strict=True))
            ranks = np.array([rank_of.get(each, len(found)) for each in variants.ids.tolist()])
            owners = variants.owners
            is_new = ~np.isin(variants.ids, had)
            order = np.lexsort((ranks, is_new, firsts[owners], -pooled[owners]))
            return variants.ids[order][None], pooled[owners][order][None]

        return replace(ranking, search=search, first=None)
