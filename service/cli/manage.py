"""`shardrec jobs` and `shardrec models`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli import show
from service.cli.options import AsJson, Model, Server

if TYPE_CHECKING:
    from service.cli.backend import Backend

jobs = typer.Typer(
    help="List, follow, cancel and resume jobs.", no_args_is_help=True, rich_markup_mode=None
)
models = typer.Typer(
    help="List, promote, roll back, copy and delete versions.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Number = Annotated[int, typer.Argument(metavar="VERSION", min=1, max=2**31 - 1)]


def _backend(server: str | None) -> "Backend":
    from service.cli.backend import backend_for

    return backend_for(server)


@jobs.command("list")
def list_jobs(server: Server = None, as_json: AsJson = False) -> None:
    """List jobs, newest first."""
    show.jobs(_backend(server).jobs(), as_json)


@jobs.command("show")
def show_job(id: str, server: Server = None, as_json: AsJson = False) -> None:
    """Show a job's state and its result."""
    show.job(_backend(server).job(id), as_json)


@jobs.command()
def logs(id: str, server: Server = None) -> None:
    """Print a job's log."""
    print(_backend(server).logs(id), end="")


@jobs.command()
def cancel(id: str, server: Server = None, as_json: AsJson = False) -> None:
    """Cancel a job. A running job saves a checkpoint first."""
    from service.cli.follow import wait_for_stop

    show.job(wait_for_stop(_backend(server), id), as_json)


@jobs.command()
def resume(
    id: str,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="Defaults to the job's previous number of workers."),
    ] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Continue a failed or cancelled job from its last checkpoint."""
    from service.cli.follow import follow

    backend = _backend(server)
    follow(backend, backend.resume(id, workers), as_json)


@models.command("list")
def list_models(server: Server = None, as_json: AsJson = False) -> None:
    """List each model and its live version."""
    backend = _backend(server)
    if as_json:
        show.models_json(backend.models())
    else:
        show.summaries(backend.summaries())


@models.command("show")
def show_model(
    model: Model,
    version: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, help="The version to show in full.")
    ] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """List a model's versions, or show one in full with --version."""
    backend = _backend(server)
    if version:
        show.version(backend.version(model, version), as_json)
    else:
        show.model(backend.model(model), as_json)


@models.command()
def promote(model: Model, version: Number, server: Server = None, as_json: AsJson = False) -> None:
    """Make a version live."""
    show.model(_backend(server).promote(model, version), as_json)


@models.command()
def rollback(model: Model, server: Server = None, as_json: AsJson = False) -> None:
    """Go back to the previous live version."""
    show.model(_backend(server).rollback(model), as_json)


@models.command()
def delete(model: Model, version: Number, server: Server = None, as_json: AsJson = False) -> None:
    """Delete a version that is not live."""
    show.model(_backend(server).delete(model, version), as_json)


@models.command()
def copy(
    model: Model,
    version: Number,
    to: Annotated[
        str,
        typer.Option(metavar="URL", help="The target server. Put its key in SHARDREC_TARGET_KEY."),
    ],
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Copy a version to another server.

    Use this to go from staging to production, for example. The copy is not made live.
    """
    from service.cli.backend import RemoteBackend

    target = RemoteBackend(to, key_variable="SHARDREC_TARGET_KEY")
    with tempfile.TemporaryDirectory(prefix="shardrec-copy-") as folder:
        archive = Path(folder) / "version.tar"
        _backend(server).download_version(model, version, archive)
        result = target.upload_version(model, archive)
    if as_json:
        show.version(result, as_json)
    else:
        print(f"It is version {result.version} there. To make it live:")
        print(f"  shardrec models promote {model} {result.version}{target.flag}")
