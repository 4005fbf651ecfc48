"""Arguments and options that several commands take."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Use this server, with SHARDREC_ADMIN_KEY if it is set."),
]
Version = Annotated[
    int | None, typer.Option(min=1, max=2**31 - 1, help="Defaults to the live version.")
]
Output = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A .csv, .tsv, .jsonl or .parquet file, local or at an s3:// address. "
        "By default CSV is printed.",
    ),
]
Spreadsheet = Annotated[
    bool,
    typer.Option(
        "--spreadsheet", help="Stop spreadsheets from reading text as formulas or numbers."
    ),
]

Cluster = Annotated[
    bool, typer.Option("--cluster", help="Use the Ray cluster that this machine has joined.")
]
