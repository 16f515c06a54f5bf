"""Reads what a CNTK training printed. Its rates are means over windows of minibatches, so there are no percentiles."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...results import Metric, RunError, RunResult, RunWarning

MARK = r"Epoch\[ *\d+ of \d+\]|\bCNTK \d[\w.+]* \(|EXCEPTION occurred"
EPOCHS_LISTED = 10
NUMBER = r"(-?\d{1,20}(?:\.\d*)?(?:e[-+]?\d{1,3})?)"
WINDOW = re.compile(
    rf"Epoch\[ *(\d+) of \d+\]-Minibatch\[ *(-?\d+)-[^\]]*\]: (.*?)time = {NUMBER}s; samplesPerSecond = {NUMBER}"
)
EPOCH = re.compile(  # the second form is the Python API's
    rf"Finished Epoch\[ *(\d+) of \d+\]: \[Training\] (.*?)"
    rf"(?:epochTime= ?{NUMBER}s| {NUMBER}s \( *{NUMBER} samples/s\))"
)
CRITERION = re.compile(rf"\b(\w+) = {NUMBER}(%?) \* \d")
BANNER = r"\bCNTK (\d[\w.+]*) \("
RANK = r"MPI Rank (\d{1,6}):"
END = r"COMPLETED|Finished Epoch\[ *(\d+) of \1\].*samples/s\);"  # the Python API prints only its last epoch
MAX_LINE = 2000


@dataclass(frozen=True)
class Span:
    """A window of minibatches or a whole epoch, with the samples and the time that it took."""

    samples: int
    seconds: float
    epoch: int
    minibatch: int = 1

    @property
    def is_first(self) -> bool:
        return self.epoch <= 1 and self.minibatch <= 1


def parse(text: str) -> RunResult:
    """Reads the log of one training. Raises ValueError if it is cut short, or holds none or several."""
    lines = [line[:MAX_LINE] for line in text.split("\n")]
    conditions = _conditions(lines)
    if failure := next((line for line in lines if "EXCEPTION occurred" in line), None):
        message = failure[failure.index("EXCEPTION") :].strip()
        return RunResult(error=RunError("job", f"CNTK failed: {message}"), conditions=conditions)

    lines = _one_rank(lines)
    windows, epochs, criteria = _spans(lines)
    if not (windows or epochs):
        raise ValueError("it has no finished epoch or minibatch; CNTK logs to a file unless it is given stderr=-")
    if not any(re.search(END, line) for line in lines):
        raise ValueError("it ends before its last epoch or COMPLETED, so the training was cut short")

    metrics, warnings = {}, []
    conditions["lead"] = "samples_per_s"  # even if it is missing, since the start-up's rate cannot replace it
    # A training that resumes has its banner, and starts up in whichever epoch comes first.
    is_tail = "engine_version" not in conditions and not (windows or epochs)[0].is_first
    later_epochs = [epoch for epoch in epochs if not epoch.is_first] if is_tail else epochs[1:]
    later_windows = windows if is_tail else windows[1:]
    if steady := later_windows or later_epochs:
        conditions["rate_from"] = "windows" if later_windows else "epochs"
        metrics["samples_per_s"] = _rate(steady)
    else:
        message = "The log has only the start-up's rate. Run more epochs, or lower numMBsToShowResult."
        warnings.append(RunWarning("only_startup", message))
    if is_tail:
        warnings.append(RunWarning("log_cut", "The log lacks the training's start, so its figures are of the rest."))
    else:
        metrics["startup_samples_per_s"] = _rate((windows or epochs)[:1])
    if later_epochs:
        metrics["epoch_s"] = Metric(fmean(epoch.seconds for epoch in later_epochs), "s", "lower")
    for number, epoch in enumerate(epochs, 1):
        if (number := epoch.epoch if is_tail else number) <= EPOCHS_LISTED:
            metrics[f"epoch_{number}_s"] = Metric(epoch.seconds, "s", "lower")
    final = next((line for line in reversed(lines) if "Final Results:" in line), "")
    metrics |= _criteria("train", criteria) | _criteria("final", final)
    return RunResult(metrics=metrics, conditions=conditions, warnings=warnings)


def _conditions(lines: list[str]) -> dict[str, Any]:
    text = "\n".join(lines)
    version, device = re.search(BANNER, text), re.search(r" nodes\. Using (GPU|CPU)", text)
    ranks = re.search(r"numNodes = (\d{1,6})", text)
    conditions = {
        "engine_version": version and version[1],
        "computed_on": device and device[1],
        "ranks": ranks and int(ranks[1]),
    }
    return {key: value for key, value in conditions.items() if value}


def _one_rank(lines: list[str]) -> list[str]:
    """Returns the lines of the rank that reports most. One is enough, since every rank reports the samples of all."""
    ranks = [match[1] if (match := re.search(RANK, line)) else None for line in lines]
    reports = Counter(rank for line, rank in zip(lines, ranks, strict=True) if "Epoch[" in line)
    first = min(filter(None, ranks), key=lambda rank: (-reports[rank], int(rank)), default=None)  # one may be cut
    return [line for line, rank in zip(lines, ranks, strict=True) if rank == first]


def _spans(lines: list[str]) -> tuple[list[Span], list[Span], str]:
    """Returns the windows, the epochs, and the last epoch's criteria.

    A line that is repeated counts once, since ranks that share a console repeat each other.
    """
    windows: dict[tuple[str, str], Span] = {}
    epochs: dict[str, Span] = {}
    criteria = ""
    trained = False
    for line in lines:
        trained |= 'Action "train" complete' in line or "COMPLETED" in line
        epoch = EPOCH.search(line)
        if (trained and epochs and "Starting Epoch 1:" in line) or (epoch and epoch[4] and epoch[1] in epochs):
            raise ValueError("it holds several trainings, whose figures would be mixed; run one at a time")
        if window := WINDOW.search(line):
            samples, rate = _samples(window[3]), float(window[5])
            windows.setdefault(
                (window[1], window[2]), _span(samples, samples / rate if rate else 0, window[1], window[2])
            )
        elif epoch and epoch[1] not in epochs:
            criteria, samples = epoch[2], _samples(epoch[2])
            # The Python API prints more digits of the rate than of the time.
            epochs[epoch[1]] = _span(
                samples, float(epoch[3]) if epoch[3] else samples / (float(epoch[5]) or math.inf), epoch[1]
            )
    return list(windows.values()), list(epochs.values()), criteria


def _samples(criteria: str) -> int:
    count = re.search(r" \* (\d{1,15})", criteria)
    return int(count[1]) if count else 0


def _span(samples: int, seconds: float, epoch: str, minibatch: str = "1") -> Span:
    if not (samples and 1e-12 < seconds < 1e12):
        raise ValueError("a line of it reports no samples, or no time")
    return Span(samples, seconds, int(epoch), int(minibatch))


def _rate(spans: list[Span]) -> Metric:
    rate = sum(span.samples for span in spans) / sum(span.seconds for span in spans)
    return Metric(float(f"{rate:.12g}"), "samples/s", "higher")


def _criteria(prefix: str, line: str) -> dict[str, Metric]:
    return {
        f"{prefix}_{name}": Metric(float(value), percent, "lower")
        for name, value, percent in CRITERION.findall(line)
        if math.isfinite(float(value))
    }
