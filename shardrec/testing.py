"""The contract of each kind of plug-in, as checks that its author can run without any data.

    @pytest.mark.parametrize("check", shardrec.testing.contract(MyRanker), ids=str)
    def test_contract(check):
        check()

shardrec's own networks pass the same checks.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.messages import parse
from recommender.data.frame import Column, Frame
from recommender.features.plugin import Feature
from recommender.features.registry import encoder_for
from recommender.models.blend.plugin import CandidateSource, TrainingData, checked_scores
from recommender.models.neural.peak_memory import peak_floats
from recommender.models.ranking.networks import RankingNetwork
from recommender.models.ranking.shape import NetworkShape
from recommender.models.registry import family_for
from recommender.models.sequence.network import SequenceNetwork, SequenceShape

_ROWS = 32
_ITEMS = 30


@dataclass(frozen=True)
class Check:
    """One rule of a contract. Calling it raises if the class breaks the rule."""

    name: str
    run: Callable[[], None]

    def __call__(self) -> None:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.run()

    def __str__(self) -> str:
        return self.name


def contract(plugin: type, *, values: Sequence[str] = (), **options: Any) -> list[Check]:
    """Return the checks for a class. `options` are its keys in a job file.

    A `Feature` also needs `values`: some that its column may hold.
    """
    if issubclass(plugin, Feature):
        if not values:
            raise TypeError("The contract of a Feature needs some `values` of its column.")
        settings = parse(plugin.Options, options).model_dump()
        return _checks([_reads_each_value_by_itself], "", plugin, settings, values)
    if not issubclass(plugin, CandidateSource | RankingNetwork | SequenceNetwork):
        raise TypeError(f"{plugin.__name__} is a subclass of none of shardrec's plug-in classes.")
    parsed: Any = parse(family_for(plugin.__name__, cast(Any, plugin)).Options, options)
    if issubclass(plugin, CandidateSource):
        return _checks([_scores_from_its_stored_arrays_alone], "", partial(plugin, parsed))

    rules: list[Callable[..., None]] = [_gives_finite_outputs_of_the_right_shape]
    rules += [_scores_each_row_by_itself, _learns, _is_the_same_once_stored, _can_be_measured]
    if issubclass(plugin, SequenceNetwork):
        shape = SequenceShape(parsed.dim, parsed.max_length + 1, parsed)
        sizes = (_ROWS, shape.max_length, shape.dim)
        case = _Case(partial(plugin, shape), [sizes], sizes)
        return _checks([*rules, _does_not_look_ahead], "", case)
    checks = []
    for title, (dims, numbers, targets) in {
        "": ([parsed.dim] * 4, 3, 1),
        ", without numbers": ([parsed.dim] * 2, 0, 1),
        ", with mixed dims and two targets": ([parsed.dim, 2 * parsed.dim], 1, 2),
    }.items():
        ranking = NetworkShape(parsed, targets, dims, numbers, [], slice(0, 0))
        inputs = [(_ROWS, ranking.features, ranking.dim), (_ROWS, ranking.numbers)]
        checks += _checks(rules, title, _Case(partial(plugin, ranking), inputs, (_ROWS, targets)))
    return checks


def _checks(rules: Sequence[Callable[..., None]], title: str, *arguments: Any) -> list[Check]:
    names = [rule.__name__.replace("_", " ").strip() + title for rule in rules]
    return [Check(name, partial(rule, *arguments)) for name, rule in zip(names, rules, strict=True)]


def _stored_and_read(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        save_tensors(Path(folder) / "arrays", arrays)
        return dict(TensorFile(Path(folder) / "arrays"))


@dataclass(frozen=True)
class _Case:
    """A network of one shape."""

    new_network: Callable[[], nn.Module]
    input_shapes: Sequence[tuple[int, ...]]
    output_shape: tuple[int, ...]

    def inputs(self) -> list[Tensor]:
        return [torch.randn(shape) / 2 for shape in self.input_shapes]

    def outputs(self, network: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        outputs: Tensor = network(*inputs)
        return outputs[:, None] if outputs.ndim == 1 else outputs


def _gives_finite_outputs_of_the_right_shape(case: _Case) -> None:
    network, inputs = case.new_network().eval(), case.inputs()
    for rows in (_ROWS, 1):
        for factor in (1, 0):  # a row in which every value is missing is close to all zeros
            given = [factor * each[:rows] for each in inputs]
            kept = [each.clone() for each in given]
            outputs, expected = case.outputs(network, given), (rows, *case.output_shape[1:])
            assert outputs.shape == expected, f"the result is {[*outputs.shape]}, not {[*expected]}"
            assert outputs.isfinite().all(), "the result holds NaN or an infinity"
            assert all(map(torch.equal, given, kept)), "the network has changed its inputs"


def _scores_each_row_by_itself(case: _Case) -> None:
    network, inputs = case.new_network().eval(), case.inputs()
    together = case.outputs(network, inputs)[:3]
    apart = case.outputs(network, [each[:3] for each in inputs])
    message = "in eval mode, a row's result depends on the other rows, or on chance"
    assert torch.allclose(together, apart, atol=1e-4), message


def _learns(case: _Case) -> None:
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


def _is_the_same_once_stored(case: _Case) -> None:
    trained, loaded, inputs = case.new_network(), case.new_network(), case.inputs()
    is_lazy = any(map(nn.parameter.is_lazy, trained.parameters()))
    assert not is_lazy, "a lazy layer has no weights to load. Take its size from `shape`"
    trained(*inputs)  # which moves any running statistics
    state = _stored_and_read({name: each.numpy() for name, each in trained.state_dict().items()})
    loaded.load_state_dict({name: torch.tensor(each) for name, each in state.items()})
    message = "some state is neither a parameter nor a buffer, so a version would lose it"
    assert torch.allclose(trained.eval()(*inputs), loaded.eval()(*inputs)), message


def _can_be_measured(case: _Case) -> None:
    assert peak_floats(case.new_network, case.input_shapes) > 0, "a step computes nothing"


def _does_not_look_ahead(case: _Case) -> None:
    network, (tokens,) = case.new_network().eval(), case.inputs()
    half = (tokens.shape[1] + 1) // 2
    message = "a state depends on later tokens, so training would see the item that it predicts"
    assert torch.allclose(network(tokens)[:, :half], network(tokens[:, :half]), atol=1e-4), message


class _MadeUpData:
    """Stands in for `TrainingData`. Nobody has interacted with the last item."""

    item_ids = [f"item {number}" for number in range(_ITEMS)]

    def item_column(self, name: str) -> list[str | None]:
        return [str(number % 5) if number else None for number in range(_ITEMS)]

    def histories(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(0)
        return (random.integers(_ITEMS - 1, size=1 + user % 9) for user in range(100))


def _scores_from_its_stored_arrays_alone(new_source: Callable[[], CandidateSource]) -> None:
    fitted, data = new_source(), _MadeUpData()
    arrays = dict(fitted.fit(cast(TrainingData, data)))
    stored = _stored_and_read(arrays)
    for history in [*data.histories(), np.array([_ITEMS - 1])]:
        ours = checked_scores(fitted, arrays, history, _ITEMS)
        served = checked_scores(new_source(), stored, history, _ITEMS)
        message = "`score` depends on chance, or on something that `fit` did not return"
        assert all(map(np.array_equal, ours, served)), message


def _reads_each_value_by_itself(
    plugin: type[Feature], settings: dict[str, Any], values: Sequence[str]
) -> None:
    assert plugin.has_ids() or plugin.width, "implement `ids`, or `numbers` with `width`"
    encoder = encoder_for(plugin.__name__, cast(Any, plugin))

    def encoded(some: Sequence[str | None]) -> list[Any]:
        feature = encoder("x", encoder.Settings(table="x", dim=4, **settings))
        frame = Frame(len(some), {"x": Column(some)})
        bags, numbers = feature.encode_bags(frame, {}), feature.encode_numbers(frame)
        assert not frame.problems, f"a value is refused: {min(frame.problems.values())[1]}"
        return [
            ([each.bags.ids_of(row).tolist() for each in bags], [each[row] for each in numbers])
            for row in range(len(some))
        ]

    message = "a value's result depends on the values before it, or on chance"
    assert encoded([*values, None])[:-1] == encoded(values[::-1])[::-1], message
