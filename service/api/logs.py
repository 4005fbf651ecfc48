"""The server's log: one JSON object per line, on standard error."""

import contextlib
import logging
import os
import re
import time

import orjson

_USER_ROUTE = re.compile(r"^(/v1(?:/models/[^/]+)?/users/).*", re.DOTALL)


def _line(level: str, message: str, fields: dict[str, object]) -> bytes:
    entry = {"time": round(time.time(), 3), "level": level, "message": message, **fields}
    return orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)


def request(id: str, method: str, path: str, status: int, seconds: float) -> None:
    """Write a request's log line directly, as `logging` would add 10% to a small request's time."""
    if "/users/" in path:  # the log must not keep the ids of erased users
        path = _USER_ROUTE.sub(r"\1{id}", path)
    fields = {"request_id": id, "method": method, "path": path[:500], "status": status}
    with contextlib.suppress(OSError):
        os.write(2, _line("info", "request", fields | {"seconds": round(seconds, 6)}))


class JsonFormatter(logging.Formatter):
    """Formats a log record as JSON, with the keys that it was given as `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return _line(record.levelname.lower(), record.getMessage(), fields).decode().rstrip()


CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": JsonFormatter}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"shardrec": {"level": "INFO"}, "uvicorn.error": {"level": "INFO"}},
}
