"""Shows a job on the terminal, within 80 columns. Other formats share the columns of its table."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from ..analysis.cells import cells as fold_into_cells
from ..results import Cell, Job, Run, Spread
from ..results.jobs import BundleSource
from ..results.runs import group_name, lost_attempts
from . import text as t
from .budgets import checks_view
from .problems import and_others, group_failures, group_warnings
from .runs import run_view
from .text import Lines

PROBLEMS_SHOWN = 12
# The messages of these warnings name a dimension or a tensor. Those of the others differ only in a run's own numbers.
WARNINGS_BY_MESSAGE = "dim_defaulted", "dim_ignored", "non_finite_output"
TOKEN_HEADINGS = {
    ">TTFT ms": "ttft_ms",
    ">TPOT ms": "tpot_ms",
    ">prefill tok/s": "prefill_tokens_per_s",
    ">decode tok/s": "decode_tokens_per_s",
}


def job_view(job: Job, by: str | None = None, each_run: bool = False, brief: bool = False) -> Lines:
    """Shows a job's table, problems and budgets. If it ran on one device, it also shows its first run in detail.

    A row is a cell; or with `by`, the cells that share that label or condition; or with `each_run`, a run.
    """
    devices = {run.device for run in job.runs if run.device}
    yield _title(job, devices)
    if recovered := job.tags.get("recovered"):
        yield t.text(f"Rebuilt from its journals: {recovered}.", "yellow")
    if job.imported_from:
        yield t.text(source_text(job.imported_from))
    yield ""
    if each_run:
        cells = [cell for run in job.runs for cell in fold_into_cells([run])]
    else:
        cells = fold_into_cells(job.runs, lambda run: group_name(run, by)) if by else job.cells
    offers_choice = (brief or any(cell.params for cell in cells)) and not (each_run or job.gate)
    mark_pareto = offers_choice and any(cell.pareto_optimal is False for cell in cells)
    yield from _tables(job, cells, by or "device", with_device=bool(by) or len(devices) > 1, mark_pareto=mark_pareto)
    yield from problems_view(job.runs)
    yield from (f"Explained in: benchfleet show {id[:8]}" for id in job.explanations[-3:])
    first = next((run for run in job.runs if run.state == "succeeded"), None)
    if first and len(devices) == 1 and not (by or each_run or job.gate or brief):
        yield ""
        yield from run_view(first)
    yield from checks_view(job.cells)


def _title(job: Job, devices: set[str]) -> Text:
    details = f"  {t.count(len(job.runs), 'run')}"
    if devices:
        details += f" on {min(devices) if len(devices) == 1 else t.count(len(devices), 'device')}"
    if len(job.counts) > 1:
        details += f" ({', '.join(f'{count:,} {state}' for state, count in job.counts.items())})"
    return Text.assemble(t.text(f"job {job.id[:8]}  {job.name}  ", "bold"), t.state(job.state), t.text(details))


def _tables(job: Job, cells: list[Cell], device_heading: str, with_device: bool, mark_pareto: bool) -> Lines:
    """Shows a table of the cells that have a latency, and another of those that have only other metrics."""
    states = {run.id: run.state for run in job.runs}
    headings = ["point", device_heading, "run"]
    if generating := [cell for cell in cells if cell.generation]:
        rows = [[*_name_columns(cell, with_device), *token_columns(cell)] for cell in generating]
        yield t.table([*headings, *TOKEN_HEADINGS], rows)
        if not (cells := [cell for cell in cells if not cell.generation]):
            return
        yield ""
    metrics = metric_columns(cells)
    timed = [cell for cell in cells if cell.latency_ms or not (metrics or cell.metrics)]
    if timed:
        rows = [[*_name_columns(cell, with_device), *_latency_columns(cell, states[cell.runs[0]])] for cell in timed]
        rows = _with_one_throughput(rows)
        for row, cell in zip(rows, timed, strict=True):
            accuracy = cell.metrics.get("top1_percent")
            row += [accuracy and f"{accuracy.median:.4g}%", "*" if mark_pareto and cell.pareto_optimal else ""]
        yield t.table([*headings, ">median ms", ">spread", ">p99 ms", ">queries/s", ">samples/s", ">top-1", ""], rows)
        if mark_pareto:
            yield f"* No other point of its {device_heading} is better in both latency and throughput."
    if metrics:
        rows = [
            [*_name_columns(cell, with_device), *_other_columns(cell, states[cell.runs[0]], metrics)]
            for cell in cells
            if not cell.latency_ms
        ]
        if timed:
            yield ""
        yield t.table([*headings, f">{metrics[0]}", ">spread", *(f">{name}" for name in metrics[1:])], rows)


def metric_columns(cells: list[Cell]) -> list[str]:
    """Returns the metrics to show for the cells that have no latency: the primary one of each, and the wall time."""
    untimed = [cell for cell in cells if cell.metrics and not (cell.latency_ms or cell.generation)]
    names = [next(iter(cell.metrics)) for cell in untimed]
    if any("wall_s" in cell.metrics for cell in untimed):
        names.append("wall_s")
    return list(dict.fromkeys(names))


def _median_text(spread: Spread | None) -> str:
    return t.number(spread.median) if spread else ""


def spread_text(spread: Spread | None) -> str:
    return t.optional(spread.spread_percent if spread else None, "{:.1f}%")


def median_columns(cell: Cell, metrics: list[str]) -> list[str]:
    """Returns the medians of a cell's latency, p99, queries a second, samples a second, and then of `metrics`."""
    spreads = cell.latency_ms, cell.p99_ms, cell.throughput_qps, cell.samples_per_s, *map(cell.metrics.get, metrics)
    return [_median_text(spread) for spread in spreads]


def source_text(source: BundleSource) -> str:
    exported = f"which {source.exported_by} exported on {source.host} at {t.timestamp(source.exported_at)} UTC"
    return f"Imported by {source.imported_by} from {source.file}, {exported}."


def token_columns(cell: Cell) -> list[str]:
    """Returns a cell's columns of `TOKEN_HEADINGS`, which are empty unless it generated tokens."""
    return [_median_text(cell.generation.get(name)) for name in TOKEN_HEADINGS.values()]


def throughputs(cells: Sequence[Cell]) -> tuple[str, list[tuple[Cell, float]]]:
    """Returns what to count, "samples" if all cells have them or else "queries", and each cell's rate of that."""
    by_samples = all(cell.samples_per_s for cell in cells)
    rates = [(cell, cell.samples_per_s if by_samples else cell.throughput_qps) for cell in cells]
    return "samples" if by_samples else "queries", [(cell, rate.median) for cell, rate in rates if rate]


def _name_columns(cell: Cell, with_device: bool) -> list[object]:
    """Returns a cell's point, its device, and its only run's id or how many of its runs succeeded."""
    if len(cell.runs) == 1:
        runs = t.text(cell.runs[0][:8])
    else:
        runs = t.text(f"{cell.succeeded} of {len(cell.runs)}", "" if cell.succeeded == len(cell.runs) else "red")
    return [t.point(cell.case, cell.params), (cell.device or "(any)") if with_device else "", runs]


def _latency_columns(cell: Cell, first_run_state: str) -> list[object]:
    if not cell.latency_ms:
        return [t.state(first_run_state), "", "", "", ""]
    latency, *others = median_columns(cell, [])
    return [latency, spread_text(cell.latency_ms), *others]


def _other_columns(cell: Cell, first_run_state: str, metrics: list[str]) -> list[object]:
    primary, *others = (_median_text(cell.metrics.get(name)) for name in metrics)
    return [primary if cell.metrics else t.state(first_run_state), spread_text(cell.metrics.get(metrics[0])), *others]


def _with_one_throughput(rows: list[list[object]]) -> list[list[object]]:
    """Empties one of the last two columns, queries and samples a second, where the other is enough.

    Samples go if they equal the queries. Queries go if a device column makes room short, and all rows have samples.
    """
    if all(samples in ("", queries) for *_, queries, samples in rows):
        return [[*row[:-1], ""] for row in rows]
    has_devices = any(device for _, device, *_ in rows)
    if has_devices and all(samples or not queries for *_, queries, samples in rows):
        return [[*row[:-2], "", row[-1]] for row in rows]
    return rows


def problems_view(runs: list[Run]) -> Lines:
    """Shows the failures by cause, then the lost attempts, the queued runs, and the warnings by kind."""
    failures = group_failures(runs)
    rows = [
        (t.text(f"{error.fault} fault", "red"), _prefix(group, runs) + error.message)
        for error, group in list(failures.items())[:PROBLEMS_SHOWN]
    ]
    if len(failures) > PROBLEMS_SHOWN:
        rows.append((Text(), f"... and {len(failures) - PROBLEMS_SHOWN} other causes; --json has them all"))
    runs_by_attempt = defaultdict(list)
    for run in runs:
        for attempt in lost_attempts(run):
            runs_by_attempt[attempt].append(run)
    for attempt, group in list(runs_by_attempt.items())[:PROBLEMS_SHOWN]:
        rows.append((t.text("attempt", "yellow"), _prefix(group, runs) + attempt))
    runs_by_cause = defaultdict(list)
    for run in runs:
        if run.waiting:
            runs_by_cause[run.waiting.partition("; behind ")[0]].append(run)
    for group in list(runs_by_cause.values())[:PROBLEMS_SHOWN]:
        rows.append((t.text("waiting", "yellow"), _prefix(group, runs) + str(group[0].waiting)))
    for warning in group_warnings(runs, WARNINGS_BY_MESSAGE)[:PROBLEMS_SHOWN]:
        rows.append((t.text(warning.code, "yellow"), _prefix(warning.runs, runs) + warning.message))
    if rows:
        yield ""
        yield t.table(["", ""], rows)


def _prefix(group: list[Run], all_runs: list[Run]) -> str:
    """Names the runs that a message is about, unless there is only one run in all."""
    if len(all_runs) == 1:
        return ""
    first = group[0]
    device = first.device if any(run.device != all_runs[0].device for run in all_runs) else None
    return f"{t.join(' ', first.id[:8], device, t.point(first.case, first.params))}{and_others(group)}: "
