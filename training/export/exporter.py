"""Compresses the fp32 model in a folder, and measures what that cost."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from embeddings.compress.prune import FullTable
from embeddings.compress.writer import compress
from embeddings.serve.lookup import QuantizedTables
from embeddings.serve.topk import EXACT_LIMIT, QuantizedVectors
from embeddings.tensorfile import TensorFile, chunks
from recommender.config.job import Export
from recommender.features.schema import Schema
from recommender.inference.predict import Predictor
from recommender.inference.version import Bundle
from recommender.models.two_tower.retrieval_examples import EVALUATED_USERS
from recommender.store import layout
from recommender.store.catalogue import HELD_OUT, TRAIN_COUNT
from recommender.store.record import TrainingRecord
from recommender.store.result import (
    Compression,
    Metrics,
    Result,
    Search,
    ShardReport,
    TableReport,
    Trial,
)
from training.evaluate.evaluators import RankJudge, evaluator_for
from training.evaluate.metrics import Evaluation
from training.export import budget
from training.export.curvature import ITEM_VECTORS, USER_SAMPLE, record_curvature
from training.export.pareto import Setting, choices, frontier
from training.export.source import full_tables


class Exporter:
    def __init__(
        self, folder: Path, schema: Schema, scratch: Path, shards: Path | None = None
    ) -> None:
        """`shards` are training rows. Without them, the curvature must be in `folder` already."""
        self._folder, self._schema, self._scratch = folder, schema, scratch
        tables, lookup = full_tables(folder, schema, scratch)
        self._full = Bundle.open(folder, schema, tables=lookup)
        if shards:
            record_curvature(Predictor(self._full), shards, folder)
        self._curvature = TensorFile(folder / layout.CURVATURE)
        self._tables = [replace(table, hessian=self._curvature[table.name]) for table in tables]
        self.items = self._item_vectors() if schema.task == "retrieval" else None
        if self.items:
            self._full = replace(
                self._full, vectors=QuantizedVectors(self.items.weights.view(np.uint8), 32)
            )
        judges = {
            p: evaluator_for(folder, schema, p, Predictor(self._full), scratch) for p in HELD_OUT
        }
        self._judges = {part: judge for part, judge in judges.items() if judge}
        self._notes: list[str] = []

    def export(self, name: str, settings: Export) -> Result:
        schema, folder = self._schema, self._folder
        full = {part: judge(Predictor(self._full)) for part, judge in self._judges.items()}
        setting, max_drop, trials = self._choose(settings, full.get("valid"))
        search = self._write(setting, settings.method == "hessian")
        served = Predictor(Bundle.open(folder, schema))
        verdicts = {"fp32": full, "served": {p: judge(served) for p, judge in self._judges.items()}}
        if ranked := {p: j for p, j in self._judges.items() if isinstance(j, RankJudge)}:
            verdicts["popularity"] = {part: judge.popularity() for part, judge in ranked.items()}
            if any(judge.users == EVALUATED_USERS for judge in ranked.values()):
                self._notes.append(f"Metrics are over a sample of {EVALUATED_USERS:,} users.")
        self._notes += [f"The {p} AUC is null: {v.reason}." for p, v in full.items() if v.reason]
        record = TrainingRecord.read(folder)
        metrics: dict[str, dict[str, Metrics]] = {
            model: {part: verdict.metrics for part, verdict in own.items()}
            for model, own in verdicts.items()
        }
        return Result(
            name=name,
            task=schema.task,
            features={feature.name: feature.type for feature in schema.features},
            user=schema.user,
            item=schema.item,
            rows=record.rows,
            metrics=metrics,
            training=record.training,
            tables=self._table_reports(setting, record),
            compression=Compression(
                method=settings.method,
                max_drop=max_drop,
                fp32_bytes=sum(table.weights.nbytes for table in self._stored),
                bytes=sum(choice.bytes for choice in setting),
                trials=trials,
            ),
            search=search,
            notes=record.notes + self._notes,
        )

    @property
    def _stored(self) -> list[FullTable]:
        return [*self._tables, self.items] if self.items else self._tables

    def _choose(
        self, settings: Export, full: Evaluation | None
    ) -> tuple[Setting, float | None, list[Trial]]:
        task, is_auto = self._schema.task, "auto" in (settings.bits, settings.keep)
        if is_auto and not budget.can_judge(task, full):
            safe = {
                k: v for k, v in {"bits": 8, "keep": 1}.items() if getattr(settings, k) == "auto"
            }
            settings, is_auto = settings.model_copy(update=safe), False
            chosen = " and ".join(f"`{key}: {value}`" for key, value in safe.items())
            self._notes.append(
                f"Too few validation rows to judge compression, so `auto` took {chosen}."
            )
        options = [
            choices(table, settings, mapped=table is not self.items) for table in self._stored
        ]
        if not is_auto:
            return tuple(own[0] for own in options), None, []
        assert full is not None
        judge, by_hessian = self._judges["valid"], settings.method == "hessian"
        only = judge.keys()

        def run(setting: Setting) -> Evaluation:
            path = self._scratch / "trial"
            path.unlink(missing_ok=True)
            compress(
                path,
                self._tables,
                [c.packing for c in setting[: len(self._tables)]],
                by_hessian,
                only,
            )
            vectors = self._quantized_items(setting, by_hessian)
            return judge(
                Predictor(replace(self._full, tables=QuantizedTables.open(path), vectors=vectors))
            )

        max_drop = (
            budget.default_budget(task, full) if settings.max_drop is None else settings.max_drop
        )
        spent = budget.spend(frontier(options, 2**budget.MAX_TRIALS), run, full, max_drop)
        if spent.trials and not any(trial.accepted for trial in spent.trials):
            self._notes.append(
                "No setting that was tried kept within `max_drop`; this is the safest."
            )
        return spent.setting, max_drop, spent.trials

    def _write(self, setting: Setting, by_hessian: bool) -> Search | None:
        packings = [choice.packing for choice in setting[: len(self._tables)]]
        compress(self._folder / layout.TABLES, self._tables, packings, by_hessian)
        if (vectors := self._quantized_items(setting, by_hessian)) is None:
            return None
        if len(vectors) > EXACT_LIMIT:
            vectors.add_index(self._curvature[USER_SAMPLE], cosine=False)
            some = np.linspace(0, len(vectors) - 1, 128).astype(np.int64)
            vectors.add_index(vectors.at(some, cosine=True), cosine=True)
        vectors.save(self._folder / layout.VECTORS)
        index = vectors.indexes.get("product")
        return Search(
            items=len(vectors),
            bits=vectors.bits,
            bytes=(self._folder / layout.VECTORS).stat().st_size,
            index="faiss" if index else "exact",
            recall=index.reach.recall if index else 1.0,
        )

    def _item_vectors(self) -> FullTable:
        """From the fp32 tables, so that pruning takes nothing from an item."""
        predictor, catalogue = Predictor(self._full), self._full.catalogue
        assert catalogue is not None
        shape = (len(catalogue), self._schema.dim)
        vectors = TensorFile.create(self._scratch / "items", {"": (np.float32, shape)})[""]
        for part in chunks(*shape):
            inputs = predictor.item_inputs(catalogue.frame(np.arange(part.start, part.stop)))
            vectors[part] = predictor.towers.item(inputs.pooled, inputs.numbers).numpy()
        counts = catalogue.counts(TRAIN_COUNT)
        hessian = self._curvature[ITEM_VECTORS] / counts.sum()
        return FullTable(f"{self._schema.item}.vectors", catalogue.keys, counts, vectors, hessian)

    def _quantized_items(self, setting: Setting, by_hessian: bool) -> QuantizedVectors | None:
        if (items := self.items) is None:
            return None
        (path := self._scratch / "quantized-items").unlink(missing_ok=True)
        hessian = items.hessian if by_hessian else None
        return QuantizedVectors.quantized(path, items.weights, setting[-1].packing.bits, hessian)

    def _table_reports(self, setting: Setting, record: TrainingRecord) -> list[TableReport]:
        plans, hosts = {plan.table.name: plan for plan in record.start.plans}, record.start.hosts
        return [
            TableReport(
                name=table.name,
                dim=table.dim,
                rows=table.rows,
                kept=choice.packing.rows,
                bits=choice.packing.bits,
                sharding=(plan := plans[table.name]).sharding,
                kernel=plan.kernel,
                placement=plan.placement,
                fp32_bytes=table.weights.nbytes,
                bytes=choice.packing.bytes,
                remap_bytes=choice.packing.remap_bytes,
                shards=[ShardReport(**dict(s), host=hosts[s.rank]) for s in plan.shards],
            )
            for table, choice in zip(self._tables, setting, strict=False)
        ]
