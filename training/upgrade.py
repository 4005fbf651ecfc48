"""Upgrades the files of a job that was stopped under an earlier release, before it is resumed.

Each step is atomic, and leaves a file that is in the current format unchanged.
"""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.keys import MISSING_KEY
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.data.rows import LabelledRows
from recommender.files import replacing, write_atomically
from recommender.store import layout
from recommender.store.formats import FORMAT_VERSION
from recommender.store.upgrade import Document, upgrade
from training.ingest.live_snapshot import LiveSnapshot
from training.job_folder import JobFolder
from training.prepared import PreparedData, PreparedSummary

_ALWAYS_NEWER = 1 << 62


def upgrade_job(folder: JobFolder, job: Document) -> None:
    """Upgrade the job's live snapshot and prepared data. `job` is the content of its job file."""
    if folder.live.summary_file.exists():
        _upgrade_snapshot(folder.live)
    for prepared in (folder.prepared.refit, folder.prepared):
        if prepared.is_complete():
            _upgrade_prepared(prepared, job)


def _upgrade_snapshot(live: LiveSnapshot) -> None:
    """Upgrade a live snapshot from format 6.

    In that format, events have no ids or context. A live field has no serial number, and always
    overrides the side tables.
    """
    if "ids" in pq.read_schema(live.events_file).names:
        return
    summary = json.loads(live.summary_file.read_bytes())
    for record in summary["records"]:
        record |= {
            "serial": _ALWAYS_NEWER,
            "set_at": dict.fromkeys(record["fields"], _ALWAYS_NEWER),
        }
    write_atomically(live.summary_file, json.dumps(summary))
    events = pq.ParquetFile(live.events_file).read()
    events = events.append_column("ids", pa.repeat(MISSING_KEY, len(events)))
    events = events.append_column("is_stamped", pa.repeat(False, len(events)))
    for name in ("values", "positions", "contexts"):
        events = events.append_column(name, pa.nulls(len(events)))
    with replacing(live.events_file) as unfinished:
        pq.write_table(events, unfinished)


def _upgrade_prepared(prepared: PreparedData, job: Document) -> None:
    stored = json.loads(prepared.summary_file.read_bytes())
    if stored.get("format_version") == FORMAT_VERSION:
        return
    summary = PreparedSummary.model_validate(upgrade(stored | {"job": job}))
    for component in summary.components:  # format 1 has no component folders
        component.folder = layout.component(component.name)

    # Format 1 stores labels as a vector, and the histories' weights in a separate file.
    for part in summary.shards if summary.data.targets else ():
        for path in prepared.shard_files(part, summary):
            rows = LabelledRows.load(path)
            if rows.label.ndim == 1:
                with replacing(path) as unfinished:
                    replace(rows, label=rows.label[:, None]).save(unfinished)
    weights, histories = prepared.path / "weights.float32", prepared.kept / layout.HISTORIES
    if weights.exists() and not summary.data.targets:
        with replacing(histories, prepared.path) as unfinished:
            save_tensors(
                unfinished, {**TensorFile(histories), "weights": np.fromfile(weights, np.float32)}
            )
    prepared.complete(summary)
