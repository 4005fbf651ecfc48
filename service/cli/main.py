"""The `shardrec` command. Each subcommand imports what it needs when it runs, to start fast."""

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
        file_okay=False,
        help="The server's data root, to copy its data files too. "
        "Data files in a bucket are always copied.",
    ),
]
Column = Annotated[
    str | None, typer.Option(metavar="COL", help="The column's name. Guessed by default.")
]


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
        typer.Argument(metavar="FILE...", help="The interaction log, then any side tables."),
    ] = None,
    label: Column = None,
    user: Column = None,
    item: Column = None,
    sql: Annotated[
        list[str] | None,
        typer.Option(
            metavar="QUERY",
            help="A query for the log. Repeat it for side tables. FILEs are then side tables too.",
        ),
    ] = None,
    connection: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The database for --sql. Put its URL in SHARDREC_CONNECTION_<NAME>.",
        ),
    ] = None,
) -> None:
    """Print a draft job file for this data.

    Its paths are relative to the current folder, so save it there.
    """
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
        int | None,
        typer.Option(
            min=1, max=4096, help="Plan for this many GPUs, even if they are not installed."
        ),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(
            min=0.001, max=1e6, metavar="GB", help="Memory per GPU. Required with --gpus."
        ),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**13, help="Plan for this many training rows, without reading data."
        ),
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FEATURE=N",
            help="With --rows: a feature's number of distinct ids. Repeat it per feature.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a job's data and plan its tables, without training.

    Shows the shards, kernel and memory of each embedding table.
    """
    from service.cli.plan import show_plan

    show_plan(job, gpus, gpu_memory, rows, ids or [], as_json)


@app.command()
def train(job: JobFile, server: Server = None, as_json: AsJson = False) -> None:
    """Run a training job and show its progress."""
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
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the best job and every trial as JSON.")
    ] = False,
) -> None:
    """Tune a job's hyperparameters and print the best job file.

    Trials are compared on the validation rows. No version is stored.
    """
    from service.cli.tune import tune_job

    tune_job(job, trials, as_json)


@app.command()
def export(
    model: Model,
    version: Version = None,
    bits: Annotated[
        str | None, typer.Option(help="Bits per weight: auto, 32, 16, 8, 4 or 2.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(help="The fraction of embedding rows to keep, or auto.")
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(help="Embedding columns to keep: all, or auto to store fewer for rare ids."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="How to round and prune: hessian or plain.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(help="The largest drop in the main metric that auto may cause.")
    ] = None,
    remap: Annotated[
        str | None, typer.Option(help="The type of id map: hashmap, perfect or approximate.")
    ] = None,
    promote: Annotated[bool, typer.Option("--promote", help="Make the new version live.")] = False,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Compress a stored version into a new one, without training."""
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
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[
        int,
        typer.Option(min=1, max=256, help="The number of server processes. They share the models."),
    ] = 1,
    data_root: Annotated[
        Path,
        typer.Option(
            file_okay=False, help="The only local folder that jobs read and uploads write."
        ),
    ] = Path("."),
    allow_url: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PREFIX", help="Let jobs read under this s3:// address. May be repeated."
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="Run jobs on a Ray cluster's Jobs API, such as http://HOST:8265."),
    ] = None,
    role: Annotated[
        Literal["all", "inference"],
        typer.Option(help="Use inference for a read-only replica that runs no jobs."),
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
    """Score the rows of a file.

    Writes the rows with a `score` column, and a `score.NAME` column for each of the job's `labels`.
    """
    if as_json and (output or spreadsheet):
        raise InputError("--json prints only the scores. For rows, use --output FILE.jsonl.")
    from service.cli import batch
    from service.cli.batch_model import BatchModel, tasks_on

    with tasks_on(cluster) as tasks:
        batch.predict(tasks, BatchModel.find(model, version), file, output, spreadsheet, as_json)


@app.command()
def recommend(
    model: Model,
    user: Annotated[str | None, typer.Option(metavar="ID", help="Recommend for this user.")] = None,
    all_users: Annotated[
        bool, typer.Option("--all-users", help="Recommend for every user.")
    ] = False,
    k: Annotated[
        int | None, typer.Option("-k", min=1, max=1000, help="Items per user. Defaults to 10.")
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
    """Write recommendations for one user or for all users.

    The columns are user, rank, item and score, followed by any fields and reasons that --request
    asks for.
    """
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
    of: Annotated[Literal["items", "users"], typer.Option(help="Which vectors to write.")],
    output: Annotated[
        str, typer.Option(metavar="FILE", help="A .parquet file: a local path or an s3:// address.")
    ],
    version: Version = None,
) -> None:
    """Write item or user embedding vectors to a Parquet file.

    There is one row, with `id` and `vector`, for each listed item or each user. Live data is
    included.
    """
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
            help="A version to evaluate. May be repeated. Defaults to the live version, "
            "any in the traffic split, and the newest.",
        ),
    ] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate versions and the baselines on unseen data."""
    from service.cli.backend import backend_for
    from service.cli.follow import follow

    backend = backend_for(server)
    follow(backend, backend.evaluate(model, file, version), as_json)


@app.command()
def backup(folder: BackupFolder, data_root: DataFiles = None) -> None:
    """Back up the home (models, jobs, live data) to a new folder.

    Servers may keep running during the backup.
    """
    from service.transfer import homes

    root = data_root and data_root.resolve()
    show.copied(homes.backup(Home.at(), folder.resolve(), root), f"to {folder}")


@app.command()
def restore(folder: BackupFolder, data_root: DataFiles = None) -> None:
    """Restore a backup into an empty home.

    The home may be in a folder or in a bucket. Start its servers only after the restore.
    """
    from service.transfer import homes

    root = data_root and data_root.resolve()
    show.copied(homes.restore(folder.resolve(), Home.at(), root), f"from {folder}")


@app.command()
def migrate(
    data_root: Annotated[
        Path,
        typer.Option(
            exists=True, file_okay=False, help="The server's data root, which holds its uploads."
        ),
    ],
) -> None:
    """Move the home to a bucket and PostgreSQL.

    SHARDREC_STORAGE_URL and SHARDREC_DATABASE_URL name the destination. Stop the home's servers
    first.
    """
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
        # The reader (such as `head`) closed the pipe. Python's flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{error.filename or 'Error'}: {error.strerror or error}.", file=sys.stderr)
        sys.exit(1)
