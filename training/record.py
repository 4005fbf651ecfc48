"""What preparation and training leave in a version, for its exports and warm starts."""

from pathlib import Path

from pydantic import BaseModel

from recommender import layout
from recommender.result import RowCounts, Training
from training.fit.run import Start


class Record(BaseModel):
    rows: RowCounts
    rows_ever: int
    training: Training
    start: Start
    notes: list[str]

    @classmethod
    def read(cls, version: Path) -> "Record":
        return cls.model_validate_json((version / layout.RECORD).read_bytes())
