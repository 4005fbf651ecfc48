"""Recognizes folders that hold programs, so that an upload cannot add or replace code.

The data root defaults to the current folder, which is often a project with its Python environment.
"""

import os
import sys
from pathlib import Path

_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
_ENVIRONMENT_PARTS = {"bin", "sbin", "lib", "lib64", "libexec", "include", "etc", "conda-meta"}


def is_part_of_a_program(path: Path, root: Path) -> bool:
    """Return whether `path` is in a PATH folder, a code package or a Python environment.

    Both paths must have their symlinks resolved, and `path` must be under `root`. It need not
    exist.
    """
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
