"""Reads what a CNTK training printed. Its rates are means over windows of minibatches, so there are no percentiles."""

import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...results import Metric, Result, RunError, RunWarning

MARK = r"Epoch\[ *\d+ of \d+\]|\bCNTK \d[\w.+]* \(|EXCEPTION occurred"
EPOCHS_LISTED = 10
N = r"(-?\d{1,20}(?:\.\d*)?(?:e[-+]?\d{1,3})?)"
WINDOW = re.compile(rf"Epoch\[ *(\d+) of \d+\]-Minibatch\[ *(-?\d+)-[^\]]*\]: (.*?)time = {N}s; samplesPerSecond = {N}")
EPOCH = re.compile(  # the second form is the Python API's
    rf"Finished Epoch\[ *(\d+) of \d+\]: \[Training\] (.*?)(?:epochTime= ?{N}s| {N}s \( *{N} samples/s\))"
)
CRITERION = re.compile(rf"\b(\w+) = {N}(%?) \* \d")
MAX_LINE = 2000


@dataclass(frozen=True)
class Span:
    samples: int
    seconds: float


def parse(text: str) -> Result:
    """Raises ValueError."""
    lines = [line[:MAX_LINE] for line in text.split("\n")]
    conditions = _conditions(lines)
    if failure := next((line for line in lines if "EXCEPTION occurred" in line), None):
        message = failure[failure.index("EXCEPTION") :].strip()
        return Result(error=RunError("job", f"CNTK failed: {message}"), conditions=conditions)

    lines = _one_rank(lines)
    windows, epochs, criteria = _spans(lines)
    if not (windows or epochs):
        raise ValueError("it has no finished epoch or minibatch; CNTK logs to a file unless it is given stderr=-")
    last_of_python = r"Finished Epoch\[ *(\d+) of \1\].*samples/s\);"
    if not any("COMPLETED" in line or re.search(last_of_python, line) for line in lines):
        raise ValueError("it ends before its last epoch or COMPLETED, so the training was cut short")

    metrics, warnings = {}, []
    conditions["lead"] = "samples_per_s"  # even where it is missing: the start-up's rate is no stand-in for it
    if steady := windows[1:] or epochs[1:]:
        conditions["rate_from"] = "windows" if windows[1:] else "epochs"
        metrics["samples_per_s"] = _rate(steady)
    else:
        message = "The log has only the start-up's rate. Run more epochs, or lower numMBsToShowResult."
        warnings.append(RunWarning("only_startup", message))
    metrics["startup_samples_per_s"] = _rate((windows or epochs)[:1])
    if epochs[1:]:
        metrics["epoch_s"] = Metric(fmean(each.seconds for each in epochs[1:]), "s", "lower")
    for number, epoch in enumerate(epochs[:EPOCHS_LISTED], 1):
        metrics[f"epoch_{number}_s"] = Metric(epoch.seconds, "s", "lower")
    final = next((line for line in reversed(lines) if "Final Results:" in line), "")
    metrics |= _criteria("train", criteria) | _criteria("final", final)
    return Result(metrics=metrics, conditions=conditions, warnings=warnings)


def _conditions(lines: list[str]) -> dict[str, Any]:
    text = "\n".join(lines)
    version, device = re.search(r"\bCNTK (\d[\w.+]*) \(", text), re.search(r" nodes\. Using (GPU|CPU)", text)
    ranks = re.search(r"numNodes = (\d{1,6})", text)
    found = {"engine_version": version and version[1], "computed_on": device and device[1]}
    return {key: value for key, value in {**found, "ranks": ranks and int(ranks[1])}.items() if value}


def _one_rank(lines: list[str]) -> list[str]:
    """Every rank reports the samples of them all."""
    ranks = [match[1] if (match := re.search(r"MPI Rank (\d{1,6}):", line)) else None for line in lines]
    first = min(filter(None, ranks), key=int, default=None)
    return [line for line, rank in zip(lines, ranks, strict=True) if rank == first]


def _spans(lines: list[str]) -> tuple[list[Span], list[Span], str]:
    """The windows, the epochs, and the last epoch's criteria. Ranks that share a console repeat each other's lines."""
    windows: dict[tuple[str, str], Span] = {}
    epochs: dict[str, Span] = {}
    criteria, trained = "", False
    for line in lines:
        trained |= 'Action "train" complete' in line or "COMPLETED" in line
        epoch = EPOCH.search(line)
        if (trained and epochs and "Starting Epoch 1:" in line) or (epoch and epoch[4] and epoch[1] in epochs):
            raise ValueError("it holds several trainings, whose figures would be mixed; run one at a time")
        if window := WINDOW.search(line):
            samples, rate = _samples(window[3]), float(window[5])
            windows.setdefault((window[1], window[2]), _span(samples, samples / rate if rate else 0))
        elif epoch and epoch[1] not in epochs:
            criteria, samples = epoch[2], _samples(epoch[2])
            # The Python API prints more digits of the rate than of the time.
            epochs[epoch[1]] = _span(samples, float(epoch[3]) if epoch[3] else samples / (float(epoch[5]) or math.inf))
    return list(windows.values()), list(epochs.values()), criteria


def _samples(criteria: str) -> int:
    count = re.search(r" \* (\d{1,15})", criteria)
    return int(count[1]) if count else 0


def _span(samples: int, seconds: float) -> Span:
    if not (samples and 1e-12 < seconds < 1e12):
        raise ValueError("a line of it reports no samples, or no time")
    return Span(samples, seconds)


def _rate(spans: list[Span]) -> Metric:
    rate = sum(each.samples for each in spans) / sum(each.seconds for each in spans)
    return Metric(float(f"{rate:.12g}"), "samples/s", "higher")


def _criteria(prefix: str, line: str) -> dict[str, Metric]:
    return {
        f"{prefix}_{name}": Metric(float(value), percent, "lower")
        for name, value, percent in CRITERION.findall(line)
        if math.isfinite(float(value))
    }
