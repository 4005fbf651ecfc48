"""Rows to FBGEMM's int-nbit format, by min-max rounding or against a Hessian.

An integer row is an fp16 scale, an fp16 bias, then the codes, lowest bits first.
"""

from dataclasses import dataclass

import numpy as np

BITS = (32, 16, 8, 4, 2)
_HALF_MAX = float(np.finfo(np.float16).max)
_DAMPING = 0.01
# Shares of a row's range to try. Fewer levels gain more from clipping the extremes.
_RANGES = {8: (1.0,), 4: (1.0, 0.92, 0.84), 2: (1.0, 0.88, 0.76, 0.66, 0.56, 0.46)}
_VALUES_IN_CACHE = 1 << 17


def row_bytes(dim: int, bits: int) -> int:
    return dim * bits // 8 + (4 if bits <= 8 else 0)


@dataclass(frozen=True)
class QuantizedRows:
    """Rows as `codes * scale + bias`. Floating-point widths keep their values in `codes`."""

    bits: int
    codes: np.ndarray  # [rows, dim]
    scale_bias: np.ndarray | None = None  # fp16 [rows, 2]

    def values(self) -> np.ndarray:
        if self.scale_bias is None:
            return self.codes.astype(np.float32)
        scale_bias = self.scale_bias.astype(np.float32)
        return self.codes * scale_bias[:, :1] + scale_bias[:, 1:]

    def packed(self) -> np.ndarray:
        """uint8 [rows, row_bytes]"""
        if self.scale_bias is None:
            return np.ascontiguousarray(self.codes).view(np.uint8)
        per_byte = 8 // self.bits
        codes = self.codes[:, ::per_byte].copy()
        for place in range(1, per_byte):
            codes |= self.codes[:, place::per_byte] << (place * self.bits)
        return np.hstack([np.ascontiguousarray(self.scale_bias).view(np.uint8), codes])


def unpack(rows: np.ndarray, bits: int) -> np.ndarray:
    """fp32 [rows, dim] from packed uint8 [rows, row_bytes]."""
    rows = np.ascontiguousarray(rows)
    if bits > 8:
        return rows.view(np.float32 if bits == 32 else np.float16).astype(np.float32)
    codes = rows[:, 4:]
    if bits < 8:
        places = [(codes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        codes = np.stack(places, axis=2).reshape(len(rows), codes.shape[1] * len(places))
    return QuantizedRows(bits, codes, rows[:, :4].copy().view(np.float16)).values()


def damped(hessian: np.ndarray) -> np.ndarray:
    """A positive definite matrix near `hessian`, which may be singular or all zero."""
    size = np.trace(hessian) / len(hessian)
    if not (np.isfinite(hessian).all() and size > 0):
        return np.eye(len(hessian))
    return hessian.astype(np.float64) / size + _DAMPING * np.eye(len(hessian))


def distances(errors: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """e' H e for each row e of `errors`."""
    return np.maximum(np.einsum("ij,ij->i", errors @ hessian.astype(errors.dtype), errors), 0)


def quantize(rows: np.ndarray, bits: int, hessian: np.ndarray | None = None) -> QuantizedRows:
    """Round fp32 [rows, dim]. Below 32 bits, values past the range of fp16 saturate."""
    if not np.isfinite(rows).all():
        raise ValueError("a table holds values that are not finite")
    if bits == 32:
        return QuantizedRows(bits, rows.astype(np.float32))
    rows = np.clip(rows, -_HALF_MAX, _HALF_MAX)
    if bits == 16:
        return QuantizedRows(bits, rows.astype(np.float16))
    if hessian is None or not len(rows):
        return _min_max(rows, bits)
    rounder = _HessianRounder(hessian, bits)
    step = max(256, _VALUES_IN_CACHE // rows.shape[1])
    parts = [rounder.round(rows[start : start + step]) for start in range(0, len(rows), step)]
    codes, scale_bias = zip(*parts, strict=True)
    return QuantizedRows(bits, np.concatenate(codes), np.concatenate(scale_bias))


def _as_half(scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return np.clip(np.stack([scale, bias], axis=1), -_HALF_MAX, _HALF_MAX).astype(np.float16)


def _inverse(scale: np.ndarray) -> np.ndarray:
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)


def _min_max(rows: np.ndarray, bits: int) -> QuantizedRows:
    top = 2**bits - 1
    low = rows.min(axis=1).astype(np.float16).astype(np.float32)
    scale_bias = _as_half((rows.max(axis=1) - low) / top, low)
    scale, bias = scale_bias.astype(np.float32).T
    codes = np.rint((rows - bias[:, None]) * _inverse(scale)[:, None])
    return QuantizedRows(bits, np.clip(codes, 0, top).astype(np.uint8), scale_bias)


class _HessianRounder:
    """GPTQ (arXiv 2210.17323) within each row, with a search over the row's range."""

    def __init__(self, hessian: np.ndarray, bits: int) -> None:
        hessian = damped(hessian)
        self._bits, self._top = bits, 2**bits - 1
        # The most sensitive columns go first, while others remain to absorb their error.
        self._order = np.argsort(-np.diag(hessian), kind="stable")
        ordered = hessian[np.ix_(self._order, self._order)]
        lower = np.linalg.cholesky(np.linalg.inv(ordered))
        self._carry = (lower / np.diag(lower)).astype(np.float32)
        self._hessian = hessian.astype(np.float32)

    def round(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Min-max rounding is a candidate too, so no row ends worse than it would there.
        plain = _min_max(rows, self._bits)
        assert plain.scale_bias is not None
        codes, scale_bias = plain.codes, plain.scale_bias
        least = distances(plain.values() - rows, self._hessian)

        def offer(new_codes: np.ndarray, new_scale_bias: np.ndarray) -> None:
            values = QuantizedRows(self._bits, new_codes, new_scale_bias).values()
            loss = distances(values - rows, self._hessian)
            better = loss < least
            codes[better], scale_bias[better] = new_codes[better], new_scale_bias[better]
            least[better] = loss[better]

        columns = np.ascontiguousarray(rows.T[self._order])
        low, high, mean = columns.min(axis=0), columns.max(axis=0), columns.mean(axis=0)
        for share in _RANGES[self._bits]:
            grid = _as_half((high - low) * share / self._top, mean + (low - mean) * share)
            found = self._codes(columns, grid)
            offer(found, self._refit(rows, found))
        found = self._codes(columns, scale_bias)
        offer(found, self._refit(rows, found))
        return codes, scale_bias

    def _codes(self, columns: np.ndarray, scale_bias: np.ndarray) -> np.ndarray:
        """Round column by column, each corrected for the errors made before it."""
        scale, bias = scale_bias.astype(np.float32).T
        levels = (columns - bias) * _inverse(scale)
        codes, errors = np.empty(columns.shape, np.uint8), np.empty_like(columns)
        for j, column in enumerate(self._order):
            wanted = levels[j] - self._carry[j, :j] @ errors[:j]
            codes[column] = code = np.rint(wanted).clip(0, self._top)
            errors[j] = wanted - code
        return codes.T

    def _refit(self, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The scale and bias with the least Hessian distance, given the codes."""
        ones = self._hessian.sum(axis=0)
        ones /= ones.sum()
        code_mean, row_mean = codes @ ones, rows @ ones
        centred = codes - code_mean[:, None]
        pulled = centred @ self._hessian
        spread = np.einsum("ij,ij->i", pulled, centred)
        spread[spread < 1e-6] = 0
        scale = np.einsum("ij,ij->i", pulled, rows - row_mean[:, None]) * _inverse(spread)
        scale = np.clip(scale, 0, _HALF_MAX).astype(np.float16).astype(np.float32)
        return _as_half(scale, row_mean - scale * code_mean)
