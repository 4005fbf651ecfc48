"""Validates with pydantic, and words its errors as one sentence that names the key at fault."""

import re
from collections.abc import Collection
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from recommender.config.section import NAME_PATTERN
from recommender.errors import InputError, quoted, suggest

Parsed = TypeVar("Parsed", bound=BaseModel)
_ERRORS_READ = 20


def parse(model: type[Parsed], given: object, place: str = "") -> Parsed:
    """Validate `given` as `model`, or raise InputError.

    `place` is the key path of `given`, if that is only a part of what the user wrote.
    """
    try:
        return model.model_validate(given)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    for error in errors:
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
            key = str(error["loc"][0])
            raise InputError(f"is not a known key. {suggest(key, model.model_fields)}", key)
    raise as_input_error(errors, given, place)


def as_input_error(errors: Any, given: object, place: str = "") -> InputError:
    """Convert pydantic's first error to an InputError.

    A union reports one error for each of its members, so errors at the same key are joined by "or".
    """
    path = _path(errors[0], given)
    at_path = [error for error in errors[:_ERRORS_READ] if _path(error, given) == path]
    reasons = dict.fromkeys(map(_reason, at_path))
    text = ", or ".join(reason.rstrip(".") for reason in reasons)
    return InputError(_sentence(text), f"{place}.{path}".strip(".") if place else path or None)


def not_one_of(given: object, choices: Collection[str]) -> str:
    """Return the message for a value that is not one of `choices`."""
    *others, last = map(repr, choices)
    return _sentence(_with_nearest(f"should be {', '.join(others)} or {last}", given, choices))


def _sentence(text: str) -> str:
    return text if text.endswith(("?", ".")) else f"{text}."


def _with_nearest(message: str, given: object, choices: Collection[str]) -> str:
    hint = suggest(str(given), choices)
    is_near = hint.endswith("?")  # any other hint lists the choices, which the message does
    message = f"{message}, not {quoted(given)}."
    return f"{message} {hint}" if is_near else message


def _path(error: Any, given: Any) -> str:
    """Return the key path of the error, without the names that pydantic gives union members."""
    path = ""
    for depth, step in enumerate(error["loc"], 1):
        if isinstance(given, list) and isinstance(step, int) and step < len(given):
            path += f"[{step}]"
            given = given[step]
        elif isinstance(given, dict) and step in given:
            path += f".{step}"
            given = given[step]
        elif error["type"] == "missing" and depth == len(error["loc"]):
            path += f".{step}"
    return path.lstrip(".")


def _reason(error: Any) -> str:
    kind = error["type"]
    context = error.get("ctx", {})
    if kind == "missing":
        return "is required"
    if kind == "extra_forbidden":
        return "is not a known key"
    if kind == "value_error":
        return str(context["error"])
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return "should be a mapping of keys to values"
    if context.get("pattern") == NAME_PATTERN:
        return (
            "should be up to 64 letters, digits, '_', '.' and '-', and start with a letter or digit"
        )
    message = re.sub(r"^(Input|String|List|Dictionary) ", "", error["msg"])
    message = re.sub(r", unable to parse.*| after validation", "", message)
    choices = re.findall(r"'([^']*)'", message)
    if kind == "literal_error" and len(choices) > 1:
        return _with_nearest(message, error.get("input"), choices)
    return message
