"""Reads a run's metrics from what its program printed and wrote."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from benchfleet_protocol.errors import BadInput

from ...formats import ck, metric_search, text
from ...formats.cntk import log
from ...formats.imported import Imported
from ...formats.trtexec import log_reader
from ...results import Metric, RunError, RunResult
from .options import MetricRule, Reading

ReadFile = Callable[[str], str]  # returns a file's text, or raises ValueError if there is no such file


def read(reading: Reading, output: str, read_file: ReadFile) -> RunResult:
    """Returns the metrics that the parser and the spec's rules find. Raises ValueError if one is missing.

    A failure that the program reports becomes the result's error.
    """
    for words in reading.fail_on:
        if (at := output.find(words)) >= 0:
            line = output[output.rfind("\n", 0, at) + 1 :].partition("\n")[0]
            return RunResult(error=RunError("job", f"the program reported a failure: {line.strip()[:500]}"))
    try:
        result = _PARSERS[reading.parser](output, read_file) if reading.parser else RunResult()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {reading.parser} parser cannot read the program's result: {error}") from None
    if result.error:
        return result
    with metric_search.limited():
        metrics = {name: _metric(name, rule, output, read_file) for name, rule in reading.figures.items()}
    if taken := metrics.keys() & result.metrics.keys():
        raise ValueError(f"options.figures.{min(taken)}: the parser has a figure of that name; choose another")
    return replace(result, metrics=result.metrics | metrics)


def read_files(reading: Reading, paths: Sequence[Path]) -> Imported:
    """Imports one run from its saved output and the files that the spec names."""
    wanted = {PurePath(rule.file).name for rule in reading.figures.values() if rule.file} | {ck.PROFILE}
    by_name = {path.name: path for path in paths}
    others = [path for path in paths if path.name not in wanted]
    if others[1:] or len(by_name) < len(paths):
        raise BadInput(
            "a run has one output, and one of each file that the spec names; import each run alone", "ambiguous"
        )

    def read_file(name: str) -> str:
        if PurePath(name).name not in by_name:
            raise ValueError(f"no file called {PurePath(name).name} was given")
        return text.read(by_name[PurePath(name).name])

    output = text.read(others[0]) if others else ""
    try:
        return Imported("command", read(reading, output, read_file), log=output)
    except ValueError as error:
        raise BadInput(f"{paths[0]}: {error}", "invalid_file") from None


def _metric(name: str, rule: MetricRule, output: str, read_file: ReadFile) -> Metric:
    try:
        content = read_file(rule.file) if rule.file else output
        values = (
            metric_search.by_pattern(content, rule.pattern)
            if rule.pattern
            else metric_search.by_key(content, rule.key or "")
        )
        return Metric(metric_search.fold(values, rule.take), rule.unit, rule.better)
    except ValueError as error:
        raise ValueError(f"the figure {name}, in {rule.file or 'the output'}: {error}") from None


def _trtexec(output: str, read_file: ReadFile) -> RunResult:
    result = log_reader.parse(output).reported
    if result.error or (result.profile and not result.summary):
        return result
    if not (summary := result.summary):
        raise ValueError("it has no performance summary")
    metrics = {"latency_median_ms": Metric(summary.latency_ms.median, "ms", "lower")}
    if summary.throughput_qps:
        metrics["throughput_qps"] = Metric(summary.throughput_qps, "qps", "higher")
    return replace(result, metrics=metrics | result.metrics)


_PARSERS: dict[str, Callable[[str, ReadFile], RunResult]] = {
    "cntk": lambda output, file: log.parse(output),
    "trtexec": _trtexec,
    "tensorrt-time": lambda output, file: ck.parse(file(ck.PROFILE)),
}
