"""Builds a `PerfectHash`, in memory that does not grow with the number of keys.

The hashes are sorted in a scratch file, which groups them by bucket. Buckets are placed from the
largest to the smallest, since a large one fits only while most slots are free. Many buckets of one
size try pilots at once. If two claim the same slot, the later one goes on to further pilots.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from embeddings.compress.perfect_hash import PerfectHash, scaled, slots_of
from embeddings.keys import mix
from embeddings.tensorfile import chunks, scratch_array

_PILOTS = 1 << 16
_MULTIPLIERS = 32  # the first one nearly always succeeds
_TRIES_AT_ONCE = 1 << 16  # pairs of a bucket and a pilot, so that they fit the CPU's cache
_HASHES_AT_ONCE = 1 << 18


def build(table: PerfectHash, keys: Callable[[], Iterable[np.ndarray]], scratch: Path) -> None:
    """Fill `table`, except for its fingerprints or tags. `keys` yields distinct keys in chunks."""
    hashes = scratch_array(scratch, np.uint64, table.key_count)
    for multiplier in mix(np.arange(_MULTIPLIERS)) | np.uint64(1):
        filled = 0
        for chunk in keys():
            hashes[filled : filled + len(chunk)] = chunk.view(np.uint64) * multiplier
            filled += len(chunk)
        hashes.sort()
        is_free = scratch_array(scratch, np.bool_, table.slot_count)
        is_free[:] = True
        if _place_all(table, hashes, is_free):
            table.multipliers[:] = multiplier
            _assign_spares(table, is_free)
            return
    raise ValueError("no perfect hash was found for a table's keys")


def _place_all(table: PerfectHash, hashes: np.ndarray, is_free: np.ndarray) -> bool:
    """Search a pilot for every bucket, and return whether all were found."""
    sizes: set[int] = set()
    for _, _, lengths in _buckets(hashes, len(table.pilots)):
        sizes.update(np.unique(lengths).tolist())
    for size in sorted(sizes, reverse=True):
        for buckets, starts, lengths in _buckets(hashes, len(table.pilots)):
            members = hashes[starts[lengths == size, None] + np.arange(size)]
            pilots = _place(members, is_free)
            if pilots is None:
                return False
            table.pilots[buckets[lengths == size]] = pilots
    return True


def _buckets(hashes: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield chunks of buckets as their numbers, their starts in `hashes`, and their lengths."""
    start = 0
    while start < len(hashes):
        buckets = scaled(hashes[start : start + _HASHES_AT_ONCE], np.uint64(count))
        firsts = np.flatnonzero(np.diff(buckets, prepend=-1))
        ends = np.append(firsts[1:], len(buckets))
        if start + len(buckets) < len(hashes) and len(firsts) > 1:  # the last may be partial
            firsts = firsts[:-1]
            ends = ends[:-1]
        yield buckets[firsts], start + firsts, ends - firsts
        start += int(ends[-1])


def _place(members: np.ndarray, is_free: np.ndarray) -> np.ndarray | None:
    """Find pilots [buckets] for the hashes [buckets, size], and mark their slots as taken.

    Return None if some bucket has no pilot that fits.
    """
    slot_count = np.uint64(len(is_free))
    pilots = np.zeros(len(members), np.uint16)
    waiting = np.arange(len(members))
    first_pilot = 0
    while len(waiting):
        if first_pilot == _PILOTS:
            return None
        # Try more pilots per round as the search goes on: most buckets need few, some need many.
        step = max(1, min(_TRIES_AT_ONCE // len(waiting), 16 + first_pilot, _PILOTS - first_pilot))
        tried = np.arange(first_pilot, first_pilot + step, dtype=np.uint16)
        first_pilot += step

        # Test each further key only with the pilots under which the earlier keys found free slots.
        suits = is_free.take(slots_of(members[waiting, :1], tried, slot_count))
        places, columns = np.divmod(np.flatnonzero(suits), step)
        buckets = waiting[places]
        candidates = tried[columns]
        for hashes in members.T[1:]:
            suited = np.flatnonzero(is_free.take(slots_of(hashes[buckets], candidates, slot_count)))
            buckets = buckets[suited]
            candidates = candidates[suited]

        slots = np.sort(slots_of(members[buckets], candidates[:, None], slot_count), axis=1)
        usable = np.flatnonzero((slots[:, 1:] != slots[:, :-1]).all(axis=1))
        chosen = usable[np.diff(buckets[usable], prepend=-1) > 0]  # each bucket's first
        winners = chosen[_are_first_claims(slots[chosen])]
        is_free[slots[winners]] = False
        pilots[buckets[winners]] = candidates[winners]
        waiting = np.delete(waiting, waiting.searchsorted(buckets[winners]))
    return pilots


def _are_first_claims(slots: np.ndarray) -> np.ndarray:
    """Return whether each bucket is the first to claim all of its `slots` [buckets, size]."""
    _, firsts = np.unique(slots, return_index=True)
    return np.bincount(firsts // slots.shape[1], minlength=len(slots)) == slots.shape[1]


def _assign_spares(table: PerfectHash, is_free: np.ndarray) -> None:
    """Redirect each occupied spare slot to a free slot among the first n."""
    taken = np.flatnonzero(~is_free[table.key_count :])
    assigned = 0
    for chunk in chunks(table.key_count):
        free = chunk.start + np.flatnonzero(is_free[chunk])
        table.spares[taken[assigned : assigned + len(free)]] = free
        assigned += len(free)
