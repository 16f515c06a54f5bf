"""A job or a comparison as Markdown for a pull request, and as JUnit XML for a CI server."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from ..analysis.compare import Comparison
from ..results import Gate, Job, Run
from ..units import plain
from . import text as t
from .results import metric_columns
from .verdicts import answer, changed_conditions, evidence, headline, where


def _inert(text: object) -> str:
    """Names are data. `@` and `#` would mention people and issues."""
    return re.sub(r"[\\`*_\[\]<>|~&@#$!]|:(?=//)", lambda match: f"&#{ord(match[0])};", plain(str(text)))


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


def job_markdown(job: Job) -> str:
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
    title = f"### {_inert(job.name)}: {job.state}\n\nJob `{job.id[:8]}`, {job.created_at}\n\n"
    return title + _table(headings, rows) + _table(["Failed on", "Fault", "Cause"], failures)


def comparison_markdown(comparison: Comparison) -> str:
    rows = [(where(cell), answer(cell), evidence(cell), cell.note) for cell in comparison.cells]
    rows += [(name, "not compared", "", "in only one of the jobs") for name in comparison.unmatched]
    title = f"### {_inert(headline(comparison))}\n\n" + (f"Job `{comparison.id[:8]}`\n\n" if comparison.id else "")
    return (
        title
        + _table(["Where", "Change", "Evidence", "Note"], rows)
        + _table(["What differs", "A", "B", "On"], changed_conditions(comparison))
    )


Case = tuple[str, str, float, str | None, str]  # class, name, seconds, failure | error | skipped | None, and the text


def _junit(name: str, cases: Sequence[Case]) -> str:
    def clean(text: str) -> str:
        return plain(text, keep="\n").replace("\ufffe", "").replace("\uffff", "")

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
            ElementTree.SubElement(case, outcome, message=clean(text.partition("\n")[0]))
        ElementTree.SubElement(case, "system-out").text = clean(text)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def job_junit(job: Job) -> str:
    """A fault of the job is a failure, and one of the lab an error."""

    def case(run: Run) -> Case:
        title = " ".join(filter(None, [job.name, t.point(run.case, run.params), f"#{run.repeat + 1}"]))
        outcome, text = (None if run.state == "succeeded" else "skipped"), str(run.state)
        if run.error:
            outcome, text = "failure" if run.error.fault == "job" else "error", run.error.message
        elif run.summary:
            text = "\n".join(
                [f"median {t.number(run.summary.latency_ms.median)} ms", *(each.message for each in run.warnings)]
            )
        return run.device or "(any)", title, run.summary.walltime_s if run.summary else 0, outcome, text

    return _junit(job.name, [case(run) for run in job.runs])


def comparison_junit(comparison: Comparison, gate: Gate) -> str:
    """An inconclusive cell fails, as it does the command, unless the comparison lets it pass."""
    cases: list[Case] = []
    for cell in comparison.cells:
        passes = cell.verdict == "pass" or (
            cell.verdict == "inconclusive" and gate.inconclusive == "pass" and cell.complete
        )
        outcome = "error" if cell.failed else None if passes and cell.outputs_agree is not False else "failure"
        title = f"{comparison.metric} {t.point(cell.case, cell.params)}".rstrip()
        cases.append(
            (str(cell.device), title, 0, outcome, "\n".join(filter(None, [answer(cell), evidence(cell), cell.note])))
        )
    cases += [(name, comparison.metric, 0, "skipped", "in only one of the jobs") for name in comparison.unmatched]
    return _junit("compare", cases)
