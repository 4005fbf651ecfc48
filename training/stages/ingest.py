"""The first stage of a job: infers how to read its sources, and reads them into partitions."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.data.dominance import placeholder_users
from recommender.models.family import AnyFamily
from recommender.store import layout
from recommender.store.side_tables import SideTable
from recommender.tasks import Tasks
from training.ingest.checks import CheckTotals
from training.ingest.infer_schema import infer_schema
from training.ingest.inputs import JobInputs
from training.ingest.lineage import split_basis
from training.ingest.live_fields import LiveFieldMerger
from training.ingest.log import IngestedLog
from training.ingest.partitions import Partitions
from training.ingest.run import PieceReader, write_partitions
from training.ingest.sign_ins import VisitorAccounts, save_links
from training.parent import ParentVersion
from training.prepared import PreparedData
from training.stages.findings import no_rows_error, require_present_times


@dataclass(frozen=True)
class Ingested:
    """The log before it is split, and what was found while reading it."""

    spec: JobSpec
    parent: ParentVersion | None
    family: AnyFamily
    log: IngestedLog
    totals: CheckTotals
    sides: list[SideTable]
    live: LiveFieldMerger
    accounts: VisitorAccounts
    split_note: str | None
    past: Partitions | None = None
    """The history entries that a warm start inherits. `reconcile` sets this and the next field."""
    repeated_events: int = 0


def ingest(
    tasks: Tasks,
    spec: JobSpec,
    inputs: JobInputs,
    out: PreparedData,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path],
    keeps_originals: bool,
) -> Ingested:
    """Save the side tables, and write the log as typed partitions.

    `keeps_originals` also keeps the rows' original text, which a version's held-out rows need.
    """
    records = [*inputs.live.records, *inputs.live.erased] if inputs.live else []
    live = LiveFieldMerger(inputs.family.schema, records)
    inferred = infer_schema(tasks, spec, inputs, parent, live)
    for number, side in enumerate(inferred.sides):
        side.save(out.kept / layout.side(number))
    versions = [parent.folder, *earlier_versions] if parent else earlier_versions
    basis = split_basis(spec, inferred.schema, versions)
    schema = replace(inferred.schema, row_hashing=basis.hashing)
    past_rows = len(parent.histories.items) if parent and schema.has_catalogue else 0
    keeps_filtered = bool(spec.event_id or (spec.time and (past_rows or spec.data.events)))

    # Only after reading the log can we tell that an id such as `0` is a placeholder for many users.
    # The log is then read again.
    placeholders = parent.schema.placeholders if parent else []
    while True:
        if schema.placeholders:
            schema = replace(schema, placeholders=sorted({*schema.placeholders, *placeholders}))
        reader = PieceReader(
            spec,
            schema,
            out.kept,
            out.work,
            live.forgotten,
            inferred.bad,
            keeps_filtered,
            keeps_originals,
            inputs.live.sign_ins if inputs.live else (),
        )
        log, totals, pairs = write_partitions(tasks, inputs, reader)
        users = totals.ids[str(spec.user)]
        # Count the parent's rows too. Otherwise, in a single day's rows, a user with one large
        # order would look like a placeholder.
        found = placeholder_users(users.counts, users.rows + past_rows)
        placeholders = [id.casefold() for id in found]
        if not (placeholders and schema.placeholders):
            break
        shutil.rmtree(log.partitions.folder.parent)

    require_present_times(totals)
    if not totals.kept:
        raise no_rows_error(spec, totals, held_out=0)
    save_links(pairs, parent, out.kept / layout.VISITORS)
    accounts = VisitorAccounts.of(pairs)
    family = inputs.family.with_schema(schema)
    return Ingested(spec, parent, family, log, totals, inferred.sides, live, accounts, basis.note)
