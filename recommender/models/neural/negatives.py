"""The negatives that all examples of a step share. They depend only on the seed and the step."""

import numpy as np

_POPULARITY_POWER = 0.5


class NegativeSampler:
    """Draws items with replacement, in proportion to the square root of their training counts."""

    def __init__(self, item_counts: np.ndarray, seed: int, draws: int) -> None:
        self._draws = draws
        self._seed = seed
        self.trained_items = np.flatnonzero(item_counts)
        odds = item_counts[self.trained_items] ** _POPULARITY_POWER
        self._cumulative = odds.cumsum() / odds.sum()
        # The chance of being drawn at least once: 1 - exp(-n p).
        self._inclusion = -np.expm1(-draws * odds / odds.sum())

    def draw(self, epoch: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a step's negatives as sorted positions, and each one's inclusion probability.

        If there are at most `draws` trained items, return them all.
        """
        if len(self.trained_items) <= self._draws:
            return self.trained_items, np.ones(len(self.trained_items))
        uniforms = np.random.default_rng([self._seed, epoch, step]).random(self._draws)
        drawn = np.unique(self._cumulative[:-1].searchsorted(uniforms))
        return self.trained_items[drawn], self._inclusion[drawn]
