"""Estimates a worker's memory apart from embedding tables: the network and one step's activations.

The network is measured on tensors without data, so a job that would not fit is refused before it
allocates memory or starts a worker. Tests check the estimate against measured peaks.
"""

import math
from dataclasses import dataclass, replace

from embeddings.tables import Hardware
from embeddings.train.placement import size_text
from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.models.neural.family import NeuralFamily, StepSize
from training.prepared import PreparedData

_FLOAT_BYTES = 4
_ID_BYTES = 40  # per id in a batch: its row, count, noise and offsets
_WEIGHT_COPIES = 5  # weights, gradients, Adam's two moments, and the initial weights
# `Hardware` already reserves this much for a step, which is enough for a typical job.
_SET_ASIDE_BYTES = 200 << 20
_LEAST_BATCH = 256  # the smallest batch size to suggest: below it, narrower layers are better


@dataclass(frozen=True)
class StepMemory:
    """The bytes that one training step needs on each worker."""

    network: int
    """Weights, their gradients and Adam's state."""
    activations: int

    @property
    def total(self) -> int:
        return self.network + self.activations


class MemoryEstimator:
    """Estimates training memory for one job's prepared data on given hardware."""

    def __init__(self, spec: JobSpec, prepared: PreparedData, hardware: Hardware) -> None:
        self._family = prepared.neural_family
        self._summary = prepared.summary
        self._hardware = hardware
        self._batch_size = prepared.hyperparameters(spec).batch_size

    def step(self) -> StepMemory:
        return self._step(self._family, self._batch_size)

    def room_for_tables(self) -> Hardware:
        """Return the hardware minus the memory of a step. Raise InputError if none is left."""
        hardware = self._hardware
        is_cuda = hardware.device == "cuda"
        room = (hardware.gpu_bytes if is_cuda else hardware.memory_bytes) + _SET_ASIDE_BYTES
        needed = self.step()
        if needed.total >= room:
            raise self._refusal(needed, room)
        left = room - max(needed.total, _SET_ASIDE_BYTES)
        if is_cuda:
            return replace(hardware, gpu_bytes=left)
        return replace(hardware, memory_bytes=left)

    def _step(self, family: NeuralFamily, batch_size: int) -> StepMemory:
        summary = self._summary
        workers = self._hardware.workers
        log_rows = min(batch_size, summary.rows.train)
        examples = log_rows * summary.examples_a_batch / self._batch_size
        step = StepSize(
            examples=math.ceil(examples / workers),
            log_rows=math.ceil(log_rows / workers),
            workers=workers,
            validation_rows=summary.rows.valid,
            table_rows=summary.table_rows,
        )
        ids = step.examples * sum(summary.ids_per_example.values())
        return StepMemory(
            network=_WEIGHT_COPIES * _FLOAT_BYTES * family.parameter_count(),
            activations=int(_FLOAT_BYTES * family.activation_count(step) + _ID_BYTES * ids),
        )

    def _refusal(self, needed: StepMemory, room: int) -> InputError:
        problem = (
            f"a step needs {size_text(needed.network)} for the network and "
            f"{size_text(needed.activations)} for activations, on a worker that has "
            f"{size_text(room)}."
        )
        settings = self._settings_within(0.8 * room)  # leave 20% for the embedding tables
        if not settings:
            return InputError(f"{problem} Lower `model.dim`, or use fewer features.", "model.dim")
        advice = " and ".join(f"`{key}: {value}`" for key, value in settings.items())
        return InputError(f"{problem} Set {advice}.", next(iter(settings)))

    def _settings_within(self, room: float) -> dict[str, object]:
        """Return the job settings that make a step fit in `room` bytes, or {} if none do.

        It halves the layer widths as few times as possible, and then takes the largest batch size
        that fits, also by halving.
        """
        layers = self._family.options.layers
        for halvings in range(max(layers, default=1).bit_length()):
            narrower = [max(1, width >> halvings) for width in layers]
            batch_size = self._batch_size
            while batch_size >= min(self._batch_size, _LEAST_BATCH):
                if self._step(self._family.with_layers(narrower), batch_size).total < room:
                    settings: dict[str, object] = {}
                    if halvings:
                        settings["model.layers"] = narrower
                    if batch_size != self._batch_size:
                        settings["train.batch_size"] = batch_size
                    return settings
                batch_size //= 2
        return {}
