"""The Gauss-Newton terms of the sequence model's softmax."""

import numpy as np
import torch

from embeddings.keys import mix
from recommender.models.neural.curvature import CurvatureSums
from recommender.models.neural.serving import ServedWeights
from recommender.models.sequence.examples import SequenceExamples, draw_windows
from recommender.models.sequence.marks import marks_of_entries
from recommender.models.sequence.serving import SequenceScorer
from recommender.store.version_data import VersionData


def add_curvature(
    sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: SequenceExamples
) -> None:
    """Add the Gauss-Newton terms of the examples to `sums`.

    A softmax's curvature is the covariance of the item vectors under its probabilities. To estimate
    it, each window's last state is paired with one item that is drawn by popularity.
    """
    scorer = SequenceScorer(weights, data)
    network = scorer.network
    windows = draw_windows(examples, scorer.histories, mix(examples.run_start), network.max_length)
    entries = windows.entries.last(network.max_length)
    history = scorer.histories.items_of(entries)
    positions, rows = np.unique(np.append(history.ids, 0), return_inverse=True)  # never empty
    vectors = torch.from_numpy(scorer.run_item_tower(positions))
    states = network.last_states(
        vectors, history.with_ids(rows[:-1]), marks_of_entries(scorer.histories, entries)
    )

    item_rows = scorer.items_by_popularity(examples.size)
    context_input = scorer.pooler(examples)
    item_input = scorer.item_pooler(item_rows)
    context_pooled = context_input.pooled.requires_grad_()
    item_pooled = item_input.pooled.requires_grad_()
    users = network.contexts(context_pooled, context_input.numbers) + states
    items = network.item(item_pooled, item_input.numbers)
    centred_scores = (users * (items - items.mean(0).detach())).sum()
    gradients = torch.autograd.grad(centred_scores, [context_pooled, item_pooled])

    sums.add(scorer.pooler.slots, examples.bags, gradients[0])
    sums.add(scorer.item_pooler.slots, item_rows.bags, gradients[1])
    sums.queries.append(users.detach().numpy())
