"""Decides which rows of the training files are held out."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from embeddings.keys import MISSING_KEY, mix
from recommender.config.job import Data, JobSpec
from recommender.store.histories import SEEN_ONLY, SplitPart
from training.prepare.chunk_encoder import EncodedChunk

_STEP = np.dtype([("user", np.int64), ("key", np.int64), ("time", np.float64), ("place", np.int64)])


class SplitRule(Protocol):
    """It travels to the tasks that scan the files."""

    def parts(self, chunk: EncodedChunk, hashes: np.ndarray) -> np.ndarray:
        """uint8 [rows]: each one's `SplitPart`."""


def split_rule(spec: JobSpec, training_chunks: Iterable[EncodedChunk], scratch: Path) -> SplitRule:
    """A random split leaves the chunks unread. The others take one pass over them."""
    if spec.split_by == "random" or not any(spec.data.shares):
        return RandomSplit(spec.data)
    if spec.split_by == "time":
        return TimeSplit.at_quantiles(spec.data, training_chunks, scratch)
    return LastStepSplit(spec.data, training_chunks)


def _cut(values: np.ndarray, valid_from: float, test_from: float) -> np.ndarray:
    held_out = np.where(values >= test_from, SplitPart.TEST, SplitPart.VALID)
    return np.where(values >= valid_from, held_out, SplitPart.TRAIN).astype(np.uint8)


@dataclass(frozen=True)
class RandomSplit:
    """By a row's hash, as a number from 0 to 1."""

    data: Data

    def parts(self, chunk: EncodedChunk, hashes: np.ndarray) -> np.ndarray:
        valid, test = self.data.shares
        uniform = (mix(hashes, self.data.split.seed) >> np.uint64(11)) / 2**53
        return _cut(uniform, 1 - valid - test, 1 - test)


@dataclass(frozen=True)
class TimeSplit:
    """By two thresholds on a row's time."""

    valid_from: float
    test_from: float

    @staticmethod
    def at_quantiles(data: Data, chunks: Iterable[EncodedChunk], scratch: Path) -> "TimeSplit":
        """Exact quantiles, by selection in a mapped file.

        Rows of one moment stay together, so the shares are met as nearly as that allows.
        """
        valid, test = data.shares
        with tempfile.TemporaryFile(dir=scratch) as file:
            count = 0
            for chunk in chunks:
                assert chunk.events.times is not None
                file.write(chunk.events.times[chunk.is_kept].tobytes())
                count += int(chunk.is_kept.sum())
            file.flush()
            ranks = [max(1, round(count * (1 - share))) for share in (valid + test, test)]
            thresholds = [np.inf, np.inf]
            if min(ranks) < count:
                mapped = np.memmap(file, np.float64)
                mapped.partition([0, *(rank for rank in ranks if rank < count)])
                after_first = np.nextafter(mapped[0], np.inf)  # the first moment is trained on
                for number, rank in enumerate(ranks):
                    if rank < count:
                        thresholds[number] = float(max(mapped[rank], after_first))
        return TimeSplit(*thresholds)

    def parts(self, chunk: EncodedChunk, hashes: np.ndarray) -> np.ndarray:
        assert chunk.events.times is not None
        return _cut(chunk.events.times, self.valid_from, self.test_from)


class LastStepSplit:
    """Leave-last-out. A step is a user's basket, or without `basket` one event.

    The last step is for the test if there is one, and the step before it for validation. A user's
    first step is always trained on. Memory follows the users, not the rows.
    """

    def __init__(self, data: Data, chunks: Iterable[EncodedChunk]) -> None:
        valid, test = data.shares
        part_by_age = [SplitPart.TEST] * bool(test) + [SplitPart.VALID] * bool(valid)
        depth = len(part_by_age) + 1
        pieces = [np.empty(0, _STEP)]
        for chunk in chunks:
            pieces.append(_steps(chunk))
            if sum(map(len, pieces[1:])) > len(pieces[0]):
                pieces = [_latest_steps(np.concatenate(pieces), depth)]
        steps = _latest_steps(np.concatenate(pieces), depth)

        has_earlier_step = steps["user"] == np.append(steps["user"][1:], MISSING_KEY)
        ages = _ages(steps)
        self._held_out = {
            part: steps[has_earlier_step & (ages == age)] for age, part in enumerate(part_by_age)
        }
        """By part, rising by user."""

    def parts(self, chunk: EncodedChunk, hashes: np.ndarray) -> np.ndarray:
        """An event that only marks its item as seen goes with the held-out step before it."""
        events = chunk.events
        keys = _step_keys(chunk)
        parts = np.full(len(keys), SplitPart.TRAIN, np.uint8)
        for part, steps in sorted(self._held_out.items()):
            if not len(steps):
                continue
            step = steps.take(steps["user"].searchsorted(chunk.users), mode="clip")
            is_later = (events.times > step["time"]) | (
                (events.times == step["time"]) & (events.places > step["place"])
            )
            follows = is_later & (step["user"] == chunk.users) & _is_seen_only(chunk)
            parts[(step["key"] == keys) | follows] = part
        return parts


def _is_seen_only(chunk: EncodedChunk) -> np.ndarray:
    weights = chunk.events.weights
    return np.zeros(chunk.rows.size, bool) if weights is None else weights == SEEN_ONLY


def _step_keys(chunk: EncodedChunk) -> np.ndarray:
    events = chunk.events
    steps = events.places if events.baskets is None else events.baskets
    return mix(mix(chunk.users) + steps.view(np.uint64)).view(np.int64)


def _steps(chunk: EncodedChunk) -> np.ndarray:
    """A `_STEP` for each row that could be a right answer."""
    steps = np.empty(chunk.rows.size, _STEP)
    steps["user"] = chunk.users
    steps["key"] = _step_keys(chunk)
    steps["time"] = chunk.events.times
    steps["place"] = chunk.events.places
    counts = chunk.is_kept & (chunk.users != MISSING_KEY) & ~_is_seen_only(chunk)
    return np.asarray(steps[counts])


def _latest_steps(steps: np.ndarray, depth: int) -> np.ndarray:
    """Each user's last `depth` distinct steps, by user and then newest first."""
    steps = steps[np.lexsort((-steps["place"], -steps["time"], steps["user"]))]
    _, newest_rows = np.unique(steps["key"], return_index=True)
    steps = steps[np.sort(newest_rows)]
    return np.asarray(steps[_ages(steps) < depth])


def _ages(steps: np.ndarray) -> np.ndarray:
    """0 for a user's newest step, 1 for the one before it, and so on."""
    users = np.ascontiguousarray(steps["user"])
    return np.arange(len(steps)) - users.searchsorted(users)
