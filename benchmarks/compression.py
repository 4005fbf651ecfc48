"""The test AUC that each compression method loses, and the size that it saves."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from benchmarks.bench import Bench, Json, spread
from benchmarks.jobs import NETWORK_ALONE, click_job, generate, protocol_job
from benchmarks.stored import full_model
from embeddings.compress.packing import TablePacking
from embeddings.compress.writer import compress
from recommender.config.job import Export
from recommender.log.histories import SplitPart
from recommender.store import layout
from training.evaluate.evaluators import ScorerEvaluator
from training.job_folder import JobFolder
from training.pipeline import export_again

METHODS = ("hessian", "plain")
_SMALLEST = {"max_drop": 0.001, "remap": "perfect", "columns": "auto"}


def _export(bench: Bench, result: Json, **settings: object) -> Json:
    """Run the work of `shardrec export` in this process, and return its AUC loss and sizes."""
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        made = export_again(
            bench.folder(result),
            Export(**settings),
            JobFolder(Path(scratch)),
            Path(scratch) / "out",
        )
    report = made.result
    aucs = [report.metrics[model]["test"]["auc"] for model in ("fp32", "served")]
    return {
        "AUC lost": aucs[0] - aucs[1],
        "bytes": report.compression.bytes,
        "bytes that serving reads": report.size,
        "times smaller, rows": report.compression.fp32_bytes / sum(t.bytes for t in report.tables),
        "times smaller, with the remap": report.compression.fp32_bytes / report.compression.bytes,
    }


def _over(bench: Bench, results: list[Json], **settings: object) -> Json:
    runs = [_export(bench, result, **settings) for result in results]
    return {name: spread([run[name] for run in runs]) for name in runs[0]}


def _lost_by_torch(bench: Bench, result: Json) -> float:
    """Return the AUC lost by PyTorch's 2-bit quantizer with its greedy range search."""
    quantized = torch.ops.quantized
    with tempfile.TemporaryDirectory(dir=bench.work) as name:
        scratch = Path(name)
        full = full_model(bench.folder(result), scratch)
        tables = []
        for table in full.tables:
            packed = quantized.embedding_bag_2bit_prepack(torch.tensor(table.weights), True)
            weights = quantized.embedding_bag_2bit_unpack(packed).numpy()
            tables.append(replace(table, weights=weights))
        packings = [TablePacking(table.name, table.dim, 32, table.rows) for table in tables]
        compress(scratch / "tables", tables, packings, False)
        model = full.compressed(scratch / "tables", None, 0)
        held_out = bench.folder(result) / layout.held_out("test")
        evaluation = ScorerEvaluator(held_out, full.data, SplitPart.TEST, model, scratch)(model)
    return float(result["metrics"]["fp32"]["test"]["auc"] - evaluation.main)


def compression(bench: Bench) -> Json:
    results = [bench.train_once(click_job(folder)) for folder in bench.splits("ml1m-click")]
    figures: Json = {
        "2 bits, torch": {"AUC lost": spread([_lost_by_torch(bench, r) for r in results])}
    }
    for method in METHODS:
        figures[f"2 bits, {method}"] = _over(bench, results, bits=2, keep=1, method=method)
        figures[f"keep 0.7, {method}"] = _over(bench, results, bits=8, keep=0.7, method=method)
        figures[f"max_drop 0.001, {method}"] = _over(bench, results, max_drop=0.001, method=method)
    figures["max_drop 0.001, perfect"] = _over(bench, results, max_drop=0.001, remap="perfect")
    figures["max_drop 0.001, smallest"] = _over(bench, results, **_SMALLEST)
    figures["defaults"] = _over(bench, results)
    return figures


def long_tail(bench: Bench) -> Json:
    job = generate(bench.work / "tail", tables=2, ids=20_000_000, rows=2_500_000)
    job |= {"export": {"bits": 32, "keep": 1}, "train": {"epochs": 3}}
    splits = [{"valid": 0.1, "test": 0.1, "seed": seed} for seed in range(3)]
    jobs = {
        "ml-latest-small": [
            protocol_job(folder, model=NETWORK_ALONE) for folder in bench.splits("small-click")
        ],
        "generated": [
            job | {"name": f"tail{s['seed']}", "data": job["data"] | {"split": s}} for s in splits
        ],
    }
    log = pd.read_parquet(job["data"]["train"], columns=list(job["features"]))
    figures: Json = {"ids in the generated log": int(log.nunique().sum())}
    for name, seeds in jobs.items():
        results = [bench.train_once(one) for one in seeds]
        figures[name] = {m: _over(bench, results, max_drop=0.001, method=m) for m in METHODS}
        figures[name]["perfect"] = _over(bench, results, max_drop=0.001, remap="perfect")
        figures[name]["smallest"] = _over(bench, results, **_SMALLEST)
        approximate = _SMALLEST | {"remap": "approximate"}
        figures[name]["approximate"] = _over(bench, results, **approximate)
        figures[name]["ids in training"] = sum(table["rows"] - 1 for table in results[0]["tables"])
        figures[name]["fp32 test AUC"] = spread(
            [r["metrics"]["fp32"]["test"]["auc"] for r in results]
        )
    return figures
