"""Writes `embedded.log`. Its lines are like the daemons', but it does without structlog, which is slow to load."""

import contextlib
import json
import sys
import traceback
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

NAME = "embedded.log"
MAX_BYTES = 4 << 20


class EmbeddedLog:
    """Appends JSON lines to a file. It ignores errors, since a home that is read-only or full can still be read."""

    def __init__(self, path: Path, **bound: Any) -> None:
        self._path, self._bound = path, bound

    @staticmethod
    def open(home: Path) -> "EmbeddedLog":
        """Returns a home's log, emptied if it has grown too large."""
        with contextlib.suppress(OSError):
            if (home / NAME).stat().st_size > MAX_BYTES:
                (home / NAME).unlink()
        return EmbeddedLog(home / NAME)

    def bind(self, **values: Any) -> "EmbeddedLog":
        return EmbeddedLog(self._path, **self._bound | values)

    def info(self, event: str, **values: Any) -> None:
        self._write("info", event, values)

    def warning(self, event: str, **values: Any) -> None:
        self._write("warning", event, values)

    def error(self, event: str, **values: Any) -> None:
        self._write("error", event, values)

    def exception(self, event: str, **values: Any) -> None:
        self.error(event, exc_info=sys.exc_info()[1], **values)

    def _write(self, level: str, event: str, values: dict[str, Any]) -> None:
        if error := values.pop("exc_info", None):
            values["exception"] = "".join(traceback.format_exception(error))
        timestamp = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        line = json.dumps(
            {**self._bound, **values, "event": event, "level": level, "timestamp": timestamp}, default=repr
        )
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.write(line + "\n")
