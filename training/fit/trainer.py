"""The training loop. Every worker runs it, after the process group has been initialised."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from embeddings.train.optimizers import keep_off_zero
from embeddings.train.planner import plan
from embeddings.train.sharded import ShardedTables, StagedLookup
from recommender.errors import ShardrecError
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.objective import Answers, Batch, ValidationScores
from recommender.store.record import StoredPlan, WorkerStart
from recommender.store.result import CurvePoint
from training.evaluate.calibration import calibrations
from training.evaluate.metrics import evaluate_validation, overall
from training.fit import checkpoints, schedule, trial
from training.fit.context import Worker
from training.fit.dense import DenseOptimizer
from training.fit.run import TrainingRun
from training.job_log import log_line
from training.memory import MemoryEstimator
from training.progress import Progress

Item = TypeVar("Item")

_POINTS_AN_EPOCH = 5
_MOST_POINTS = 400
_REPORT_SECONDS = 0.2
# L2 ramps up over this many epochs. At full strength from the start, it would shrink rows to zero
# before they had learnt anything.
_L2_RAMP_EPOCHS = 3


@dataclass(frozen=True)
class Interruptions:
    """What to do after a step. The leader decides, and the step's all-reduce tells the others."""

    save: bool = False
    stop: bool = False
    is_time_up: bool = False


class Trainer:
    """Mini-batch training of model-parallel, fused embedding tables and a data-parallel network."""

    def __init__(self, run: TrainingRun, device: torch.device, host: str = "127.0.0.1") -> None:
        self.worker = Worker(run, device)
        self._folder = run.folder
        summary = self.worker.prepared.summary
        self._train = schedule.with_default_epochs(run.spec.train, summary.rows.train)
        self._trial_steps = None
        if not run.folder.is_refit:
            self._trial_steps = trial.trial_steps(run.spec, summary, self.worker.steps_an_epoch)
        is_before_refit = summary.split.refit and not run.folder.is_refit
        self._most_seconds = schedule.most_seconds(self._train, is_before_refit)
        self._hyperparameters = self.worker.hyperparameters
        family = self.worker.family

        self.tables = self._shard_tables(host)
        torch.manual_seed(self._train.seed)
        self.network = family.new_network()
        self.dense = DenseOptimizer(self.network, device)
        self.objective = family.objective(self.worker, self.network)
        self.state = checkpoints.load(self.worker, self.tables, self.dense)
        self.tables.set_step(self.state.total_steps)

        self._slot_dims = [slot.dim for slot in family.slots]
        self._fixed_columns = torch.tensor(_fixed_columns(family), device=device).long()
        self._before_step: Callable[[], None] | None = None
        self._recent_losses: list[float] = []
        self._last_save = time.monotonic()
        self._last_report = self._last_save
        self._started = self._last_save - self.state.elapsed

    def _shard_tables(self, host: str) -> ShardedTables:
        worker = self.worker
        run = worker.run
        optimizer = self._train.optimizer
        room = MemoryEstimator(run.spec, worker.prepared, run.hardware).room_for_tables()
        tables = worker.prepared.tables(run.spec)
        plans = worker.from_leader(plan(tables, optimizer, room, self._hyperparameters.batch_size))

        start = WorkerStart(
            plans=[StoredPlan.of(table_plan) for table_plan in plans],
            hosts=worker.all_gather(host),
            device=worker.device.type,
            executor=run.executor_name,
        )
        if worker.is_leader:
            self._folder.add_worker_start(start)
        epsilon = self._hyperparameters.epsilon
        slots = worker.family.slots
        return ShardedTables(plans, slots, optimizer, epsilon, worker.device, self._folder.path)

    def fit(self, before_step: Callable[[], None] | None = None) -> None:
        """Train until the run is finished, or the job is asked to stop."""
        self._before_step = before_step
        while not self.state.finished and self.fit_epoch():
            pass
        self._folder.storage.flush()

    def fit_epoch(self, before_saving: Callable[[Answers], None] | None = None) -> bool:
        """Finish the current epoch, validate and checkpoint. Return False if asked to stop."""
        steps = self.worker.steps_an_epoch
        while True:
            until = trial.next_look(self.state, self._trial_steps) or self.state.refit_until
            if not self._run_steps(until and until - self.state.total_steps):
                return False
            answers = self._validate()
            if self._trial_steps:
                trial.judge(self.state, self._trial_steps, answers)
                self.state = self.worker.from_leader(self.state)
            if self.state.step == steps or self.state.ended_by or self.state.refit_until:
                break
        self._close_epoch(answers)
        if self.worker.is_leader:
            log_line(f"{self.state.curve[-1].describe()}.")
        self.state = self.worker.from_leader(self.state)
        if before_saving:
            before_saving(answers)
        self._save()
        self._report()
        return True

    def _run_steps(self, most: int | None) -> bool:
        """Train until the epoch ends, time is up or `most` steps have run.

        Return False if the job was asked to stop.
        """
        state = self.state
        steps = self.worker.steps_an_epoch
        steps_a_point = math.ceil(steps / _POINTS_AN_EPOCH)
        batches = islice(self.objective.batches(state.epoch, skip=state.step), most)
        staged = ((batch, self.tables.stage(batch.bags, batch.size)) for batch in batches)
        clock = time.monotonic()
        for batch, lookup in _one_ahead(staged):
            if self._before_step:
                self._before_step()
            loss, interruptions = self.step(batch, lookup, self._interruptions())
            if not math.isfinite(loss):
                raise ShardrecError(
                    f"The loss became {loss} in epoch {state.epoch + 1}, at step {state.step}. "
                    "Lower `train.lr` and `train.dense_lr`, or set `train.clip_value`."
                )
            state.seconds += time.monotonic() - clock
            state.rows += self.worker.train_rows / steps
            self._recent_losses.append(loss)
            if state.step < steps and state.step % steps_a_point == 0:
                self._add_curve_point(state.epoch + state.step / steps, None)
            if interruptions.save or interruptions.stop:
                self._save()
            if interruptions.stop:
                return False
            if interruptions.is_time_up:
                state.ended_by = "time"
                break
            clock = time.monotonic()
        return True

    def step(
        self, batch: Batch, lookup: StagedLookup, asked: Interruptions | None = None
    ) -> tuple[float, Interruptions]:
        """Run one update. Return the global loss, and what any worker has `asked` for."""
        asked = asked or Interruptions()
        state = self.state
        hyperparameters = self._hyperparameters
        clip = self._train.clip_value
        factor = schedule.rate_factor(state, self._train, hyperparameters.lr_decay)
        self.tables.set_rate(hyperparameters.lr * factor)
        self.dense.clear()

        # The backward pass is split in two at the pooled embeddings. The fused tables update
        # themselves during the second half, so L2 and clipping must be applied to the gradient
        # before it.
        looked_up = self.tables.lookup(lookup)
        pooled = looked_up.detach().requires_grad_()
        loss = self.objective.loss(batch, pooled, state.epoch) / hyperparameters.batch_size
        loss.backward()
        if looked_up.requires_grad:
            assert pooled.grad is not None
            self._add_l2(pooled.grad, looked_up.detach(), batch.decay)
            if len(self._fixed_columns):
                pooled.grad.index_fill_(1, self._fixed_columns, 0)
            gradient = keep_off_zero(pooled.grad, self._train.optimizer)
            if clip:
                gradient.clamp_(-clip, clip)
            looked_up.backward(gradient)
            self.tables.step_replicas()

        self.dense.signals.copy_(
            torch.tensor([loss.item(), asked.save, asked.stop, asked.is_time_up])
        )
        self.dense.all_reduce()
        self.dense.step(hyperparameters.dense_lr * factor, clip)
        state.step += 1
        state.total_steps += 1
        global_loss, *signals = self.dense.signals.tolist()
        return global_loss, Interruptions(*(signal > 0 for signal in signals))

    def _add_l2(self, gradient: torch.Tensor, pooled: torch.Tensor, decay: np.ndarray) -> None:
        """Add mini-batch-aware L2 to `gradient` in place, with coefficient l2 / the id's count.

        It applies to slots with a single id. Over an epoch it adds up to weight decay on the whole
        table, yet it touches only a batch's rows. FBGEMM's own weight decay does nothing on CPU.
        """
        if not self._hyperparameters.l2:
            return
        rows = len(decay)
        gradient = gradient[:rows]
        pooled = pooled[:rows]
        coefficients = self.worker.tensor(decay)
        if len(set(self._slot_dims)) == 1:  # broadcasting then spares a copy of each coefficient
            shape = (rows, len(self._slot_dims), self._slot_dims[0])
            gradient = gradient.view(shape)
            pooled = pooled.view(shape)
            coefficients = coefficients[:, :, None]
        else:
            dims = torch.tensor(self._slot_dims, device=self.worker.device)
            coefficients = coefficients.repeat_interleave(dims, 1)
        epochs = self.state.total_steps / self.worker.steps_an_epoch
        scale = min(1, epochs / _L2_RAMP_EPOCHS) / self._hyperparameters.batch_size
        gradient.addcmul_(pooled, coefficients, value=scale)

    def _interruptions(self) -> Interruptions:
        """Return whether to save or stop. Only the leader checks, so that all workers agree."""
        if not self.worker.is_leader:
            return Interruptions()
        now = time.monotonic()
        stop = False
        if now - self._last_report > _REPORT_SECONDS or not self.state.step:
            self._report()
            stop = self._folder.has_heard_stop()
        saves = now - self._last_save > self._train.checkpoint_seconds
        return Interruptions(saves, stop, is_time_up=now - self._started > self._most_seconds)

    def _validate(self) -> Answers:
        """Run validation. Return all workers' results on the leader, and nothing on the others."""
        if not self.worker.prepared.summary.shards["valid"]:
            return []
        self.network.eval()
        answers = self.objective.validate(self.tables.read)
        self.network.train()
        return self.worker.at_leader(answers)

    def _close_epoch(self, answers: Answers) -> None:
        """Record the epoch's validation metric, update the schedule, and calibrate if it is best.

        The metric is that of the network alone. Mixing in the linear part would hide early gains.
        """
        state = self.state
        state.epoch += 1
        state.step = 0
        targets = self.worker.family.schema.targets
        evaluation = evaluate_validation(targets, answers) if answers else None
        self._add_curve_point(state.epoch, evaluation.main if evaluation else None)
        judged = overall(targets, evaluation) if evaluation else None
        metric_scale = targets[0].deviation if len(targets) == 1 else 1.0  # 1, except for RMSE
        steady_epochs, has_trial = self._hyperparameters.steady_epochs, bool(self._trial_steps)
        if not schedule.judge_epoch(
            state, self._train, judged, metric_scale, steady_epochs, has_trial
        ):
            return
        state.best = self._folder.checkpoint(state.total_steps, state.epoch).name
        if targets and answers:
            is_weighted = self.worker.spec.weight is not None
            chosen = calibrations(targets, ValidationScores.concat(answers), is_weighted)
            state.calibrations = chosen

    def _add_curve_point(self, epoch: float, metric: float | None) -> None:
        curve = self.state.curve
        loss = curve[-1].loss if curve else 0.0  # a resumed run may have no new losses yet
        if self._recent_losses:
            loss = float(np.mean(self._recent_losses))
        self._recent_losses.clear()
        curve.append(CurvePoint(epoch=epoch, loss=loss, metric=metric, refit=self._folder.is_refit))
        if len(curve) > _MOST_POINTS:
            del curve[-2::-2]  # drop every second point, and keep the newest

    def _save(self) -> None:
        self.state.elapsed = time.monotonic() - self._started
        checkpoints.save(self.worker, self.state, self.tables, self.dense)
        self._last_save = time.monotonic()

    def _report(self) -> None:
        self._last_report = time.monotonic()
        if not self.worker.is_leader:
            return
        state = self.state
        steps = self.worker.steps_an_epoch
        progress = Progress(
            stage="training",
            epoch=state.epoch if state.finished else state.epoch + 1,
            step=steps if state.finished else state.step,
            steps=steps,
            refit=self._folder.is_refit,
            cache_hit_rate=self.tables.cache_hit_rate(),
            curve=state.curve,
        )
        self._folder.write_progress(progress)


def _fixed_columns(family: NeuralFamily) -> list[int]:
    """Return the indices of the pooled columns that hold fixed linear weights."""
    columns: list[int] = []
    end = 0
    for slot in family.slots:
        end += slot.dim
        columns += range(end - family.fixed_columns(slot), end)
    return columns


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, producing each one a step early so that staging overlaps with compute."""
    waiting: list[Item] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting
