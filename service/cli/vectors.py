"""`shardrec vectors`: the ids and the vectors of a model's items or users."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from recommender.errors import InputError
from recommender.models.protocols import GivesVectors
from service.home import Home
from service.live.opening import open_log
from service.live.users import all_users
from service.registry.loaded import LoadedModel

_AT_ONCE = 4096


def vector_tables(model: LoadedModel, of: str) -> Iterator[pa.Table]:
    """Yield blocks with the columns `id` and `vector`. There is always at least one."""
    if of not in ("items", "users"):
        raise InputError("should be 'items' or 'users'.", "of")
    retrievers: list[object] = [part.retriever for part in model.served.components.values()]
    source = next((each for each in retrievers if isinstance(each, GivesVectors)), None)
    if source is None:
        raise InputError(f"{model.name} has no vectors: it lacks a network, a `user` or an `item`.")

    data = model.served.data
    assert data.catalogue is not None
    if of == "items":
        listed = data.item_changes.shown
        for positions in np.split(listed, range(_AT_ONCE, len(listed), _AT_ONCE)):
            yield _table(data.catalogue.ids(positions), source.raw_item_vectors(positions))
        return
    log = open_log(Home.at(), writable=False)
    # Start with a null user, whose row is dropped, so the vector width is known even with no users.
    nobody: list[Sequence[str | None]] = [[None]]
    for ids in chain(nobody, all_users(log, model, _AT_ONCE)):
        table = _table(ids, source.user_vectors(model.recommender.user_batch(ids)))
        yield table.drop_null()


def _table(ids: Sequence[str | None], vectors: np.ndarray) -> pa.Table:
    values = pa.array(vectors.astype(np.float32).ravel())
    column = pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])
    return pa.table({"id": pa.array(ids, pa.string()), "vector": column})
