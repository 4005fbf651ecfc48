"""Handles Delta, Hudi and Iceberg tables, whose folders also hold obsolete data files."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from recommender.errors import InputError
from training.read.datafile import DataFile
from training.read.patterns import selects

_DELTA_LOG = "_delta_log"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_ACTIONS = ("add", "metaData", "sidecar")
_EXPORT = "Export its rows as Parquet or CSV."


def current_files(
    paths: list[str],
    pattern: str,
    names_in: Callable[[str], list[str]],
    open_file: Callable[[str], DataFile],
) -> list[str]:
    """Return `paths`, which `pattern` matched, minus the files that a Delta table has removed.

    Raise InputError for a Hudi or Iceberg table. `names_in` lists a folder, and returns an empty
    list if it does not exist.
    """
    files = [PurePosixPath(path) for path in paths if path.endswith((".parquet", ".orc", ".avro"))]
    for folder in sorted({folder for file in files for folder in file.parents}):
        if names_in(str(folder / ".hoodie")):
            raise InputError(f"{folder} is a Hudi table, which cannot be read. {_EXPORT}")
        if any(name.endswith(".metadata.json") for name in names_in(str(folder / "metadata"))):
            raise InputError(f"{folder} is an Iceberg table, which cannot be read. {_EXPORT}")
        log = names_in(str(folder / _DELTA_LOG))
        if log:
            current = {str(folder / name) for name in _delta_files(folder, log, open_file)}
            absent = [path for path in current.difference(paths) if selects(pattern, path)]
            if absent:
                raise InputError(f"The Delta table {folder} lacks its file {min(absent)}.")
            paths = [
                path
                for path in paths
                if path in current or folder not in PurePosixPath(path).parents
            ]
    return paths


def _delta_files(
    table: PurePosixPath, log: list[str], open_file: Callable[[str], DataFile]
) -> list[str]:
    """Return the table's current data files, by replaying its transaction log."""
    files: dict[str, Any] = {}
    settings: dict[str, str] = {}
    for name in _newest_state(table, log):
        file = open_file(str(table / _DELTA_LOG / name))
        try:
            actions = list(_actions(file))
            for removed in filter(None, (action.get("remove") for action in actions)):
                files.pop(removed["path"], None)
            for action in actions:
                if action.get("add"):
                    files[action["add"]["path"]] = action["add"]
                if action.get("metaData"):
                    settings = dict(action["metaData"].get("configuration") or {})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, pa.ArrowException):
            raise file.damaged() from None
        if any(action.get("sidecar") for action in actions):
            raise InputError(
                f"The Delta table {table} has V2 checkpoints, which cannot be read. {_EXPORT}"
            )
    unreadable = {
        "deletion vectors": any(each.get("deletionVector") for each in files.values()),
        "column mapping": settings.get("delta.columnMapping.mode", "none") != "none",
        "files outside its folder": any(re.match(r"/|\w+:|\.\./", str(path)) for path in files),
    }
    for feature, is_used in unreadable.items():
        if is_used:
            raise InputError(
                f"The Delta table {table} has {feature}, which cannot be read. {_EXPORT}"
            )
    return [unquote(path) for path in files]


def _newest_state(table: PurePosixPath, log: list[str]) -> list[str]:
    """Return the log files to replay: the newest complete checkpoint, then the later commits."""
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, sorted(log))):
        checkpoints.setdefault((int(match[1]), int(match[2] or 1)), []).append(match[0])
    whole = [
        (version, names) for (version, parts), names in checkpoints.items() if len(names) == parts
    ]
    version, names = max(whole, default=(-1, []))
    commits = sorted(name for name in log if _COMMIT.fullmatch(name) and int(name[:20]) > version)
    if not names + commits or (commits and int(commits[-1][:20]) != version + len(commits)):
        raise InputError(f"The log of the Delta table {table} is incomplete. {_EXPORT}")
    return names + commits


def _actions(file: DataFile) -> Iterator[dict[str, Any]]:
    with file.open() as stream:
        if file.name.endswith(".json"):
            yield from map(json.loads, filter(bytes.strip, stream))
        else:
            checkpoint = pq.ParquetFile(stream)
            names = [name for name in _ACTIONS if name in checkpoint.schema_arrow.names]
            yield from checkpoint.read(names, use_threads=False).to_pylist()
