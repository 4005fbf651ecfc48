"""Tells programs and their environments from data, so that no upload becomes code.

The data root is the current folder unless given, and that is often a project with its environment.
"""

import os
import sys
from pathlib import Path

_PROGRAM_SUFFIXES = {".py", ".pyc", ".pth", ".so", ".sh", ".bash", ".js", ".mjs", ".ipynb"}
_PROGRAM_NAMES = {
    *("makefile", "gnumakefile", "dockerfile", "pyproject.toml", "package.json", "pyvenv.cfg"),
    *("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"),
}
_DATA_SUFFIXES = {
    ".csv",
    ".tsv",
    ".txt",
    ".dat",
    ".json",
    ".jsonl",
    ".parquet",
    ".gz",
    ".zst",
    ".bz2",
}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
_ENVIRONMENT_PARTS = {"bin", "sbin", "lib", "lib64", "libexec", "include", "etc", "conda-meta"}


def is_part_of_a_program(path: Path, root: Path) -> bool:
    """Both paths have their links followed, and `path` lies in `root`. It need not exist."""
    if path.suffix.lower() in _PROGRAM_SUFFIXES or path.name.lower() in _PROGRAM_NAMES:
        return True
    # Mounts of Windows drives mark every file as executable, so a data file's name outweighs that.
    is_executable = os.path.isfile(path) and os.access(path, os.X_OK)
    if is_executable and path.suffix.lower() not in _DATA_SUFFIXES:
        return True
    search_path = {Path(os.path.realpath(folder)) for folder in os.get_exec_path()}
    for folder in path.parents:
        if root in folder.parents:
            if folder in search_path or _holds_code(folder) or _is_environment(folder):
                return True
        # The data root may lie in an environment, or be one. Its other folders are then for data.
        elif _is_environment(folder) and path.relative_to(folder).parts[0] in _ENVIRONMENT_PARTS:
            return True
    return False


def _holds_code(folder: Path) -> bool:
    return folder.name in _LIBRARY_FOLDERS or os.path.exists(folder / "__init__.py")


def _is_environment(folder: Path) -> bool:
    is_ours = str(folder) in map(os.path.realpath, (sys.prefix, sys.base_prefix))
    return is_ours or any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
