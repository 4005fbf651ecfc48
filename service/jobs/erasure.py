"""Takes an erased user's id out of job records and results, whose messages may quote it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from embeddings.keys import id_key
from recommender.errors import quoted
from recommender.files import write_atomically
from recommender.store import layout
from recommender.store.checks import DataChecks
from recommender.store.manifest import edit_result
from recommender.store.result import Result
from service.registry.versions import Registry
from training.job_folder import JobFolder

ERASED = "(erased)"
_ID_KEYS = ("id", "unmatched_key", "unused_key")  # of the result's `checks`


def without_id(value: Any, user: str) -> Any:
    """Return a copy of some JSON, or of a text, in which nothing names the user."""
    if isinstance(value, str):
        return value.replace(quoted(user), ERASED)
    if isinstance(value, list):
        return [without_id(each, user) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: ERASED if key in _ID_KEYS and each == user else without_id(each, user)
        for key, each in value.items()
    }


def without_users(result: Result, keys: Collection[int]) -> Result:
    """Return the result without the users of these keys. Its notes quote only ids of its checks."""
    checks = result.checks or DataChecks()
    named: list[str | None] = [each.id for each in checks.dominant_ids]
    named += [id for join in checks.joins for id in (join.unmatched_key, join.unused_key)]
    for user in filter(None, named):
        if id_key(user) in keys:
            result = Result.model_validate(without_id(result.model_dump(mode="json"), user))
    return result


def telltale(user: str) -> str:
    """Return a piece of the id that quoting and JSON leave as it is, to search for."""
    return max(re.findall("[A-Za-z0-9]*", user[:12]), key=len)


def erase_from_results(registry: Registry, name: str, user: str) -> None:
    """The other files of a stored version never change."""
    for folder in registry.live_then_newest(name):
        with suppress(OSError, ValueError, KeyError):  # it is damaged, or was deleted just now
            if telltale(user).encode() in (folder / layout.MANIFEST).read_bytes():
                edit_result(folder, lambda result: without_id(result, user))


def erase_from_folder(folder: JobFolder, user: str) -> None:
    """For a job that has ended."""
    with suppress(FileNotFoundError, ValueError):
        outcome = json.loads(folder.outcome_file.read_bytes())
        erased = without_id(outcome, user)
        if erased != outcome:
            write_atomically(folder.outcome_file, json.dumps(erased))
    with suppress(FileNotFoundError):
        log = folder.log_file.read_text(errors="replace")
        if quoted(user) in log:
            write_atomically(folder.log_file, without_id(log, user))
