"""The base class of the reports of jobs and evaluations."""

from pydantic import BaseModel, ConfigDict


class Report(BaseModel):
    """A part of a result. Its fields' docstrings go into the OpenAPI document."""

    model_config = ConfigDict(use_attribute_docstrings=True)
