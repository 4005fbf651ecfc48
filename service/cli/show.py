"""Jobs, models and versions as text for people, or as their REST objects."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from recommender.store.result import CurvePoint, Result
    from service.jobs.queue import Job
    from service.registry.versions import ModelInfo, ModelSummary
    from training.progress import Progress


def table(rows: Sequence[Sequence[object]]) -> None:
    """Control characters in a user's names are not passed on to the terminal."""
    cells = [[c if c.isprintable() else repr(c) for c in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def size_text(size: float) -> str:
    from embeddings.train.placement import size_text

    return size_text(size)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def epoch_line(point: CurvePoint) -> str:
    metric = "" if point.metric is None else f", validation {point.metric:.4f}"
    return f"epoch {point.epoch:.0f}: loss {point.loss:.4f}{metric}"


def progress_text(progress: Progress) -> str:
    if progress.stage != "training":
        return progress.stage
    cache = "" if progress.cache_hit_rate is None else f", cache hits {progress.cache_hit_rate:.0%}"
    return f"epoch {progress.epoch}, step {progress.step}/{progress.steps}{cache}"


def jobs(found: list[Job], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"jobs": [job.model_dump(mode="json") for job in found]}, indent=2))
        return
    rows = [(j.id, j.name, j.kind, j.state, j.created, _job_detail(j)) for j in found]
    table([("ID", "MODEL", "KIND", "STATE", "CREATED", ""), *rows])


def _job_detail(job: Job) -> str:
    if job.result:
        return f"version {job.result.version}"
    return job.error or (progress_text(job.progress) if job.state == "running" else "")


def job(found: Job, as_json: bool) -> None:
    if as_json:
        print(found.model_dump_json(indent=2))
    elif found.result:
        version(found.result, as_json=False)
    else:
        print(f"Job {found.id} for {found.name}: {found.state}. {_job_detail(found)}".strip())


def models_json(found: list[ModelInfo]) -> None:
    print(json.dumps({"models": [own.model_dump(mode="json") for own in found]}, indent=2))


def summaries(found: list[ModelSummary]) -> None:
    rows = [(summary.name, summary.live or "-", len(summary.versions)) for summary in found]
    table([("MODEL", "LIVE", "VERSIONS"), *rows])
    for summary in found:
        for reason in summary.damaged.values():
            print(reason)


def model(found: ModelInfo, as_json: bool) -> None:
    if as_json:
        print(found.model_dump_json(indent=2))
        return
    rows: list[Sequence[object]] = [("VERSION", "", "CREATED", "VALIDATION", "SIZE")]
    for own in found.versions:
        metric, value = next(iter(own.metrics["served"].get("valid", {"": None}).items()))
        live, size = "live" * (own.version == found.live), size_text(own.compression.bytes)
        rows.append((own.version, live, own.created, f"{metric} {_number(value)}".strip(), size))
    table(rows)
    for reason in found.damaged.values():
        print(reason)


def version(result: Result, as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    training, packed = result.training, result.compression
    print(f"{result.name}, version {result.version}{', promoted' * result.promoted}")
    print("Rows:", ", ".join(f"{count:,} {name}" for name, count in result.rows if count))
    print(
        f"Training: {training.epochs} epochs (the best was {training.best_epoch}), "
        f"{training.workers} workers, {training.rows_per_second:,.0f} rows a second"
    )
    scored = [
        (part, name, own[part])
        for part in ("valid", "test")
        for name, own in result.metrics.items()
        if part in own
    ]
    if scored:
        print()
        table([("", "", *scored[0][2]), *((p, n, *map(_number, m.values())) for p, n, m in scored)])
    if result.tables:
        print()
        rows = [
            (
                t.name,
                f"{t.rows:,}",
                f"{t.kept:,}",
                t.bits,
                size_text(t.bytes + t.remap_bytes),
                t.sharding,
                t.kernel,
            )
            for t in result.tables
        ]
        table([("TABLE", "ROWS", "KEPT", "BITS", "SIZE", "SHARDING", "KERNEL"), *rows])
        print(f"\n{size_text(packed.bytes)} with the id maps: {_ratio(result)}{_cost(result)}.")
    for note in result.notes:
        print(note)


def _ratio(result: Result) -> str:
    ratio = result.compression.fp32_bytes / result.compression.bytes
    return (
        f"{ratio:.1f} times smaller than fp32 rows"
        if ratio >= 1
        else f"{1 / ratio:.1f} times the fp32 rows"
    )


def _cost(result: Result) -> str:
    full, served = (result.metrics[name].get("valid", {}) for name in ("fp32", "served"))
    for metric, before in list(full.items())[:1]:
        if before is not None and (after := served[metric]) is not None:
            return f", for a change of {after - before:+.5f} in validation {metric}"
    return ""
