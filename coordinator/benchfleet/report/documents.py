"""Renders a job or a comparison as Markdown for a pull request, and as JUnit XML for a CI server."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from benchfleet_protocol.util.text import escape_control_chars

from ..results import Cell, Job, Run
from ..results.comparison import Comparison
from ..results.runs import lost_attempts
from ..results.status import OK
from . import budgets
from . import text as t
from .comparisons import changed_conditions, evidence, headline, jobs_text, layer_table, verdict_text, where
from .jobs import TOKEN_HEADINGS, median_columns, metric_columns, token_columns

UNMATCHED = "in only one of the jobs"


def markdown(result: Job | Comparison) -> str:
    return _job_markdown(result) if isinstance(result, Job) else _comparison_markdown(result)


def junit(result: Job | Comparison) -> str:
    """Returns JUnit XML with a test case for each cell."""
    if isinstance(result, Comparison):
        return _junit_xml("compare", _comparison_cases(result))
    runs = {run.id: run for run in result.runs}
    return _junit_xml(result.name, [_job_case(result, cell, [runs[id] for id in cell.runs]) for cell in result.cells])


def _escape_markdown(text: object) -> str:
    """Escapes all that Markdown would interpret, and `@` and `#`, which would mention people and issues."""
    return re.sub(r"[\\`*_\[\]<>|~&@#$!]|:(?=//)", lambda match: f"&#{ord(match[0])};", escape_control_chars(str(text)))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Builds a Markdown table, without its empty columns. A heading that starts with ">" marks a column of numbers."""
    cells = [[_escape_markdown(cell or "") for cell in row] for row in rows]
    if not cells:
        return ""
    headings, cells = t.drop_empty_columns(headings, cells, str)
    titles = [heading.lstrip(">") for heading in headings]
    alignments = ["--:" if heading.startswith(">") else "---" for heading in headings]
    return "".join(f"| {' | '.join(line)} |\n" for line in [titles, alignments, *cells]) + "\n"


def _job_markdown(job: Job) -> str:
    checks = [
        (
            budgets.status(check),
            t.point(cell.case, cell.params),
            cell.device,
            budgets.budget(check),
            budgets.outcome(check),
        )
        for cell, check in budgets.ranked_checks(job.cells)
    ]
    failures = [(run.device, run.error.fault, run.error.message) for run in job.runs if run.error]
    failures += [(run.device, "lab", line) for run in job.runs for line in _lost_attempt_lines(run)]
    verdict = budgets.headline(job.cells) if checks else job.state
    return (
        f"### {_escape_markdown(job.name)}: {verdict}\n\nJob `{job.id[:8]}`, {job.created_at}\n\n"
        + _table(["Check", "Point", "Device", "Budget", ">Worst run"], checks)
        + _results_table(job)
        + _table(["Failed on", "Fault", "Cause"], dict.fromkeys(failures))
    )


def _results_table(job: Job) -> str:
    runs = {run.id: run for run in job.runs}
    metrics = [name for name in metric_columns(job.cells) if name not in ("samples_per_s", "throughput_qps")]
    rows = [
        (
            t.point(cell.case, cell.params),
            cell.device,
            f"{cell.succeeded} of {len(cell.runs)}",
            *token_columns(cell),
            *median_columns(cell, metrics),
            " ".join(dict.fromkeys(warning.code for id in cell.runs for warning in runs[id].warnings)),
        )
        for cell in job.cells
    ]
    headings = ["Point", "Device", ">Succeeded", *TOKEN_HEADINGS, ">Median ms", ">p99 ms", ">Queries/s", ">Samples/s"]
    return _table([*headings, *(f">{_escape_markdown(name)}" for name in metrics), "Warnings"], rows)


def _lost_attempt_lines(run: Run) -> list[str]:
    return [f"an attempt was {attempt}" for attempt in lost_attempts(run)]


def _comparison_markdown(comparison: Comparison) -> str:
    rows = [(where(cell), verdict_text(cell, comparison.state), evidence(cell), cell.note) for cell in comparison.cells]
    rows += [(name, "not compared", "", UNMATCHED) for name in comparison.unmatched]
    layer_tables = [
        f"Layers on {_escape_markdown(where(cell))}:\n\n{_table(*layer_table(cell.layers))}"
        for cell in comparison.cells
        if cell.layers
    ]
    return (
        f"### {_escape_markdown(headline(comparison))}\n\n"
        + (f"Job `{comparison.id[:8]}`\n\n" if comparison.id else "")
        + (f"B is {jobs_text(comparison)}. {comparison.caveat}\n\n" if comparison.caveat else "")
        + _table(["Where", "Change", "Evidence", "Note"], rows)
        + "".join(layer_tables)
        + _table(["What differs", "A", "B", "On"], changed_conditions(comparison))
    )


@dataclass(frozen=True, kw_only=True)
class _TestCase:
    """A JUnit test case. The first line of its text is its message."""

    classname: str
    name: str
    outcome: str | None  # failure, error or skipped; None if it passed
    text: str
    seconds: float = 0


def _junit_xml(name: str, cases: Sequence[_TestCase]) -> str:
    def clean(text: str) -> str:
        return escape_control_chars(text, keep="\n").replace("\ufffe", "").replace("\uffff", "")

    outcomes = Counter(case.outcome for case in cases)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=clean(name),
        tests=str(len(cases)),
        failures=str(outcomes["failure"]),
        errors=str(outcomes["error"]),
        skipped=str(outcomes["skipped"]),
    )
    for case in cases:
        element = ElementTree.SubElement(
            suite, "testcase", classname=clean(case.classname), name=clean(case.name), time=f"{case.seconds:.3f}"
        )
        text = clean(case.text)
        if case.outcome:
            ElementTree.SubElement(element, case.outcome, message=text.partition("\n")[0]).text = text
        ElementTree.SubElement(element, "system-out").text = text
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _job_case(job: Job, cell: Cell, runs: list[Run]) -> _TestCase:
    """Makes a test of a cell. A broken budget or a fault of the job is a failure; a fault of the lab is an error."""
    errors = sorted({(run.error.fault, run.error.message) for run in runs if run.error})
    checks = [f"{budgets.budget(check)}: {budgets.outcome(check)}" for check in cell.checks]
    broken = [line for line, check in zip(checks, cell.checks, strict=True) if not check.ok]
    unfinished_state = next((run.state for run in runs if run.state not in ("succeeded", "failed")), None)
    failed = broken or any(fault == "job" for fault, _ in errors)
    text = t.join(
        "\n",
        "; ".join(broken),
        *(message for _, message in errors),
        *dict.fromkeys(line for run in runs for line in _lost_attempt_lines(run)),
        unfinished_state,
        *checks[len(broken) :],
        f"median {t.number(cell.latency_ms.median)} ms" if cell.latency_ms else "",
        *(f"{name} {t.number(figure.median)}" for name, figure in cell.generation.items()),
        *{warning.code: warning.message for run in runs for warning in run.warnings}.values(),
    )
    return _TestCase(
        classname=cell.device or "(any)",
        name=f"{job.name} {t.point(cell.case, cell.params)}".rstrip(),
        outcome="failure" if failed else "error" if errors else "skipped" if unfinished_state else None,
        text=text,
        seconds=sum(run.summary.walltime_s for run in runs if run.summary),
    )


def _comparison_cases(comparison: Comparison) -> list[_TestCase]:
    """Makes a test of each cell, which fails if the cell would fail the command."""
    cases = [
        _TestCase(
            classname=str(cell.device),
            name=f"{comparison.metric} {t.point(cell.case, cell.params)}".rstrip(),
            outcome="error" if cell.failed else None if comparison.cell_status(cell) == OK else "failure",
            text=t.join("\n", verdict_text(cell, comparison.state), evidence(cell), cell.note),
        )
        for cell in comparison.cells
    ]
    return cases + [
        _TestCase(classname=name, name=comparison.metric, outcome="skipped", text=UNMATCHED)
        for name in comparison.unmatched
    ]
