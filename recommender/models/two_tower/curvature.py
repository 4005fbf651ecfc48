"""The Gauss-Newton terms of the two-tower model's softmax."""

from dataclasses import replace

import torch

from embeddings.bags import Bags
from recommender.models.neural.curvature import CurvatureSums
from recommender.models.neural.serving import ServedWeights
from recommender.models.two_tower.retrieval_examples import TwoTowerExamples
from recommender.models.two_tower.serving import TwoTowerScorer
from recommender.models.two_tower.slots import history_slot
from recommender.store.version_data import VersionData


def add_curvature(
    sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: TwoTowerExamples
) -> None:
    """Add the Gauss-Newton terms of the examples to `sums`.

    A softmax's curvature is the covariance of the item vectors under its probabilities. To estimate
    it, each example is paired with one item that is drawn by popularity.
    """
    scorer = TwoTowerScorer(weights, data)
    towers = scorer.towers
    catalogue = scorer.catalogue

    entries = Bags.ranges(examples.history_start, examples.history_size)
    history = entries.with_ids(catalogue.keys[scorer.histories.items[entries.ids]])
    user_rows = replace(examples, bags=examples.bags | {history_slot(data.schema).name: history})
    item_rows = scorer.items_by_popularity(examples.size)

    user_input = scorer.pooler(user_rows)
    item_input = scorer.item_pooler(item_rows)
    user_pooled = user_input.pooled.requires_grad_()
    item_pooled = item_input.pooled.requires_grad_()
    users = towers.users(towers.with_unit_history(user_pooled), user_input.numbers)
    items = towers.item(item_pooled, item_input.numbers)
    centred_scores = (users * (items - items.mean(0).detach())).sum()
    user_gradients, item_gradients = torch.autograd.grad(centred_scores, [user_pooled, item_pooled])

    sums.add(scorer.pooler.slots, user_rows.bags, user_gradients)
    # `recommend` reads stored item vectors, so the item's own table matters only as history.
    item_gradients[:, scorer.item_pooler.spans[str(data.schema.item)]] = 0
    sums.add(scorer.item_pooler.slots, item_rows.bags, item_gradients)
    sums.queries.append(users.detach().numpy())
