"""Removes what a job no longer needs. Its order, outcome, progress and log always stay."""

import shutil
from pathlib import Path

from training.executors.on_ray.embedded import remove_ray_scratch
from training.fit.run import STARTS
from training.prepare.prepared import SUMMARY
from training.progress import Progress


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


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*"))


def forget_training(folder: Path) -> bool:
    """Drops a job's curve and its count of restarts. False if it had not begun to train."""
    starts = folder / STARTS
    if not starts.exists():
        return False
    starts.unlink()
    Progress().write(folder)
    return True
