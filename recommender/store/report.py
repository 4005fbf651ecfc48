"""The base of what a job or an evaluation reports."""

from pydantic import BaseModel, ConfigDict


class Report(BaseModel):
    """A part of a result. Its fields' docstrings go into the OpenAPI document."""

    model_config = ConfigDict(use_attribute_docstrings=True)
