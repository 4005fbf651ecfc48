"""The routes that list, upload and preview data files, and draft and convert job files."""

import asyncio
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field, StrictBool, StrictStr, model_validator

from recommender.config.job import ColumnNames, Paths, at_most
from recommender.config.loader import job_as_yaml, parse_job, parse_job_text
from recommender.config.section import Text
from service.api.bodies import Body
from service.api.grants import Granted
from service.api.own_data import require_own_data
from service.api.problems import documented, require_size
from service.api.routes import JsonRoute
from service.api.uploads import store_upload
from service.registry.versions import Registry
from training.draft.document import Decision
from training.draft.job import DraftRequest, draft_job
from training.draft.preview import TablePreview, preview_tables
from training.draft.tables import HeaderChoices
from training.ingest.inputs import check_job
from training.read.browse import FolderListing, list_folder
from training.read.paths import DataRoot

MAX_CONVERTED_BYTES = 1 << 20  # YAML is handled in pure Python, which slows other requests
MAX_PATHS = 1000
BINARY_BODY = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}


class Uploaded(BaseModel):
    """A stored file: its path in the data root, and its size in bytes."""

    path: str
    bytes: int


class SampleData(Body):
    """The data to preview."""

    path: Annotated[Paths, Field(max_length=MAX_PATHS)]
    """The interaction log, or a list of the log followed by side tables.

    Each is a path or a SQL query, as in a job file.
    """
    has_header: Annotated[dict[Text, StrictBool], at_most(MAX_PATHS)] = {}
    """Whether a file's first row is a header, keyed by path. By default this is detected."""
    columns: Annotated[
        dict[Text, Annotated[ColumnNames, Field(min_length=1)]], at_most(MAX_PATHS)
    ] = {}
    """Column names for files that have no header, keyed by path."""


class Sampled(BaseModel):
    """A preview of the interaction log, followed by one of each side table."""

    tables: list[TablePreview]


class DraftJob(SampleData):
    """The data to draft a job for. `user`, `item` and `label` are columns, guessed by default."""

    user: Text | None = None
    item: Text | None = None
    label: Text | None = None


class Drafted(BaseModel):
    """A drafted body for `POST /v1/jobs`, with the reasons for what it includes and leaves out.

    `text` is the same job as commented YAML. `notes` holds the `remarks`, followed by the reason
    for each decision.
    """

    job: dict[str, Any]
    notes: list[str]
    text: str
    remarks: list[str]
    decisions: list[Decision]


class ConvertJob(Body):
    """A job file, either as YAML in `text` or as an object in `job`."""

    text: StrictStr | None = None
    """The job file as YAML."""
    job: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.text is None) == (self.job is None):
            raise ValueError("Give `text` or `job`")
        return self


class ConvertedJob(BaseModel):
    """A job file, both as YAML and as an object."""

    text: str
    job: dict[str, Any]


def routes(root: DataRoot, registry: Registry) -> APIRouter:
    router = APIRouter(
        prefix="/v1", route_class=JsonRoute, tags=["jobs"], responses=documented(409, 507)
    )
    reading = asyncio.Lock()  # one sample at a time is in memory

    @router.get("/data")
    def list_files(
        grant: Granted, folder: Annotated[str, Query(max_length=4096)] = ""
    ) -> FolderListing:
        """List the files and folders in the data root, or in one of its folders."""
        require_own_data(grant, registry, [folder], "folder")
        return list_folder(root, folder)

    @router.put("/data/{path:path}", status_code=201, openapi_extra=BINARY_BODY)
    async def upload(
        path: str,
        request: Request,
        replace: Annotated[
            bool, Query(description="Replace an existing file even if it was not uploaded.")
        ] = False,
    ) -> Uploaded:
        """Upload a file to the data root. It appears only once the upload is complete."""
        return Uploaded(path=path, bytes=await store_upload(root, path, request.stream(), replace))

    @router.post("/samples")
    async def sample(body: SampleData, grant: Granted) -> Sampled:
        """Return the columns and the first rows of each table."""
        await asyncio.to_thread(require_own_data, grant, registry, body.path, "path")
        headers = HeaderChoices(body.has_header, body.columns)
        async with reading:
            return Sampled(tables=await asyncio.to_thread(preview_tables, root, body.path, headers))

    @router.post("/drafts")
    async def draft(body: DraftJob, grant: Granted) -> Drafted:
        """Draft a job from a sample of the data, as `shardrec init` does. Nothing is stored."""
        await asyncio.to_thread(require_own_data, grant, registry, body.path, "path")
        request = DraftRequest(
            body.path,
            body.user,
            body.item,
            body.label,
            body.has_header,
            body.columns,
            is_command=False,
        )
        async with reading:
            drafted = await asyncio.to_thread(draft_job, root, request)
        return Drafted(
            job=drafted.job,
            notes=drafted.notes,
            text=drafted.text,
            remarks=drafted.remarks,
            decisions=drafted.decisions,
        )

    @router.post("/job-files")
    async def convert_job(body: ConvertJob, request: Request) -> ConvertedJob:
        """Convert a job file from YAML to a body for `POST /v1/jobs`, or the reverse.

        Its keys are validated, but its data is not read.
        """
        require_size(len(await request.body()), MAX_CONVERTED_BYTES)
        return await asyncio.to_thread(_in_both_forms, body)

    return router


def _in_both_forms(given: ConvertJob) -> ConvertedJob:
    text = given.text
    if text is None:
        parse_job(given.job)  # so that an error names a key, not a line of generated YAML
        text = job_as_yaml(given.job)
    spec = parse_job_text(text, "The job file")
    check_job(spec)
    return ConvertedJob(text=text, job=spec.stored())
