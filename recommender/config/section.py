"""What all sections of a job file share: their base classes and their value types."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from recommender.errors import quoted, suggest

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
MAX_DIM = 1024
_TAKE_TRUTH_VALUES = ("among", "not_in", "promote")


def _check_dim(dim: int) -> int:
    nearest = min(max(4, (dim + 2) // 4 * 4), MAX_DIM)
    if dim != nearest:
        raise ValueError(f"must be a multiple of 4, at most {MAX_DIM}; the nearest is {nearest}")
    return dim


Text = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Member = TypeVar("Member")
# Validation ends at the first bad member. Only one error is shown, and each is slow to build.
Many = Annotated[list[Member], Field(fail_fast=True)]
Dim = Annotated[int, AfterValidator(_check_dim)]
Layers = Annotated[Many[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=16)]
Dropout = Annotated[float, Field(ge=0, le=0.95)]


def as_list(value: Any) -> Any:
    """Wrap a single value in a list. Return a list or a tuple unchanged."""
    return value if isinstance(value, list | tuple) else [value]


Texts = Annotated[Many[Text], BeforeValidator(as_list, list[Text] | Text)]


def unknown_key(key: object, known: Iterable[str]) -> str:
    return f"unknown key {quoted(key)}. {suggest(str(key), known)}"


def _allow_null(schema: dict[str, Any]) -> None:
    """Mark optional keys as nullable in the JSON schema, because `_known_keys` accepts null."""
    null = {"type": "null"}
    for key, value in schema["properties"].items():
        if key not in schema.get("required", ()) and null not in value.get("anyOf", ()):
            notes = {name: value.pop(name) for name in ("description", "default") if name in value}
            schema["properties"][key] = {"anyOf": [value, null], **notes}


class Section(BaseModel):
    """A mapping in a job file. An unknown key is refused, and the closest valid one suggested."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        json_schema_extra=_allow_null,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known and cls.model_config["extra"] == "forbid":
                raise ValueError(unknown_key(key, known))
        # A key with nothing after it, as when a section is commented out, takes its default.
        return {key: value for key, value in given.items() if value is not None or key not in known}

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse true and false for keys that are not booleans. pydantic would read false as 0."""
        name = str(info.field_name)
        annotation = cls.model_fields[name].annotation
        takes_one = name in _TAKE_TRUTH_VALUES or annotation in (bool, bool | None)
        if isinstance(value, bool) and not takes_one:
            raise ValueError(f"cannot be {str(value).lower()}")
        return value


class TypedSection(Section):
    """A section whose `type` names a registered class, which then checks the `other_keys`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    @property
    def other_keys(self) -> dict[str, Any]:
        return self.model_extra or {}
