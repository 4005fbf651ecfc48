"""The base class of a feature type from another package, and the encoder that runs one."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import ConfigDict

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, canonical_id, id_key
from embeddings.tables import Slot
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS
from recommender.config.section import Section
from recommender.data.frame import Frame
from recommender.data.rows import SharedBags
from recommender.errors import InputError, quoted
from recommender.features.encoder import ColumnStatistics
from recommender.features.vector import DenseEncoder, VectorSettings, parse_vector
from recommender.plugins import failure_of


class Feature:
    """A feature type: it turns one value of its column into ids, numbers, or both.

    Implement `ids`, or `numbers` together with `width`. Both get the value as text, whether it came
    from a file or a request, and are not called for a blank. Raise `ValueError` to mark a value as
    bad. Its message is shown after the value, as in "'x' is not a postcode".
    """

    class Options(Section):
        """The feature type's keys in the job file. A subclass may declare its own `Options`."""

    width: ClassVar[int] = 0
    """How many numbers `numbers` returns."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def ids(self, value: str) -> Sequence[str | int]:
        """Return the value's ids. The model gets the mean of their rows in the feature's table."""
        raise NotImplementedError

    def numbers(self, value: str) -> Sequence[float]:
        """Return `width` numbers. Each is standardised by its mean and deviation in training."""
        raise NotImplementedError

    @classmethod
    def has_ids(cls) -> bool:
        return cls.ids is not Feature.ids

    @classmethod
    def problem(cls) -> str | None:
        """Return why this class cannot be used, or None. The class is inspected but not run."""
        has_numbers = cls.numbers is not Feature.numbers
        if has_numbers != (cls.width > 0) or not (has_numbers or cls.has_ids()):
            return "it must implement `ids`, or `numbers` together with `width`"
        if "hash" in (*cls.ids.__code__.co_names, *cls.numbers.__code__.co_names):
            return "it calls `hash`, which gives another result in each process"
        return None


class PluginSettings(VectorSettings):
    """A plug-in feature's stored settings. The extra fields are the values of its `Options`."""

    model_config = ConfigDict(extra="allow")

    table: str
    dim: int


class PluginEncoder(DenseEncoder[PluginSettings]):
    """Runs a plug-in `Feature` as an encoder. The registry makes a subclass for each plug-in."""

    value_kind = "text"
    table_keys = TABLE_KEYS | VOCABULARY_KEYS
    Settings = PluginSettings
    plugin: ClassVar[type[Feature]]

    def settled(self, values: Iterable[str], find_folder: Callable[[str], Path | None]) -> Self:
        if problem := self.plugin.problem():
            message = f"the type {quoted(self.type_name)} cannot be used: {problem}."
            raise InputError(message, f"features.{self.name}")
        return self

    @cached_property
    def _feature(self) -> Feature:
        return self.plugin(self.Options.model_validate(self.settings.model_extra))

    @property
    def layout(self) -> tuple[object, ...]:
        return *super().layout, self._feature.options

    @cached_property
    def slots(self) -> list[Slot]:
        slot = Slot(self.name, self.settings.table, self.settings.dim, "mean")
        return [slot] if self.plugin.has_ids() else []

    @property
    def statistics(self) -> list[ColumnStatistics]:
        return super().statistics or [ColumnStatistics(0.0, 1.0)] * self.plugin.width

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        if not self.slots:
            return []
        keys = Bags.of(frame.parse(self.name, self._keys, []))
        return [SharedBags.of_column(keys.or_else(MISSING_KEY), frame.column(self.name))]

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        if not self.plugin.width:
            return []
        return self._number_columns(frame, frame.parse(self.name, self._numbers, None))

    def _keys(self, value: object) -> list[int]:
        text = _as_text(value)
        if text is None:
            return []
        with self._as_a_bad_value():
            ids = self._feature.ids(text)
            return list(map(id_key, [ids] if isinstance(ids, str | int) else ids))

    def _numbers(self, value: object) -> np.ndarray | None:
        text = _as_text(value)
        if text is None:
            return None
        with self._as_a_bad_value():
            numbers, width = list(self._feature.numbers(text)), self.plugin.width
            assert len(numbers) == width, f"it gives {len(numbers)} numbers, and `width` is {width}"
        return parse_vector(numbers)

    @contextmanager
    def _as_a_bad_value(self) -> Iterator[None]:
        """Convert a plug-in's exception to ValueError, so it is reported with its value and row."""
        try:
            yield
        except ValueError:
            raise
        except Exception as error:
            reason = failure_of(self.plugin, error)
            raise ValueError(
                f"makes the plug-in {quoted(self.type_name)} fail: {reason}"
            ) from error


def _as_text(value: object) -> str | None:
    """Return a value's canonical text, so requests and files agree: 7, 7.0 and "7" are equal."""
    if isinstance(value, list) or (isinstance(value, str) and value[:1] == "["):
        try:
            members = value if isinstance(value, list) else json.loads(value)
            return json.dumps(members, ensure_ascii=False)
        except (ValueError, RecursionError):
            return canonical_id(str(value))
    return canonical_id(value)
