"""Builds the HTML report of a job: the verdict first, then the evidence."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import tomli_w

from ...analysis.launch_length import PAIR_LIMIT
from ...analysis.metrics import primary_metric, select_metric
from ...graph.cost import NOMINAL
from ...results import Cell, Job, Run, Spread
from ...results.runs import lost_attempts
from .. import budgets, comparisons, jobs
from .. import text as t
from ..conditions import condition_rows
from ..data import ReportData
from ..problems import and_others, group_warnings
from ..runs import STATS_HEADINGS, metric_rows, slowest_layers, time_rows, total_lines
from ..tones import comparison_tone, job_tone
from . import charts, frame
from .comparison import comparison_sections
from .parts import Badge, Code, HtmlTable, Section, compress, render, state_badge, table

TABLE_ROWS = 2000
CHART_ROWS = 40  # of a chart that has a row for each cell
CHART_CELLS = 2500  # of the heat map and the scatter plot
LAYERS_SHOWN = 15
PASSED_CHECKS_SHOWN = 3


@dataclass(frozen=True)
class Highlight:
    """A number on a card at the top of the report. `where` names the cell that has it."""

    title: str
    value: str
    unit: str
    where: str


def page(data: ReportData, root: str | None = None) -> str:
    """Returns the report as one self-contained file; or with `root`, as a page of the dashboard at that URL."""
    job, runs = data.job, data.detailed
    run_views = [render("sections.html", sections=list(_run_sections(data, run)), level=3) for run in runs]
    chosen = next((number for number, run in enumerate(runs) if run.id == data.chosen), 0)
    sections = [
        *waiting_sections(job),
        *failure_sections(data, root),
        *budget_sections(job),
        _warnings_section(job),
        *(comparison_sections(data.comparison, data.diff) if data.comparison else []),
        *_cell_sections(data),
        _searches_section(job, root),
    ]
    return frame.page(
        f"{job.name}, run {job.runs[0].id[:8]}" if data.part_of else job.name,
        job.id[:8],
        frame.about(job) + ([data.comparison.caveat] if data.comparison and data.comparison.caveat else []),
        verdict(data),
        sections,
        root,
        highlights=[] if job.gate else list(_highlights(job)),
        runs=[(run.id[:8], f"{_where(run)} · {run.id[:8]}") for run in runs],
        chosen=runs[chosen].id[:8] if runs else None,
        runs_left_out=job.counts.get("succeeded", 0) - sum(run.state == "succeeded" for run in runs),
        first_view=run_views[chosen] if run_views else "",
        run_views=compress(run_views) if len(run_views) > 1 else "",
        sections_after_runs=[
            Section("Conditions", [_shared_conditions_table(runs)], "What all the runs share.", folded=True),
            _repeat_section(job),
        ],
    )


def _where(subject: Run | Cell) -> str:
    """Names a run or cell by its sweep point and device."""
    return t.join(" ", t.point(subject.case, subject.params), subject.device)


def verdict(data: ReportData) -> Badge:
    job = data.job
    if comparison := data.comparison:
        counts = "" if job.state == "succeeded" else f". {_counts_text(job)}"
        return Badge(comparisons.headline(comparison) + counts, comparison_tone(comparison))
    checks = budgets.headline(job.cells) if any(cell.checks for cell in job.cells) else None
    if not (whole := data.part_of):
        return Badge(t.join(". ", checks, _counts_text(job)), job_tone(job))
    checks_of_all = budgets.headline(whole.cells) if any(cell.checks for cell in whole.cells) else None
    this = t.join(": ", f"This is 1 run of {len(whole.runs):,}", checks or job.state)
    tone = "warn" if job_tone(job) == "good" and job_tone(whole) != "good" else job_tone(job)
    return Badge(f"{this}. In the whole job: {t.join(', ', checks_of_all, _counts_text(whole))}", tone)


def _counts_text(job: Job) -> str:
    return ", ".join(f"{t.count(count, 'run')} {state}" for state, count in job.counts.items())


def waiting_sections(job: Job) -> Iterator[Section]:
    """Yields why the job's queued runs wait, with a row for the runs of each device."""
    queued: dict[str | None, list[Run]] = defaultdict(list)
    for run in job.runs:
        if run.state == "queued":
            queued[run.device].append(run)
    rows = [(device or "any", t.count(len(runs), "run"), runs[0].waiting) for device, runs in queued.items()]
    yield Section("Waiting", [table(["Device", "Queued", "Why the first waits"], rows[:TABLE_ROWS], wraps=True)])


def _searches_section(job: Job, root: str | None) -> Section:
    """Returns the searches that are kept with the job, or that it was a round of."""
    tagged = job.tags.get("search", "")
    searches = ({tagged: "this is one of its rounds"} if re.fullmatch("[0-9a-f]{16}", tagged) else {}) | job.searches
    rows = [(Badge(id[:8], href=f"{root}jobs/{id}" if root else ""), kind) for id, kind in searches.items()]
    return Section("Searches", [table(["", ""], rows)])


def _primary_values(job: Job) -> tuple[str, list[tuple[Cell, Spread]]]:
    """Returns the name of the job's primary metric, and each cell that has it, with its value."""
    name = primary_metric(job.runs)
    values = (
        (cell, cell.latency_ms if name == "median" else (cell.metrics | cell.generation).get(name))
        for cell in job.cells
    )
    return name, [(cell, value) for cell, value in values if value]


def _highlights(job: Job) -> Iterator[Highlight]:
    """Yields the best value of the primary metric, that cell's p99, and the greatest throughput."""
    if generating := [cell for cell in job.cells if cell.generation]:
        yield from _token_highlights(generating)
        return
    name, values = _primary_values(job)
    if not values:
        return
    metric = select_metric(name, job.runs)
    has_several = len(values) > 1
    best_cell, best = (max if metric.higher_is_better else min)(values, key=lambda pair: pair[1].median)
    if name == "median":
        title = "Fastest median" if has_several else "Median"
    else:
        title = f"Best {name}" if has_several else name
    yield Highlight(title, t.number(best.median), metric.unit, _where(best_cell))
    if p99 := best_cell.p99_ms:
        yield Highlight("Its p99" if has_several else "p99", t.number(p99.median), "ms", _where(best_cell))
    counted, rates = jobs.throughputs([cell for cell, _ in values])
    if rates and name == "median":
        rate, where = max((rate, _where(cell)) for cell, rate in rates)
        yield Highlight("Most throughput" if has_several else "Throughput", t.number(rate), f"{counted}/s", where)


def _token_highlights(cells: list[Cell]) -> Iterator[Highlight]:
    for name, title, unit, best in (
        ("ttft_ms", "Time to first token", "ms", min),
        ("prefill_tokens_per_s", "Prefill", "tokens/s", max),
        ("decode_tokens_per_s", "Decode", "tokens/s", max),
    ):
        if values := [(cell.generation[name].median, _where(cell)) for cell in cells if name in cell.generation]:
            value, where = best(values)
            yield Highlight(f"{title}, at best" if values[1:] else title, t.number(value), unit, where)


def failure_sections(data: ReportData, root: str | None) -> Iterator[Section]:
    """Yields each failed run with its cause, and the logs that were fetched. The dashboard links to every log."""
    runs = data.job.runs

    def row(run: Run, what: Badge, cause: str) -> tuple[object, ...]:
        log = Badge("log", href=f"{root}jobs/{run.id}/log") if root and run.attempts else None
        return run.id[:8], what, _where(run), cause, log

    failures = [row(run, Badge(f"{run.error.fault} fault", "bad"), run.error.message) for run in runs if run.error]
    failures += [row(run, Badge("attempt", "warn"), attempt) for run in runs for attempt in lost_attempts(run)]
    logs = [Code(text, f"The end of run {id[:8]}'s log") for id, text in data.logs.items() if text.strip()]
    note = f"The first {TABLE_ROWS:,} of {len(failures):,}." if failures[TABLE_ROWS:] else ""
    listed = table(["Run", "", "Where", "Cause", "Log"], failures[:TABLE_ROWS], wraps=True)
    yield Section("Failures", [listed, *logs], note)
    damaged = [(_where(run), data.damaged[run.id]) for run in runs if run.id in data.damaged]
    note = "Their figures are shown, from the index. Their charts may be missing."
    yield Section("Damaged journals", [table(["Where", "Cause"], damaged[:TABLE_ROWS])], note)


def budget_sections(job: Job) -> Iterator[Section]:
    """Yields the checks that failed with the few that passed most narrowly, and then the others, folded."""
    checks = budgets.ranked_checks(job.cells)[:TABLE_ROWS]
    rows = [
        (
            Badge(budgets.status(check), "good" if check.ok else "bad"),
            budgets.budget(check),
            budgets.outcome(check),
            _where(cell),
        )
        for cell, check in checks
    ]
    headings = ["", "Budget", ">Worst run", "Where"]
    shown = sum(not check.ok for _, check in checks) + PASSED_CHECKS_SHOWN
    yield Section("Budgets", [table(headings, rows[:shown])], "The worst first.")
    yield Section("Budgets with more room", [table(headings, rows[shown:])], folded=True)


def _warnings_section(job: Job) -> Section:
    rows = []
    for warning in group_warnings(job.runs):
        prefix = f"{_where(warning.runs[0])}{and_others(warning.runs)}: " if len(job.runs) > 1 else ""
        rows.append((Badge(warning.code, "warn"), prefix + warning.message))
    return Section("Warnings", [table(["", ""], rows)])


def _cell_sections(data: ReportData) -> Iterator[Section]:
    """Yields the charts and the table that set a job's cells side by side."""
    job = data.job
    name, values = _primary_values(job)
    if 1 < len(values) <= CHART_CELLS and not job.gate:
        metric = select_metric(name, job.runs)
        peer = "device at that point" if len({cell.device for cell, _ in values}) > 1 else "point"
        note = f"{name.replace('median', 'Median')}, {metric.unit}. The warmer, the further behind the best {peer}."
        yield Section("Devices by points", [charts.heat_map(values, metric.unit, metric.higher_is_better)], note)
    if len(job.cells) > 1 or len(job.runs) > 1:
        limit = f", for the first {TABLE_ROWS:,} cells" if len(job.cells) > TABLE_ROWS else ""
        yield Section("Results", [results_table(job)], f"Medians over each cell's runs{limit}.")
    if len(boxes := list(_median_run_boxes(data))) > 1:
        note = "Each cell's middle run. The box holds half, the whisker ends at p99, and the dot is the slowest."
        if len(boxes) > CHART_ROWS:
            boxes = sorted(boxes, key=lambda box: -box.stats.max / (box.stats.median or 1))[:CHART_ROWS]
            note += f" These are the {CHART_ROWS} cells with the longest tails."
        yield Section("Latency distributions", [charts.box_plot(boxes)], note)
    rated = [cell for cell in job.cells if cell.pareto_optimal is not None]
    if len({t.point(cell.case, cell.params) for cell in rated}) > 1 and not job.gate:
        note = "Up and to the left is better. No other point of its device beats a filled one in both."
        yield Section("Latency against throughput", [charts.trade_off(rated[:CHART_CELLS])], note)


def _median_run_boxes(data: ReportData) -> Iterator[charts.Box]:
    """Yields for each cell the latency distribution of its median run, among those that have a trace."""
    summaries = {run.id: run.summary for run in data.job.runs if run.summary and run.id in data.traces}
    for cell in data.job.cells:
        if ids := sorted((id for id in cell.runs if id in summaries), key=lambda id: summaries[id].latency_ms.median):
            id = ids[len(ids) // 2]
            yield charts.Box(_where(cell), summaries[id].latency_ms, data.traces[id].quartiles_ms)


def results_table(job: Job) -> HtmlTable | None:
    metrics = [name for name in [*jobs.metric_columns(job.cells), "top1_percent"] if name != "samples_per_s"]
    is_one_success_each = job.counts.get("succeeded") == len(job.cells) == len(job.runs)

    def run_count(cell: Cell) -> Badge:
        return Badge(f"{cell.succeeded} of {len(cell.runs)}", "" if cell.succeeded == len(cell.runs) else "bad")

    rows = [
        (
            t.point(cell.case, cell.params),
            cell.device,
            "" if is_one_success_each else run_count(cell),
            *jobs.token_columns(cell),
            *jobs.median_columns(cell, metrics),
            jobs.spread_text(cell.latency_ms),
        )
        for cell in job.cells[:TABLE_ROWS]
    ]
    numeric = "Median ms", "p99 ms", "Queries/s", "Samples/s", *metrics, "Spread"
    return table(["Point", "Device", ">Runs", *jobs.TOKEN_HEADINGS, *(f">{heading}" for heading in numeric)], rows)


def _run_sections(data: ReportData, run: Run) -> Iterator[Section]:
    """Yields the sections that show one run in detail."""
    if run.state != "succeeded":
        cause = run.error.message if run.error else run.waiting
        yield Section("Summary", [state_badge(run.state), cause, Code(data.logs.get(run.id) or "It printed nothing.")])
        return
    yield Section("Summary", [table(["ms", *STATS_HEADINGS], time_rows(run))], "; ".join(total_lines(run)))
    if trace := data.traces.get(run.id):
        if trace.by_token:
            note = "Over all requests. Depth is the number of tokens in the cache. The first token is left out."
            yield Section("Time for each token", [charts.by_depth(trace.by_token, _first_depth(run))], note)
        note = f"{t.count(trace.above, 'iteration')} beyond p99 left out." if trace.above else ""
        yield Section("Distribution", [charts.histogram(trace)], note)
        note = "Each stretch of the run shows its median and its slowest iteration."
        yield Section("Over time", [charts.over_time(trace)], note if trace.max_ms != trace.median_ms else "")
    if run.profile:
        slowest = slowest_layers(run, LAYERS_SHOWN)
        percent = sum(layer.percent for layer in slowest)
        note = (
            f"{len(slowest)} of {len(run.profile)}, with {percent:.0f}% of the layers' time. "
            "Profiling slows them, so their sum is not the latency."
        )
        yield Section("Slowest layers", [charts.layer_times(slowest)], note)
    if roofline := data.rooflines.get(run.id):
        peaks = roofline.ceilings
        chart = charts.roofline(roofline.layers, peaks)
        warning = Badge("These ceilings are not this device's. Run `benchfleet ceilings` first.", "warn")
        parts = [warning if chart and peaks is NOMINAL else None, chart]
        yield Section("Roofline", parts, f"Ceilings: {peaks.source}.")
    yield Section("Metrics", [table(["", ">", ""], metric_rows(run.metrics))])
    if len(data.detailed) > 1:
        yield Section("This run's conditions", [_shared_conditions_table([run])], folded=True)


def _first_depth(run: Run) -> int:
    """Returns the length of the decoder's prompt, which for a text encoder's is not the request's."""
    return int(run.conditions["shapes"]["prompt"][1])


def _shared_conditions_table(runs: list[Run]) -> HtmlTable | None:
    runs = [run for run in runs if run.state == "succeeded"]
    first = runs[0].conditions if runs else {}
    shared = {key: value for key, value in first.items() if all(run.conditions.get(key) == value for run in runs)}
    return table(["", ""], condition_rows(shared))


def _repeat_section(job: Job) -> Section:
    """Returns the command that repeats the job, with the specs that it needs."""
    title = "To repeat it"
    if "imported" in job.spec:
        return Section(title, [Code(shlex.join(["benchfleet", "import", *job.spec["imported"]]))])
    if not (config := job.gate):
        if "a" in job.spec:  # one run of a comparison
            return Section(title)
        note = f"Save job.toml, or fetch it with: benchfleet export {job.id[:8]} --format spec"
        return Section(title, [Code("benchfleet run job.toml"), Code(tomli_w.dumps(job.spec), "job.toml")], note)
    command = ["benchfleet", "compare", "a.toml", "b.toml", "--metric", config.metric]
    command += ["--margin", f"{100 * config.margin:g}%"]
    if not any(PAIR_LIMIT in run.conditions for run in job.runs):
        command += ["--pairs", str(config.pairs)]
    if config.check_outputs:
        command.append("--check-outputs")
    if config.inconclusive:
        command += ["--inconclusive", config.inconclusive]
    specs = [Code(tomli_w.dumps(job.spec[side]), f"{side}.toml") for side in "ab"]
    return Section(title, [Code(shlex.join(command)), *specs])
