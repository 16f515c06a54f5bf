"""From what a program printed and wrote, to its run's figures."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from benchfleet_protocol.errors import BadInput

from ...formats import ck, figures, text
from ...formats.cntk import log
from ...formats.imported import Imported
from ...formats.trtexec import log_reader
from ...results import Metric, RunError, RunResult
from .options import MetricRule, Reading

Read = Callable[[str], str]  # a file's text. It raises ValueError if there is none


def read(reading: Reading, output: str, file: Read) -> RunResult:
    """A failure that the program reports is the result's error. Raises ValueError if a figure cannot be found."""
    for words in reading.fail_on:
        if (at := output.find(words)) >= 0:
            line = output[output.rfind("\n", 0, at) + 1 :].partition("\n")[0]
            return RunResult(error=RunError("job", f"the program reported a failure: {line.strip()[:500]}"))
    try:
        result = _PARSERS[reading.parser](output, file) if reading.parser else RunResult()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {reading.parser} parser cannot read the program's result: {error}") from None
    if result.error:
        return result
    with figures.limited():
        named = {name: _figure(name, each, output, file) for name, each in reading.figures.items()}
    for name in named.keys() & result.metrics.keys():
        raise ValueError(f"options.figures.{name}: the parser has a figure of that name; choose another")
    return replace(result, metrics=result.metrics | named)


def read_files(reading: Reading, paths: Sequence[Path]) -> Imported:
    wanted = {PurePath(each.file).name for each in reading.figures.values() if each.file} | {ck.PROFILE}
    given, others = {path.name: path for path in paths}, [path for path in paths if path.name not in wanted]
    if others[1:] or len(given) < len(paths):
        raise BadInput("a run has one output, and one of each file that the spec names; import each run alone")

    def file(name: str) -> str:
        if PurePath(name).name not in given:
            raise ValueError(f"no file called {PurePath(name).name} was given")
        return text.read(given[PurePath(name).name])

    output = text.read(others[0]) if others else ""
    try:
        return Imported("command", read(reading, output, file), log=output)
    except ValueError as error:
        raise BadInput(f"{paths[0]}: {error}") from None


def _figure(name: str, figure: MetricRule, output: str, file: Read) -> Metric:
    try:
        said = file(figure.file) if figure.file else output
        found = figures.by_pattern(said, figure.pattern) if figure.pattern else figures.by_key(said, figure.key or "")
        return Metric(figures.fold(found, figure.take), figure.unit, figure.better)
    except ValueError as error:
        raise ValueError(f"the figure {name}, in {figure.file or 'the output'}: {error}") from None


def _trtexec(output: str, file: Read) -> RunResult:
    result = log_reader.parse(output).reported
    if result.error or (result.profile and not result.summary):
        return result
    if not (summary := result.summary):
        raise ValueError("it has no performance summary")
    metrics = {"latency_median_ms": Metric(summary.latency_ms.median, "ms", "lower")}
    if summary.throughput_qps:
        metrics["throughput_qps"] = Metric(summary.throughput_qps, "qps", "higher")
    return replace(result, metrics=metrics | result.metrics)


_PARSERS: dict[str, Callable[[str, Read], RunResult]] = {
    "cntk": lambda output, file: log.parse(output),
    "trtexec": _trtexec,
    "tensorrt-time": lambda output, file: ck.parse(file(ck.PROFILE)),
}
