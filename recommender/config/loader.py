"""Reads a job file, in YAML or JSON, and writes one as YAML."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from recommender.config.job import JobSpec
from recommender.config.messages import parse
from recommender.errors import InputError, quoted

MAX_JOB_FILE_BYTES = 16 << 20
MAX_ALIASED_BYTES = 1 << 20
_NODE_BYTES = 4  # added for each node's punctuation, so that empty values count too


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
    """Refuse YAML whose aliases expand to more than `MAX_ALIASED_BYTES`.

    Nested aliases multiply. Each node's size is computed once, so the check expands nothing.
    """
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
        sizes[node] = math.inf  # an alias of a node inside that node expands without end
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


def read_text(path: Path, kind: str) -> str:
    """Read a job file or another small user-written file. `kind` names it in error messages."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JOB_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(raw) > MAX_JOB_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_JOB_FILE_BYTES >> 20} MiB: is it a {kind}?")
    try:
        return raw.decode(json.detect_encoding(raw))  # the Unicode forms that YAML allows too
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def read_job(path: Path) -> JobSpec:
    return parse_job(read_job_file(path))


def read_job_file(path: Path) -> dict[str, Any]:
    """Return the job file's keys and values, without validating them."""
    return _keys_in(read_text(path, "job file"), str(path))


def parse_job_text(text: str, name: str) -> JobSpec:
    """Parse and validate a job in YAML or JSON. `name` identifies the text in error messages."""
    return parse_job(_keys_in(text, name))


def _keys_in(text: str, name: str) -> dict[str, Any]:
    if text.lstrip().startswith("{") and _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        given = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(name, error)) from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{name} is neither YAML nor JSON.") from None
    if not isinstance(given, dict):
        raise InputError(f"{name} must hold keys such as `name`, `task` and `data`.")
    return given


def job_as_yaml(job: object) -> str:
    try:
        return str(yaml.safe_dump(job, sort_keys=False, allow_unicode=True))
    except RecursionError:
        raise InputError("is nested too deeply.", "job") from None


def _syntax_message(name: str, error: yaml.MarkedYAMLError) -> str:
    place = name
    if error.problem_mark:
        place += f", line {error.problem_mark.line + 1}"
    message = f"{place}: {error.problem}."
    if "escape" in str(error.problem):
        message += " Put a Windows path in single quotes."
    return message


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def parse_job(given: object) -> JobSpec:
    return parse(JobSpec, given).check()
