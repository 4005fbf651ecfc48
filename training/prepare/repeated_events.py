"""Finds the recorded events that a job would otherwise count twice."""

from collections.abc import Iterable

import numpy as np

from embeddings.keys import MISSING_KEY, is_among
from recommender.store.identities import identities
from training.prepare.chunk_encoder import ChunkEncoder, EncodedChunk
from training.prepare.recorded_events import LogSource, RecordedEvents


def repeated_rows(
    encode: ChunkEncoder, recorded: RecordedEvents, files: Iterable[LogSource]
) -> np.ndarray:
    """The rising numbers of those that agree with an earlier one, or with a row of the files.

    The file's row stands, because it has more columns. Memory follows the events, not the files.
    """
    pieces = []
    for chunk in recorded.chunks():
        encoded = encode(chunk, 0, is_train=True)
        labels = np.zeros(len(chunk.lines)) if encoded.labels is None else encoded.labels[:, 0]
        pieces.append((chunk.lines, _identities(encoded), labels))
    if not pieces:
        return np.empty(0, np.int64)
    rows, hashes, labels = map(np.concatenate, zip(*pieces, strict=True))

    # A view and the click on it may be sent together, and then differ only in their label.
    order = np.lexsort((labels, hashes))
    rows, hashes, labels = rows[order], hashes[order], labels[order]
    is_repeat = np.append(False, (hashes[1:] == hashes[:-1]) & (labels[1:] == labels[:-1]))
    in_files = [np.empty(0, np.uint64)]
    for source in files:
        for chunk in source.chunks():
            of_file = _identities(encode(chunk, 0, is_train=True))
            in_files.append(of_file[is_among(of_file, hashes)])
    return np.sort(rows[is_repeat | np.isin(hashes, np.concatenate(in_files))])


def _identities(chunk: EncodedChunk) -> np.ndarray:
    events = chunk.events
    assert events.times is not None
    types = np.full(len(events.times), MISSING_KEY) if events.types is None else events.types
    return identities(chunk.users, chunk.items, np.nan_to_num(events.times), types)
