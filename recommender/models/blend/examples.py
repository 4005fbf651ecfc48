"""The ranker's training examples: each user's candidates, their signals and their labels.

There are two kinds, so that one ranker serves both a site that sends live events and one that never
does. A live example has the signals from just before one event. A frozen example has the signals
from before all validation rows, and its relevant items are all of the user's validation items.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.keys import mix
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.models.blend.candidates import (
    CANDIDATES,
    IMPRESSIONS,
    OWN,
    all_sources,
    gather_candidates,
    signals_of,
)
from recommender.models.blend.counts import BlendCounts
from recommender.models.blend.ranker import folds_of
from recommender.models.blend.ranker_fit import CandidateTable, ShownLists
from recommender.models.blend.surprise import surprises
from recommender.models.closed_form import FitInputs, Replay, ValidationBatch
from recommender.models.protocols import POPULAR, CandidateSource
from recommender.models.sparse_scores import SparseScores, distinct_in_rows

_MOST_USERS = 8000
_RANDOM_NEGATIVES = 8


_Asked = tuple[Mapping[str, CandidateSource], ValidationBatch]


def write_examples(
    inputs: FitInputs, counts: BlendCounts, names: list[str]
) -> tuple[list[Path], int]:
    """Write the examples. Return the files for `Examples.read`, and the number of examples."""
    batches = inputs.validation.batches() if inputs.validation else []
    replays = inputs.replays() if inputs.validation else []
    inputs = replace(inputs, validation=None, replays=tuple)
    offsets = np.zeros(counts.item_count, np.float32)
    if replays:
        of_log = partial(surprises, inputs.log.stored, counts.half_lives, counts.item_count)
        offsets = inputs.tasks.run("forecast", of_log)
    written = []
    for each in inputs.tasks.stream(
        "ranker examples", partial(_frozen, inputs, counts, names, offsets), batches
    ):
        written.append(each)
        if sum(count for _, count in written) >= _MOST_USERS:
            break
    written += inputs.tasks.map(
        "replay", partial(_replayed, inputs.scratch, counts, names), replays
    )
    return [file for file, _ in written], sum(count for _, count in written)


def _frozen(
    inputs: FitInputs,
    counts: BlendCounts,
    names: list[str],
    offsets: np.ndarray,
    batch: ValidationBatch,
) -> tuple[Path, int]:
    sources = all_sources(inputs.data, counts, inputs.earlier())
    return _write(inputs.scratch, names, offsets, [(sources, batch)], is_live=False)


def _replayed(
    scratch: Path, stored: BlendCounts, names: list[str], replay: Replay
) -> tuple[Path, int]:
    # No `surprises`: live counts already show current popularity.
    offsets = np.zeros(stored.item_count)
    return _write(scratch, names, offsets, replayed_sources(stored, replay), is_live=True)


def replayed_sources(stored: BlendCounts, replay: Replay) -> Iterator[_Asked]:
    """Yield the sources at each moment of a replay, with the users evaluated at that moment."""
    counts = stored
    for batch, update, earlier in replay():
        counts = stored.with_live_events(update, counts)
        yield all_sources(update.data, counts, earlier), batch


def _random_negatives(
    user_keys: np.ndarray, allowed: np.ndarray | None, item_count: int, wanted: Bags
) -> np.ndarray:
    """Return random items, [users, 8], with -1 in place of any relevant item.

    They teach the ranker about items that no source would propose. It must still score such items
    when they are new, or when a filter leaves no others.
    """
    draws = mix(mix(user_keys)[:, None] + np.arange(_RANDOM_NEGATIVES, dtype=np.uint64))
    items = (draws % np.uint64(item_count if allowed is None else len(allowed))).astype(np.int64)
    items = items if allowed is None else allowed[items]
    drawn = Bags(items.ravel(), _RANDOM_NEGATIVES * np.arange(len(items) + 1))
    return np.where(_are_in(drawn, wanted, item_count).reshape(items.shape), -1, items)


def _are_in(positions: Bags, sets: Bags, item_count: int) -> np.ndarray:
    """Return bool [positions.ids]: whether each position is in its user's bag of `sets`."""
    sets = sets.where(sets.ids >= 0)
    counts = SparseScores.of_terms(item_count, sets, [np.ones(len(sets.ids))])
    return np.asarray(counts.at(positions)[0] > 0)


def _write(
    scratch: Path, names: list[str], offsets: np.ndarray, asked: Iterable[_Asked], is_live: bool
) -> tuple[Path, int]:
    """Save the examples that have a relevant candidate. Return the file and their number."""
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    users = 0
    for all_named, batch in asked:
        sources = {name: all_named[name] for name in names}
        users += len(batch.users)
        # Skip cold-start users: the ranker never serves them.
        warm = batch.take(np.flatnonzero(batch.users.history.items.lengths))
        for block, _ in warm.users.in_blocks():
            for name, values in _examples(sources, warm.take(block), offsets, is_live).items():
                columns[name].append(values)
    tensors = {name: np.concatenate(blocks) for name, blocks in columns.items()}
    examples = len(tensors.get("users", ()))
    path = scratch / uuid.uuid4().hex
    save_tensors(path, tensors, {"missed_users": 0 if is_live else users - examples})
    return path, examples


def _examples(
    sources: Mapping[str, CandidateSource],
    batch: ValidationBatch,
    offsets: np.ndarray,
    is_live: bool,
) -> dict[str, np.ndarray]:
    """Return the tensors that `Examples.read` takes."""
    users, wanted, item_count = batch.users, batch.wanted, len(offsets)
    assert users.validation_keys is not None
    folds = folds_of(users.validation_keys)
    excluded = Bags.empty(len(users)) if OWN in sources else batch.seen
    negatives = _random_negatives(users.validation_keys, batch.allowed, item_count, wanted)
    found = gather_candidates(sources, users, CANDIDATES, excluded, batch.allowed, [negatives])
    positions = found.positions

    offers = {name: each.candidates for name, each in zip(sources, found.proposals, strict=True)}
    offers[POPULAR] = np.hstack([offers[POPULAR], negatives])  # that source is never dropped
    sets = [wanted, batch.seen, *map(distinct_in_rows, offers.values())]
    flags = np.stack([_are_in(positions, each, item_count) for each in sets], axis=1)
    has_answer = positions.any(flags[:, 0])
    rows = has_answer.repeat(positions.lengths)
    new = wanted.where(~_are_in(wanted, batch.seen, item_count)).lengths
    details = [positions.lengths, folds, np.full(len(users), is_live), new, wanted.lengths]
    tensors = {
        "signals": torch.from_numpy(found.signals[rows]).half().numpy(),  # NumPy's cast is slow
        "offsets": offsets[positions.ids[rows]].astype(np.float16),
        "flags": flags[rows].view(np.uint8),
        "users": np.stack(details, axis=1)[has_answer],
    }
    if batch.shown and IMPRESSIONS in sources and (is_list := batch.shown.lengths > 1).any():
        shown = batch.shown.where(is_list[batch.shown.owners])
        details = [_are_in(shown, wanted, item_count), shown.weights_or_ones]
        tensors["shown signals"] = signals_of(shown, found.proposals, users.history)
        tensors["shown details"] = np.stack(details, axis=1, dtype=np.float32)
        tensors["shown lists"] = np.stack([shown.lengths, folds], axis=1)[is_list]
    return tensors


@dataclass(frozen=True)
class Examples:
    """The candidates of all sources, from which those of any subset of sources can be selected."""

    table: CandidateTable
    offered_by: np.ndarray
    """bool [rows, sources]"""
    is_live: np.ndarray
    """bool [examples]"""
    wanted_counts: np.ndarray
    """[examples, 2]: how many relevant items are new to the user, and how many there are in all."""
    missed_users: int
    """The number of frozen examples left out of the table for having no relevant candidate."""
    shown: ShownLists | None

    @staticmethod
    def read(paths: list[Path]) -> "Examples":
        files = list(map(TensorFile, paths))

        def joined(name: str) -> np.ndarray:
            return np.concatenate([file[name] for file in files if name in file])

        def rows_of(lengths: np.ndarray) -> Bags:
            return Bags.ranges(lengths.cumsum() - lengths, lengths)

        flags, users = joined("flags").view(bool), joined("users")
        table = CandidateTable(
            rows_of(users[:, 0]),
            joined("signals"),
            flags[:, 0].copy(),
            flags[:, 1].copy(),
            users[:, 1],
            joined("offsets"),
        )
        shown = None
        if any("shown lists" in file for file in files):
            (is_wanted, places), (lengths, folds) = (
                joined("shown details").T,
                joined("shown lists").T,
            )
            lists = CandidateTable(
                rows_of(lengths),
                joined("shown signals"),
                is_wanted > 0,
                np.zeros(len(places), bool),
                folds,
            )
            shown = ShownLists(lists, places)
        missed_users = sum(file.notes["missed_users"] for file in files)
        return Examples(table, flags[:, 2:], users[:, 2] > 0, users[:, 3:], missed_users, shown)
