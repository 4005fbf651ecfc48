"""Chooses how hard to compress each table of a component, and writes the served files."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from embeddings.compress.packing import Narrowing
from embeddings.compress.writer import compress, join_files
from embeddings.keys import distinct
from embeddings.serve.topk import EXACT_LIMIT, QuantizedVectors
from embeddings.tensorfile import TensorFile
from recommender.config.job import Export, JobSpec
from recommender.errors import quoted
from recommender.files import replacing
from recommender.store import layout
from recommender.store.record import TrainingRecord
from recommender.store.result import (
    Compression,
    Narrowed,
    Result,
    Search,
    ShardReport,
    TableReport,
    Trial,
)
from recommender.tasks import Tasks, in_shares
from training.evaluate.evaluators import Evaluator
from training.evaluate.metrics import Evaluation
from training.export import budget
from training.export.full_model import FullModel
from training.export.pareto import CompressionPlan, TableChoice, pareto_front, table_choices
from training.export.report import CompressionReport

_SAFE_SETTINGS = {"bits": 8, "keep": 1, "columns": "all"}
_SAMPLED_ITEMS = 128
_LEAST_SAVED_BYTES = 50_000


class TableCompressor:
    """Compresses a network's tables.

    For `auto` settings, it searches the Pareto front of size and predicted loss, and tests the
    candidates on the validation rows.
    """

    def __init__(
        self,
        full: FullModel,
        spec: JobSpec,
        scratch: Path,
        tasks: Tasks,
        most_trials: int = budget.MAX_TRIALS,
    ) -> None:
        self._most_trials = most_trials
        self._tasks = tasks
        self._full = full
        self._spec = spec
        settings = spec.export
        self._settings = settings
        self._scratch = scratch
        self._by_hessian = settings.method == "hessian"
        self._notes: list[str] = []
        self._trials: list[Trial] = []
        self._max_drop: float | None = None
        self._max_drops: dict[str, float] = {}

    def compress(self, evaluator: Evaluator | None, record: TrainingRecord) -> CompressionReport:
        """Choose and write the compressed tables. `evaluator` has the validation rows, if any."""
        return self._write(self._choose(evaluator), record)

    def compress_like(self, earlier: Result, record: TrainingRecord) -> CompressionReport:
        """Compress each table with an earlier result's bits, columns and share of kept rows."""
        self._max_drop = earlier.compression.max_drop
        self._max_drops = earlier.compression.max_drops
        self._trials = earlier.compression.trials
        tables = []
        for table, report in zip(self._full.tables, earlier.tables, strict=True):
            share = (report.kept - 1) / (report.rows - 1) if report.rows > 1 else 1
            fixed = {"bits": report.bits, "keep": share, "columns": "all"}
            settings = self._settings.model_copy(update=fixed)
            narrowing = Narrowing(**dict(report.narrowed)) if report.narrowed else None
            tables += table_choices(table, settings, narrowing=narrowing)
        items = None
        if self._full.item_vectors and earlier.search:
            settings = self._settings.model_copy(update={"bits": earlier.search.bits})
            (items,) = table_choices(self._full.item_vectors, settings, has_id_map=False)
        return self._write(CompressionPlan(tuple(tables), items), record)

    def _write(self, plan: CompressionPlan, record: TrainingRecord) -> CompressionReport:
        full = self._full
        shutil.move(self._packed(plan, None), full.folder / layout.TABLES)
        search = self._tasks.run("item vectors", partial(self._write_item_vectors, plan))
        fp32_bytes = sum(table.weights.nbytes for table in full.tables)
        if full.item_vectors:
            fp32_bytes += full.item_vectors.weights.nbytes
        compression = Compression(
            method=self._settings.method,
            max_drop=self._max_drop,
            max_drops=self._max_drops,
            fp32_bytes=fp32_bytes,
            bytes=plan.bytes,
            remap=self._settings.remap,
            perfect_saves=_saving_worth_telling(plan),
            trials=self._trials,
        )
        return CompressionReport(
            compression, self._table_reports(plan, record), search, self._notes
        )

    def _choose(self, evaluator: Evaluator | None) -> CompressionPlan:
        settings = self._settings
        auto_keys = [key for key in _SAFE_SETTINGS if getattr(settings, key) == "auto"]
        if not auto_keys:
            return self._plans(settings)[0]
        at_fp32 = evaluator(self._full.served()) if evaluator else None
        schema = self._full.data.schema
        unjudged = budget.unjudged(schema, at_fp32) if at_fp32 else []
        if evaluator is None or at_fp32 is None or unjudged:
            safe = {key: _SAFE_SETTINGS[key] for key in auto_keys}
            chosen = " and ".join(f"`{key}: {value}`" for key, value in safe.items())
            labels = "".join(f" of {quoted(name)}" for name in unjudged[:1] if name)
            self._notes.append(
                f"Too few validation rows{labels} to judge compression, so `auto` took {chosen}."
            )
            return self._plans(settings.model_copy(update=safe))[0]

        allowed = budget.budgets(self._spec, schema, at_fp32)
        self._max_drop = allowed[0].max_drop
        self._max_drops = {each.label: each.max_drop for each in allowed if each.label}
        try_plan = partial(self._try, evaluator, self._keys_looked_up(evaluator))
        plan, self._trials = budget.search(
            self._plans(settings), try_plan, at_fp32, allowed, self._most_trials
        )
        if self._trials and not any(trial.accepted for trial in self._trials):
            self._notes.append(
                "No setting that was tried kept within `max_drop`; this is the safest."
            )
        return plan

    def _plans(self, settings: Export) -> list[CompressionPlan]:
        """Return candidate plans, from the safest to the smallest. Without `auto` there is one."""
        shares = in_shares(range(len(self._full.tables)), self._tasks.slots)
        tables = list(
            chain.from_iterable(
                self._tasks.map("compress", partial(self._choices, settings), shares)
            )
        )
        items = None
        if self._full.item_vectors:
            items = table_choices(self._full.item_vectors, settings, has_id_map=False)
        return pareto_front(tables, items, 2**budget.MAX_TRIALS)

    def _choices(self, settings: Export, tables: Sequence[int]) -> list[list[TableChoice]]:
        return [table_choices(self._full.tables[number], settings) for number in tables]

    def _packed(self, plan: CompressionPlan, keys: dict[str, np.ndarray] | None) -> Path:
        """Write all compressed tables to one file, and return its path. Tasks share the tables."""
        shares = in_shares(range(len(plan.tables)), self._tasks.slots) or [range(0)]
        files = self._tasks.map("compress", partial(self._pack, plan, keys), shares)
        if len(files) == 1:
            return files[0]
        path = self._scratch / uuid.uuid4().hex
        join_files(path, files)
        for file in files:
            file.unlink()
        return path

    def _pack(
        self, plan: CompressionPlan, keys: dict[str, np.ndarray] | None, tables: Sequence[int]
    ) -> Path:
        path = self._scratch / uuid.uuid4().hex
        packings = plan.packings
        pairs = [(self._full.tables[number], packings[number]) for number in tables]
        compress(
            path, [table for table, _ in pairs], [each for _, each in pairs], self._by_hessian, keys
        )
        return path

    def _keys_looked_up(self, evaluator: Evaluator) -> dict[str, np.ndarray]:
        """Return the keys that an evaluation looks up, by table.

        A trial packs only these rows, so that it is cheap even on a large table.
        """
        family = self._full.family
        keys = {table: [np.empty(0, np.int64)] for table in family.table_dims}
        for rows in evaluator.encoded_rows():
            for slot in family.slots:
                if slot.name in rows.bags:
                    keys[slot.table].append(distinct(rows.bags[slot.name].ids))
        if family.history_slot:
            keys[family.history_slot.table].append(evaluator.history_keys())
        return {table: distinct(np.concatenate(blocks)) for table, blocks in keys.items()}

    def _try(
        self, evaluator: Evaluator, keys: dict[str, np.ndarray], plan: CompressionPlan
    ) -> Evaluation:
        shares_rows = any(each.narrowing and each.narrowing.shared for each in plan.packings)
        tables = self._packed(plan, None if shares_rows else keys)
        items, bits = None, 0
        if plan.item_vectors:
            bits = plan.item_vectors.packing.bits
            items = self._tasks.run("item vectors", partial(self._quantized_items, bits))
        evaluation = evaluator(self._full.compressed(tables, items, bits))
        tables.unlink()
        return evaluation

    def _quantized_items(self, bits: int) -> Path:
        items = self._full.item_vectors
        assert items is not None
        path = self._scratch / f"items-{bits}"
        if not path.exists():
            with replacing(path) as unfinished:
                hessian = items.hessian if self._by_hessian else None
                QuantizedVectors.quantized(unfinished, items.weights, bits, hessian)
        return path

    def _write_item_vectors(self, plan: CompressionPlan) -> Search | None:
        if plan.item_vectors is None:
            return None
        bits = plan.item_vectors.packing.bits
        vectors = QuantizedVectors(TensorFile(self._quantized_items(bits))["rows"], bits)
        if len(vectors) > EXACT_LIMIT:
            vectors.add_index(self._full.sample_of_users, cosine=False)
            some_items = np.linspace(0, len(vectors) - 1, _SAMPLED_ITEMS).astype(np.int64)
            vectors.add_index(vectors.at(some_items, cosine=True), cosine=True)
        path = self._full.folder / layout.VECTORS
        with replacing(path, self._scratch) as unfinished:
            vectors.save(unfinished)
        index = vectors.indexes.get("product")
        return Search(
            items=len(vectors),
            bits=vectors.bits,
            bytes=path.stat().st_size,
            index="faiss" if index else "exact",
            recall=index.depth.recall if index else 1.0,
        )

    def _table_reports(self, plan: CompressionPlan, record: TrainingRecord) -> list[TableReport]:
        assert record.start is not None
        hosts = record.start.hosts
        shardings = {sharding.table.name: sharding for sharding in record.start.plans}
        reports = []
        for table, packing in zip(self._full.tables, plan.packings, strict=True):
            trained = shardings[table.name]
            shards = [
                ShardReport(**dict(shard), host=hosts[shard.rank]) for shard in trained.shards
            ]
            report = TableReport(
                name=table.name,
                dim=table.dim,
                rows=table.rows,
                kept=packing.rows,
                bits=packing.bits,
                sharding=trained.sharding,
                kernel=trained.kernel,
                placement=trained.placement,
                fp32_bytes=table.weights.nbytes,
                narrowed=Narrowed(**vars(packing.narrowing)) if packing.narrowing else None,
                bytes=packing.bytes,
                remap_bytes=packing.remap_bytes,
                shards=shards,
            )
            reports.append(report)
        return reports


def _saving_worth_telling(plan: CompressionPlan) -> int | None:
    """Return the bytes that a perfect hash would save, or None if too few to report."""
    saved = sum(
        packing.remap_bytes - replace(packing, remap="perfect").remap_bytes
        for packing in plan.packings
    )
    return saved if saved > max(_LEAST_SAVED_BYTES, plan.bytes / 4) else None
