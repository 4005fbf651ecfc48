"""What a worker needs beside its tables: the network, and the activations of one step.

Plain arithmetic, so that a job is refused before torch is imported or a worker starts. The factors
count the copies that are alive at the peak of backward; tests hold them to measured peaks.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from embeddings.tables import Hardware
from embeddings.train.placement import size_text
from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.features.schema import Schema, numbers_of
from recommender.models.two_tower.retrieval_examples import MAX_TARGETS
from training.prepare.prepared import Prepared
from training.settings import NEGATIVES, VALIDATION_BATCH, Recipe

_FLOAT = 4
# The hardware's figures already leave this much aside, which is all that a usual job needs.
_SET_ASIDE_BYTES = 200 << 20
_INPUT_COPIES = 12  # of a pooled value: lookup, dropout, cross layers, and their gradients
_DLRM_INPUT_COPIES = 3  # its input is mostly products, which have neither
_LOGIT_COPIES = 5  # of the [users, candidates] matrix
_LEAST_BATCH = 256  # advice goes no lower: narrower layers then serve better
_ID_BYTES = 40  # an id in a batch: its row, count, noise and offsets


@dataclass(frozen=True)
class StepMemory:
    """Bytes on each worker."""

    network: int
    """Weights, their gradients and Adam's state."""
    activations: int

    @property
    def total(self) -> int:
        return self.network + self.activations


def step_memory(
    spec: JobSpec, prepared: Prepared, hardware: Hardware, batch_size: int | None = None
) -> StepMemory:
    """At the job's own batch size, unless given another."""
    schema = prepared.model
    own_batch_size = Recipe.of(spec, prepared.rows_ever).batch_size
    batch_size = min(batch_size or own_batch_size, prepared.rows.train)
    # For retrieval, an example is a user with several of the batch's rows as targets.
    examples = batch_size * prepared.examples_a_batch / own_batch_size
    examples = math.ceil(examples / hardware.workers)

    copies = 5  # weights, gradients, two moments, and a layer's gradient before it is added in
    widest = max([_input_width(schema), *schema.layers])
    input_copies = _DLRM_INPUT_COPIES if schema.network == "dlrm" else _INPUT_COPIES
    row_values = input_copies * _input_width(schema) + sum(schema.layers) + 3 * widest
    if schema.task == "retrieval":
        items = prepared.table_rows[schema.history_slot.table]
        candidates = min(items, NEGATIVES + math.ceil(batch_size / hardware.workers))
        padded_rows = examples + min(items, NEGATIVES + examples * MAX_TARGETS)
        values = _LOGIT_COPIES * examples * candidates + (examples + candidates) * row_values
        values += 4 * padded_rows * _input_width(schema)
    else:
        validated = min(VALIDATION_BATCH, prepared.rows.valid) // hardware.workers
        values = max(examples * row_values, 3 * validated * widest)
    ids = examples * sum(prepared.ids_per_example.values())
    return StepMemory(
        copies * _FLOAT * parameter_count(schema), int(_FLOAT * values + _ID_BYTES * ids)
    )


def room_for_tables(spec: JobSpec, prepared: Prepared, hardware: Hardware) -> Hardware:
    """The hardware less what a step needs. Refuses a job that would leave nothing."""
    cuda = hardware.device == "cuda"
    room = (hardware.gpu_bytes if cuda else hardware.memory_bytes) + _SET_ASIDE_BYTES
    needed = step_memory(spec, prepared, hardware)
    if needed.total >= room:
        raise _refusal(spec, prepared, hardware, needed, room)
    left = room - max(needed.total, _SET_ASIDE_BYTES)
    return replace(hardware, gpu_bytes=left) if cuda else replace(hardware, memory_bytes=left)


def _refusal(
    spec: JobSpec, prepared: Prepared, hardware: Hardware, needed: StepMemory, room: int
) -> InputError:
    problem = (
        f"a step needs {size_text(needed.network)} for the network and "
        f"{size_text(needed.activations)} for activations, on a worker that has {size_text(room)}."
    )
    target = 0.8 * room  # so that the advice leaves the tables some
    own_batch_size = Recipe.of(spec, prepared.rows_ever).batch_size
    own_layers = prepared.model.layers
    # The widest layers that can fit, and with them the largest batch.
    for halvings in range(max(own_layers, default=1).bit_length()):
        layers = [max(1, width >> halvings) for width in own_layers]
        narrower = prepared.model_copy(update={"model": prepared.model.but(layers=layers)})
        batch_size = own_batch_size
        while batch_size >= min(own_batch_size, _LEAST_BATCH):
            if step_memory(spec, narrower, hardware, batch_size).total < target:
                settings: dict[str, object] = {"model.layers": layers} if halvings else {}
                if batch_size != own_batch_size:
                    settings["train.batch_size"] = batch_size
                advice = " and ".join(f"`{key}: {value}`" for key, value in settings.items())
                return InputError(f"{problem} Set {advice}.", next(iter(settings)))
            batch_size //= 2
    return InputError(f"{problem} Lower `model.dim`, or use fewer features.", "model.dim")


def parameter_count(schema: Schema) -> int:
    """Of the network's matrices. Biases and heads are too few to matter."""
    width = _input_width(schema)
    count = sum(a * b for a, b in pairwise([width, *schema.layers]))
    if schema.network == "dcn":
        count += 2 * width * min(width, 512)  # two cross layers, of low rank when wide
    if schema.network == "two_tower" and schema.layers:
        # The towers split the input between them, and each has all of the later layers.
        count += sum(a * b for a, b in pairwise(schema.layers)) + 2 * schema.layers[-1] * schema.dim
    return count


def _input_width(schema: Schema) -> int:
    numbers = len(numbers_of(schema.features))
    if schema.network == "dlrm":  # which also has the product of each pair of fields
        fields = len(schema.slots) + bool(numbers)
        return fields * (fields - 1) // 2 + fields * schema.dim
    return sum(slot.dim for slot in schema.slots) + 2 * numbers
