"""A job file being drafted, available as an object, as commented YAML and as notes."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

_KEY_ORDER = (
    *("name", "task", "data", "label", "user", "visitor", "item", "time", "order", "basket"),
    *("list", "position", "event", "weight", "variant_of", "item_time", "repeats", "catalogue"),
    *("features", "model"),
)
_NOT_TEXT_IN_YAML = {"null", "true", "false", "yes", "no", "on", "off"}


@dataclass(frozen=True)
class _Entry:
    """A key of the job, or of one of its sections."""

    section: str | None
    key: str
    value: Any
    comment: str | None
    is_used: bool
    is_member: bool
    """Whether the value is one member of a list under this key."""


@dataclass(frozen=True)
class Decision:
    """A value that a draft gives to a key, or has left out. `section` is the key above it."""

    section: str | None
    key: str
    value: Any
    used: bool
    why: str | None


class Draft:
    """Collects drafted keys, each with its reason. A rejected key is kept as a YAML comment."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._remarks: list[str] = []

    def set(self, key: str, value: Any, why: str | None = None, section: str | None = None) -> None:
        self._entries.append(_Entry(section, key, value, why, True, False))

    def append(self, key: str, value: Any, why: str, section: str, is_used: bool = True) -> None:
        self._entries.append(_Entry(section, key, value, why, is_used, True))

    def leave_out(self, key: str, value: Any, why: str, section: str | None = None) -> None:
        self._entries.append(_Entry(section, key, value, f"left out: {why}", False, False))

    def remark(self, sentence: str) -> None:
        self._remarks.append(sentence)

    @property
    def job(self) -> dict[str, Any]:
        job: dict[str, Any] = {}
        for entry in self._in_order():
            if entry.is_used:
                mapping = job.setdefault(entry.section, {}) if entry.section else job
                if entry.is_member:
                    mapping.setdefault(entry.key, []).append(entry.value)
                else:
                    mapping[entry.key] = entry.value
        return job

    @property
    def remarks(self) -> list[str]:
        """The comments that are not about any one key."""
        return list(self._remarks)

    @property
    def decisions(self) -> list[Decision]:
        """The decisions in file order. A list, such as the filters, has one per member."""
        return [
            Decision(entry.section, entry.key, entry.value, entry.is_used, entry.comment)
            for entry in self._in_order()
        ]

    @property
    def notes(self) -> list[str]:
        """The remarks, followed by each key's comment in the form `key: comment`."""
        notes = self.remarks
        for entry in self._in_order():
            if entry.comment:
                place = f"{entry.section}.{entry.key}" if entry.section else entry.key
                notes.append(f"{place}: {entry.comment}")
        return notes

    @property
    def text(self) -> str:
        lines = [f"# {_one_line(remark)}" for remark in self._remarks]
        opened = set()
        for entry in self._in_order():
            indent = "  " if entry.section else ""
            if entry.section and entry.section not in opened:
                lines.append(f"{entry.section}:")
            if entry.is_member and (entry.section, entry.key) not in opened:
                lines.append(f"{indent}{entry.key}:")
            opened |= {entry.section, (entry.section, entry.key)}
            line = f"{_flow(entry.key)}: {_flow(entry.value)}"
            if entry.is_member:
                indent += "  "
                line = f"- {_flow(entry.value)}"
            comment = f"  # {_one_line(entry.comment)}" if entry.comment else ""
            lines.append(f"{indent}{'' if entry.is_used else '# '}{line}{comment}")
        return "\n".join(lines) + "\n"

    def _in_order(self) -> list[_Entry]:
        """Return the entries in file order. A list's members stay together, at its first one."""
        firsts: dict[tuple[str | None, str], int] = {}
        for place, entry in enumerate(self._entries):
            firsts.setdefault((entry.section, entry.key), place)
        return sorted(
            self._entries,
            key=lambda entry: (
                _KEY_ORDER.index(entry.section or entry.key),
                firsts[entry.section, entry.key],
            ),
        )


def _one_line(comment: str) -> str:
    """Replace line breaks and other unprintable characters with spaces.

    A line break in a name from the data would end the comment, and YAML would parse the rest.
    """
    return "".join(character if character.isprintable() else " " for character in comment)


def _flow(value: Any) -> str:
    """Format a value in YAML's flow style, with quotes only where they are needed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(k)}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_plain = re.fullmatch(r"[A-Za-z_][\w./-]*", value, re.ASCII)
    if is_plain and value.casefold() not in _NOT_TEXT_IN_YAML:
        return value
    return str(yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1e9)).strip()
