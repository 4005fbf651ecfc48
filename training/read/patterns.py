"""Folders and globs over a flat list of names, such as a bucket's keys or an archive's members."""

from fnmatch import fnmatchcase

from recommender.errors import InputError


class NoMatchError(InputError):
    """A path names no file."""


def is_clutter(name: str) -> bool:
    """Markers, checksums and editors' leftovers, which lie beside data but hold none."""
    return name.startswith((".", "_", "~$")) or name.casefold() in ("thumbs.db", "desktop.ini")


def has_wildcard(part: str) -> bool:
    return any(mark in part for mark in "*?[")


def selects(pattern: str, path: str) -> bool:
    """Whether the pattern names this file or a folder above it. Only a full name gets clutter.

    It follows all readings of `**` at once, as an NFA does, so that many of them cost little.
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
    """`**` may stand for no folder at all."""
    positions = set(positions)
    for position, step in enumerate(steps[:-1]):
        if step == "**" and position in positions:
            positions.add(position + 1)
    return positions
