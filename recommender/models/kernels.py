"""The compiled loops of `sparse_scores.py`. Each takes a batch of users, in CSR layout.

`marks` has an element for each item of the catalogue. It is all zeros before and after a call, so a
call costs only as much as the items that it touches. Indexes are unsigned, which spares Numba the
test for negative ones.
"""

import numba
import numpy as np

from embeddings.compiled import array, compiled

_INDEXES = array(np.int64)
_ITEMS = array(np.uint32)
_MARKS = array(np.uint32, writable=True)
_MATRIX_TYPES = ((np.uint16, np.int8), (np.uint32, np.int8), (np.uint32, np.float32))
_ONE = np.uint32(1)
_EXCLUDED, _ALLOWED = 1, 2
_DENSE = 2  # from this many weights per catalogue item, a user's result is treated as dense
LAST_POSITION = 0x7FFFFFFF


@compiled(
    *(
        (
            *(_INDEXES, _INDEXES, _INDEXES, array(target), array(weight), array(np.float32, 2)),
            *(_MARKS, array(np.int64, 1, True), _MARKS, array(np.float32, 2, True)),
        )
        for target, weight in _MATRIX_TYPES
    )
)
def sum_rows(
    bounds: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    queries: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    items: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Multiply sparse queries by a sparse matrix, into `offsets`, `items` and `sums`.

    This is Gustavson's algorithm. A user has the entries from `bounds[user]` to `bounds[user + 1]`.
    An entry selects `starts[entry]:stops[entry]` of `targets` and `weights`, and has one factor in
    each row of `queries`.
    """
    last_item = np.uint32(len(marks) - 1)  # a damaged file must not write outside the arrays
    for user in range(len(bounds) - 1):
        first = offsets[user]
        own_items = items[first:]
        entries = range(bounds[user], bounds[user + 1])
        count = np.uint32(0)
        cells = 0
        for entry in entries:
            cells += stops[entry] - starts[entry]
        if cells >= _DENSE * len(marks):  # listing all items beats finding the touched ones
            count = np.uint32(len(marks))
            for number in range(count):
                own_items[number], marks[number] = number, number + 1
        for entry in entries:
            if count == len(marks):
                break
            for target in targets[starts[entry] : stops[entry]]:
                # No branch: whether an item is new cannot be predicted.
                item = min(np.uint32(target), last_item)
                mark = marks[item]
                own_items[count] = item
                count = np.uint32(count + np.uint32(mark == 0))
                marks[item] = mark if mark else count
        offsets[user + 1] = first + count

        # Handle three queries per pass, to share memory loads. Missing ones get factors of 0.
        sums[:, first : first + count] = 0
        last = len(queries) - 1
        for a in range(0, len(queries), 3):
            b, c = min(a + 1, last), min(a + 2, last)
            sums_a, sums_b, sums_c = sums[a, first:], sums[b, first:], sums[c, first:]
            for entry in entries:
                of_a = queries[a, entry]
                of_b = queries[b, entry] * np.float32(b > a)
                of_c = queries[c, entry] * np.float32(c > b)
                for cell in range(np.uint64(starts[entry]), np.uint64(stops[entry])):
                    slot = np.uint32(marks[min(np.uint32(targets[cell]), last_item)] - _ONE)
                    weight = np.float32(weights[cell])
                    sums_a[slot] += of_a * weight
                    if of_b != 0 or of_c != 0:
                        sums_b[slot] += of_b * weight
                        sums_c[slot] += of_c * weight
        for item in own_items[:count]:
            marks[item] = 0


@compiled((_INDEXES, _ITEMS, _INDEXES, _INDEXES, _MARKS, array(np.int64, 1, True)))
def find(
    offsets: np.ndarray,
    items: np.ndarray,
    bounds: np.ndarray,
    wanted: np.ndarray,
    marks: np.ndarray,
    places: np.ndarray,
) -> None:
    """Fill `places` with the index in `items` of each `wanted` item that its user has there."""
    for user in range(len(bounds) - 1):
        for place in range(offsets[user], offsets[user + 1]):
            marks[items[np.uint64(place)]] = place + 1
        for number in range(bounds[user], bounds[user + 1]):
            if 0 <= wanted[number] < len(marks) and marks[wanted[number]]:
                places[number] = marks[wanted[number]] - 1
        for item in items[offsets[user] : offsets[user + 1]]:
            marks[item] = 0


@numba.njit(inline="always")
def _mark(marks: np.ndarray, items: np.ndarray, bit: int, is_set: bool) -> None:
    for item in items:
        if 0 <= item < len(marks):
            marks[item] = marks[item] | bit if is_set else marks[item] & ~bit


@numba.njit(inline="always")
def _replace_least(heap: np.ndarray, key: int) -> None:
    parent = 0
    while 2 * parent + 1 < len(heap):
        child = 2 * parent + 1
        child += heap[min(child + 1, len(heap) - 1)] < heap[child]
        if heap[child] >= key:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = key


@compiled(
    (
        *(_INDEXES, _ITEMS, array(np.int32, 2), _INDEXES, _INDEXES, _INDEXES, _INDEXES),
        *(numba.boolean, _MARKS, array(np.int64, 2, True)),
    )
)
def select(
    offsets: np.ndarray,
    items: np.ndarray,
    score_bits: np.ndarray,
    columns: np.ndarray,
    bounds: np.ndarray,
    excluded: np.ndarray,
    allowed: np.ndarray,
    allows_all: bool,
    marks: np.ndarray,
    heaps: np.ndarray,
) -> None:
    """Keep the largest keys of each user and row of scores in a min-heap.

    A key has a float32 score in its high 32 bits and `LAST_POSITION` minus the item in its low 32
    bits, so the earlier item wins a tie. Row r's heap starts at `columns[r]` of `heaps`, which the
    caller fills with a key that all results must exceed.
    """
    # A long list of allowed items is searched. A short one is marked, which is quicker to test.
    is_marked = not allows_all and len(allowed) < 8 * len(items)
    is_searched = not (allows_all or is_marked)
    eligible = _ALLOWED if is_marked else 0
    _mark(marks, allowed[: len(allowed) * is_marked], _ALLOWED, True)
    for user in range(len(bounds) - 1):
        _mark(marks, excluded[bounds[user] : bounds[user + 1]], _EXCLUDED, True)
        for row in range(len(columns) - 1):
            heap = heaps[user, columns[row] : columns[row + 1]]
            bits = score_bits[row]
            least = heap[0] >> 32 if heap[0] >= 0 else -(1 << 31)
            for place in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
                rank = np.int64(bits[place])
                if rank < least:
                    continue
                rank ^= (rank >> 31) & 0x7FFFFFFF  # negative floats then sort as integers too
                item = np.int64(items[place])
                key = rank << 32 | (LAST_POSITION - item)
                if key <= heap[0] or marks[item] != eligible:
                    continue
                if is_searched:
                    at = np.searchsorted(allowed, item)
                    if at == len(allowed) or allowed[at] != item:
                        continue
                _replace_least(heap, key)
                least = heap[0] >> 32 if heap[0] >= 0 else least
        _mark(marks, excluded[bounds[user] : bounds[user + 1]], _EXCLUDED, False)
    _mark(marks, allowed[: len(allowed) * is_marked], _ALLOWED, False)


@compiled((_INDEXES, _INDEXES, _INDEXES, _MARKS, array(np.int64, 2, True)))
def first_not_excluded(
    order: np.ndarray, bounds: np.ndarray, excluded: np.ndarray, marks: np.ndarray, tops: np.ndarray
) -> None:
    """Fill each user's row of `tops` with the first items of `order` that are not excluded."""
    for user in range(len(bounds) - 1):
        _mark(marks, excluded[bounds[user] : bounds[user + 1]], _EXCLUDED, True)
        count = 0
        for item in order:
            if count == tops.shape[1]:
                break
            if not marks[item]:
                tops[user, count] = item
                count += 1
        _mark(marks, excluded[bounds[user] : bounds[user + 1]], _EXCLUDED, False)
