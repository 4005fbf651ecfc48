"""The training loop. Every worker runs it, in a process group that is already up."""

import math
import socket
import time
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch

from embeddings.train.optimizers import keep_off_zero
from embeddings.train.planner import plan
from embeddings.train.sharded import ShardedTables, StagedLookup
from recommender.errors import ShardrecError
from recommender.inference.version import new_network
from recommender.models.ranking.objective import Ranking
from recommender.models.two_tower.objective import Retrieval
from recommender.store.record import StoredPlan, WorkerStart
from recommender.store.result import CurvePoint
from training.evaluate.metrics import Evaluation
from training.fit import checkpoints
from training.fit.context import Batch, Objective, Setting
from training.fit.dense import DenseOptimizer
from training.fit.run import TrainingRun
from training.memory import room_for_tables
from training.progress import STOP, Progress
from training.settings import tables_of

Item = TypeVar("Item")
# An epoch that gains less than this cuts the rates, and the last such cut ends the run.
_LEAST_GAIN, _CUT, _CUTS = 2e-4, 0.3, 3
_SETTLING_STEPS = 300  # on little data, the first epochs may show no gain yet
_POINTS_AN_EPOCH, _MOST_POINTS = 5, 400
_REPORT_SECONDS = 0.2
# At full strength from the start, the pull to zero would smother rows before they had a use.
_L2_RAMP_EPOCHS = 3


class Trainer:
    def __init__(self, run: TrainingRun, device: torch.device, host: str | None = None) -> None:
        self.run, self.train = run, run.spec.train
        self.setting = setting = Setting(run, device)
        schema, prepared, self.recipe = setting.schema, setting.prepared, setting.recipe
        tables = tables_of(run.spec, schema, prepared.table_rows, prepared.ids_per_example)
        plans = plan(
            tables,
            self.train.optimizer,
            room_for_tables(run.spec, prepared, run.hardware),
            self.recipe.batch_size,
        )
        plans = setting.gathered(plans)[0]
        hosts = setting.gathered(host or socket.gethostname())
        if not setting.rank:
            with run.starts.open("a") as file:
                print(
                    WorkerStart(
                        plans=[StoredPlan.of(own) for own in plans], hosts=hosts, device=device.type
                    ).model_dump_json(),
                    file=file,
                )
        self.tables = ShardedTables(
            plans, schema.slots, self.train.optimizer, self.recipe.epsilon, device, run.folder
        )
        torch.manual_seed(self.train.seed)
        setting.network = new_network(schema)
        self.dense = DenseOptimizer(setting.network, device)
        self.objective: Objective = (Retrieval if schema.task == "retrieval" else Ranking)(setting)
        self.state = checkpoints.load(setting, self.tables, self.dense)
        self.tables.set_step(self.state.total_steps)
        self._dims = torch.tensor([slot.dim for slot in schema.slots], device=device).long()
        self._losses: list[float] = []
        self._saved = self._reported = time.monotonic()

    def fit(self) -> None:
        """Until the epochs or the gains run out, or the job is asked to stop."""
        while not self.state.finished:
            if not self._epoch():
                return
            self._close_epoch(self.objective.validate(self.tables))
            self._save()
            self._report()

    def _epoch(self) -> bool:
        state, steps = self.state, self.setting.train.steps
        batches = self.objective.batches(state.epoch, skip=state.step)
        staged = ((batch, self.tables.stage(batch.bags, batch.size)) for batch in batches)
        clock = time.monotonic()
        for batch, ids in _one_ahead(staged):
            loss, save, stop = self.step(batch, ids, *self._wishes())
            if not math.isfinite(loss):
                raise ShardrecError(
                    f"The loss became {loss} in epoch {state.epoch + 1}, at step {state.step}. "
                    "Lower `train.lr` and `train.dense_lr`, or set `train.clip_value`."
                )
            state.seconds += (now := time.monotonic()) - clock
            state.rows += self.setting.prepared.rows.train / steps
            clock = now
            self._losses.append(loss)
            if state.step < steps and state.step % -(-steps // _POINTS_AN_EPOCH) == 0:
                self._mark(state.epoch + state.step / steps, None)
            if save or stop:
                self._save()
                clock = time.monotonic()
            if stop:
                return False
        return True

    def step(
        self, batch: Batch, ids: StagedLookup, save: bool = False, stop: bool = False
    ) -> tuple[float, bool, bool]:
        """One update. Returns the global loss, and whether any worker said `save` and `stop`."""
        state, recipe, clip = self.state, self.recipe, self.train.clip_value
        factor = recipe.lr_decay**state.epoch * _CUT**state.cuts
        factor *= min(1, (state.total_steps + 1) / (self.train.warmup_steps or 1))
        self.tables.set_rate(recipe.lr * factor)
        self.dense.clear()

        looked_up = self.tables.lookup(ids)
        pooled = looked_up.detach().requires_grad_()
        loss = self.objective.loss(batch, pooled, state.epoch) / recipe.batch_size
        loss.backward()
        if looked_up.requires_grad:
            assert pooled.grad is not None
            gradient = self._with_decay(pooled.grad, looked_up.detach(), batch.decay)
            gradient = keep_off_zero(gradient, self.train.optimizer)
            looked_up.backward(gradient.clamp_(-clip, clip) if clip else gradient)
            self.tables.step_replicas()

        self.dense.signals.copy_(torch.tensor([loss.item(), save, stop]))
        self.dense.all_reduce()
        self.dense.step(recipe.dense_lr * factor, clip)
        state.step, state.total_steps = state.step + 1, state.total_steps + 1
        total, saves, stops = self.dense.signals.tolist()
        return total, saves > 0, stops > 0

    def _with_decay(
        self, gradient: torch.Tensor, pooled: torch.Tensor, decay: np.ndarray
    ) -> torch.Tensor:
        if self.recipe.l2:
            own, rows = self.setting.tensor(decay), len(decay)
            if len(set(self._dims.tolist())) == 1:
                shape, own = (rows, len(self._dims), int(self._dims[0])), own[:, :, None]
            else:
                shape, own = pooled[:rows].shape, own.repeat_interleave(self._dims, 1)  # type: ignore[assignment]
            epochs = self.state.total_steps / self.setting.train.steps
            scale = min(1, epochs / _L2_RAMP_EPOCHS) / self.recipe.batch_size
            gradient[:rows].view(shape).addcmul_(pooled[:rows].view(shape), own, value=scale)
        return gradient

    def _wishes(self) -> tuple[bool, bool]:
        """Whether to save and to stop. One worker watches the clock, so that all agree."""
        if self.setting.rank:
            return False, False
        now, stop = time.monotonic(), False
        if now - self._reported > _REPORT_SECONDS or not self.state.step:
            self._report()
            stop = (self.run.folder / STOP).exists()
        return now - self._saved > self.train.checkpoint_seconds, stop

    def _close_epoch(self, verdict: Evaluation | None) -> None:
        state = self.state
        state.epoch, state.step = state.epoch + 1, 0
        self._mark(state.epoch, verdict.main if verdict else None)
        quality = None
        if verdict:  # with labels of one class there is no AUC, but still a log loss
            quality = (
                -(verdict.metrics["logloss"] or 0) if verdict.quality is None else verdict.quality
            )
            if not math.isfinite(quality):
                raise ShardrecError("The model's scores became NaN. Lower `train.lr`.")
        best = state.best_quality
        if quality is not None and best is not None and state.total_steps > _SETTLING_STEPS:
            scale = self.setting.schema.label_deviation
            state.cuts += quality < best + _LEAST_GAIN * scale
        if quality is None or best is None or quality > best:
            state.best_quality, state.best_epoch = quality, state.epoch
            state.best = checkpoints.checkpoint_name(state)
        state.finished = state.cuts >= _CUTS or state.epoch >= self.train.epochs

    def _mark(self, epoch: float, metric: float | None) -> None:
        curve = self.state.curve
        loss = float(np.mean(self._losses)) if self._losses else curve[-1].loss if curve else 0.0
        curve.append(CurvePoint(epoch=epoch, loss=loss, metric=metric))
        self._losses.clear()
        if len(curve) > _MOST_POINTS:
            del curve[-2::-2]

    def _save(self) -> None:
        checkpoints.save(self.setting, self.state, self.tables, self.dense)
        self._saved = time.monotonic()

    def _report(self) -> None:
        state, steps, self._reported = self.state, self.setting.train.steps, time.monotonic()
        if not self.setting.rank:
            Progress(
                stage="training",
                epoch=state.epoch + (not state.finished),
                step=steps if state.finished else state.step,
                steps=steps,
                cache_hit_rate=self.tables.cache_hit_rate(),
                curve=state.curve,
            ).write(self.run.folder)


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Makes each item before the one ahead of it is used."""
    waiting: list[Item] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting
