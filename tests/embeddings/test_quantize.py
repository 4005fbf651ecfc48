import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from embeddings.compress.packing import TablePacking
from embeddings.compress.prune import FullTable, RowPruner
from embeddings.compress.quantize import BITS, damped, distances, quantize, unpack
from embeddings.compress.writer import compress

FINITE = st.floats(allow_nan=False, allow_infinity=False, width=32)
ROWS = arrays(np.float32, (3, 8), elements=FINITE | st.sampled_from([0.0, 1.0, 2.0**100]))
# Of rank 0 to 3, so always singular.
HESSIANS = (
    st.integers(0, 3)
    .flatmap(lambda rank: arrays(float, (rank, 8), elements=st.floats(-100, 100)))
    .map(lambda a: a.T @ a)
)


@given(ROWS, st.sampled_from(BITS), HESSIANS | st.none())
def test_any_finite_rows_stay_finite_and_unpack(rows, bits, hessian):
    rounded = quantize(rows, bits, hessian)
    assert np.isfinite(rounded.values()).all()
    np.testing.assert_array_equal(unpack(rounded.packed(), bits), rounded.values())


@given(st.floats(-1000, 1000, width=32), st.sampled_from(BITS), HESSIANS | st.none())
def test_a_constant_row_is_kept_to_half_precision(value, bits, hessian):
    values = quantize(np.full((1, 8), value, np.float32), bits, hessian).values()
    np.testing.assert_allclose(values, value, rtol=2e-3, atol=1e-6)


@given(
    arrays(np.float32, (5, 8), elements=st.floats(-10, 10, width=32)),
    HESSIANS,
    st.sampled_from([8, 4, 2]),
)
def test_no_row_is_worse_than_under_min_max(rows, hessian, bits):
    ours, plain = (
        distances(quantize(rows, bits, curvature).values() - rows, damped(hessian))
        for curvature in (hessian, None)
    )
    assert (ours <= plain * 1.001 + 1e-9).all()


@given(ROWS, st.sampled_from([np.nan, np.inf, -np.inf]), st.sampled_from(BITS))
def test_rows_that_are_not_finite_are_refused(rows, value, bits):
    rows[1, 2] = value
    with pytest.raises(ValueError, match="not finite"):
        quantize(rows, bits, np.eye(8))


def test_curvature_cuts_the_loss_severalfold():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(16, 16)) * 0.6 ** np.arange(16)
    hessian = mixing @ mixing.T
    rows = random.normal(size=(500, 16)).astype(np.float32)
    ours, plain = (
        distances(quantize(rows, 2, h).values() - rows, hessian).sum() for h in (hessian, None)
    )
    assert ours < plain / 3


def kept_rows(pruner):
    return np.flatnonzero(np.concatenate([mask for _, mask in pruner.masks()])).tolist()


def test_saliency_is_count_times_distance_and_the_fallback_is_refitted(tmp_path):
    # Only the first column matters. Row 1 is frequent, but the fallback row says what it does.
    weights = np.array([[0, 0], [0, 9], [0.1, 0], [5, 0], [-4, 0]], np.float32)
    table = FullTable("t", np.arange(5), np.array([10, 100, 50, 3, 2]), weights, np.diag([1.0, 0]))
    by_hessian, by_count = (RowPruner(table, 2, flag, tmp_path) for flag in (True, False))
    assert (kept_rows(by_hessian), kept_rows(by_count)) == ([3, 4], [1, 2])
    np.testing.assert_allclose(by_hessian.fallback, [5 / 160, 900 / 160])
    np.testing.assert_allclose(by_count.fallback, [7 / 15, 0])


@given(st.integers(0, 39), st.integers(0, 5))
def test_exactly_the_asked_number_is_kept_despite_ties(tmp_path_factory, kept, seed):
    weights = np.random.default_rng(seed).integers(2, size=(40, 4)).astype(np.float32)
    table = FullTable("t", np.arange(40), np.ones(40, np.int64), weights, np.eye(4))
    rows = kept_rows(RowPruner(table, kept, True, tmp_path_factory.getbasetemp()))
    assert len(rows) == kept and 0 not in rows


def test_memory_does_not_grow_with_the_table(tmp_path):
    peaks = []
    for rows in (100_000, 400_000):
        weights = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
        table = FullTable("t", np.arange(rows), np.ones(rows, np.int64), weights, np.eye(64))
        tracemalloc.start()
        compress(
            tmp_path / str(rows), [table], [TablePacking("t", 64, 8, rows // 10)], by_hessian=True
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
