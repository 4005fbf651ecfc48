"""Finds the sentence that says what went wrong, in an error's text or in a traceback."""

import re

from recommender.errors import shortened

_RAISED = re.compile(r"[\w.]*(Error|Exception)\b[^:]{0,60}: ")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def main_line(text: str) -> str:
    """The last line that names an exception, else the first line.

    Not simply the last line: CUDA and NCCL follow their errors with hints on debugging.
    """
    lines = _COLOUR.sub("", text).strip().splitlines() or [""]
    raised = [line for line in lines if _RAISED.match(line)]
    line = raised[-1] if raised else lines[0]
    return shortened(line.strip(), 300)
