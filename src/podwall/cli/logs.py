"""Logs as JSON, one object a line, for a program that collects them."""

import json
import logging
import sys
from datetime import UTC, datetime

from podwall.cli import output
from podwall.define.context import CURRENT

_FIELDS = ("run", "stage", "attempt", "status")  # taken from a record's `extra`


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if inside := CURRENT.get(None):
            line |= {"run": inside.run_id, "stage": inside.stage, "attempt": inside.attempt}
        line |= {name: value for name in _FIELDS if (value := getattr(record, name, None))}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def use_json() -> None:
    """Call it once the app is loaded, so that the levels and handlers that it has set up stay."""
    root, formatter = logging.getLogger(), _JsonFormatter()
    console = [h for h in root.handlers if getattr(h, "stream", 0) in (sys.stdout, sys.stderr)]
    if not console:
        root.addHandler(handler := logging.StreamHandler())
        console.append(handler)
    for each in console:
        each.setFormatter(formatter)
    logging.captureWarnings(True)
    output.log_notes_with(formatter)
