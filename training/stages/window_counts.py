"""Prepares `count` features: writes the events that they count, and measures their statistics."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY
from recommender.errors import InputError
from recommender.features.schema import Schema
from recommender.log.histories import HistoryBlock, SplitPart
from recommender.log.window_counts import POINT_PARTS, CountedEvents, event_groups, points_name
from recommender.store.side_tables import load_sides
from recommender.store.version_data import VersionData
from recommender.tasks import Tasks
from training.ingest.log import LogRows
from training.ingest.partitions import write_table
from training.prepared import PreparedData
from training.stages.count import Counts
from training.stages.leaks import LeakSample
from training.stages.moments import Moments
from training.stages.split import SplitLog


def write_points(log: SplitLog, out: PreparedData, number: int) -> None:
    """Write one partition's counted events. `write_histories` merges and sorts all partitions'."""
    schema = log.schema
    data = VersionData(schema, load_sides(out.kept, schema), out.catalogue(), None)
    block = HistoryBlock.load(log.block_file(number))
    events = CountedEvents(
        block.users, block.items, block.times, block.weights, block.types, block.context_keys
    )
    parts = np.maximum(block.parts, SplitPart.PAST)
    for series, count in {schema.count_series[each.name]: each for each in schema.counts}.items():
        keys = event_groups(schema, count, events, data.item_values)
        points = pa.table({"key": keys, "time": block.times, "part": parts})
        path = log.counts_folder(f"points-{series}") / f"{number}.parquet"
        write_table(points.filter(keys != MISSING_KEY), path)


def with_counts(log: SplitLog, out: PreparedData, rows: LogRows) -> LogRows:
    """Return the rows with their `count` features filled in.

    A row's counts include events from its own part of the split and from earlier parts.
    """
    if not log.schema.counts:
        return rows
    counts = VersionData.open(out.kept, log.schema).window_counts
    numbers = rows.numbers.copy()
    for part in (SplitPart.TRAIN, SplitPart.VALID):
        chosen = rows.examples(part)
        some = rows.take(chosen)
        assert some.time is not None
        numbers[chosen] = counts.fill(some, some.time, part).numbers
    return replace(rows, numbers=numbers)


def measure_counts(tasks: Tasks, log: SplitLog, out: PreparedData, counts: Counts) -> Counts:
    """Return `counts` with the moments and leak sample redone to include the `count` features."""
    measured = tasks.stream("measure counts", partial(_measure, log, out), log.log.numbers)
    numbers, sample = reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), measured)
    return replace(counts, numbers=numbers, leak_sample=sample)


def _measure(log: SplitLog, out: PreparedData, number: int) -> tuple[Moments, LeakSample]:
    rows = log.examples(number)
    rows = with_counts(log, out, rows.take(rows.examples(SplitPart.TRAIN)))
    return Moments.of(rows.numbers), LeakSample.of(log.schema.features, rows, np.arange(rows.size))


def require_counted_events(schema: Schema, out: PreparedData) -> None:
    """Raise InputError if a `count` feature counts no event, as when its `event` is misspelt."""
    file = out.histories().file
    for name, series in schema.count_series.items():
        if not any(len(file[points_name(series, part)]) for part in POINT_PARTS):
            message = (
                "no row is counted. An `event` is a value of the label's column, and a counted row "
                "needs a user, an item and each column of `by`."
            )
            raise InputError(message, f"features.{name}")
