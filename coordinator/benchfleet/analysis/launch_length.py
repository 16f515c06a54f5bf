"""Chooses how long a comparison's launches measure, from one pilot run of each side. docs/compare.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from benchfleet_protocol.requests import Point

from ..results import ComparisonConfig, RunResult
from .metrics import PHASES, RATES, SHORT_NAMES, TOKEN_RATES, TOKEN_TIMES


@dataclass(frozen=True)
class Length:
    """A launch measures until it has reached both the duration and the number of iterations."""

    duration_s: float
    iterations: int


PILOT = Length(0.5, 3)
FULL = Length(3.0, 10)  # that of any other run
SHORTEST_S = 0.25
SHORTEST_IF_UNEVEN_S = 1.0  # where a rare slow iteration counts, or the pilot was still speeding up
LAUNCH_NOISE = 0.4  # the assumed standard deviation between launches, as a share of the margin
MEDIAN_ERROR = math.sqrt(math.pi / 2)  # the standard error of a median, against that of a mean
MOST_HALVINGS = 2
TAIL_SAMPLES = 10  # wanted above a percentile, if they fit in a full launch
PERCENTILES = {"p90": 0.9, "p95": 0.95, "p99": 0.99}
PAIR_LIMIT = "pair_limit"  # the condition by which a run states the limit of its cell
JITTER, OVERHEAD = "jitter_percent", "overhead_s"  # the metrics that only a pilot has


def statistic_of(metric: str) -> tuple[str, str] | None:
    """Returns the time that a metric summarises, and how: `("latency_ms", "p99")`.

    It is None for a metric that a short launch would distort, such as power, a maximum or a total.
    """
    if metric in ("throughput", *RATES, *TOKEN_RATES):
        return "latency_ms", "mean"
    time, _, name = SHORT_NAMES.get(metric, f"{metric}.median" if metric in TOKEN_TIMES else metric).partition(".")
    return (time, name) if time in (*PHASES, *TOKEN_TIMES) and name in ("median", "mean", *PERCENTILES) else None


def needs_pilots(sides: Sequence[Point], config: ComparisonConfig) -> bool:
    return all(point.open_length for point in sides) and statistic_of(config.metric) is not None


def choose(pilots: Sequence[RunResult], config: ComparisonConfig, timeout_s: float | None = None) -> Length:
    """Returns one length that is enough for both sides. Added iterations take at most half of `timeout_s`."""
    if not all(_iteration_s(pilot) and {JITTER, OVERHEAD} <= pilot.metrics.keys() for pilot in pilots):
        return FULL
    lengths = [_needed(pilot, config) for pilot in pilots]
    iterations = max(length.iterations for length in lengths)
    if timeout_s:
        iterations = min(iterations, max(int(timeout_s / 2 / max(map(_iteration_s, pilots))), FULL.iterations))
    length = Length(max(length.duration_s for length in lengths), iterations)
    return length if _halvings(pilots, length) else Length(FULL.duration_s, iterations)  # it would save too little


def pair_limit(pilots: Sequence[RunResult], length: Length, config: ComparisonConfig) -> int:
    """Returns the most pairs for a cell: about as many as fit in the time of the usual number of full launches.

    Short launches are noisier, and the added pairs make up for that. The limit doubles, as the interim analyses do.
    """
    return config.pairs if length == FULL else config.pairs << _halvings(pilots, length)


def _halvings(pilots: Sequence[RunResult], length: Length) -> int:
    """Returns how many times a length halves the time of a pair, to the nearest whole number."""

    def pair_s(length: Length) -> float:
        measured_s = (max(length.duration_s, length.iterations * _iteration_s(pilot)) for pilot in pilots)
        return sum(measured_s) + sum(pilot.metrics[OVERHEAD].value for pilot in pilots)

    return min(max(round(math.log2(pair_s(FULL) / pair_s(length))), 0), MOST_HALVINGS)


def _iteration_s(pilot: RunResult) -> float:
    summary = pilot.summary
    return summary.walltime_s / summary.iterations if summary and summary.walltime_s and summary.iterations else 0


def _needed(pilot: RunResult, config: ComparisonConfig) -> Length:
    time, name = statistic_of(config.metric) or ("", "")
    iteration_s = _iteration_s(pilot)
    # The split of time between launches and iterations that gives the narrowest interval (Kalibera and Jones, 2013).
    noise_ratio = MEDIAN_ERROR * pilot.metrics[JITTER].value / 100 / max(LAUNCH_NOISE * config.margin, 1e-6)
    duration_s = noise_ratio * math.sqrt(pilot.metrics[OVERHEAD].value * iteration_s)
    is_uneven = name != "median" or any(warning.code == "warming_up" for warning in pilot.warnings)
    duration_s = max(duration_s, SHORTEST_IF_UNEVEN_S if is_uneven else SHORTEST_S)
    iterations = FULL.iterations
    if share := PERCENTILES.get(name):
        samples_each = max(pilot.generation.new_tokens - 1, 1) if pilot.generation and time == "itl_ms" else 1
        duration_s = max(duration_s, TAIL_SAMPLES / (1 - share) / samples_each * iteration_s)
        iterations = max(iterations, math.ceil(samples_for_percentile(share) / samples_each))
    return Length(round(min(duration_s, FULL.duration_s), 2), iterations)


def samples_for_percentile(share: float) -> int:
    """Returns the fewest samples whose largest bounds a percentile with 95% confidence: 299 for p99."""
    return math.ceil(math.log(0.05) / math.log(share))
