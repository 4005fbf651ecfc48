"""Arguments and options that several commands take."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the REST object.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Use this server, with SHARDREC_ADMIN_KEY if it is set."),
]
Version = Annotated[
    int | None, typer.Option(min=1, max=2**31 - 1, help="The live one unless given.")
]
Output = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help=".csv, .tsv, .jsonl or .parquet, here or at s3://. Unless given, CSV is printed.",
    ),
]
Spreadsheet = Annotated[
    bool,
    typer.Option("--spreadsheet", help="Keep text that looks like a formula or a number as text."),
]

Cluster = Annotated[
    bool, typer.Option("--cluster", help="Use the Ray cluster that this machine has joined.")
]
