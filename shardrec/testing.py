"""The contract of each kind of plug-in, as checks that its author can run without any data.

    @pytest.mark.parametrize("check", shardrec.testing.contract(MyRanker), ids=str)
    def test_contract(check):
        check()

shardrec's own networks pass the same checks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from recommender.config.messages import parse
from recommender.data.frame import Column, Frame
from recommender.features.plugin import Feature
from recommender.features.registry import encoder_for
from recommender.models.blend.plugin import (
    CandidateSource,
    TrainingData,
    checked_arrays,
    checked_scores,
)
from recommender.models.neural import contract as networks
from recommender.models.ranking.networks import RankingNetwork
from recommender.models.ranking.shape import NetworkShape
from recommender.models.registry import family_for
from recommender.models.sequence.network import SequenceNetwork, SequenceShape

_ITEMS = 30


@dataclass(frozen=True)
class Check:
    """One rule of a contract. Calling it raises if the plug-in breaks the rule."""

    name: str
    run: Callable[[], None]

    def __call__(self) -> None:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.run()

    def __str__(self) -> str:
        return self.name


def contract(plugin: type, *, values: Sequence[str] = (), **options: Any) -> list[Check]:
    """Return the checks for a plug-in class. `options` are its keys in a job file.

    A `Feature` also needs `values`, which are example values of its column.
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

    rules = [networks.has_no_lazy_layers, networks.gives_finite_outputs_of_the_right_shape]
    rules += [networks.scores_each_row_by_itself, networks.is_the_same_once_stored]
    rules += [networks.learns, networks.can_be_measured]
    if issubclass(plugin, SequenceNetwork):
        case = networks.NetworkCase.of_sequence(plugin, SequenceShape.of(parsed))
        return _checks([*rules, networks.does_not_look_ahead], "", case)
    checks = []
    for title, (dims, numbers, targets) in {
        "": ([parsed.dim] * 4, 3, 1),
        ", without numbers": ([parsed.dim] * 2, 0, 1),
        ", with mixed dims and two targets": ([parsed.dim, 2 * parsed.dim], 1, 2),
    }.items():
        ranking = NetworkShape(parsed, targets, dims, numbers, [], slice(0, 0))
        checks += _checks(rules, title, networks.NetworkCase.of_ranking(plugin, ranking))
    return checks


def _checks(rules: Sequence[Callable[..., None]], title: str, *arguments: Any) -> list[Check]:
    names = [rule.__name__.replace("_", " ").strip() + title for rule in rules]
    return [Check(name, partial(rule, *arguments)) for name, rule in zip(names, rules, strict=True)]


class _MadeUpData:
    """A synthetic `TrainingData`. No user has interacted with the last item."""

    item_ids = [f"item {number}" for number in range(_ITEMS)]

    def item_column(self, name: str) -> list[str | None]:
        return [str(number % 5) if number else None for number in range(_ITEMS)]

    def histories(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(0)
        return (random.integers(_ITEMS - 1, size=1 + user % 9) for user in range(100))


def _scores_from_its_stored_arrays_alone(new_source: Callable[[], CandidateSource]) -> None:
    fitted, data = new_source(), _MadeUpData()
    arrays = checked_arrays(fitted, cast(TrainingData, data))
    stored = networks.stored_and_read(arrays)
    for history in [*data.histories(), np.array([_ITEMS - 1])]:
        ours = checked_scores(fitted, arrays, history, _ITEMS)
        served = checked_scores(new_source(), stored, history, _ITEMS)
        message = "`score` depends on chance, or on something that `fit` did not return"
        assert all(map(np.array_equal, ours, served)), message


def _reads_each_value_by_itself(
    plugin: type[Feature], settings: dict[str, Any], values: Sequence[str]
) -> None:
    assert not (problem := plugin.problem()), problem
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
