"""Validation during training, for the families that retrieve by inner product."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from embeddings.bags import Bags
from embeddings.serve.topk import BLOCK, exact_top_k
from recommender.features.schema import Schema
from recommender.log.cases import CaseMaker
from recommender.log.histories import SplitPart
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.objective import ValidationRankings, WorkerContext
from recommender.store.result import METRIC_CUTOFF, evaluated_users

_USERS_AT_ONCE = 1024

# From users' contexts, their histories as catalogue positions, and the size that the largest
# worker's share has, to [users, dim].
UserEncoder = Callable[[ValidationUsers, Bags, int], Tensor]


def rank_catalogue(
    schema: Schema,
    worker: WorkerContext,
    encode_users: UserEncoder,
    encode_items: Callable[[ItemRows], Tensor],
) -> ValidationRankings:
    """Ranks every item for this worker's share of the validation users."""
    histories = worker.histories()
    items = worker.items()
    case_maker = CaseMaker(histories, SplitPart.VALID)
    counts_repeats = schema.events.counts_repeats
    most_users = evaluated_users(items.size)

    vectors = []
    excluded = []
    wanted = []
    for step, share in enumerate(worker.validation_rows(ValidationUsers, _USERS_AT_ONCE)):
        if step * _USERS_AT_ONCE >= most_users:
            break
        rows = share.rows.slice(0, int((share.places < most_users).sum()))
        cases = case_maker.cases(histories.find(rows.user), counts_repeats)
        liked = histories.items_of(histories.positives(cases.known))
        asked = np.flatnonzero(cases.has_answer)
        vectors.append(encode_users(rows, liked, share.padded_size).cpu().numpy()[asked])
        seen = histories.items_of(cases.known).take(asked)
        excluded.append(seen.where(np.full(len(seen.ids), not counts_repeats)))
        wanted.append(cases.wanted.take(asked))

    positions = np.flatnonzero(items.part <= SplitPart.VALID)

    def item_blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """So that no worker holds the whole catalogue's vectors."""
        for start in range(0, len(positions), BLOCK):
            block = positions[start : start + BLOCK]
            yield block, encode_items(items.take(block)).cpu().numpy()

    top, _ = exact_top_k(
        np.concatenate(vectors), item_blocks(), METRIC_CUTOFF, Bags.concat(excluded)
    )
    return ValidationRankings(top, Bags.concat(wanted), len(positions))
