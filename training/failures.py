"""Extracts the line that says what went wrong from an error message or a traceback."""

import re

from recommender.errors import shortened

_RAISED = re.compile(r"[\w.]*(Error|Exception)\b[^:]{0,60}: ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def main_line(text: str) -> str:
    """Return the last line that names an exception, or else the first line.

    The very last line would not do: CUDA and NCCL follow their errors with debugging hints.
    """
    lines = _COLOUR.sub("", text).strip().splitlines() or [""]
    raised = [line for line in lines if _RAISED.match(line)]
    line = raised[-1] if raised else lines[0]
    return shortened(line.strip(), 300)
