"""A whole model family in one file. Unlike the product's, it registers itself.

It counts which items the same users have had, and has no tables, no epochs and no network.
"""

import numpy as np

from embeddings.serve.selection import stacked
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.section import Section
from recommender.models.closed_form import ClosedFormFamily
from recommender.models.protocols import ServedComponent, top_items
from recommender.models.registry import register_family


class CoCountOptions(Section):
    damping: float = 0.5


class CoCountRetriever:
    uses_history = True

    def __init__(self, weights):
        self._weights = weights

    def knows(self, users):
        return users.history.items.lengths > 0

    def retrieve(self, users, k, excluded, allowed):
        tops = []
        for user in range(len(users)):
            history = users.history.items.ids_of(user)
            tops.append(self._top(history, k, excluded.slice(user, user + 1), allowed))
        return stacked(tops)

    def similar(self, item, k, excluded, allowed):
        return self._top([item], k, excluded, allowed) if self._weights[item].any() else None

    def _top(self, items, k, excluded, allowed):
        candidates = np.arange(len(self._weights)) if allowed is None else allowed
        candidates = np.setdiff1d(candidates, excluded.ids)
        return top_items(candidates, self._weights[items].sum(axis=0)[candidates], k)


class CoCountFamily(ClosedFormFamily):
    name = "cocount"
    type_names = ("cocount",)
    Options = CoCountOptions

    def fit(self, inputs, folder):
        item_count = len(inputs.log.items.keys)
        counts = np.zeros((item_count, item_count))
        for events in inputs.log.all_events():
            users = events.items
            matrix = np.zeros((len(users), item_count))
            matrix[users.owners, users.ids] = users.weights_or_ones
            counts += matrix.T @ matrix
        weights = counts / np.maximum(counts.diagonal(), 1) ** self.options.damping
        save_tensors(folder / "weights.safetensors", {"weights": weights})

    def load(self, folder, data, device, earlier):
        weights = TensorFile(folder / "weights.safetensors")["weights"]
        return ServedComponent(retriever=CoCountRetriever(weights))


register_family(CoCountFamily)
