"""Removes an erased user's id from job records, results and unpublished versions."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from embeddings.keys import id_key
from recommender.errors import quoted
from recommender.store.checks import DataChecks
from recommender.store.forgotten import ForgottenUsers
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.result import Result
from training.erasure import erase_from_version
from training.job_folder import LOG, OUTCOME, JobFolder

ERASED = "(erased)"
_ID_KEYS = ("id", "unmatched_key", "unused_key")  # keys in `checks` that hold raw ids


def without_id(value: Any, user: str) -> Any:
    """Return a copy of a JSON value or a string, with the user's id replaced by `ERASED`."""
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
    """Return the result with the ids of the users in `keys` (hashed ids) replaced by `ERASED`.

    Only `checks` is searched for ids, because the notes quote no others.
    """
    checks = result.checks or DataChecks()
    named: list[str | None] = [each.id for each in checks.dominant_ids]
    named += [id for join in checks.joins for id in (join.unmatched_key, join.unused_key)]
    for user in filter(None, named):
        if id_key(user) in keys:
            result = Result.model_validate(without_id(result.model_dump(mode="json"), user))
    return result


def erase_from_staged(folder: Path, manifest: Manifest, keys: Collection[int]) -> None:
    """Erase the users in `keys` (hashed ids) from a version that is about to be published."""
    if not keys:
        return
    erased = np.unique(list(keys))
    erase_from_version(folder, manifest.data.load(), ForgottenUsers(erased, np.zeros_like(erased)))
    manifest.result = without_users(manifest.result, set(keys))
    record = TrainingRecord.read(folder)
    record.checks = manifest.result.checks
    record.notes = [note for note in record.notes if note in manifest.result.notes]
    record.write(folder)


def telltale(user: str) -> str:
    """Return a part of the id that quoting and JSON escaping do not change, for text searches."""
    return max(re.findall("[A-Za-z0-9]*", user[:12]), key=len)


def erase_from_folder(folder: JobFolder, user: str) -> None:
    """Remove the user's id from the outcome file and the log of a job that has ended."""
    with suppress(ValueError):
        outcome = json.loads(folder.storage.read(OUTCOME) or b"")
        erased = without_id(outcome, user)
        if erased != outcome:
            folder.storage.write(OUTCOME, json.dumps(erased).encode())
    log = (folder.storage.read(LOG) or b"").decode(errors="replace")
    if quoted(user) in log:
        folder.storage.write(LOG, without_id(log, user).encode())
