"""The report of a job: the answer first, then the evidence."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator

import tomli_w

from benchfleet_protocol import __version__

from ...analysis.metrics import primary_metric, select_metric
from ...graph.cost import NOMINAL
from ...results import Cell, Job, Run, Spread
from ...results.comparison import CellComparison
from ...results.runs import lost_attempts
from .. import budgets, comparisons, jobs
from .. import text as t
from ..data import ReportData
from . import charts
from .parts import TONES, Badge, Code, HtmlTable, Section, packed, render, state, table

ROWS, BOXES, LAYERS, HEAT = 2000, 40, 15, 2500


def page(data: ReportData, root: str | None = None) -> str:
    """One file; or with `root`, a page of the dashboard that is served there."""
    job, runs = data.job, data.detailed
    views = [render("sections.html", sections=list(_of_run(data, run)), level=3) for run in runs]
    return render(
        "report.html",
        root=root,
        job=job,
        version=__version__,
        answer=_answer(data),
        highlights=list(_highlights(job)) if not job.gate else [],
        before=[*_doubts(job, data.damaged), *_of_comparison(data), *_of_cells(data)],
        runs=[f"{_where(run)} · {run.id[:8]}" for run in runs],
        left_out=job.counts.get("succeeded", 0) - len(runs),
        first=views[0] if views else "",
        views=packed(views) if views[1:] else "",
        after=[Section("Conditions", [_conditions(runs)], "What all the runs share.", True), _repeating(job)],
    )


def _where(each: Run | Cell) -> str:
    return " ".join(filter(None, [t.point(each.case, each.params), each.device]))


def _tone(verdict: str, cells: list[CellComparison]) -> str:
    if verdict == "slower" or any(cell.outputs_agree is False for cell in cells):
        return "bad"
    return "warn" if any(cell.outputs_inconclusive for cell in cells) else TONES[verdict]


def _answer(data: ReportData) -> Badge:
    job, comparison = data.job, data.comparison
    if comparison:
        return Badge(comparisons.headline(comparison), _tone(comparison.verdict, comparison.cells))
    counts = ", ".join(f"{t.count(count, 'run')} {name}" for name, count in job.counts.items())
    if any(cell.checks for cell in job.cells):
        broken = any(not check.ok for cell in job.cells for check in cell.checks)
        return Badge(f"{budgets.headline(job.cells)}. {counts}", "bad" if broken else TONES[job.state])
    return Badge(counts, TONES[job.state])


def _led(job: Job) -> tuple[str, list[tuple[Cell, Spread]]]:
    """The figure that the job goes by, and the cells that have it."""
    name = primary_metric(job.runs)
    found = ((cell, cell.latency_ms if name == "median" else cell.metrics.get(name)) for cell in job.cells)
    return name, [(cell, each) for cell, each in found if each]


def _highlights(job: Job) -> Iterator[tuple[str, str, str, str]]:
    """Each is a title, a figure, its unit and where it was had."""
    name, led = _led(job)
    chosen, several = select_metric(name, job.runs), len(led) > 1
    if led:
        cell, best = (max if chosen.higher_is_better else min)(led, key=lambda each: each[1].median)
        title = ("Fastest median" if several else "Median") if name == "median" else f"{'Best ' * several}{name}"
        yield title, t.number(best.median), chosen.unit, _where(cell)
        if cell.p99_ms:
            yield "Its p99" if several else "p99", t.number(cell.p99_ms.median), "ms", _where(cell)
    by_samples = all(cell.samples_per_s for cell, _ in led)
    rates = [
        (each.median, _where(cell))
        for cell, _ in led
        if (each := cell.samples_per_s if by_samples else cell.throughput_qps)
    ]
    if rates and name == "median":
        unit = "samples/s" if by_samples else "queries/s"
        yield "Most throughput" if several else "Throughput", t.number(max(rates)[0]), unit, max(rates)[1]


def _doubts(job: Job, damaged: dict[str, str]) -> Iterator[Section]:
    failures, warnings = defaultdict(list), defaultdict(list)
    for run in job.runs:
        if run.error:
            failures[run.error].append(run)
        for warning in run.warnings:
            warnings[warning.code].append((run, warning.message))

    def which(runs: list[Run]) -> str:
        return _where(runs[0]) + (f" and {t.count(len(runs) - 1, 'other run')}" if runs[1:] else "")

    failed = [(Badge(f"{error.fault} fault", "bad"), which(runs), error.message) for error, runs in failures.items()]
    failed += [(Badge("attempt", "warn"), _where(run), said) for run in job.runs for said in lost_attempts(run)]
    yield Section("Failures", [table(["", "Where", "Cause"], failed[:ROWS])])
    lacking = [(_where(run), damaged[run.id]) for run in job.runs if run.id in damaged]
    note = "Their figures are shown, from the index. Their charts may be missing."
    yield Section("Damaged journals", [table(["Where", "Cause"], lacking[:ROWS])], note)
    checks = [
        (state("ok" if check.ok else "FAIL"), budgets.budget(check), budgets.outcome(check), _where(cell))
        for cell, check in budgets.ranked(job.cells)[:ROWS]
    ]
    headings, shown = ["", "Budget", ">Worst run", "Where"], sum(row[0].tone == "bad" for row in checks) + 3
    yield Section("Budgets", [table(headings, checks[:shown])], "The worst first.")
    yield Section("Budgets with more room", [table(headings, checks[shown:])], folded=True)
    warned = [
        (Badge(code, "warn"), f"{which([run for run, _ in found])}: {found[0][1]}" if job.runs[1:] else found[0][1])
        for code, found in warnings.items()
    ]
    yield Section("Warnings", [table(["", ""], warned)])


def _of_comparison(data: ReportData) -> Iterator[Section]:
    if not (comparison := data.comparison):
        return
    rows = [
        (
            Badge(comparisons.answer(cell), _tone(cell.verdict, [cell])),
            comparisons.where(cell),
            comparisons.evidence(cell),
            cell.note,
        )
        for cell in comparison.cells[:ROWS]
    ]
    parts = [charts.intervals(comparison, BOXES), table(["Change", "Where", "Evidence", "Note"], rows)]
    yield Section("Intervals against the margin", parts, "A cell passes if its whole interval is under the margin.")
    yield Section("What differs", [table(["Condition", "A", "B", "On"], comparisons.changed_conditions(comparison))])
    worst = comparison.cells[0]
    if worst.layers:
        parts = [charts.layer_changes(worst.layers[:LAYERS]), table(*comparisons.layer_table(worst, LAYERS))]
        note = f"On {comparisons.where(worst)}. A grey bar's interval over the pairs includes 0, so it may be noise."
        yield Section("Layer time changes", parts, note)
    if (diff := data.diff) and diff.values[1:] and diff.first_changed:
        note = (
            f"From one pair on {comparisons.where(worst)}. Red is out of tolerance. Errors add up, so the first such "
        )
        note += "tensor need not be the cause: `benchfleet explain` finds that."
        yield Section("Error by depth", [charts.error_by_depth(diff.values)], note)


def _of_cells(data: ReportData) -> Iterator[Section]:
    job, runs = data.job, {run.id: run for run in data.job.runs}
    name, led = _led(job)
    if 1 < len(led) <= HEAT and not job.gate:
        chosen, among = (
            select_metric(name, job.runs),
            "device at that point" if len({cell.device for cell, _ in led}) > 1 else "point",
        )
        note = f"{name.replace('median', 'Median')}, {chosen.unit}. The warmer, the further behind the best {among}."
        yield Section("Devices by points", [charts.heat_map(led, chosen.unit, chosen.higher_is_better)], note)
    if job.cells[1:] or job.runs[1:]:
        note = f"Medians over each cell's runs{f', for the first {ROWS:,} cells' * (len(job.cells) > ROWS)}."
        yield Section("Results", [_results(job)], note)

    typical = []
    for cell in job.cells:
        own = [(summary.latency_ms, id) for id in cell.runs if id in data.traces and (summary := runs[id].summary)]
        if own:
            stats, id = sorted(own, key=lambda each: each[0].median)[len(own) // 2]
            typical.append((_where(cell), stats, data.traces[id]))
    if typical[1:]:
        note = "Each cell's middle run. The box holds half, the whisker ends at p99, and the dot is the slowest."
        if typical[BOXES:]:
            typical = sorted(typical, key=lambda each: -each[1].max / (each[1].median or 1))[:BOXES]
            note += f" These are the {BOXES} cells with the longest tails."
        yield Section("Latency distributions", [charts.boxes(typical)], note)
    rated = [cell for cell in job.cells if cell.pareto_optimal is not None]
    if len({t.point(cell.case, cell.params) for cell in rated}) > 1 and not job.gate:
        note = "Up and to the left is better. No other point of its device beats a filled one in both."
        yield Section("Latency against throughput", [charts.trade_off(rated[:HEAT])], note)


def _results(job: Job) -> HtmlTable | None:
    names = [name for name in [*jobs.metric_columns(job.cells), "top1_percent"] if name != "samples_per_s"]
    counted = job.counts.get("succeeded") != len(job.cells) or len(job.runs) != len(job.cells)
    rows = [
        (
            t.point(cell.case, cell.params),
            cell.device,
            Badge(f"{cell.succeeded} of {len(cell.runs)}", "" if cell.succeeded == len(cell.runs) else "bad")
            if counted
            else "",
            *(
                each and t.number(each.median)
                for each in (
                    cell.latency_ms,
                    cell.p99_ms,
                    cell.throughput_qps,
                    cell.samples_per_s,
                    *map(cell.metrics.get, names),
                )
            ),
            jobs.spread(cell.latency_ms),
        )
        for cell in job.cells[:ROWS]
    ]
    figures = "Runs", "Median ms", "p99 ms", "Queries/s", "Samples/s", *names, "Spread"
    return table(["Point", "Device", *(f">{each}" for each in figures)], rows)


def _of_run(data: ReportData, run: Run) -> Iterator[Section]:
    if summary := run.summary:
        headings = ["ms", *(f">{each}" for each in ("min", "median", "mean", "p90", "p95", "p99", "max"))]
        yield Section("Summary", [table(headings, jobs.phase_rows(summary))], jobs.totals(summary))
    if outline := data.traces.get(run.id):
        beyond = f"{t.count(outline.above, 'iteration')} beyond p99 left out." if outline.above else ""
        yield Section("Distribution", [charts.histogram(outline)], beyond)
        folded = "Each stretch of the run shows its median and its slowest iteration." * (
            outline.max_ms != outline.median_ms
        )
        yield Section("Over time", [charts.over_time(outline)], folded)
    if run.profile:
        slowest = sorted(run.profile, key=lambda layer: -layer.mean_ms)[:LAYERS]
        share = sum(each.percent for each in slowest)
        note = f"{len(slowest)} of {len(run.profile)}, with {share:.0f}% of the layers' time."
        yield Section(
            "Slowest layers", [charts.layers(slowest)], f"{note} Profiling slows them, so their sum is not the latency."
        )
    if roofline := data.rooflines.get(run.id):
        ceilings = roofline.ceilings
        nominal = Badge("These ceilings are not this device's. Run `benchfleet ceilings` first.", "warn")
        chart = charts.roofline(roofline.layers, ceilings)
        yield Section(
            "Roofline", [nominal if chart and ceilings is NOMINAL else None, chart], f"Ceilings: {ceilings.source}."
        )
    yield Section(
        "Metrics",
        [table(["", ">", ""], [(name, t.number(each.value), each.unit) for name, each in run.metrics.items()])],
    )
    if data.detailed[1:]:
        yield Section("This run's conditions", [_conditions([run])], folded=True)


def _conditions(runs: list[Run]) -> HtmlTable | None:
    first = runs[0].conditions if runs else {}
    shared = {key: value for key, value in first.items() if all(run.conditions.get(key) == value for run in runs)}
    return table(["", ""], jobs.condition_rows(shared))


def _repeating(job: Job) -> Section:
    if "imported" in job.spec:
        return Section("To repeat it", [Code(shlex.join(["benchfleet", "import", *job.spec["imported"]]))])
    if not (gate := job.gate):
        return Section(
            "To repeat it",
            [Code("benchfleet run job.toml"), Code(tomli_w.dumps(job.spec), "job.toml")],
            f"Save job.toml, or fetch it with: benchfleet export {job.id[:8]} --format spec",
        )
    flags = ["--metric", gate.metric, "--margin", f"{100 * gate.margin:g}%", "--pairs", json.dumps(gate.pairs)]
    flags += ["--check-outputs"] * gate.check_outputs + (
        ["--inconclusive", gate.inconclusive] if gate.inconclusive else []
    )
    specs = [Code(tomli_w.dumps(job.spec[side]), f"{side}.toml") for side in "ab"]
    return Section("To repeat it", [Code(shlex.join(["benchfleet", "compare", "a.toml", "b.toml", *flags])), *specs])
