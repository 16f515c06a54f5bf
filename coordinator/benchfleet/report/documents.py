"""A job or a comparison as Markdown for a pull request, and as JUnit XML for a CI server."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from benchfleet_protocol.util.text import escape_control_chars

from ..results import Cell, Job
from ..results.comparison import Comparison
from ..results.runs import lost_attempts
from ..results.status import OK
from . import budgets
from . import text as t
from .comparisons import answer, changed_conditions, evidence, headline, layer_table, where
from .jobs import metric_columns


def markdown(result: Job | Comparison) -> str:
    return _job_markdown(result) if isinstance(result, Job) else _comparison_markdown(result)


def junit(result: Job | Comparison) -> str:
    return _job_junit(result) if isinstance(result, Job) else _comparison_junit(result)


def _inert(text: object) -> str:
    """Names are data. `@` and `#` would mention people and issues."""
    return re.sub(r"[\\`*_\[\]<>|~&@#$!]|:(?=//)", lambda match: f"&#{ord(match[0])};", escape_control_chars(str(text)))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A heading that starts with ">" marks a column of figures. Empty columns are left out."""
    cells = [[_inert(cell or "") for cell in row] for row in rows]
    used = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    lines = [
        [each.lstrip(">") for each in headings],
        ["--:" if each.startswith(">") else "---" for each in headings],
        *cells,
    ]
    return "".join(f"| {' | '.join(line[index] for index in used)} |\n" for line in lines) + "\n" if cells else ""


def _job_markdown(job: Job) -> str:
    runs, names = {run.id: run for run in job.runs}, metric_columns(job.cells)
    names = [name for name in names if name not in ("samples_per_s", "throughput_qps")]
    rows = [
        (
            t.point(cell.case, cell.params),
            cell.device,
            f"{cell.succeeded} of {len(cell.runs)}",
            *(
                each and t.number(each.median)
                for each in (cell.latency_ms, cell.p99_ms, cell.throughput_qps, cell.samples_per_s)
            ),
            *(name in cell.metrics and t.number(cell.metrics[name].median) for name in names),
            " ".join(dict.fromkeys(warning.code for id in cell.runs for warning in runs[id].warnings)),
        )
        for cell in job.cells
    ]
    headings = ["Point", "Device", ">Succeeded", ">Median ms", ">p99 ms", ">Queries/s", ">Samples/s"]
    headings += [*(f">{_inert(name)}" for name in names), "Warnings"]
    failures = dict.fromkeys((run.device, run.error.fault, run.error.message) for run in job.runs if run.error)
    failures |= dict.fromkeys(
        (run.device, "lab", f"an attempt was {said}") for run in job.runs for said in lost_attempts(run)
    )
    title = f"### {_inert(job.name)}: {job.state}\n\nJob `{job.id[:8]}`, {job.created_at}\n\n"
    checks = [
        (
            "ok" if check.ok else "FAIL",
            t.point(cell.case, cell.params),
            cell.device,
            budgets.budget(check),
            budgets.outcome(check),
        )
        for cell, check in budgets.ranked(job.cells)
    ]
    if checks:
        title = title.replace(f": {job.state}\n", f": {budgets.headline(job.cells)}\n")
    return (
        title
        + _table(["Check", "Point", "Device", "Budget", ">Worst run"], checks)
        + _table(headings, rows)
        + _table(["Failed on", "Fault", "Cause"], failures)
    )


def _comparison_markdown(comparison: Comparison) -> str:
    rows = [(where(cell), answer(cell), evidence(cell), cell.note) for cell in comparison.cells]
    rows += [(name, "not compared", "", "in only one of the jobs") for name in comparison.unmatched]
    title = f"### {_inert(headline(comparison))}\n\n" + (f"Job `{comparison.id[:8]}`\n\n" if comparison.id else "")
    return (
        title
        + _table(["Where", "Change", "Evidence", "Note"], rows)
        + "".join(
            f"Layers on {_inert(where(cell))}:\n\n{_table(*layer_table(cell))}"
            for cell in comparison.cells
            if cell.layers
        )
        + _table(["What differs", "A", "B", "On"], changed_conditions(comparison))
    )


Case = tuple[str, str, float, str | None, str]  # class, name, seconds, failure | error | skipped | None, and the text


def _junit(name: str, cases: Sequence[Case]) -> str:
    def clean(text: str) -> str:
        return escape_control_chars(text, keep="\n").replace("\ufffe", "").replace("\uffff", "")

    counts = {
        key: str(sum(case[3] == kind for case in cases))
        for key, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {"name": clean(name), "tests": str(len(cases)), **counts})
    for device, title, seconds, outcome, text in cases:
        case = ElementTree.SubElement(
            suite, "testcase", classname=clean(device), name=clean(title), time=f"{seconds:.3f}"
        )
        if outcome:
            ElementTree.SubElement(case, outcome, message=clean(text.partition("\n")[0])).text = clean(text)
        ElementTree.SubElement(case, "system-out").text = clean(text)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _job_junit(job: Job) -> str:
    """A cell is a test. A broken budget or a fault of the job is a failure, and a fault of the lab an error."""
    runs = {run.id: run for run in job.runs}

    def case(cell: Cell) -> Case:
        own = [runs[id] for id in cell.runs]
        errors = sorted({(run.error.fault, run.error.message) for run in own if run.error})
        lines = [f"{budgets.budget(each)}: {budgets.outcome(each)}" for each in cell.checks]
        broken = [line for line, check in zip(lines, cell.checks, strict=True) if not check.ok]
        unfinished = [str(run.state) for run in own if run.state not in ("succeeded", "failed")][:1]
        lost = dict.fromkeys(f"an attempt was {said}" for run in own for said in lost_attempts(run))
        failed = broken or any(fault == "job" for fault, _ in errors)
        outcome = "failure" if failed else "error" if errors else "skipped" if unfinished else None
        text = ["; ".join(broken), *(message for _, message in errors), *lost, *unfinished, *lines[len(broken) :]]
        text += [f"median {t.number(cell.latency_ms.median)} ms"] if cell.latency_ms else []
        text += {each.code: each.message for run in own for each in run.warnings}.values()
        seconds = sum(run.summary.walltime_s for run in own if run.summary)
        title = f"{job.name} {t.point(cell.case, cell.params)}".rstrip()
        return cell.device or "(any)", title, seconds, outcome, "\n".join(filter(None, text))

    return _junit(job.name, [case(cell) for cell in job.cells])


def _comparison_junit(comparison: Comparison) -> str:
    """Makes a test of each cell. It fails if it would fail the command."""
    cases: list[Case] = []
    for cell in comparison.cells:
        outcome = "error" if cell.failed else None if comparison.cell_status(cell) == OK else "failure"
        title = f"{comparison.metric} {t.point(cell.case, cell.params)}".rstrip()
        cases.append(
            (str(cell.device), title, 0, outcome, "\n".join(filter(None, [answer(cell), evidence(cell), cell.note])))
        )
    cases += [(name, comparison.metric, 0, "skipped", "in only one of the jobs") for name in comparison.unmatched]
    return _junit("compare", cases)
