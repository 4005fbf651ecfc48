"""The `time` type: the hour of the day and the day of the week, each with a table."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, id_key
from embeddings.tables import Slot
from recommender.config.events import TimeOptions
from recommender.config.job import TABLE_KEYS
from recommender.data.frame import Frame
from recommender.data.rows import SharedBags
from recommender.data.values import TimeReader, time_zone
from recommender.features.encoder import FeatureEncoder, FeatureSettings

# The keys of the ids 0 to 23. Position -1 is for a missing time.
_CLOCK_KEYS = np.array([*map(id_key, range(24)), MISSING_KEY])
_THURSDAY = 3  # the first day of 1970, when Monday is 0


class TimeSettings(FeatureSettings):
    """A `time` feature's settings. Its format is in the schema: filters and splits use it too."""

    dim: int
    timezone: str


class TimeEncoder(FeatureEncoder[TimeSettings]):
    """Encodes a timestamp as two ids: its hour and its weekday in the feature's time zone."""

    type_name = "time"
    value_kind = "time"
    Options = TimeOptions
    table_keys = TABLE_KEYS
    Settings = TimeSettings

    @property
    def timezone(self) -> tzinfo:
        return time_zone(self.settings.timezone)

    @cached_property
    def slots(self) -> list[Slot]:
        names = [f"{self.name}.hour", f"{self.name}.weekday"]
        return [Slot(name, name, self.settings.dim) for name in names]

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        zone = self.timezone
        seconds = frame.numbers(self.name, TimeReader(time_formats.get(self.name), zone))
        is_missing = np.isnan(seconds)
        seconds = np.where(is_missing, 0, seconds)
        if zone is not UTC:  # UTC offsets change only at whole minutes
            minutes, minute_of_row = np.unique(seconds // 60, return_inverse=True)
            offsets = [_utc_offset_seconds(60 * minute, zone) for minute in minutes.tolist()]
            seconds += np.array(offsets)[minute_of_row]
        hours_since_1970 = (seconds // 3600).astype(np.int64)
        hour = hours_since_1970 % 24
        weekday = (hours_since_1970 // 24 + _THURSDAY) % 7
        keys = [_CLOCK_KEYS[np.where(is_missing, -1, ids)] for ids in (hour, weekday)]
        return [SharedBags(Bags(row_keys)) for row_keys in keys]


def _utc_offset_seconds(moment: float, zone: tzinfo) -> float:
    offset = datetime.fromtimestamp(moment, zone).utcoffset() or timedelta()
    return offset.total_seconds()
