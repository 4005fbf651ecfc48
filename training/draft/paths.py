"""Chooses the dotted paths that replace a file's nested columns in a draft."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from recommender.data.frame import fold
from training.draft import names
from training.read.nested import Steps, find_paths, list_path
from training.read.source import FileSource

_MOST_PATHS = 100  # a column with more paths is a map keyed by ids, not a record


@dataclass(frozen=True)
class _Path:
    name: str
    steps: Steps


def leaf_paths(source: FileSource, named: Sequence[str]) -> list[str]:
    """Return the dotted paths that end in a plain value.

    Only one list is entered: the one that holds a `named` path, or else the item.
    """
    found = find_paths(source.file.name, source.reader.chunks(), source.reader.columns, None)
    if not found:
        return []
    parents = {steps[:-1] for steps in found.values() if steps[-1] is not None}
    in_column = Counter(steps[0] for steps in found.values())
    leaves = [
        _Path(name, steps)
        for name, steps in found.items()
        if steps not in parents and in_column[steps[0]] <= _MOST_PATHS
    ]
    plain = [_Path(name, (name,)) for name in source.reader.columns]
    asked = [
        path for path in leaves if fold(path.name) in map(fold, named) and list_path(path.steps)
    ]
    items = names.named_like([*plain, *leaves], names.ITEMS, loosely=True)
    # A column that is a list or an object is not itself the item.
    items = [path for path in items if len(path.steps) > 1 or path.name not in in_column]
    entered = next((list_path(path.steps) for path in [*asked, *items]), ())
    on_the_way = {entered[:length] for length in range(len(entered))}
    reachable = [path for path in leaves if list_path(path.steps) in {*on_the_way, entered}]
    return [path.name for path in reachable if path.steps not in on_the_way]
