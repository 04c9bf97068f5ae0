"""The service's log: one JSON object per line on stderr, without speaker names."""

import json
import logging
import traceback
from datetime import UTC, datetime

from voxkin.errors import StoreError


class JsonFormatter(logging.Formatter):
    """Omits the messages of exceptions, which can name a speaker. `extra={"fields": {...}}` adds fields."""

    def format(self, record: logging.LogRecord) -> str:
        message = str(record.msg)
        if isinstance(record.args, tuple) and record.args:
            message %= tuple(_redact_exception(argument) for argument in record.args)
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": message.strip(),
            **getattr(record, "fields", {}),
        }
        error = record.exc_info[1] if record.exc_info else None
        if error is not None:
            frames = traceback.extract_tb(error.__traceback__)
            entry["exception"] = type(error).__name__
            entry["traceback"] = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        return json.dumps(entry)


def configure_logging(level: str) -> None:
    """Log Voxkin's records from `level` up, and libraries' warnings. Their other records have URL paths."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    voxkin_logger = logging.getLogger("voxkin")
    voxkin_logger.handlers = []
    voxkin_logger.setLevel(level.upper())


def _redact_exception(argument: object) -> object:
    """A `StoreError` in the service describes the database, and no speaker."""
    if isinstance(argument, BaseException) and not isinstance(argument, StoreError):
        return type(argument).__name__
    return argument
