"""Removes what a job no longer needs. Its order, outcome, progress and log always stay."""

import shutil
from pathlib import Path

from training.cluster import remove_ray_scratch
from training.prepare.prepared import SUMMARY


def drop_scratch(folder: Path) -> None:
    remove_ray_scratch(folder)
    unfinished = [] if (folder / "prepared" / SUMMARY).exists() else ["prepared"]
    for name in ("scratch", "ray", *unfinished):
        shutil.rmtree(folder / name, ignore_errors=True)
    for partial in folder.glob("checkpoints/partial*"):
        shutil.rmtree(partial, ignore_errors=True)


def drop_resumable(folder: Path) -> None:
    (folder / "prepared" / SUMMARY).unlink(missing_ok=True)
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    drop_scratch(folder)
