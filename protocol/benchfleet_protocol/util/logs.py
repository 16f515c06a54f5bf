"""Logging through structlog, without touching the global configuration of a program that embeds us."""

import contextlib
from typing import IO, Any, Protocol


class Log(Protocol):
    """The methods of a structlog logger that the daemons use."""

    def bind(self, **values: Any) -> "Log": ...
    def info(self, event: str, **values: Any) -> Any: ...
    def warning(self, event: str, **values: Any) -> Any: ...
    def error(self, event: str, **values: Any) -> Any: ...
    def exception(self, event: str, **values: Any) -> Any: ...


class _Sink:
    """A stream that ignores errors, so that a full disk or a closed terminal does not stop the daemon."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(line + "\n")
            self._stream.flush()

    debug = info = warning = error = critical = write


def logger(stream: IO[str]) -> Log:
    """Makes a logger that writes readable lines to a terminal, and JSON lines anywhere else."""
    import structlog  # late, since a command's embedded daemons do without it

    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(repr_native_str=True) if stream.isatty() else structlog.processors.JSONRenderer(),
    ]
    log: Log = structlog.make_filtering_bound_logger(20)(_Sink(stream), processors, {})  # type: ignore[call-arg]
    return log
