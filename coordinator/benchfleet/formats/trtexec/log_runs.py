"""Splits a log into the runs of trtexec that were appended to it, and says what became of those that are cut."""

import re
from dataclasses import dataclass, field, replace

from ...results import RunError, RunWarning
from . import log_reader
from .log_reader import BANNER, Log

_SUMMARY_END = re.compile(r"\[I\] (Total GPU Compute Time|total compute time):")
_START = re.compile(
    r"\[I\] (=== Model Options|Warmup completed|=== Performance summary|Throughput:|Latency:|Host [Ll]at)"
)
_RESULT_LINE = re.compile(r"\[I\] (=== |Host [Ll]atency|GPU Compute)")
_UNENDED = "The log ends before trtexec's last line, so it does not say whether the run passed."


@dataclass
class _Part:
    """The lines of one run, with its opening and closing banners if it has them."""

    lines: list[str] = field(default_factory=list)
    opening: re.Match[str] | None = None
    closing: re.Match[str] | None = None
    has_summary: bool = False


def parse(text: str) -> list[tuple[str, Log]]:
    """Returns the text and the parsed log of each run. Raises ValueError.

    Where there are several, a run that stops before its result counts as failed.
    """
    parts = _split(text)
    if not parts[1:]:
        log = log_reader.parse(text)
        return [(text, _with_cut_warning(log, _UNENDED) if log.states == ["RUNNING"] else log)]
    _refuse_mixed(parts)
    runs = []
    lost = 0
    for number, part in enumerate(parts, 1):
        run_text = "\n".join(part.lines)
        is_unended = part.opening and not part.closing
        try:
            log = log_reader.parse(run_text)
        except ValueError as error:
            if not (is_unended or not part.opening):
                raise ValueError(f"its run {number}: {error}") from None
            log = log_reader.parse(part.opening[0] if part.opening else "")
        if has_result(log):
            runs.append((run_text, _with_cut_warning(log, _UNENDED) if is_unended else log))
        elif is_unended:
            last = next(line for line in reversed(part.lines) if line.strip()).strip()[:300]
            crash = RunError("job", f"trtexec crashed or was killed, or its log is cut short; the last line is: {last}")
            runs.append((run_text, replace(log, reported=replace(log.reported, error=crash))))
        elif part.opening:  # it only built an engine
            runs.append((run_text, log))
        else:
            lost += 1
    if not runs:
        raise ValueError("each of its runs is cut to less than a summary")
    if lost:
        runs[0] = (
            runs[0][0],
            _with_cut_warning(runs[0][1], f"Left out: {lost} of the log's runs, cut to less than a summary."),
        )
    return runs


def has_result(log: Log) -> bool:
    return bool(log.reported.error or log.reported.summary or log.reported.profile or log.layers or log.outputs)


def _with_cut_warning(log: Log, message: str) -> Log:
    reported = replace(log.reported, warnings=[*log.reported.warnings, RunWarning("log_cut", message)])
    return replace(log, reported=reported)


def _split(text: str) -> list[_Part]:
    """Splits the text into runs, and drops lines that belong to none.

    A run's first lines, or both of its banners, may have been cut off.
    """
    parts = [_Part()]
    for line in text.split("\n"):
        part, banner = parts[-1], BANNER.search(line.rstrip())
        opens = banner and banner[1] == "RUNNING"
        if opens or (part.closing and (banner or "[I]" in line)) or (part.has_summary and _START.search(line)):
            parts.append(part := _Part())
        part.lines.append(line)
        part.has_summary |= bool(_SUMMARY_END.search(line))
        if banner:
            part.opening, part.closing = (banner, None) if opens else (part.opening, banner)
    return [
        part
        for part in parts
        if part.opening or (part.closing and part.closing[3]) or any(map(_RESULT_LINE.search, part.lines))
    ]


def _refuse_mixed(parts: list[_Part]) -> None:
    is_open = False
    for part in parts:
        differ = part.opening and part.closing and part.opening[3] != part.closing[3]
        if differ or (is_open and part.closing and not part.opening):
            raise ValueError("the lines of runs that ran at once are mixed in it; give each run a log of its own")
        is_open |= bool(part.opening and not part.closing)
