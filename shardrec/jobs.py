"""`shardrec.train`: the job of `shardrec train`, with data frames in place of files."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from html import escape
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from embeddings.install import fbgemm_problem
from recommender.config.loader import parse_job, read_job_file
from recommender.errors import InputError, ShardrecError
from recommender.store.result import Result
from service.cli import show
from service.cli.backend import LocalBackend
from service.cli.follow import require_success, show_progress, wait
from service.jobs.queue import Job
from shardrec.frames import as_table, is_frame
from shardrec_client.encoding import as_plain


def train(job: Mapping[str, Any] | str | PathLike[str], data: Any = None) -> Result:
    """Run a job on this machine, show its progress, and return the new version's result.

    `job` is a dict or the path of a job file. `data` replaces its `data.train`. A pandas, Polars or
    Arrow data frame may be given wherever a job has a path, such as in a join.
    """
    if problem := fbgemm_problem():
        raise ShardrecError(problem)
    folder = Path.cwd()
    if not isinstance(job, Mapping | str | PathLike):
        raise InputError("should be a dict or a path. A data frame goes in `data`.", "job")
    if not isinstance(job, Mapping):
        folder, job = Path(job).resolve().parent, read_job_file(Path(job))
    if data is not None:
        section = job.get("data") or {}
        if not isinstance(section, Mapping):
            raise InputError("should be a mapping of keys to values.", "data")
        is_path = isinstance(data, str | PathLike) and "://" not in fspath(data)
        job = {**job, "data": {**section, "train": Path(data).absolute() if is_path else data}}

    backend = LocalBackend()
    # Only the job's first stage reads these files, so a job stopped after it can still be resumed.
    with tempfile.TemporaryDirectory(prefix="shardrec-frames-") as frames:
        try:
            submitted = backend.submit(parse_job(_with_files(job, Path(frames), "")), folder)
            display = _notebook_display()
            ended = (
                wait(backend, submitted.id, display)
                if display
                else show_progress(backend, submitted)
            )
            require_success(backend, ended)
        except InputError as error:
            raise InputError(error.message.replace(f"{frames}/", ""), error.field) from None
    assert ended.result is not None
    for reason in ended.result.held:
        print(f"Version {ended.result.version} is held. {reason}", file=sys.stderr)
    return ended.result


def _with_files(value: Any, folder: Path, field: str) -> Any:
    """Return a part of a job in which each data frame has become the path of a Parquet file."""
    if isinstance(value, Mapping):
        return {
            key: _with_files(each, folder, f"{field}.{key}".lstrip("."))
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_files(each, folder, f"{field}[{n}]") for n, each in enumerate(value)]
    if not is_frame(value):
        return fspath(value) if isinstance(value, PathLike) else as_plain(value)
    # Name the file after the job's key, because messages about its rows show the file name.
    name = "".join(each if each.isalnum() else "-" for each in field).replace("--", "-")
    path = folder / f"{name}.parquet"
    pq.write_table(as_table(value, field), path)
    return str(path)


def _notebook_display() -> Callable[[Job], None] | None:
    """Return a callback that redraws a progress bar under the cell, or None outside a notebook."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not hasattr(shell, "kernel"):
        return None
    from IPython.display import display

    handle = display({"text/plain": "queued"}, raw=True, display_id=True)
    shown = ""

    def redraw(job: Job) -> None:
        nonlocal shown
        progress = job.progress
        epochs = progress.epoch_lines()
        text = "\n".join([f"Job {job.id} for {job.name}: {show.progress_text(progress)}", *epochs])
        if text != shown:
            bar = ""
            if progress.stage == "training":
                bar = f'<progress value="{progress.step}" max="{progress.steps}"></progress>'
            html = f"<pre>{escape(text)}</pre>{bar}"
            handle.update({"text/plain": text, "text/html": html}, raw=True)
            shown = text

    return redraw
