"""Reads a job file, and words what is wrong with one."""

import codecs
import json
import math
import re
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from recommender.config.job import NAME_PATTERN, JobSpec
from recommender.errors import InputError, quoted, suggest

Parsed = TypeVar("Parsed", bound=BaseModel)
MAX_JOB_FILE_BYTES = 16 << 20
MAX_ALIASED_BYTES = 1 << 20
_NODE_BYTES = 4  # a value's punctuation, so that empty ones count too
_ERRORS_READ = 20


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that `007`, `1e3` and `no` arrive as they were written."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_alias_bomb(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue  # refused below
            if key.value in names:
                problem = f"the key {quoted(key.value)} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(key.value)
        return super().construct_mapping(node, deep)


def _refuse_alias_bomb(root: yaml.Node) -> None:
    """Nested aliases multiply. Each node is sized once, so nothing is expanded to find that out."""
    sizes: dict[yaml.Node, float] = {}
    repeated = 0.0

    def expanded_size(node: yaml.Node) -> float:
        nonlocal repeated
        if node in sizes:
            repeated += sizes[node]
            if repeated > MAX_ALIASED_BYTES:
                problem = f"aliases repeat more than {MAX_ALIASED_BYTES >> 20} MiB of the file"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
            return sizes[node]
        sizes[node] = math.inf  # what an alias of a node inside that node expands to
        if isinstance(node, yaml.ScalarNode):
            content = float(len(node.value))
        elif isinstance(node, yaml.MappingNode):
            content = sum(expanded_size(key) + expanded_size(value) for key, value in node.value)
        else:
            content = sum(map(expanded_size, node.value))
        sizes[node] = _NODE_BYTES + content
        return sizes[node]

    expanded_size(root)


_TextLoader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile("^(~|null|)$"), ["~", "n", ""]
)
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def read_job(path: Path) -> JobSpec:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JOB_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from None
    if len(raw) > MAX_JOB_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_JOB_FILE_BYTES >> 20} MiB: is it a job file?")
    text = _decode(raw)
    if text.lstrip().startswith("{") and _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        given = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put a Windows path in single quotes." if "escape" in str(error.problem) else ""
        raise InputError(f"{path}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is neither YAML nor JSON.") from None
    if not isinstance(given, dict):
        raise InputError(f"{path} must hold keys such as `name`, `task` and `data`.")
    return parse_job(given)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def parse_job(given: object) -> JobSpec:
    return parse(JobSpec, given).check()


def parse(model: type[Parsed], given: object) -> Parsed:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        errors = error.errors(include_url=False)
        for own in errors:
            if own["type"] == "extra_forbidden" and len(own["loc"]) == 1:
                hint = suggest(key := str(own["loc"][0]), model.model_fields)
                raise InputError(f"is not a known key. {hint}", key) from None
        raise explain(errors, given) from None


def explain(errors: Any, given: object) -> InputError:
    """The first of pydantic's errors. A union reports one for each of its members."""
    field = _path(errors[0], given)
    reasons = dict.fromkeys(_reason(e) for e in errors[:_ERRORS_READ] if _path(e, given) == field)
    text = ", or ".join(reason.rstrip(".") for reason in reasons)
    return InputError(text if text.endswith("?") else f"{text}.", field or None)


def _path(error: Any, given: Any) -> str:
    """The keys that lead to the error, without the names that pydantic gives union members."""
    path = ""
    for place, step in enumerate(error["loc"], 1):
        if isinstance(given, list) and isinstance(step, int) and step < len(given):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, dict) and step in given:
            path, given = f"{path}.{step}", given[step]
        elif error["type"] == "missing" and place == len(error["loc"]):
            path = f"{path}.{step}"
    return path.lstrip(".")


def _reason(error: Any) -> str:
    kind, given, context = error["type"], error.get("input"), error.get("ctx", {})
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
    if kind == "literal_error" and len(options := re.findall(r"'([^']*)'", message)) > 1:
        hint = suggest(str(given), options)
        return f"{message}, not {quoted(given)}. {hint if hint.endswith('?') else ''}".strip()
    return str(message)
