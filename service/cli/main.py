"""The `shardrec` command. Commands import what they need as they run, so that each starts fast."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from embeddings.install import fbgemm_problem
from recommender.errors import InputError, ShardrecError
from recommender.storage.s3 import require_prefix
from service.cli import manage, show
from service.cli.options import AsJson, Cluster, Model, Output, Server, Spreadsheet, Version
from service.home import Home

app = typer.Typer(
    help="Train a recommender from a log, compress it, and serve it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(manage.jobs, name="jobs")
app.add_typer(manage.models, name="models")
JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, in YAML or JSON.")]
BackupFolder = Annotated[Path, typer.Argument(metavar="DIR", file_okay=False)]
DataFiles = Annotated[
    Path | None,
    typer.Option(
        file_okay=False, help="The server's, to copy its data files too. A bucket's always are."
    ),
]
Column = Annotated[str | None, typer.Option(metavar="COL", help="Guessed unless given.")]


@app.callback()
def check_install(context: typer.Context) -> None:
    if context.invoked_subcommand == "doctor":
        return
    problem = fbgemm_problem()
    if problem:
        raise ShardrecError(problem)


@app.command()
def init(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="The log, and then any side tables."),
    ] = None,
    label: Column = None,
    user: Column = None,
    item: Column = None,
    sql: Annotated[
        list[str] | None,
        typer.Option(metavar="QUERY", help="Comes before any FILE. Repeat it for side tables."),
    ] = None,
    connection: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its URL is in SHARDREC_CONNECTION_NAME.")
    ] = None,
) -> None:
    """Print a job file for this data. Its paths hold for a job file in the current folder."""
    from recommender.config.job import Query
    from recommender.config.messages import parse
    from training.draft.job import DraftRequest, draft_job
    from training.read.paths import DataRoot

    if bool(sql) != bool(connection) or not (sql or files):
        raise InputError("Give a FILE, or --sql with --connection.")
    queries = [parse(Query, {"sql": text, "connection": connection}) for text in sql or ()]
    request = DraftRequest([*queries, *(files or ())], user, item, label)
    print(draft_job(DataRoot(Path.cwd()), request).text, end="")


@app.command()
def plan(
    job: JobFile,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Plan for these, present or not.")
    ] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=0.001, max=1e6, metavar="GB", help="Of each GPU.")
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(min=1, max=10**13, help="Plan for so many training rows, and read no data."),
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FEATURE=N", help="With --rows: its distinct ids. Repeat it for each."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the data, and show each table's shards, kernel and memory. Trains nothing."""
    from service.cli.plan import show_plan

    show_plan(job, gpus, gpu_memory, rows, ids or [], as_json)


@app.command()
def train(job: JobFile, server: Server = None, as_json: AsJson = False) -> None:
    """Run a job, with progress."""
    from recommender.config.loader import read_job
    from service.cli.backend import backend_for
    from service.cli.follow import follow

    spec = read_job(job)
    backend = backend_for(server)
    follow(backend, backend.submit(spec, job.resolve().parent), as_json)


@app.command()
def tune(
    job: JobFile,
    trials: Annotated[int, typer.Option(min=2, max=1000, help="How many settings to try.")] = 12,
    as_json: Annotated[bool, typer.Option("--json", help="Print every trial too.")] = False,
) -> None:
    """Try other settings on the validation rows, and print the best job file. Stores no version."""
    from service.cli.tune import tune_job

    tune_job(job, trials, as_json)


@app.command()
def export(
    model: Model,
    version: Version = None,
    bits: Annotated[str | None, typer.Option(help="auto, 32, 16, 8, 4 or 2.")] = None,
    keep: Annotated[str | None, typer.Option(help="auto, or the share of rows to keep.")] = None,
    columns: Annotated[
        str | None, typer.Option(help="all, or auto for fewer for rare ids.")
    ] = None,
    method: Annotated[str | None, typer.Option(help="hessian or plain.")] = None,
    max_drop: Annotated[
        float | None, typer.Option(help="What auto may cost in the main metric.")
    ] = None,
    remap: Annotated[str | None, typer.Option(help="hashmap, perfect or approximate.")] = None,
    promote: Annotated[bool, typer.Option("--promote", help="Make the new version live.")] = False,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Make a new version by compressing a stored one anew."""
    from recommender.config.job import Export
    from recommender.config.messages import parse
    from service.cli.backend import backend_for
    from service.cli.follow import follow

    sizes = {"bits": bits, "keep": keep, "columns": columns, "remap": remap}
    settings = parse(Export, sizes | {"method": method, "max_drop": max_drop})
    backend = backend_for(server)
    job = backend.export(model, settings, version, "always" if promote else "never")
    follow(backend, job, as_json)


@app.command()
def serve(
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    workers: Annotated[
        int, typer.Option(min=1, max=256, help="Processes. They share the models.")
    ] = 1,
    data_root: Annotated[
        Path, typer.Option(file_okay=False, help="Jobs read, and uploads go, only here.")
    ] = Path("."),
    allow_url: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Jobs may read under this s3:// address. Repeat it."),
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="A cluster's Jobs API, as http://HOST:8265.")
    ] = None,
    role: Annotated[
        Literal["all", "inference"], typer.Option(help="inference runs no jobs.")
    ] = "all",
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where inference runs.")] = "cpu",
) -> None:
    """Serve the REST API and the dashboard."""
    from service.api.config import ServerConfig
    from service.api.server import serve as run

    for prefix in allow_url or ():
        require_prefix(prefix, "--allow-url")
    config = ServerConfig(
        home=Home.at().path,
        data_root=data_root.resolve(),
        allowed_urls=tuple(allow_url or ()),
        role=role,
        ray_address=ray_address,
        device=device,
    )
    run(config, host, port, workers)


@app.command()
def predict(
    model: Model,
    file: str,
    output: Output = None,
    version: Version = None,
    spreadsheet: Spreadsheet = False,
    cluster: Cluster = False,
    as_json: AsJson = False,
) -> None:
    """Write the file's rows with a `score` column, and one for each of a job's `labels`."""
    if as_json and (output or spreadsheet):
        raise InputError("--json prints only the scores. For rows, use --output FILE.jsonl.")
    from service.cli import batch
    from service.cli.batch_model import BatchModel, tasks_on

    with tasks_on(cluster) as tasks:
        batch.predict(tasks, BatchModel.find(model, version), file, output, spreadsheet, as_json)


@app.command()
def recommend(
    model: Model,
    user: Annotated[str | None, typer.Option(metavar="ID")] = None,
    all_users: Annotated[bool, typer.Option("--all-users")] = False,
    k: Annotated[
        int | None, typer.Option("-k", min=1, max=1000, help="Items a user: 10 unless given.")
    ] = None,
    request: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A `recommend` request in JSON, without its user."),
    ] = None,
    output: Output = None,
    version: Version = None,
    spreadsheet: Spreadsheet = False,
    cluster: Cluster = False,
    as_json: AsJson = False,
) -> None:
    """Write user, rank, item and score, and any fields and reasons that a request asks for."""
    has_user = user is not None
    if (has_user and all_users) or not (has_user or all_users):
        raise InputError("Give either --user ID or --all-users.")
    if as_json and (all_users or output):
        raise InputError("--json prints one user's reply. For all, use --output FILE.jsonl.")
    if cluster and has_user:
        raise InputError("--cluster goes with --all-users.")
    from service.cli.batch_model import BatchModel, tasks_on
    from service.cli.lists import Lists, read_request

    asked = read_request(request, k)
    lists = Lists(BatchModel.find(model, version), asked)
    if as_json:
        lists.print_reply(str(user))
    else:
        with tasks_on(cluster) as tasks:
            lists.write(tasks, user, output, spreadsheet)


@app.command()
def vectors(
    model: Model,
    of: Annotated[Literal["items", "users"], typer.Option(help="Whose vectors to write.")],
    output: Annotated[
        str, typer.Option(metavar="FILE", help="A .parquet file, here or at an s3:// address.")
    ],
    version: Version = None,
) -> None:
    """Write the id and the vector of each listed item, or of each user, with the live data."""
    if not output.lower().endswith(".parquet"):
        raise InputError("must end in .parquet.", "--output")
    from service.cli.batch_model import BatchModel
    from service.cli.output import write_rows
    from service.cli.vectors import vector_tables

    tables = vector_tables(BatchModel.find(model, version).loaded, of)
    write_rows(tables, output, spreadsheet=False)


@app.command()
def evaluate(
    model: Model,
    file: str,
    version: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=2**31 - 1,
            help="Repeat it for several. The live one, any in a split and the newest unless given.",
        ),
    ] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Measure versions and the baselines on rows that they have not seen."""
    from service.cli.backend import backend_for
    from service.cli.follow import follow

    backend = backend_for(server)
    follow(backend, backend.evaluate(model, file, version), as_json)


@app.command()
def backup(folder: BackupFolder, data_root: DataFiles = None) -> None:
    """Copy the home to a new folder. Its servers may be running."""
    from service.transfer import homes

    root = data_root and data_root.resolve()
    show.copied(homes.backup(Home.at(), folder.resolve(), root), f"to {folder}")


@app.command()
def restore(folder: BackupFolder, data_root: DataFiles = None) -> None:
    """Copy a backup to an empty home, in a folder or in a bucket. Start its servers afterwards."""
    from service.transfer import homes

    root = data_root and data_root.resolve()
    show.copied(homes.restore(folder.resolve(), Home.at(), root), f"from {folder}")


@app.command()
def migrate(
    data_root: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The server's, with its uploads.")
    ],
) -> None:
    """Move the home to SHARDREC_STORAGE_URL and SHARDREC_DATABASE_URL. Stop its servers first."""
    from service.transfer import homes

    home = Home.at()
    show.copied(homes.migrate(home, data_root.resolve()), f"to s3://{home.bucket}")
    print(f"Nothing reads or erases the old copies now. Delete `models` and `jobs` in {home.path}.")


@app.command()
def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Install the right FBGEMM first.")] = False,
) -> None:
    """Check the install, and say how to repair it."""
    from service.cli.doctor import repair_fbgemm, run_checks

    if fix:
        repair_fbgemm()
    raise typer.Exit(0 if run_checks() else 1)


def main() -> None:
    try:
        app(prog_name="shardrec")
    except ShardrecError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python's flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{error.filename or 'Error'}: {error.strerror or error}.", file=sys.stderr)
        sys.exit(1)
