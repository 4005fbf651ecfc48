"""Matches folders and globs against flat names, such as a bucket's keys or an archive's members."""

from fnmatch import fnmatchcase

from recommender.errors import InputError


class NoMatchError(InputError):
    """Raised when a path matches no file."""


def is_clutter(name: str) -> bool:
    """Return whether the name is that of a marker, checksum or editor file, which holds no data."""
    return name.startswith((".", "_", "~$")) or name.casefold() in ("thumbs.db", "desktop.ini")


def has_wildcard(part: str) -> bool:
    return any(mark in part for mark in "*?[")


def selects(pattern: str, path: str) -> bool:
    """Return whether the pattern matches this file or a folder above it.

    Wildcards never match clutter, which must be named in full. All ways to match `**` are tracked
    at once, as in an NFA, so a pattern with many of them stays cheap.
    """
    steps = [*filter(None, pattern.split("/")), "**"]
    positions = {0}
    for part in filter(None, path.split("/")):
        reached = set()
        for position in _past_empty_stars(steps, positions):
            step = steps[position]
            if step == part:
                reached.add(position + 1)
            elif not is_clutter(part) and fnmatchcase(part, step):
                reached.add(position if step == "**" else position + 1)
        positions = {position for position in reached if position < len(steps)}
    return len(steps) - 1 in _past_empty_stars(steps, positions)


def _past_empty_stars(steps: list[str], positions: set[int]) -> set[int]:
    """Return `positions` plus the positions reached when a `**` matches zero folders."""
    positions = set(positions)
    for position, step in enumerate(steps[:-1]):
        if step == "**" and position in positions:
            positions.add(position + 1)
    return positions
