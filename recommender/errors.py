"""Errors that reach the user as one sentence, with no traceback."""

import difflib
from collections.abc import Iterable


class ShardrecError(Exception):
    """Something failed through no fault of the input."""


class InputError(ShardrecError):
    """The job file, the data or a request is wrong. `field` says where, when there is a place."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.message, self.field = message, field

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.message, self.field)


class NotFoundError(InputError):
    """No such model, version or job."""


class ConflictError(InputError):
    """The request is well formed, but not possible in the present state."""


class QueueFullError(ShardrecError):
    """Too many jobs are waiting."""


def quoted(value: object) -> str:
    """A value as it goes into a message: short, and with no control characters."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists them."""
    by_fold = {option.casefold(): option for option in known}
    if close := difflib.get_close_matches(name.casefold()[:200], by_fold, n=1):
        return f"Did you mean {quoted(by_fold[close[0]])}?"
    names = [quoted(option) for option in by_fold.values()]
    if not names:
        return "There are none."
    return f"Choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
