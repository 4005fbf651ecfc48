"""The timestamped lines of a job's log: one per stage and one per epoch."""

import logging
import sys
import time

# Training turns INFO off for the whole process, because FBGEMM lists every argument at that level.
_LEVEL = logging.INFO + 1
_logger = logging.getLogger("shardrec_job")
_logger.propagate = False


def start_job_log() -> None:
    """Send the log lines to standard output. `plan` and `tune` do not, and so print none."""
    formatter = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(formatter)
    _logger.handlers = [handler]
    _logger.setLevel(_LEVEL)


def log_line(text: str) -> None:
    _logger.log(_LEVEL, text)
