"""Keeps the more exact of two values, where both the log and an exported file give one."""

from dataclasses import astuple, replace

from ...results import LayerTime, Stats, Summary

# These times are differences of timestamps, which have only six digits, so rounding may leave nothing of them.
_FROM_STAMPS = "enqueue_ms", "end_to_end_ms"


def _agrees(computed: float, printed: float) -> bool:
    return f"{computed:.6g}" == f"{printed:.6g}"


def _more_exact(computed: float | None, printed: float | None, scale: int = 1) -> float | None:
    """Returns the computed value if it only adds digits to the printed one, or else the printed one."""
    is_as_good = printed is None or (computed is not None and _agrees(computed * scale, printed * scale))
    return computed if is_as_good else printed


def _stats(computed: Stats | None, printed: Stats | None, from_stamps: bool) -> Stats | None:
    if not (computed and printed):
        return computed or printed
    merged = Stats(*map(_more_exact, astuple(computed), astuple(printed)))  # type: ignore[arg-type]
    return printed if from_stamps and merged != computed else merged


def summary(computed: Summary, printed: Summary, batch: int) -> Summary:
    """Joins the summary of the exported times with the printed one, of the same queries."""
    phases = {
        phase: _stats(getattr(computed, phase), getattr(printed, phase), phase in _FROM_STAMPS)
        for phase in ("latency_ms", "h2d_ms", "compute_ms", "d2h_ms", *_FROM_STAMPS)
    }
    totals = {
        name: _more_exact(getattr(computed, name), getattr(printed, name), scale)
        for name, scale in (("walltime_s", 1), ("total_compute_s", 1), ("throughput_qps", batch))
    }
    return replace(computed, **phases, **totals)  # type: ignore[arg-type]


def without_blurred(summary: Summary, computed: Summary, printed: Summary) -> Summary:
    """Drops from `summary` each phase whose median, computed from timestamps, is over 1% off the printed one.

    It is for a summary of other queries than the log's, which the printed values cannot replace.
    """
    pairs = {phase: (getattr(computed, phase), getattr(printed, phase)) for phase in _FROM_STAMPS}
    blurred = [phase for phase, (a, b) in pairs.items() if a and b and abs(a.median - b.median) > b.median / 100]
    return replace(summary, **dict.fromkeys(blurred))  # type: ignore[arg-type]


def profile(exported: list[LayerTime], printed: list[LayerTime]) -> list[LayerTime]:
    """Joins the exported profile with the printed one, and keeps whichever time has more digits.

    The file has six digits. The table has fixed decimals, which make more digits for a long time.
    """
    by_name = {row.name: row for row in printed}

    def longer(from_file: float, from_table: float | None) -> float:
        return from_table if from_table is not None and float(f"{from_table:.6g}") == from_file else from_file

    def joined(layer: LayerTime, row: LayerTime) -> LayerTime:
        median = row.median_ms if layer.median_ms is None else longer(layer.median_ms, row.median_ms)
        total, mean = longer(layer.total_ms, row.total_ms), longer(layer.mean_ms, row.mean_ms)
        return replace(layer, total_ms=total, mean_ms=mean, median_ms=median)

    return [joined(layer, by_name.get(layer.name, layer)) for layer in exported]
