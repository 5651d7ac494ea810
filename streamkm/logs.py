"""Logging to standard error, with one line of text or JSON for each record."""

import json
import logging
import sys
import time
from typing import Any

from streamkm.config.server import LogConfig

# At INFO the Kafka clients log every connection, and at WARNING every retry of a failure that the
# worker itself logs once.
_LIBRARY_LEVEL = logging.ERROR


def escape_control_characters(text: str) -> str:
    """Escape the unprintable characters of `text`, to prevent log and terminal injection."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _format_timestamp(record: logging.LogRecord) -> str:
    date_and_time = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
    return f"{date_and_time}.{int(record.msecs):03d}Z"


class TextFormatter(logging.Formatter):
    """Formats a record as `TIME LEVEL MESSAGE`, followed by an indented traceback if it has one."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the text of `record`, with control characters escaped."""
        lines = [f"{_format_timestamp(record)} {record.levelname:<7} {record.getMessage()}"]
        if record.exc_info:
            # The indentation prevents a line of an exception's message from imitating a record.
            lines += [f"  {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(escape_control_characters, lines))


class JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one line of ASCII JSON."""
        entry: dict[str, Any] = {
            "time": _format_timestamp(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


def setup_logging(config: LogConfig) -> None:
    """Send log records and warnings to standard error, replacing any earlier call's `config`."""
    handler = _StderrHandler()
    handler.setFormatter(JsonFormatter() if config.format == "json" else TextFormatter())
    root = logging.getLogger()
    root.handlers = [h for h in root.handlers if not isinstance(h, _StderrHandler)] + [handler]
    # Libraries never log below INFO: at DEBUG a Kafka client logs its settings and requests.
    root.setLevel(logging.INFO if config.level == "debug" else _LIBRARY_LEVEL)
    logging.getLogger("streamkm").setLevel(config.level.upper())
    # At INFO the HTTP client logs the URL of each request, which can contain a credential.
    logging.getLogger("httpx2").setLevel(_LIBRARY_LEVEL)
    logging.getLogger("py.warnings").setLevel(logging.WARNING)
    logging.captureWarnings(True)
