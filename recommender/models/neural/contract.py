"""Checks that every network must pass. A job runs them on a plug-in, and so can its author."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.errors import InputError, quoted
from recommender.models.neural.peak_memory import parameter_count, peak_floats, without_allocating
from recommender.plugins import failure_of

ROWS = 32
# A larger network is not run: it may not fit in memory, and the planner checks that only later.
_MOST_PARAMETERS = 50_000_000


def stored_and_read(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        save_tensors(Path(folder) / "arrays", arrays)
        return dict(TensorFile(Path(folder) / "arrays"))


@dataclass(frozen=True)
class NetworkCase:
    """A network to check: its constructor, and the shapes of its inputs and output."""

    new_network: Callable[[], nn.Module]
    input_shapes: Sequence[tuple[int, ...]]
    output_shape: tuple[int, ...]

    @staticmethod
    def of_ranking(plugin: type, shape: Any) -> "NetworkCase":
        inputs = [(ROWS, shape.features, shape.dim), (ROWS, shape.numbers)]
        return NetworkCase(partial(plugin, shape), inputs, (ROWS, shape.targets))

    @staticmethod
    def of_sequence(plugin: type, shape: Any) -> "NetworkCase":
        sizes = (ROWS, shape.max_length, shape.dim)
        return NetworkCase(partial(plugin, shape), [sizes], sizes)

    def inputs(self) -> list[Tensor]:
        return [torch.randn(shape) / 2 for shape in self.input_shapes]

    def outputs(self, network: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        outputs = network(*inputs)
        assert isinstance(outputs, Tensor), (
            f"the result is a {type(outputs).__name__}, not a tensor"
        )
        return outputs[:, None] if outputs.ndim == 1 else outputs


def has_no_lazy_layers(case: NetworkCase) -> None:
    is_lazy = without_allocating(
        lambda: any(map(nn.parameter.is_lazy, case.new_network().parameters()))
    )
    assert not is_lazy, "a lazy layer has no weights to load. Take its size from `shape`"


def gives_finite_outputs_of_the_right_shape(case: NetworkCase) -> None:
    network, inputs = case.new_network().eval(), case.inputs()
    for rows in (ROWS, 1):
        for factor in (1, 0):  # a row in which every value is missing is close to all zeros
            given = [factor * each[:rows] for each in inputs]
            kept = [each.clone() for each in given]
            outputs, expected = case.outputs(network, given), (rows, *case.output_shape[1:])
            assert outputs.shape == expected, f"the result is {[*outputs.shape]}, not {[*expected]}"
            assert outputs.isfinite().all(), "the result holds NaN or an infinity"
            assert all(map(torch.equal, given, kept)), "the network has changed its inputs"


def scores_each_row_by_itself(case: NetworkCase) -> None:
    network, inputs = case.new_network().eval(), case.inputs()
    together = case.outputs(network, inputs)[:3]
    apart = case.outputs(network, [each[:3] for each in inputs])
    message = "in eval mode, a row's result depends on the other rows, or is random"
    assert torch.allclose(together, apart, atol=1e-4), message


def learns(case: NetworkCase) -> None:
    network, inputs = case.new_network(), case.inputs()
    inputs[0].requires_grad_()
    optimizer = torch.optim.Adam([*network.parameters(), inputs[0]], 0.003)
    wanted, losses = torch.randn(case.output_shape), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = (case.outputs(network, inputs) - wanted).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    gradient = inputs[0].grad
    assert gradient is not None and gradient.any(), "no gradient reaches the embeddings"
    assert losses[-1] < losses[0], "30 steps on one batch do not lower the loss"


def is_the_same_once_stored(case: NetworkCase) -> None:
    trained, loaded, inputs = case.new_network(), case.new_network(), case.inputs()
    trained(*inputs)  # this updates any running statistics
    state = stored_and_read({name: each.numpy() for name, each in trained.state_dict().items()})
    loaded.load_state_dict({name: torch.tensor(each) for name, each in state.items()})
    message = "some state is neither a parameter nor a buffer, so a version would lose it"
    assert torch.allclose(trained.eval()(*inputs), loaded.eval()(*inputs)), message


def can_be_measured(case: NetworkCase) -> None:
    assert peak_floats(case.new_network, case.input_shapes) > 0, "a step computes nothing"


def does_not_look_ahead(case: NetworkCase) -> None:
    network, (tokens,) = case.new_network().eval(), case.inputs()
    half = (tokens.shape[1] + 1) // 2
    message = "a state depends on later tokens, so training would see the item that it predicts"
    assert torch.allclose(network(tokens)[:, :half], network(tokens[:, :half]), atol=1e-4), message


def require_contract(name: str, plugin: type, case: NetworkCase) -> None:
    """Raise InputError if a network would fail in training, or behave differently when served."""
    rules = [
        gives_finite_outputs_of_the_right_shape,
        scores_each_row_by_itself,
        is_the_same_once_stored,
    ]
    rules += [does_not_look_ahead] if len(case.output_shape) == 3 else []
    try:
        with torch.random.fork_rng(devices=[]):
            has_no_lazy_layers(case)
            for rule in rules if parameter_count(case.new_network) <= _MOST_PARAMETERS else ():
                rule(case)
    except Exception as error:
        message = f"the network {quoted(name)} cannot be used: {failure_of(plugin, error)}."
        raise InputError(message, "model.type") from error
