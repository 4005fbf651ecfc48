"""Errors that reach the user as one sentence, with no traceback."""

import difflib
from collections.abc import Iterable

_MAX_LISTED = 40  # more than the number of keys in any section of a job file or a request
_MAX_FIELD_LENGTH = 200


class ShardrecError(Exception):
    """The base of shardrec's errors. Raised directly, it is a failure not caused by the input."""


class InputError(ShardrecError):
    """The job file, the data or a request is wrong. `field` names the key at fault, if any."""

    def __init__(self, message: str, field: str | None = None) -> None:
        if field:
            field = shortened(field, _MAX_FIELD_LENGTH)  # it may hold a key that the user wrote
        super().__init__(f"{field}: {message}" if field else message)
        self.message = message
        self.field = field

    def __reduce__(self) -> tuple[object, ...]:
        """Keep the message and the field separate when the error is pickled."""
        return type(self), (self.message, self.field)


class NotFoundError(InputError):
    """No such model, version or job."""


class ConflictError(InputError):
    """The request is well formed, but not possible in the present state."""


class ForbiddenError(InputError):
    """The caller's key or token does not allow this."""


class UnavailableError(ShardrecError):
    """The database or the object store is temporarily unavailable. A retry may succeed."""


class QueueFullError(ShardrecError):
    """Too many jobs are waiting."""


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float) -> str:
    """Format a share as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.001:
        return "under 0.1%"
    return f"{min(share, 0.999):.1%}"


def quoted(value: object) -> str:
    """Return a value's repr for a message: at most 60 characters, with no control characters."""
    return shortened(repr(value), 60)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or else lists the valid names."""
    by_casefold = {option.casefold(): option for option in known}
    close = difflib.get_close_matches(name.casefold()[:200], by_casefold, n=1)
    if close:
        return f"Did you mean {quoted(by_casefold[close[0]])}?"
    if not by_casefold:
        return "There are none."
    listed = ", ".join(map(quoted, list(by_casefold.values())[:_MAX_LISTED]))
    if len(by_casefold) > _MAX_LISTED:
        return f"Choose from {listed} and {len(by_casefold) - _MAX_LISTED:,} more."
    return f"Choose from {listed}."
