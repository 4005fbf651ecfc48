"""What a worker needs beside its tables: the network, and the activations of one step.

The network is measured on tensors that have no data, so a job is refused before any memory is taken
or a worker starts. Tests hold the estimate to real peaks.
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
_ID_BYTES = 40  # an id in a batch: its row, count, noise and offsets
_WEIGHT_COPIES = 5  # weights, gradients, two moments, and the copy that they are first made in
# The hardware's figures already leave this much aside, which is all that a usual job needs.
_SET_ASIDE_BYTES = 200 << 20
_LEAST_BATCH = 256  # advice goes no lower: narrower layers then serve better


@dataclass(frozen=True)
class StepMemory:
    """Bytes on each worker."""

    network: int
    """Weights, their gradients and Adam's state."""
    activations: int

    @property
    def total(self) -> int:
        return self.network + self.activations


class MemoryEstimator:
    """For one job's prepared data, on one choice of hardware."""

    def __init__(self, spec: JobSpec, prepared: PreparedData, hardware: Hardware) -> None:
        self._family = prepared.neural_family
        self._summary = prepared.summary
        self._hardware = hardware
        self._batch_size = prepared.hyperparameters(spec).batch_size

    def step(self) -> StepMemory:
        return self._step(self._family, self._batch_size)

    def room_for_tables(self) -> Hardware:
        """The hardware less what a step needs. Refuses a job that would leave nothing."""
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
        settings = self._settings_within(0.8 * room)  # so that the advice leaves the tables some
        if not settings:
            return InputError(f"{problem} Lower `model.dim`, or use fewer features.", "model.dim")
        advice = " and ".join(f"`{key}: {value}`" for key, value in settings.items())
        return InputError(f"{problem} Set {advice}.", next(iter(settings)))

    def _settings_within(self, room: float) -> dict[str, object]:
        """The widest layers that can fit, and with them the largest batch. Each goes by halves."""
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
