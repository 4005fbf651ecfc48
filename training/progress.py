"""A job's progress, as it is stored in its folder and shown by the REST API."""

from pydantic import BaseModel, ConfigDict

from recommender.store.result import CurvePoint


class Progress(BaseModel):
    """How far a job has come."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    stage: str = "queued"
    """queued, starting, preparing, launching, training, exporting, evaluating or done"""
    epoch: int = 0
    step: int = 0
    """The number of steps completed in the current epoch."""
    steps: int = 0
    refit: bool = False
    """Whether this epoch is the extra one that also learns from the validation rows."""
    cache_hit_rate: float | None = None
    """The hit rate of the GPU's cache of embedding rows (the UVM cache). Only on CUDA."""
    curve: list[CurvePoint] = []

    def epoch_lines(self) -> list[str]:
        """Return one line of text for each completed epoch."""
        return [point.describe() for point in self.curve if point.epoch % 1 == 0]
