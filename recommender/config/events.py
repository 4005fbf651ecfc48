"""The job-file keys that say when an event happened, and what kind of event it was."""

import zoneinfo
from typing import Annotated

from pydantic import Field, field_validator

from embeddings.keys import canonical_id
from recommender.config.section import Section, Text
from recommender.data.values import TIME_FORMATS
from recommender.errors import quoted, suggest

MAX_EVENT_TYPES = 1000
_MAX_EVENT_WEIGHT = 1e6


def known_timezone(name: str) -> str:
    if name == "UTC":
        return name
    zones = zoneinfo.available_timezones()
    if name not in zones:
        raise ValueError(f"{quoted(name)} is not a time zone. {suggest(name, zones)}")
    return name


class _TimeFormat(Section):
    """The format of a column's timestamps."""

    format: Text | None = None

    @field_validator("format")
    @classmethod
    def _format(cls, name: str) -> str:
        if name not in TIME_FORMATS and "%" not in name:
            hint = suggest(name, TIME_FORMATS)
            raise ValueError(
                f"{quoted(name)} is neither a format's name nor a strptime pattern. {hint}"
            )
        return name


class ItemTimeColumn(_TimeFormat):
    """The column that says when each item appeared. It uses the time zone of the job's `time`."""

    column: Text


class TimeOptions(_TimeFormat):
    """The format and the time zone of a column's timestamps."""

    timezone: Text = "UTC"

    @field_validator("timezone")
    @classmethod
    def _timezone(cls, name: str) -> str:
        return known_timezone(name)


class TimeColumn(TimeOptions):
    """The column that says when each row happened."""

    column: Text


class EventColumn(Section):
    """The column that holds each row's type of event."""

    column: Text
    weights: Annotated[
        dict[Text, Annotated[float, Field(ge=-_MAX_EVENT_WEIGHT, le=_MAX_EVENT_WEIGHT)]],
        Field(min_length=1, max_length=MAX_EVENT_TYPES),
    ]
    """The weight of each event type.

    An event whose weight is 0 or less is not a positive. It still marks its item as seen, unless it
    is an impression.
    """

    @field_validator("weights")
    @classmethod
    def _canonical(cls, weights: dict[str, float]) -> dict[str, float]:
        by_id = {str(canonical_id(name)): weight for name, weight in weights.items()}
        if len(by_id) < len(weights):
            raise ValueError("names one type twice, in different spellings")
        if max(by_id.values()) <= 0:
            raise ValueError("needs a type whose weight is above 0")
        return by_id
