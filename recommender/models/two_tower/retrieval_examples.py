"""Retrieval examples. A visit asks for a few of a user's items, given all the others."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from embeddings.keys import mix
from recommender.features.schema import Schema, slots_of
from recommender.store.catalogue import HELD_OUT, SplitPart
from training.prepare.external_sort import RunWriter
from training.prepare.histories import Pairs
from training.prepare.stats import DatasetStats

# Pooling a history costs more than scoring it, so each pooling serves several targets.
MAX_TARGETS, _TARGET_SHARE = 16, 0.25
EVALUATED_USERS = 20_000


class VisitWriter:
    def __init__(
        self, schema: Schema, tally: DatasetStats, runs: Path, seed: int, weights: BinaryIO | None
    ) -> None:
        self._slots, self._tally, self._seed = slots_of(schema.row_features), tally, seed
        self._train, self._valid = RunWriter(runs / "train", "v"), RunWriter(runs / "valid", "v")
        self._weights = weights

    def add(self, pairs: Pairs) -> None:
        tally = self._tally
        for name, part in {"train": SplitPart.TRAIN, **HELD_OUT}.items():
            tally.rows[name] += int((pairs.parts == part).sum())
        tally.rows["merged"] += pairs.rows.size - int((pairs.sources >= 0).sum())
        if self._weights:
            self._weights.write(pairs.weights.astype(np.float32).tobytes())
        if not pairs.rows.size:
            return
        rows = pairs.rows.without("order", "item", "part", "weight")
        is_train = pairs.parts == SplitPart.TRAIN
        tally.count(self._slots, rows.take(pairs.sources[is_train]))
        if self._weights:
            tally.moments["weight"].add(pairs.weights[is_train, None])

        new_user = np.append(True, np.diff(pairs.users) != 0)
        new_part = new_user | np.append(True, np.diff(pairs.parts) != 0)
        new_group = new_part | np.append(True, pairs.occasions[1:] != pairs.occasions[:-1])
        user, starts = new_user.cumsum() - 1, np.flatnonzero(new_group)
        sizes = np.diff(starts, append=len(new_group))[is_train[starts]]
        starts = starts[is_train[starts]]
        known = np.bincount(user, pairs.parts <= SplitPart.PAST).astype(np.int64)[user[starts]]
        targets = np.minimum(sizes, (known * _TARGET_SHARE).astype(np.int64).clip(1, MAX_TARGETS))
        groups = rows.take(pairs.sources[starts]).adding(
            history_start=pairs.start + np.flatnonzero(new_user)[user[starts]],
            history_size=known,
            group_start=pairs.start + starts,
            group_size=sizes,
            targets=targets,
        )
        repeats = -(-sizes // targets)
        which = np.repeat(np.arange(len(starts)), repeats)
        turn = (np.arange(len(which)) - np.repeat(repeats.cumsum() - repeats, repeats)).view(
            np.uint64
        )
        order = mix(mix(pairs.occasions[starts][which], self._seed) + turn).view(np.int64)
        self._train.add(groups.without("user").take(which).adding(order=order))

        asked = rows.take(pairs.sources[new_part & (pairs.parts == SplitPart.VALID)])
        self._valid.add(asked.adding(order=asked["user"]))

    def flush(self) -> None:
        self._train.flush()
        self._valid.flush()
