"""Infers the format of a column of timestamps from its values."""

import re
from statistics import median

from recommender.data.values import EPOCH_MOMENTS, compact_forms, is_zero, time_form

_VALUES_POLLED = 500
_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_YEAR_MONTH_DAY = "%Y%m%d"
_LEAST_MOMENT = 1e8  # 1973. Smaller numbers are offsets from an arbitrary start, so 0 is valid.


def proven_format(values: list[str]) -> str | None:
    """Return the time format that the values prove, or None if they prove none.

    A majority of the first 500 values decides between dates and numbers, so that a stray value
    cannot.
    """
    values = [value.strip() for value in values if not is_zero(value.strip())]
    first = values[:_VALUES_POLLED]
    compact = [forms for forms in map(compact_forms, first) if forms]
    if 2 * len(compact) > len(first):
        return _YEAR_MONTH_DAY if [_YEAR_MONTH_DAY] in compact else None
    numbers = [abs(float(value)) for value in first if _NUMBER.fullmatch(value)]
    are_numbers = 2 * len(numbers) >= len(first)
    for form in map(time_form, values):
        if form == "epoch" and are_numbers:
            return EPOCH_MOMENTS if numbers and median(numbers) > _LEAST_MOMENT else form
        if form and form != "epoch":
            return form
    return None
