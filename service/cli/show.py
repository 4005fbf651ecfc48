"""Prints jobs, models and versions as readable text, or as the JSON of their REST objects."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from recommender.errors import ShardrecError, counted, percent, quoted

if TYPE_CHECKING:
    from recommender.log.half_lives import HalfLives
    from recommender.store.checks import DataChecks
    from recommender.store.evaluation import LaterEvaluation
    from recommender.store.result import (
        LabelReport,
        ListsReport,
        ReplayReport,
        Result,
        RowCounts,
        Segment,
        Training,
    )
    from service.jobs.queue import Job
    from service.registry.versions import ModelInfo, ModelSummary
    from service.transfer.homes import Copied
    from training.progress import Progress

_FEATURES_SHOWN = 12


def table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns, with control characters escaped to protect the terminal."""
    cells = [[text if text.isprintable() else repr(text) for text in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(padded).rstrip())


def size_text(size: float) -> str:
    from embeddings.train.placement import size_text  # imported late, because it loads NumPy

    return size_text(size)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def progress_text(progress: Progress) -> str:
    if progress.stage != "training" or not progress.steps:
        return progress.stage
    epoch = "refit" if progress.refit else f"epoch {progress.epoch}"
    text = f"{epoch}, step {progress.step}/{progress.steps}"
    if progress.cache_hit_rate is not None:
        text += f", cache hits {progress.cache_hit_rate:.0%}"
    return text


def jobs(listed: list[Job], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"jobs": [job.model_dump(mode="json") for job in listed]}, indent=2))
        return
    rows = [
        (job.id, job.name, job.kind, job.state, job.created, _job_detail(job)) for job in listed
    ]
    table([("ID", "MODEL", "KIND", "STATE", "CREATED", ""), *rows])


def _job_detail(job: Job) -> str:
    if job.result:
        return f"version {job.result.version}{', held' if job.result.held else ''}"
    if job.state == "running":
        return progress_text(job.progress)
    return job.error or ""


def job(shown: Job, as_json: bool) -> None:
    if as_json:
        print(shown.model_dump_json(indent=2))
    elif shown.result:
        version(shown.result, as_json=False)
    elif shown.evaluation:
        _print_evaluation(shown.evaluation)
    else:
        print(f"Job {shown.id} for {shown.name}: {shown.state}. {_job_detail(shown)}".strip())


def models_json(models: list[ModelInfo]) -> None:
    print(json.dumps({"models": [info.model_dump(mode="json") for info in models]}, indent=2))


def summaries(models: list[ModelSummary]) -> None:
    rows = [(summary.name, summary.live or "-", len(summary.versions)) for summary in models]
    table([("MODEL", "LIVE", "VERSIONS"), *rows])
    for summary in models:
        _print_split(summary)
        for reason in summary.damaged.values():
            print(reason)


def model(info: ModelInfo, as_json: bool) -> None:
    if as_json:
        print(info.model_dump_json(indent=2))
        return
    rows: list[Sequence[object]] = [("VERSION", "", "CREATED", "VALIDATION", "SIZE")]
    for result in info.versions:
        live = "live" if result.version == info.live else "held" if result.held else ""
        validation = "-"
        if "valid" in result.metrics["served"]:
            validation = f"{result.main_metric} {_number(result.main_value('served', 'valid'))}"
        size = size_text(result.size)
        rows.append((result.version, live, result.created, validation, size))
    table(rows)
    _print_split(info)
    for reason in info.damaged.values():
        print(reason)


def _print_split(model: ModelInfo | ModelSummary) -> None:
    if model.split:
        shares = [f"{100 * share:g}% to version {n}" for n, share in model.split.shares.items()]
        print(f"The users of {model.name} are split: {', '.join(shares)}.")


def version(result: Result, as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    title = f"{result.name}, version {result.version}"
    if result.held:
        print(f"{title}, held: it has not gone live.", *result.held, sep="\n  ")
        print(f"To serve it anyway: shardrec models promote {result.name} {result.version}\n")
    else:
        print(f"{title}, promoted" if result.promoted else title)
    data_summary(result.rows, result.checks)
    print("Training:", _training_text(result.training))
    if len(result.labels) > 1 and result.rows.valid:
        print("The best epoch was chosen by the mean over all labels.")
    for name, report in result.labels.items():
        if report.metrics:
            print(f"\nThe label {quoted(name)}:")
        _print_metrics(report, {})
        _print_importance(report)
    if not result.labels:
        _print_metrics(result, result.segments)
        _print_importance(result)
    _print_lists(result.lists)
    for part, replay in result.replay.items():
        _print_replay(part, replay)
    if result.half_lives:
        _print_half_lives(result.half_lives)
    if result.sources:
        _print_sources(result)
    if result.tables:
        _print_tables(result)
    if result.served_bytes:
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in result.served_bytes.items())
        print(f"Serving reads {size_text(result.size)} in all: {parts}.")
    for note in result.notes:
        print(note)


def data_summary(rows: RowCounts, checks: DataChecks | None) -> None:
    print("Rows:", ", ".join(f"{count:,} {name}" for name, count in rows if count))
    if checks is None:
        return
    for dropped in checks.dropped:
        print(f"  {dropped.rows:,} filtered because {dropped.reason}")
    for join in checks.joins:
        matched = "no row has a key"
        if join.match_rate is not None:
            matched = f"{percent(join.match_rate)} of {counted(join.rows, 'row')} match"
        print(f"Join on {quoted(join.key)}: {matched}")


def _training_text(training: Training) -> str:
    parts = []
    if training.epochs:
        parts.append(f"{counted(training.epochs, 'epoch')} (the best was {training.best_epoch})")
    if training.executor == "process":
        parts.append("in one process")
    else:
        parts.append(f"on {counted(training.workers, 'Ray worker')}")
    parts.append(f"{training.rows_per_second:,.0f} rows a second")
    return ", ".join(parts)


def _print_metrics(result: Result | LabelReport, by_segment: dict[str, dict[str, Segment]]) -> None:
    names: list[str] = []
    rows = []
    for part in ("valid", "test"):
        for model_name, by_part in result.metrics.items():
            if part in by_part:
                names = list(by_part[part])
                main, *others = map(_number, by_part[part].values())
                error = result.standard_errors.get(model_name, {}).get(part)
                rows.append((part, model_name, _with_error(main, error), *others))
        for segment_name, segments in by_segment.items():
            if part in segments:
                segment = segments[part]
                title = f"served, {segment_name} ({counted(segment.users, 'user')})"
                main = _with_error(_number(segment.metric), segment.standard_error)
                rows.append((part, title, main, *[""] * (len(names) - 1)))
    if rows:
        print()
        table([("", "", *names), *rows])
    if result.calibration and result.calibration.linear_share:
        share = result.calibration.linear_share
        print(f"The served model is {1 - share:.0%} network and {share:.0%} linear.")
        if result.calibration.live:
            print(f"With live events it is {result.calibration.live.linear_share:.0%} linear.")


def _print_lists(by_part: dict[str, ListsReport]) -> None:
    rows: list[Sequence[object]] = []
    for part, report in by_part.items():
        rows = rows or [("", "", *report.metrics["served"])]
        for name, metrics in report.metrics.items():
            main, *others = map(_number, metrics.values())
            title = f"{name} ({counted(report.lists, 'list')})"
            rows.append((part, title, _with_error(main, report.standard_errors[name]), *others))
    if rows:
        print("\nRanking within each list, compared with the order in which it was shown:")
        table(rows)


def _print_replay(part: str, replay: ReplayReport) -> None:
    print(f"\nWith the {part} rows sent as live events, and a list asked for just before each:")
    rows = [("", "", *replay.metrics["served"])]
    for name, metrics in replay.metrics.items():
        main, *others = map(_number, metrics.values())
        rows.append((part, name, _with_error(main, replay.standard_errors[name]), *others))
    table(rows)


def _print_half_lives(lives: HalfLives) -> None:
    if lives.trend and lives.trend_without_events:
        print(f"\nCounts have half-lives of {', '.join(map(_duration, lives.counts))}.")
        live, stale = map(_duration, (lives.trend, lives.trend_without_events))
        print(f"Popularity uses a half-life of {live} with live events, and {stale} without.")


def _duration(seconds: float) -> str:
    size, unit = next(
        (each for each in ((86400, "d"), (3600, "h")) if seconds > 2 * each[0]), (60, "m")
    )
    return f"{seconds / size:.3g}{unit}"


def _print_importance(result: Result | LabelReport) -> None:
    shown = result.importance[:_FEATURES_SHOWN]
    if not shown:
        return
    rows = [(each.feature, _with_error(_number(each.drop), each.standard_error)) for each in shown]
    metric = next(iter(result.metrics["served"]["valid"]))
    print()
    table([("FEATURE", f"VALIDATION {metric.upper()} LOST WHEN IT IS SHUFFLED"), *rows])
    if len(result.importance) > len(shown):
        print(f"--json has the other {len(result.importance) - len(shown):,}.")


def _print_evaluation(evaluation: LaterEvaluation) -> None:
    first = evaluation.contenders[0]
    counts = [f"{count:,} {name}" for name, count in evaluation.rows if count]
    users = "" if evaluation.users is None else f"; {counted(evaluation.users, 'user')}"
    print(f"{evaluation.name} on {evaluation.path}\nRows: {', '.join(counts)}{users}\n")
    main_name, *other_names = first.metrics
    rows = [("", main_name, f"against {first.name}", *other_names, *first.segments)]
    for each in evaluation.contenders:
        main, *others = map(_number, each.metrics.values())
        difference = ""
        if each.difference is not None:
            difference = _with_error(f"{each.difference:+.4f}", each.difference_error)
        segments = [_number(segment.metric) for segment in each.segments.values()]
        rows.append(
            (each.name, _with_error(main, each.standard_error), difference, *others, *segments)
        )
    table(rows)
    print("", *evaluation.notes, sep="\n")


def _with_error(figure: str, standard_error: float | None) -> str:
    return figure if standard_error is None else f"{figure} +/- {standard_error:.4f}"


def _print_sources(result: Result) -> None:
    rows = [
        (
            source.name,
            "yes" if source.used else "no",
            _with_error(_number(source.gain), source.standard_error),
        )
        for source in result.sources
    ]
    print()
    table([("SOURCE", "IN THE BLEND", "WHAT IT ADDS"), *rows])


def _print_tables(result: Result) -> None:
    rows: list[Sequence[object]] = [("TABLE", "ROWS", "KEPT", "BITS", "SIZE", "SHARDING", "KERNEL")]
    for report in result.tables:
        kept = f"{report.kept:,}"
        if report.narrowed:
            narrow_rows = report.kept - report.narrowed.whole_rows
            form = "shared rows" if report.narrowed.shared else f"{report.narrowed.columns} columns"
            kept += f" ({narrow_rows:,} in {form})"
        counts = (f"{report.rows:,}", kept, report.bits)
        size = size_text(report.bytes + report.remap_bytes)
        rows.append((report.name, *counts, size, report.sharding, report.kernel))
    print()
    table(rows)

    ratio = result.compression.fp32_bytes / result.compression.bytes
    comparison = f"{ratio:.1f} times smaller than fp32 rows"
    if ratio < 1:
        comparison = f"{1 / ratio:.1f} times the fp32 rows"
    before = result.main_value("fp32", "valid")
    after = result.main_value("served", "valid")
    if before is not None and after is not None:
        comparison += f", for a change of {after - before:+.5f} in validation {result.main_metric}"
    print(f"\n{size_text(result.compression.bytes)} with the id maps: {comparison}.")
    if result.compression.perfect_saves:
        saved = size_text(result.compression.perfect_saves)
        print(f"`export.remap: perfect` would save {saved} of that, and change no score.")


def copied(copy: Copied, where: str) -> None:
    """Print what was copied.

    Raise if damaged parts were skipped, so that a nightly backup fails visibly.
    """
    counts = {"version": copy.versions, "job": copy.jobs, "data file": copy.data_files}
    parts = ", ".join(counted(count, noun) for noun, count in counts.items())
    print(f"Copied {parts}, the schedules and the live data {where}.")
    if copy.damaged:
        raise ShardrecError(
            f"Everything was copied except the damaged parts. {' '.join(copy.damaged)}"
        )
