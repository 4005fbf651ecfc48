"""Finds the networks, candidate sources and feature types that other packages provide.

A class is found only through an entry point. A job gives only that name, so it cannot run arbitrary
code.
"""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from traceback import walk_tb
from typing import Any, Literal

from pydantic import BaseModel

from recommender.errors import InputError, ShardrecError, quoted, shortened

Group = Literal["shardrec.models", "shardrec.sources", "shardrec.features"]
MODELS: Group = "shardrec.models"
SOURCES: Group = "shardrec.sources"
FEATURES: Group = "shardrec.features"

_NOUNS = {MODELS: "model type", SOURCES: "candidate source", FEATURES: "feature type"}


class Plugin(BaseModel):
    """A plug-in that a version was trained with, and needs in order to be served."""

    group: Group
    name: str
    package: str
    version: str


def installed_names(group: Group) -> list[str]:
    return sorted(entry_points(group=group).names)


def describe(group: Group, name: str) -> Plugin:
    package = _entry_point(group, name).dist
    assert package is not None
    return Plugin(group=group, name=name, package=package.name, version=package.version)


def require_installed(plugins: Iterable[Plugin], subject: str) -> None:
    for each in plugins:
        if each.name not in installed_names(each.group):
            raise ShardrecError(
                f"{subject} needs the {_NOUNS[each.group]} {quoted(each.name)}, which is not "
                f"installed here. Install the package {each.package} {each.version}."
            )


@cache
def load_class(group: Group, name: str, *bases: type) -> Any:
    """Import a plug-in, which must be a subclass of one of `bases`."""
    entry_point = _entry_point(group, name)
    subject = f"The {_NOUNS[group]} {quoted(name)} ({entry_point.value})"
    try:
        loaded = entry_point.load()
    except Exception as error:
        raise InputError(f"{subject} cannot be imported: {quoted(error)}.") from error
    if not (isinstance(loaded, type) and issubclass(loaded, bases)):
        names = " or ".join(f"shardrec.{base.__name__}" for base in bases)
        raise InputError(f"{subject} must be a subclass of {names}.")
    return loaded


def failure_of(plugin: type, error: Exception) -> str:
    """Describe an error for the plug-in's author, with the plug-in's line that led to it."""
    lines = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == plugin.__module__
    ]
    is_broken_rule = isinstance(error, AssertionError) and not lines
    text = str(error) if is_broken_rule else f"{type(error).__name__}: {error}"
    return shortened(text.partition("\n")[0].rstrip("."), 300) + "".join(lines[-1:])


def _entry_point(group: Group, name: str) -> EntryPoint:
    found = list(entry_points(group=group, name=name))
    if not found:
        raise ShardrecError(
            f"This shardrec has no {_NOUNS[group]} {quoted(name)}. Install the package that "
            "provides it, or upgrade shardrec."
        )
    if len({each.value for each in found}) > 1:
        packages = " and ".join(sorted(each.dist.name for each in found if each.dist))
        raise InputError(f"{packages} both provide {quoted(name)}. Uninstall one of them.")
    return found[0]
