"""Jobs and runs on the terminal, within 80 columns."""

import math
from collections import defaultdict
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from ..analysis.cells import cells
from ..results import Cell, CoreSummary, Histogram, Job, Metric, Run, Spread, Summary, Window
from ..results.runs import group_name, lost_attempts
from . import text as t
from .budgets import checks_view
from .text import Lines

LAYERS_SHOWN, NOTES_SHOWN, BAR = 8, 12, 36


def job_view(job: Job, by: str | None = None, each_run: bool = False, brief: bool = False) -> Lines:
    """The job's table. On one device, the details of its first run follow."""
    counts = ", ".join(f"{count:,} {state}" for state, count in job.counts.items() if len(job.counts) > 1)
    devices = {run.device for run in job.runs if run.device}
    where = f" on {min(devices) if len(devices) == 1 else t.count(len(devices), 'device')}" if devices else ""
    about = t.text(f"  {t.count(len(job.runs), 'run')}{where}" + (f" ({counts})" if counts else ""))
    yield Text.assemble(t.text(f"job {job.id[:8]}  {job.name}  ", "bold"), t.state(job.state), about)
    if recovered := job.tags.get("recovered"):
        yield t.text(f"Rebuilt from its journals: {recovered}.", "yellow")
    yield ""
    runs = {run.id: run for run in job.runs}
    if each_run:
        folded = [cell for run in job.runs for cell in cells([run])]
    else:
        folded = cells(job.runs, lambda run: group_name(run, by)) if by else job.cells
    heads = [(cell, _head(cell, [runs[id] for id in cell.runs], bool(by) or len(devices) > 1)) for cell in folded]
    headings, names = ["point", by or "device", "run"], metric_columns(folded)
    timed = [(cell, head) for cell, head in heads if cell.latency_ms or not (names or cell.metrics)]
    if timed:
        rows = _trim([[*head, *_times(cell, runs[cell.runs[0]])] for cell, head in timed])
        choice = (brief or any(cell.params for cell in folded)) and not (each_run or job.gate)
        marks = choice and any(cell.pareto_optimal is False for cell in folded)
        for row, (cell, _) in zip(rows, timed, strict=True):
            accuracy = cell.metrics.get("top1_percent")
            row += [accuracy and f"{accuracy.median:.4g}%", "*" if marks and cell.pareto_optimal else ""]
        yield t.table([*headings, ">median ms", ">spread", ">p99 ms", ">queries/s", ">samples/s", ">top-1", ""], rows)
        yield from [f"* No other point of its {by or 'device'} is better in both latency and throughput."] * marks
    if names:
        rows = [[*head, *_figures(cell, runs[cell.runs[0]], names)] for cell, head in heads if not cell.latency_ms]
        yield from [""] if timed else []
        yield t.table([*headings, f">{names[0]}", ">spread", *(f">{name}" for name in names[1:])], rows)
    yield from notes(job.runs)
    yield from (f"Explained in: benchfleet show {id[:8]}" for id in job.explanations[-3:])
    first = next((run for run in job.runs if run.state == "succeeded"), None)
    if first and len(devices) == 1 and not (by or each_run or job.gate or brief):
        yield ""
        yield from run_view(first)
    yield from checks_view(job.cells)


def metric_columns(folded: list[Cell]) -> list[str]:
    """For the cells that have no latency: the figure that each leads with, and its wall time."""
    named = [list(cell.metrics) for cell in folded if cell.metrics and not cell.latency_ms]
    return list(dict.fromkeys([*(each[0] for each in named), *("wall_s" for each in named if "wall_s" in each)]))


def _head(cell: Cell, runs: list[Run], with_device: bool) -> list[object]:
    which = (
        runs[0].id[:8]
        if len(runs) == 1
        else t.text(f"{cell.succeeded} of {len(runs)}", "" if cell.succeeded == len(runs) else "red")
    )
    return [t.point(cell.case, cell.params), (cell.device or "(any)") if with_device else "", which]


def spread(figure: Spread | None) -> str:
    return "" if figure is None or figure.spread_percent is None else f"{figure.spread_percent:.1f}%"


def _figures(cell: Cell, first: Run, names: list[str]) -> list[object]:
    lead, *rest = (t.number(cell.metrics[name].median) if name in cell.metrics else "" for name in names)
    return [lead if cell.metrics else t.state(first.state), spread(cell.metrics.get(names[0])), *rest]


def _times(cell: Cell, first: Run) -> list[object]:
    if not cell.latency_ms:
        return [t.state(first.state), "", "", "", ""]
    rest = [t.number(each.median) if each else "" for each in (cell.p99_ms, cell.throughput_qps, cell.samples_per_s)]
    return [t.number(cell.latency_ms.median), spread(cell.latency_ms), *rest]


def _trim(rows: list[list[object]]) -> list[list[object]]:
    """One throughput column is enough where they agree, or where room is short and all rows have samples a second."""
    if all(row[-1] in ("", row[-2]) for row in rows):
        return [[*row[:-1], ""] for row in rows]
    if any(row[1] for row in rows) and all(row[-1] or not row[-2] for row in rows):
        return [[*row[:-2], "", row[-1]] for row in rows]
    return rows


def notes(runs: list[Run]) -> Lines:
    """Failures by cause, then warnings by kind."""
    failures, warnings = defaultdict(list), defaultdict(list)
    for run in runs:
        if run.error:
            failures[run.error].append(run)
        for warning in run.warnings:
            own_figures = warning.code not in ("dim_defaulted", "dim_ignored", "non_finite_output")
            warnings[warning.code, "" if own_figures else warning.message].append((run, warning.message))
    rows = [
        (t.text(f"{error.fault} fault", "red"), _about(failed, runs) + error.message)
        for error, failed in failures.items()
    ][:NOTES_SHOWN]
    if len(failures) > NOTES_SHOWN:
        rows.append((Text(), f"... and {len(failures) - NOTES_SHOWN} other causes; --json has them all"))
    lost = defaultdict(list)
    for run in runs:
        for line in lost_attempts(run):
            lost[line].append(run)
    rows += [(t.text("attempt", "yellow"), _about(some, runs) + said) for said, some in lost.items()][:NOTES_SHOWN]
    for (code, _), found in list(warnings.items())[:NOTES_SHOWN]:
        rows.append((t.text(code, "yellow"), _about([run for run, _ in found], runs) + found[0][1]))
    if rows:
        yield ""
        yield t.table(["", ""], rows)


def _about(some: list[Run], runs: list[Run]) -> str:
    if len(runs) == 1:
        return ""
    device = some[0].device if any(run.device != runs[0].device for run in runs) else None
    first = " ".join(filter(None, [some[0].id[:8], device, t.point(some[0].case, some[0].params)]))
    return f"{first} and {t.count(len(some) - 1, 'other run')}: " if some[1:] else f"{first}: "


def phase_rows(summary: Summary) -> list[list[str]]:
    phases = {
        "latency": summary.latency_ms,
        "response": summary.response_ms,
        "enqueue": summary.enqueue_ms,
        "h2d": summary.h2d_ms,
        "d2h": summary.d2h_ms,
        "compute": summary.compute_ms if summary.compute_ms != summary.latency_ms else None,
    }
    return [
        [name, *map(t.number, (s.min, s.median, s.mean, s.p90, s.p95, s.p99, s.max))] for name, s in phases.items() if s
    ]


def totals(summary: Summary) -> str:
    samples = f", {t.number(summary.samples_per_s)} samples/s" if summary.samples_per_s else ""
    counted = "" if summary.iterations is None else f"{t.count(summary.iterations, 'iteration')} in "
    missed = "" if summary.missed_deadlines is None else f"; {t.count(summary.missed_deadlines, 'missed deadline')}"
    return f"{counted}{summary.walltime_s:.3g} s: {t.number(summary.throughput_qps)} queries/s{samples}{missed}"


def run_view(run: Run) -> Lines:
    about = "  ".join(filter(None, [t.point(run.case, run.params), run.device, _engine(run)]))
    yield Text.assemble(t.text(f"run {run.id[:8]}  ", "bold"), t.state(run.state), t.text(f"  {about}"))
    if summary := run.summary:
        yield ""
        yield t.table(
            ["", ">min", ">median", ">mean", ">p90", ">p95", ">p99", ">max"],
            [[f"{name} ms", *rest] for name, *rest in phase_rows(summary)],
        )
        yield totals(summary)
    metrics = {name: each for name, each in run.metrics.items() if not name.startswith("profile_")}
    if metrics and summary:
        yield t.text(", ".join(_metric(*each) for each in metrics.items()))
    elif metrics:
        yield ""
        yield t.table(["", ">", ""], [(name, t.number(each.value), each.unit) for name, each in metrics.items()])
    if summary and summary.cores:
        yield ""
        yield _cores(summary.cores)
    if run.histogram and sum(run.histogram.counts) >= 10:
        yield ""
        yield _histogram(run.histogram)
    if run.time_windows:
        yield ""
        yield _course(run.time_windows)
    if run.profile:
        yield ""
        yield from _layers(run)


def _cores(cores: dict[str, CoreSummary]) -> RenderableType:
    rows = [
        (
            name,
            f"{core.iterations:,}",
            t.number(core.throughput_qps),
            t.number(core.latency_ms.median),
            core.compute_ms and t.number(core.compute_ms.median),
        )
        for name, core in cores.items()
    ]
    return t.table(["core", ">frames", ">frames/s", ">host ms", ">device ms"], rows)


def _course(course: list[Window]) -> RenderableType:
    rows = [
        (
            f"{each.start_s:,.0f} s",
            *map(t.number, (each.median_ms, each.max_ms)),
            *(value and f"{value:,.4g}" for value in (each.clock_mhz, each.temperature_c, each.power_w)),
        )
        for each in course
    ]
    return t.table([">from", ">median ms", ">max ms", ">MHz", ">C", ">W"], rows)


def _engine(run: Run) -> str:
    provider = str(run.conditions.get("provider", "")).removesuffix("ExecutionProvider")
    return " ".join(filter(None, [run.engine, run.conditions.get("engine_version"), provider and f"({provider})"]))


def _histogram(histogram: Histogram) -> RenderableType:
    bins = [(f"{t.number(edge)} ms", count) for edge, count in zip(histogram.edges_ms, histogram.counts, strict=False)]
    if histogram.above:
        bins.append((f"> {t.number(histogram.edges_ms[-1])} ms", histogram.above))
    bar, most = "█" if t.console().encoding.startswith("utf") else "#", max(histogram.counts)
    rows = [(label, f"{count:,}", t.text(bar * math.ceil(BAR * count / most), "cyan")) for label, count in bins]
    return t.table([">from", ">count", ""], rows)


def _layers(run: Run) -> Lines:
    layers = sorted(run.profile or [], key=lambda layer: -layer.mean_ms)
    rows = [
        (
            t.tail(each.name, 42),
            (each.type or "")[:18],
            t.number(each.mean_ms),
            f"{each.percent:.1f}%",
        )
        for each in layers[:LAYERS_SHOWN]
    ]
    yield t.table([f"slowest layers of {len(layers)}", "type", ">mean ms", ">share"], rows)
    if "profile_latency_ms" not in run.metrics:
        whole = sum(layer.mean_ms for layer in layers)
        yield f"The layers add up to {t.number(whole)} ms. Profiling changes them, so that is not the latency."
        return
    whole, rest = run.metrics["profile_latency_ms"].value, run.metrics["profile_unaccounted_ms"].value
    yield f"A profiled inference took {t.number(whole)} ms; {100 * rest / (whole or 1):.1f}% of that is in no layer."


def _metric(name: str, metric: Metric) -> str:
    bare = name.removesuffix("_" + metric.unit.lower().replace("%", "percent"))
    return f"{bare.replace('_', ' ')} {t.number(metric.value)} {metric.unit}"


def condition_rows(conditions: dict[str, Any]) -> list[tuple[str, str]]:
    def shown(name: str, value: object) -> str:
        return (
            ", ".join(f"{key}={t.value(item, name)}" for key, item in value.items())
            if isinstance(value, dict)
            else t.value(value)
        )

    return [(key, shown(key, value)) for key, value in conditions.items() if value not in (None, {}, [])]


def conditions_view(run: Run) -> Lines:
    rows = condition_rows(run.conditions)
    if any(each.state not in ("counted", "running") for each in run.attempt_log):
        for number, each in enumerate(run.attempt_log, 1):
            rows.append(
                (
                    f"attempt {number}",
                    f"{each.state} on {each.device}" + (f": {each.error.message}" if each.error else ""),
                )
            )
    if rows:
        yield ""
        yield t.table(["conditions", ""], rows)
