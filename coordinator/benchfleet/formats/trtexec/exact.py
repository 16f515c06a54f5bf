"""Keeps the more exact of two figures, where both the log and an exported file give one."""

from dataclasses import astuple, replace

from ...results import LayerTime, Stats, Summary

# Their times are differences of stamps, whose six digits may leave nothing of them.
_FROM_STAMPS = "enqueue_ms", "end_to_end_ms"


def _agrees(computed: float, printed: float) -> bool:
    return f"{computed:.6g}" == f"{printed:.6g}"


def _figure(computed: float | None, printed: float | None, scale: int = 1) -> float | None:
    """A computed figure stands where it only adds digits to the printed one."""
    is_as_good = printed is None or (computed is not None and _agrees(computed * scale, printed * scale))
    return computed if is_as_good else printed


def _stats(computed: Stats | None, printed: Stats | None, from_stamps: bool) -> Stats | None:
    if not (computed and printed):
        return computed or printed
    chosen = Stats(*map(_figure, astuple(computed), astuple(printed)))  # type: ignore[arg-type]
    return printed if from_stamps and chosen != computed else chosen


def summary(computed: Summary, printed: Summary, batch: int) -> Summary:
    """Joins the summary of the exported times with the printed one, of the same queries."""
    phases = {
        phase: _stats(getattr(computed, phase), getattr(printed, phase), phase in _FROM_STAMPS)
        for phase in ("latency_ms", "h2d_ms", "compute_ms", "d2h_ms", *_FROM_STAMPS)
    }
    totals = {
        name: _figure(getattr(computed, name), getattr(printed, name), scale)
        for name, scale in (("walltime_s", 1), ("total_compute_s", 1), ("throughput_qps", batch))
    }
    return replace(computed, **phases, **totals)  # type: ignore[arg-type]


def without_blurred(chosen: Summary, computed: Summary, printed: Summary) -> Summary:
    """For other queries than the log's: drops a phase whose stamps miss its printed median by over 1%."""
    pairs = {phase: (getattr(computed, phase), getattr(printed, phase)) for phase in _FROM_STAMPS}
    blurred = [phase for phase, (a, b) in pairs.items() if a and b and abs(a.median - b.median) > b.median / 100]
    return replace(chosen, **dict.fromkeys(blurred))  # type: ignore[arg-type]


def profile(exported: list[LayerTime], printed: list[LayerTime]) -> list[LayerTime]:
    """The file has six digits and the table fixed decimals, which are more for a long time."""
    by_name = {each.name: each for each in printed}

    def longer(ours: float, theirs: float | None) -> float:
        return theirs if theirs is not None and float(f"{theirs:.6g}") == ours else ours

    def joined(layer: LayerTime, row: LayerTime) -> LayerTime:
        median = row.median_ms if layer.median_ms is None else longer(layer.median_ms, row.median_ms)
        total, mean = longer(layer.total_ms, row.total_ms), longer(layer.mean_ms, row.mean_ms)
        return replace(layer, total_ms=total, mean_ms=mean, median_ms=median)

    return [joined(each, by_name.get(each.name, each)) for each in exported]
