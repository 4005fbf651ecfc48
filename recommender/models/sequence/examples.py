"""The sequence model's training examples: next-item prediction in a window of a history.

Examples hold no items, only ranges of the stored `chronology`. A run is a user's consecutive
training events that have equal context features, and so for most jobs the whole history. A run of
n events gives n / `max_length` examples, rounded up. Each epoch, each of them draws a window:

    chronology   100 101 102 103 104 105 106 107 108 | 109
    history      history_start = 100                 | validation
    run          run_start = 100, run_size = 9
    window                   103 104 105 106         each is predicted from those before it
"""

from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.data.rows import EncodedRows
from recommender.log.histories import Histories, HistoryBlock, SplitPart, starts_run
from recommender.models.neural.family import RetrievalExamples

NEGATIVES = 1024  # drawn per step


@dataclass(frozen=True)
class SequenceExamples(EncodedRows):
    """The context features of each example. Every array is int64 [examples]."""

    history_start: np.ndarray
    run_start: np.ndarray
    run_size: np.ndarray


def examples_of(
    block: HistoryBlock, first_entry: int, seed: int, max_length: int
) -> RetrievalExamples:
    assert block.chronology is not None
    # Places in the chronology. Held-out events within a run, as a random split leaves, are skipped
    # when a window is drawn.
    places = np.flatnonzero(block.parts[block.chronology] == SplitPart.TRAIN)
    entries = block.chronology[places]
    is_first = starts_run(block.users[entries]) | starts_run(block.contexts[entries])
    firsts = np.flatnonzero(is_first)
    run_starts = places[firsts]
    run_sizes = places[np.append(firsts, len(places))[1:] - 1] + 1 - run_starts
    first_entries = entries[firsts]

    context = block.context(first_entries)
    runs = SequenceExamples(
        context.size,
        context.bags,
        context.numbers,
        history_start=first_entry + block.users.searchsorted(block.users[first_entries]),
        run_start=first_entry + run_starts,
        run_size=run_sizes,
    )
    copies = Bags.ranges(runs.run_start - runs.history_start, -(-run_sizes // max_length))
    user_hashes = mix(block.users[first_entries][copies.owners], seed)
    shuffle_keys = mix(user_hashes + copies.ids.view(np.uint64)).view(np.int64)
    return RetrievalExamples(runs.take(copies.owners), shuffle_keys)


@dataclass(frozen=True)
class Windows:
    """A window of consecutive events for each example."""

    entries: Bags
    """Indexes into the stored histories, oldest first. Only positive, non-held-out events."""
    is_target: np.ndarray
    """bool [entries.ids]: whether each event is predicted. The others are only inputs."""

    @property
    def inputs(self) -> np.ndarray:
        """The input events, bool [entries.ids]: all but each window's last.

        With the start token, a window has as many input tokens as events.
        """
        assert self.entries.offsets is not None
        is_input = np.ones(len(self.entries.ids), bool)
        is_input[self.entries.offsets[1:][self.entries.lengths > 0] - 1] = False
        return is_input


def draw_windows(
    examples: SequenceExamples, histories: Histories, hashes: np.ndarray, max_length: int
) -> Windows:
    """Draw a window for each example. `hashes`, uint64 [examples], supply the randomness."""
    # A window may be drawn up to half outside its run, and is then moved in. So both ends of a
    # history are trained on about as often as its middle.
    drawn = (hashes % examples.run_size.astype(np.uint64)).astype(np.int64) - max_length // 2
    sizes = np.minimum(examples.run_size, max_length)
    first_targets = examples.run_start + drawn.clip(0, examples.run_size - sizes)
    stops = first_targets + sizes
    starts = np.maximum(examples.history_start, stops - max_length - 1)

    places = Bags.ranges(starts, stops - starts)
    entries = places.with_ids(histories.in_time_order(places.ids))
    parts = histories.parts[entries.ids]
    is_target = (places.ids >= first_targets[places.owners]) & (parts == SplitPart.TRAIN)
    is_shown = (parts <= SplitPart.PAST) & histories.is_positive(entries.ids)
    return Windows(entries.where(is_shown), is_target[is_shown])
