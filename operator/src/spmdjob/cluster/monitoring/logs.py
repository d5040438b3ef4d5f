"""The operator's log, as one JSON object to a line or as text.

What a line is about goes in its fields, through `extra=about(...)`, and not in its message.
"""

import json
import logging
import sys

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import format_time

Fields = dict[str, str | int | None]
_FIELDS = ("namespace", "job", "attempt", "reason")


def about(job: SPMDJob, reason: str) -> Fields:
    attempt = job.status.attempt if job.status else 0
    return about_name(job.metadata.namespace or "", job.name, reason) | {"attempt": attempt}


def about_name(namespace: str, name: str, reason: str) -> Fields:
    """For a job that has not been read."""
    return {"namespace": namespace, "job": name, "reason": reason}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(record.created),
            "severity": record.levelname,
            "logger": record.name,
            **_fields(record),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        # A message may quote a pod, which must not be able to start a line of its own.
        message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.message)
        return f"{format_time(record.created)} {record.levelname} {record.name}{fields}: {message}"


FORMATS = {"json": _Json, "text": _Text}


def configure(form: str, level: str) -> None:
    """Libraries' warnings and a fatal exception take the same form as our own lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[form]())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    log = logging.getLogger("spmdjob")
    log.setLevel(level)
    sys.excepthook = lambda _, error, __: log.critical("exiting: %s", error, exc_info=error)


def _fields(record: logging.LogRecord) -> Fields:
    return {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
