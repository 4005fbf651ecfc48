"""Quantizes rows to FBGEMM's int-nbit format, by min-max rounding or by GPTQ.

An integer row is an fp16 scale, an fp16 bias, then the codes, lowest bits first.
"""

from dataclasses import dataclass

import numpy as np

BITS = (32, 16, 8, 4, 2)
_HALF_MAX = float(np.finfo(np.float16).max)
_SCALE_BIAS_BYTES = 4
_DAMPING = 0.01
# Fractions of a row's range to try. Fewer levels gain more from clipping the extremes.
_CLIP_RATIOS = {8: (1.0,), 4: (1.0, 0.92, 0.84), 2: (1.0, 0.88, 0.76, 0.66, 0.56, 0.46)}
_VALUES_IN_CACHE = 1 << 17  # GPTQ reads a block of rows many times, so it should fit the CPU cache


def row_bytes(dim: int, bits: int) -> int:
    return dim * bits // 8 + (_SCALE_BIAS_BYTES if bits <= 8 else 0)


@dataclass(frozen=True)
class QuantizedRows:
    """Rows as `codes * scale + bias`. Floating-point widths keep their values in `codes`."""

    bits: int
    codes: np.ndarray  # [rows, dim]
    scale_bias: np.ndarray | None = None  # fp16 [rows, 2]

    def values(self) -> np.ndarray:
        """Return the dequantized rows, fp32 [rows, dim]."""
        if self.scale_bias is None:
            return self.codes.astype(np.float32)
        scale_bias = self.scale_bias.astype(np.float32)
        scale = scale_bias[:, :1]
        bias = scale_bias[:, 1:]
        return self.codes * scale + bias

    def packed(self) -> np.ndarray:
        """Return the rows in their stored form, uint8 [rows, row_bytes]."""
        if self.scale_bias is None:
            return np.ascontiguousarray(self.codes).view(np.uint8)
        per_byte = 8 // self.bits
        codes = self.codes[:, ::per_byte].copy()
        for position in range(1, per_byte):
            codes |= self.codes[:, position::per_byte] << (position * self.bits)
        return np.hstack([np.ascontiguousarray(self.scale_bias).view(np.uint8), codes])


def unpack(rows: np.ndarray, bits: int) -> np.ndarray:
    """Dequantize packed rows, uint8 [rows, row_bytes], to fp32 [rows, dim]."""
    rows = np.ascontiguousarray(rows)
    if bits > 8:
        return rows.view(np.float32 if bits == 32 else np.float16).astype(np.float32)
    codes = rows[:, _SCALE_BIAS_BYTES:]
    if bits < 8:
        bit_fields = [(codes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        codes = np.stack(bit_fields, axis=2).reshape(len(rows), codes.shape[1] * len(bit_fields))
    scale_bias = rows[:, :_SCALE_BIAS_BYTES].copy().view(np.float16)
    return QuantizedRows(bits, codes, scale_bias).values()


def damped(hessian: np.ndarray) -> np.ndarray:
    """Scale `hessian` to a mean diagonal of 1, and add a 0.01 ridge to make it positive definite.

    Return the identity if `hessian` is all zero or not finite.
    """
    mean_diagonal = np.trace(hessian) / len(hessian)
    if not (np.isfinite(hessian).all() and mean_diagonal > 0):
        return np.eye(len(hessian))
    return hessian.astype(np.float64) / mean_diagonal + _DAMPING * np.eye(len(hessian))


def distances(errors: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Return the Hessian distance e'He of each row e of `errors` [rows, dim], as [rows]."""
    return np.maximum(np.einsum("ij,ij->i", errors @ hessian.astype(errors.dtype), errors), 0)


def quantize(rows: np.ndarray, bits: int, hessian: np.ndarray | None = None) -> QuantizedRows:
    """Round fp32 [rows, dim]: by GPTQ with a `hessian` [dim, dim], and by min-max without.

    Below 32 bits, values past the range of fp16 saturate.
    """
    if not np.isfinite(rows).all():
        raise ValueError("a table holds values that are not finite")
    if bits == 32:
        return QuantizedRows(bits, rows.astype(np.float32))
    rows = np.clip(rows, -_HALF_MAX, _HALF_MAX)
    if bits == 16:
        return QuantizedRows(bits, rows.astype(np.float16))
    if hessian is None or not len(rows):
        return _min_max(rows, bits)
    rounder = _GptqRounder(hessian, bits)
    step = max(256, _VALUES_IN_CACHE // rows.shape[1])
    blocks = [rounder.round(rows[start : start + step]) for start in range(0, len(rows), step)]
    codes, scale_bias = zip(*blocks, strict=True)
    return QuantizedRows(bits, np.concatenate(codes), np.concatenate(scale_bias))


def _fp16_scale_bias(scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return np.clip(np.stack([scale, bias], axis=1), -_HALF_MAX, _HALF_MAX).astype(np.float16)


def _reciprocal_or_zero(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values != 0)


def _min_max(rows: np.ndarray, bits: int) -> QuantizedRows:
    """Round to nearest, on a grid from each row's minimum to its maximum."""
    max_code = 2**bits - 1
    # The codes are fitted to the scale and bias as they will be stored, in fp16.
    low = rows.min(axis=1).astype(np.float16).astype(np.float32)
    scale_bias = _fp16_scale_bias((rows.max(axis=1) - low) / max_code, low)
    scale, bias = scale_bias.astype(np.float32).T
    codes = np.rint((rows - bias[:, None]) * _reciprocal_or_zero(scale)[:, None])
    return QuantizedRows(bits, np.clip(codes, 0, max_code).astype(np.uint8), scale_bias)


class _GptqRounder:
    """GPTQ (arXiv 2210.17323) within each row, with a search over the row's clipping range.

    Columns are rounded one at a time. Each rounding error is passed on to the columns that
    remain, in the proportions that minimise e'He under the Hessian H [dim, dim].
    """

    def __init__(self, hessian: np.ndarray, bits: int) -> None:
        hessian = damped(hessian)
        self._bits = bits
        self._max_code = 2**bits - 1
        # The most sensitive columns go first, while others remain to absorb their error.
        self._column_order = np.argsort(-np.diag(hessian), kind="stable")
        ordered = hessian[np.ix_(self._column_order, self._column_order)]
        cholesky = np.linalg.cholesky(np.linalg.inv(ordered))
        # [j, i] is how much of the error of step i is subtracted at the later step j.
        self._error_feedback = (cholesky / np.diag(cholesky)).astype(np.float32)
        self._hessian = hessian.astype(np.float32)

    def round(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best codes [rows, dim] and scale and bias [rows, 2] for fp32 [rows, dim]."""
        # Min-max rounding is also a candidate, so no row ends up worse than with min-max.
        min_max = _min_max(rows, self._bits)
        assert min_max.scale_bias is not None
        best_codes = min_max.codes
        best_scale_bias = min_max.scale_bias
        best_loss = distances(min_max.values() - rows, self._hessian)
        columns = np.ascontiguousarray(rows.T[self._column_order])

        def try_grid(grid: np.ndarray) -> None:
            """Round to this scale and bias, refit them, and keep the rows that improve."""
            codes = self._round_columns(columns, grid)
            scale_bias = self._fit_scale_bias(rows, codes)
            values = QuantizedRows(self._bits, codes, scale_bias).values()
            loss = distances(values - rows, self._hessian)
            is_better = loss < best_loss
            best_codes[is_better] = codes[is_better]
            best_scale_bias[is_better] = scale_bias[is_better]
            best_loss[is_better] = loss[is_better]

        low = columns.min(axis=0)
        high = columns.max(axis=0)
        mean = columns.mean(axis=0)
        for ratio in _CLIP_RATIOS[self._bits]:
            # The row's range, shrunk towards its mean.
            scale = (high - low) * ratio / self._max_code
            bias = mean + (low - mean) * ratio
            try_grid(_fp16_scale_bias(scale, bias))
        # Refitting has moved the best grid, so other codes may now suit it better.
        try_grid(best_scale_bias)
        return best_codes, best_scale_bias

    def _round_columns(self, columns: np.ndarray, scale_bias: np.ndarray) -> np.ndarray:
        """Return the codes [rows, dim] for `columns` [dim, rows], given in rounding order."""
        scale, bias = scale_bias.astype(np.float32).T
        levels = (columns - bias) * _reciprocal_or_zero(scale)
        codes = np.empty(columns.shape, np.uint8)
        errors = np.empty_like(columns)
        for step, column in enumerate(self._column_order):
            corrected = levels[step] - self._error_feedback[step, :step] @ errors[:step]
            rounded = np.rint(corrected).clip(0, self._max_code)
            codes[column] = rounded
            errors[step] = corrected - rounded
        return codes.T

    def _fit_scale_bias(self, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the scale and bias [rows, 2] that minimise the Hessian distance, given the codes.

        Generalised least squares of each row on its codes: the means, the variance and the
        covariance are all weighted by the Hessian.
        """
        mean_weights = self._hessian.sum(axis=0)
        mean_weights /= mean_weights.sum()
        code_mean = codes @ mean_weights
        row_mean = rows @ mean_weights
        centred_codes = codes - code_mean[:, None]
        weighted_codes = centred_codes @ self._hessian
        variance = np.einsum("ij,ij->i", weighted_codes, centred_codes)
        variance[variance < 1e-6] = 0  # the codes are all equal, up to floating-point error
        covariance = np.einsum("ij,ij->i", weighted_codes, rows - row_mean[:, None])
        scale = covariance * _reciprocal_or_zero(variance)
        scale = np.clip(scale, 0, _HALF_MAX).astype(np.float16).astype(np.float32)
        return _fp16_scale_bias(scale, row_mean - scale * code_mean)
