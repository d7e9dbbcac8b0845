"""Formats logs as JSON or plain text. Exception messages are omitted, because they may quote a prompt."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

from tokenbus.schemas.settings import Settings


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage(),
        }
        if request_id := getattr(record, "request_id", None):
            fields["request_id"] = request_id
        if stack_trace := _format_stack_trace(record):
            fields["stack"] = stack_trace
        return json.dumps(fields)


class _TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{datetime.fromtimestamp(record.created):%H:%M:%S} {self._role}:"
        request_id = getattr(record, "request_id", None)
        line = " ".join(filter(None, (prefix, request_id, record.getMessage())))
        stack_trace = _format_stack_trace(record)
        return f"{line}\n{stack_trace}" if stack_trace else line


def _format_stack_trace(record: logging.LogRecord) -> str | None:
    """Return the traceback and type of the exception in `record`, without its message."""
    if record.exc_info and (error := record.exc_info[1]):
        return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    return None


def configure_logging(role: str, settings: Settings) -> None:
    log_format = settings.log_format or ("text" if sys.stderr.isatty() else "json")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(role) if log_format == "json" else _TextFormatter(role))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tokenbus").setLevel(settings.log_level.upper())
