"""Shows one run on the terminal, within 80 columns. The HTML report shares its summary."""

import math

from rich.console import RenderableType
from rich.text import Text

from ..results import CoreSummary, Histogram, LayerTime, Metric, Run, Stats, Summary, Window
from . import text as t
from .conditions import condition_rows
from .text import Lines

LAYERS_SHOWN = 8
BAR_WIDTH = 36
STATS_HEADINGS = ">min", ">median", ">mean", ">p90", ">p95", ">p99", ">max"


def run_view(run: Run) -> Lines:
    """Shows all that a run measured: its times, metrics, cores, histogram, time windows and slowest layers."""
    details = t.join("  ", t.point(run.case, run.params), run.device, _engine_text(run))
    yield Text.assemble(t.text(f"run {run.id[:8]}  ", "bold"), t.state(run.state), t.text(f"  {details}"))
    summary = run.summary
    if rows := time_rows(run):
        yield from ("", t.table(["", *STATS_HEADINGS], [[f"{name} ms", *stats] for name, *stats in rows]))
    yield from total_lines(run)
    metrics = {name: metric for name, metric in run.metrics.items() if not name.startswith("profile_")}
    if metrics and summary:
        yield t.text(", ".join(_metric_text(name, metric) for name, metric in metrics.items()))
    elif metrics:
        yield from ("", t.table(["", ">", ""], metric_rows(metrics)))
    if summary and summary.cores:
        yield from ("", _cores_table(summary.cores))
    if run.histogram and sum(run.histogram.counts) >= 10:
        yield from ("", _histogram_table(run.histogram))
    if run.time_windows:
        yield from ("", _windows_table(run.time_windows))
    if run.profile:
        yield ""
        yield from _profile_view(run)


def conditions_view(run: Run) -> Lines:
    """Shows a run's conditions, and its attempts if any of them did not count."""
    rows = condition_rows(run.conditions)
    if any(attempt.state not in ("counted", "running") for attempt in run.attempt_log):
        for number, attempt in enumerate(run.attempt_log, 1):
            cause = f": {attempt.error.message}" if attempt.error else ""
            rows.append((f"attempt {number}", f"{attempt.state} on {attempt.device}{cause}"))
    if rows:
        yield from ("", t.table(["conditions", ""], rows))


def time_rows(run: Run) -> list[list[str]]:
    """Returns a row for each time that was measured: its name, and then the columns of `STATS_HEADINGS`."""
    times: dict[str, Stats | None] = {}
    if generation := run.generation:
        times |= {"TTFT": generation.ttft_ms, "ITL": generation.itl_ms, "TPOT": generation.tpot_ms}
    if summary := run.summary:
        times |= {
            "request" if generation else "latency": summary.latency_ms,
            "response": summary.response_ms,
            "enqueue": summary.enqueue_ms,
            "h2d": summary.h2d_ms,
            "d2h": summary.d2h_ms,
            "compute": summary.compute_ms if summary.compute_ms != summary.latency_ms else None,
        }
    return [
        [name, *map(t.number, (stats.min, stats.median, stats.mean, stats.p90, stats.p95, stats.p99, stats.max))]
        for name, stats in times.items()
        if stats
    ]


def total_lines(run: Run) -> list[str]:
    """Returns the line of a run's totals; or for one that generated tokens, its sizes and its rates."""
    if not (generation := run.generation):
        return [totals(run.summary)] if run.summary else []
    requests = f"{t.count(run.summary.iterations or 0, 'request')} of " if run.summary else ""
    sizes = f"{generation.prompt_tokens:,} prompt and {generation.new_tokens:,} new tokens, at batch {generation.batch}"
    rates = {"prefill": generation.prefill_tokens_per_s, "decode": generation.decode_tokens_per_s}
    speeds = ", ".join(f"{phase} {t.number(rate)} tokens/s" for phase, rate in rates.items() if rate)
    return [requests + sizes, *filter(None, [speeds])]


def totals(summary: Summary) -> str:
    """Returns a line of a run's iterations, wall time, throughput and missed deadlines."""
    iterations = "" if summary.iterations is None else f"{t.count(summary.iterations, 'iteration')} in "
    samples = f", {t.number(summary.samples_per_s)} samples/s" if summary.samples_per_s else ""
    missed = "" if summary.missed_deadlines is None else f"; {t.count(summary.missed_deadlines, 'missed deadline')}"
    return f"{iterations}{summary.walltime_s:.3g} s: {t.number(summary.throughput_qps)} queries/s{samples}{missed}"


def metric_rows(metrics: dict[str, Metric]) -> list[tuple[str, str, str]]:
    return [(name, t.number(metric.value), metric.unit) for name, metric in metrics.items()]


def slowest_layers(run: Run, limit: int) -> list[LayerTime]:
    return sorted(run.profile or [], key=lambda layer: -layer.mean_ms)[:limit]


def _engine_text(run: Run) -> str:
    provider = str(run.conditions.get("provider", "")).removesuffix("ExecutionProvider")
    return t.join(" ", run.engine, run.conditions.get("engine_version"), provider and f"({provider})")


def _metric_text(name: str, metric: Metric) -> str:
    name_without_unit = name.removesuffix("_" + metric.unit.lower().replace("%", "percent"))
    return f"{name_without_unit.replace('_', ' ')} {t.number(metric.value)} {metric.unit}"


def _cores_table(cores: dict[str, CoreSummary]) -> RenderableType:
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


def _windows_table(windows: list[Window]) -> RenderableType:
    rows = [
        (
            f"{window.start_s:,.0f} s",
            t.number(window.median_ms),
            t.number(window.max_ms),
            *(value and f"{value:,.4g}" for value in (window.clock_mhz, window.temperature_c, window.power_w)),
        )
        for window in windows
    ]
    return t.table([">from", ">median ms", ">max ms", ">MHz", ">C", ">W"], rows)


def _histogram_table(histogram: Histogram) -> RenderableType:
    bins = [(f"{t.number(edge)} ms", count) for edge, count in zip(histogram.edges_ms, histogram.counts, strict=False)]
    if histogram.above:
        bins.append((f"> {t.number(histogram.edges_ms[-1])} ms", histogram.above))
    block = "█" if t.supports_unicode() else "#"
    peak = max(histogram.counts)
    rows = [(label, f"{count:,}", t.text(block * math.ceil(BAR_WIDTH * count / peak), "cyan")) for label, count in bins]
    return t.table([">from", ">count", ""], rows)


def _profile_view(run: Run) -> Lines:
    layers = run.profile or []
    rows = [
        (t.tail(layer.name, 42), (layer.type or "")[:18], t.number(layer.mean_ms), f"{layer.percent:.1f}%")
        for layer in slowest_layers(run, LAYERS_SHOWN)
    ]
    yield t.table([f"slowest layers of {len(layers)}", "type", ">mean ms", ">share"], rows)
    if "profile_latency_ms" in run.metrics:
        latency_ms = run.metrics["profile_latency_ms"].value
        unaccounted_percent = 100 * run.metrics["profile_unaccounted_ms"].value / (latency_ms or 1)
        yield f"A profiled inference took {t.number(latency_ms)} ms; {unaccounted_percent:.1f}% of that is in no layer."
    else:
        total_ms = sum(layer.mean_ms for layer in layers)
        yield f"The layers add up to {t.number(total_ms)} ms. Profiling changes them, so that is not the latency."
