"""Measures how far one of B's outputs is from A's, in the ways that matter for its kind.

The limits are for 8 bits, and a finer precision gets a share of them. docs/explain.md has the models that they fit.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .output_kinds import FEW, Array, OutputKind, class_axis, parts

SHARES = {"fp32": 0.01, "tf32": 0.1, "fp16": 0.15, "int16": 0.15, "bf16": 0.5, "fp8": 1.0, "int8": 1.0}
WIDEST_LOGITS = 2.5  # a larger spread excuses no larger error


class OutputError(NamedTuple):
    """One way in which an output differs. `size / scale` may reach `limit` in a sample, and `mean_limit` over many.

    `message` is a format string that takes that ratio. An error without a scale is a ratio already. A `threshold` goes
    with the score of a detection that the other side lacks: that side may have cut off its scores there.
    """

    message: str
    size: float
    scale: float | None
    limit: float
    mean_limit: float | None = None
    threshold: float | None = None


def errors(kind: OutputKind, a: Array, b: Array, share: float) -> Iterator[OutputError]:
    """Yields the errors of B's output. Both arrays must be finite and of one shape."""
    if kind == "class_map":
        yield from _class_errors(a.ravel(), b.ravel(), (a != b).ravel(), share, "of the map has another class")
        return
    if kind in ("logits", "scores", "probabilities"):
        x, y = (np.moveaxis(array, class_axis(a), -1).reshape(-1, a.shape[class_axis(a)]) for array in (a, b))
        yield from (
            _probability_errors(x, y, share)
            if kind == "probabilities"
            else _logit_errors(kind, x, y, share, a.ndim == 2)
        )
    else:
        yield from _value_errors(kind, a, b, share)
    if kind != "probabilities":
        for part in parts(a, 2 if kind == "embedding" else 1):
            first, second = part.of(a), part.of(b)
            lost = "" if second.any() else "is all 0 in B, and so "
            message = f"its part {part}, with values up to {_power_of_ten_above(first)}, {lost}is off by {{:.0%}}"
            yield OutputError(message, rms(second - first), rms(first), 0.3 * share)


def allowed(limit: float, mean_limit: float, samples: int) -> float:
    """Returns the limit on the mean error of so many samples. Chance evens out, so it falls towards `mean_limit`."""
    return mean_limit + (limit - mean_limit) / math.sqrt(samples)


def rms(values: Array) -> float:
    return math.sqrt(np.mean(values**2)) if values.size else 0.0


def _power_of_ten_above(values: Array) -> str:
    return f"{10.0 ** math.ceil(math.log10(np.abs(values).max() or 1)):g}"


def _spread(values: Array) -> float:
    """Returns the scale of errors: the values' standard deviation if they have one, since an offset is no agreement."""
    spread, size = float(values.std()), rms(values)
    return spread if values.size >= FEW and spread > 1e-4 * size else size


def _value_errors(kind: OutputKind, a: Array, b: Array, share: float) -> Iterator[OutputError]:
    off, spread = b - a, _spread(a)
    yield OutputError("its values are off by {:.0%} of their spread", rms(off), spread, 0.25 * share, 0.2 * share)
    yield OutputError("a value is off by {:.0%} of the largest", np.abs(off).max(), np.abs(a).max(), 1.01 * share)
    if a.ndim > 1 and FEW <= a.shape[-1] < a.size:
        rows, row_errors = (array.reshape(-1, a.shape[-1]) for array in (a, off))
        yield _worst_row(row_errors, np.sqrt(np.mean(rows**2, 1)).clip(spread), 0.8 * share)
    if kind == "embedding" and a.shape[-1] >= FEW:
        channels = np.sqrt(np.mean(a.reshape(-1, a.shape[-1]) ** 2, 0))
        if np.median(channels) and not (usual := channels <= 10 * np.median(channels)).all():
            message = "apart from its outlier channels, it is off by {:.0%}"
            yield OutputError(message, rms(off[..., usual]), _spread(a[..., usual]), 0.35 * share)


def _worst_row(errors: Array, scales: Array, limit: float) -> OutputError:
    worst = (np.sqrt(np.mean(errors**2, 1)) / scales.clip(1e-300)).max()
    return OutputError("one of its rows is off by {:.0%}", worst, None, limit)


def _logit_errors(kind: OutputKind, a: Array, b: Array, share: float, is_batch: bool) -> Iterator[OutputError]:
    """Yields the errors of rows that have a score for each class.

    Logits have a unit of their own, which bounds the scale of very close or very wide ones.
    """
    off = b - a
    shift = off.mean(1, keepdims=True)
    spreads = a.std(1)
    spread = rms(spreads) if a.shape[1] >= FEW and rms(spreads) > 1e-4 * rms(a) else rms(a)
    if kind == "logits":
        spread = min(max(rms(spreads), 1) if a.shape[1] < FEW else spread, WIDEST_LOGITS)
    yield from _top_class_errors(a, b, spreads.clip(1, 2) * share, share)
    message = f"its {kind} are off by {{:.0%}} of their spread"
    yield OutputError(
        message, rms(off - shift), spread, allowed(0.45, 0.27, len(a) if is_batch else 1) * share, 0.27 * share
    )
    offset = rms(a) / 10 if kind == "logits" else 0  # a language model's is large, and wanders to no effect
    yield OutputError("it is shifted by {:.0%} of its spread", rms(shift), max(spread, offset), share)
    if kind == "scores":
        yield OutputError("its values are off by {:.0%}", rms(off), rms(a), 0.3 * share, 0.22 * share)
    if len(a) > 1 and a.shape[1] >= FEW:
        yield _worst_row(off - shift, spreads.clip(spread), 0.8 * share)


def _probability_errors(a: Array, b: Array, share: float) -> Iterator[OutputError]:
    """Yields the errors of probabilities, by Hellinger's distance above the least probability that 8 bits can hold."""
    yield OutputError("its probabilities are all 0 in {:.0%} of its rows", 1 - b.any(1).mean(), None, 0.01)
    a, b = (array.clip(share / 256) for array in (a, b))
    yield from _top_class_errors(np.log(a), np.log(b), np.full(len(a), (1 if a.shape[1] < FEW else 2) * share), share)
    distance = rms(np.sqrt(b) - np.sqrt(a)) * math.sqrt(a.shape[1])
    yield OutputError("its probabilities are off by {:.0%}", distance, None, 0.45 * share, 0.27 * share)


def _top_class_errors(a: Array, b: Array, near_tie: Array, share: float) -> Iterator[OutputError]:
    """Yields an error where the top class has changed, although it led by more than `near_tie`."""
    first, second = a.argmax(1), b.argmax(1)
    rows = np.arange(len(a))
    lead = a[rows, first] - a[rows, second]
    if len(a) > 1:
        yield from _class_errors(first, second, lead > near_tie, share, "of its top classes changed, beyond near ties")
    elif lead[0] > near_tie[0]:
        message = f"its top class is {second[0]}, not {first[0]}, which led by {lead[0]:.3g}"
        yield OutputError(message, lead[0] / near_tie[0], None, 1)


def _class_errors(a: Array, b: Array, changed: Array, share: float, what: str) -> Iterator[OutputError]:
    """Yields the share of the classes that changed, and also any one class that is mostly lost or new.

    The background would otherwise hide the loss of a small class.
    """
    yield OutputError(f"{{:.1%}} {what}", changed.mean(), None, 0.05 * share)
    for side, message in (a, "of class {} is lost"), (b, "of B's class {} is new"):
        classes, places, sizes = np.unique(side, return_inverse=True, return_counts=True)
        shares = np.where(sizes >= max(FEW, len(side) / 1000), np.bincount(places, changed) / sizes, 0)
        if shares.max() > 0.5:
            yield OutputError(f"{{:.0%}} {message.format(classes[shares.argmax()])}", shares.max(), None, 0.5)
