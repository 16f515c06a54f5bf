"""Decides whether B's outputs agree with A's, over samples that come one at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from ..results.diff import Agreement, Tolerance, ValueDiff, WorstSample
from . import detections, diff_values, output_errors
from .output_errors import OutputError
from .output_kinds import Array, OutputKind, kind_of
from .sample_error import Outputs, SampleError, without_padding
from .samples import scores

WORST_SAMPLES = 10  # how many are listed for each output
STRAY_SHARE = 0.02  # in a reduced precision this share of the samples may be past a limit, though not past twice it
# Why an output was not compared.
UNMATCHED = "B has no match for it"
EMPTY = "it is empty on both sides"


@dataclass(frozen=True)
class Rules:
    """The limits that B's outputs are held to.

    `tolerance` alone decides if the user has `given` it. `samples` and `top1` are the least percentages of the samples
    that must be within the limits, and that must have the same top class.
    """

    precision: str
    tolerance: Tolerance
    given: bool = False
    samples: float | None = None
    top1: float | None = None

    @property
    def by_value(self) -> bool:
        """Whether each value is held to the tolerance. With fewer bits, errors add up past any useful tolerance."""
        return self.given or self.precision in ("fp32", "tf32")


@dataclass(frozen=True, slots=True)
class _SampleDiff:
    """The comparison of one output for one sample. `fault` describes a difference that fails it outright."""

    name: str
    kind: OutputKind
    values: ValueDiff
    same_top: bool | None = None
    fault: str | None = None
    blank: str | None = None  # why there was nothing to compare
    errors: Sequence[OutputError] = ()


class OutputCheck:
    """Compares A's and B's outputs sample by sample, and gives a verdict on each output."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._samples: dict[str, list[_SampleDiff]] = defaultdict(list)
        self.errors: dict[str, float] = {}  # of each sample
        self.guessed: dict[str, str] = {}  # B's outputs that only their order pairs with A's, by A's names

    def add(self, sample: str, a: Outputs, b: Outputs, mask: Array | None = None) -> None:
        """Compares the outputs of one sample, whose attention mask is `mask`.

        `b` has its outputs under A's names, and lacks those that B has no match for.
        """
        b = {name: (diff_values.aligned(array, a[name].shape) or [array])[0] for name, array in b.items()}
        if not self._rules.given:
            a, b = without_padding(a, mask), without_padding(b, mask)
        with np.errstate(all="ignore"):
            self.errors[sample] = SampleError(a)(b)
            layout = None if self._rules.given else detections.find({name: a[name] for name in b})
            detected = self._detections(sample, layout, a, b) if layout else {}
            if layout and detected:
                first, second = detections.aligned(layout, a, b, output_errors.SHARES[self._rules.precision])
                a, b = {**a, **first}, {**b, **second}
            for name in a:
                self._samples[name].append(detected.get(name) or self._output(sample, name, a, b))

    def _output(self, sample: str, name: str, a: Outputs, b: Outputs) -> _SampleDiff:
        """Compares one output of one sample."""
        if name not in b:
            return _SampleDiff(sample, "values", ValueDiff(name, None), blank=UNMATCHED)
        values = diff_values.compare(name, a[name], b[name], self._rules.tolerance)
        same_top = _same_top(a[name], b[name])
        if values.ok is None or not (a[name].size or b[name].size):
            return _SampleDiff(sample, "values", values, same_top, blank=values.note or EMPTY)
        if values.nan or a[name].shape != b[name].shape or a[name].dtype.kind in "Oc":
            return _SampleDiff(sample, "values", values, same_top, _fault(values))

        first, second = _without_special_values(a[name], b[name])
        kind = kind_of(name, first)
        if self._rules.given or (first.dtype.kind != "f" and values.cosine is None and kind != "class_map"):
            is_ranking = not self._rules.given and _are_top_classes(name, a) and _are_top_classes(name, b)
            return _SampleDiff(sample, kind, values, same_top, None if is_ranking else _fault(values))
        fault = _fault(values) if self._rules.by_value and kind != "class_map" else None
        if kind != "class_map":
            first, second = first.astype(np.float64, copy=False), second.astype(np.float64, copy=False)
        errors = output_errors.errors(kind, first, second, output_errors.SHARES[self._rules.precision])
        negligible = self._rules.by_value and (values.max_abs or 0) <= self._rules.tolerance.atol
        return _SampleDiff(sample, kind, values, same_top, fault, errors=[] if negligible else list(errors))

    def _detections(self, sample: str, layout: detections.Layout, a: Outputs, b: Outputs) -> dict[str, _SampleDiff]:
        """Compares a detector's outputs as sets. Returns nothing if they are better compared one by one."""
        rules, names = self._rules, layout.names
        values = {name: diff_values.compare(name, a[name], b[name], rules.tolerance) for name in names}
        if not detections.can_compare(layout, a, b):
            return {}
        errors = detections.errors(layout, a, b, output_errors.SHARES[rules.precision])
        is_dense = detections.is_dense(layout, a) and all(a[name].shape == b[name].shape for name in names)
        if is_dense and (rules.by_value or (not errors and rules.precision not in ("int8", "fp8"))):
            return {}
        blank = None if errors else "neither side detected anything, so it is as good as empty"
        return {name: _SampleDiff(sample, "detections", values[name], blank=blank, errors=errors) for name in names}

    def worst_samples(self, count: int) -> list[str]:
        """Returns the samples with the largest errors, and among them at least one that is past a limit, if any is."""
        worst = sorted(self.errors, key=lambda name: -self.errors[name])[:count]
        outside = [sample.name for output in self.conclude() for sample in output.worst if not sample.ok]
        return worst if not outside or set(outside) & set(worst) else [outside[0], *worst[:-1]]

    def conclude(self) -> list[Agreement]:
        """Returns a verdict on each of A's outputs. One that is always empty is left out, if another had values."""
        outputs = [_conclude(name, samples, self._rules) for name, samples in self._samples.items()]
        outputs = [_with_pairing_hint(output, self.guessed.get(output.name)) for output in outputs]
        has_values = any(output.ok is not None and output.mean_cosine is not None for output in outputs)
        return [output for output in outputs if not (has_values and output.reason == EMPTY)]


def _with_pairing_hint(output: Agreement, name_b: str | None) -> Agreement:
    """Adds to a failed output's reason that it may have been paired with the wrong output of B."""
    hint = f" (B's {name_b} was paired with it by their order; `diff` and `explain` take --map)"
    return replace(output, reason=f"{output.reason}{hint}") if name_b and output.ok is False else output


def _without_special_values(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns both arrays with the NaNs and masked values that they share replaced by A's least other value."""
    if a.dtype.kind in "iub":
        return a, b
    a, b = a.astype(np.float64), b.astype(np.float64)
    special = ~(np.abs(a) < diff_values.MASKED) & ~(np.abs(b) < diff_values.MASKED)
    a[special] = b[special] = a[~special].min() if not special.all() else 0
    return a, b


def _fault(values: ValueDiff) -> str | None:
    """Describes how the values are out of tolerance. Returns None if they are not."""
    if values.ok is not False:
        return None
    if values.nan:
        return f"{values.nan:,} of its values are NaN or infinite on one side alone"
    if values.cosine is None:
        return values.note or "its values are not the same"
    note = f"; {values.note}" if values.note else ""
    return (
        f"it is out of tolerance, with errors of up to {values.max_abs:.3g} and a cosine of {values.cosine:.6f}{note}"
    )


def _same_top(a: Array, b: Array) -> bool | None:
    """Returns whether both have the same top class, or None if they are not a score for each class."""
    first, second = scores(a), scores(b)
    if first is None or second is None:
        return None
    return bool(first.argmax() == second.argmax() and not (np.isnan(first).any() or np.isnan(second).any()))


def _are_top_classes(name: str, outputs: Outputs) -> bool:
    """Returns whether the output only ranks another output, whose scores can tell a near tie from a fault."""
    indices = outputs[name]
    for other in outputs.values():
        rows = other.size // other.shape[-1] if other.ndim and other.size and other.dtype.kind == "f" else 0
        if rows and indices.size % rows == 0 and 0 <= indices.min() <= indices.max() < other.shape[-1]:
            ranked = other.reshape(rows, -1)
            top_scores = np.take_along_axis(ranked, indices.reshape(rows, -1).astype(np.intp), 1)
            if np.array_equal(top_scores, -np.sort(-ranked)[:, : top_scores.shape[1]]):
                return True
    return False


def _scaled_errors(samples: Sequence[_SampleDiff]) -> list[list[tuple[float, OutputError]]]:
    """Returns each sample's errors, each with its size divided by its scale.

    A sample whose values happen to be small is held to the other samples' scale.
    """
    scales = defaultdict(list)
    for sample in samples:
        for error in sample.errors:
            scales["" if sample.kind == "detections" else error.message].append(error.scale or 0)
    least = {message: median(sizes) / 2 if message else max(sizes) for message, sizes in scales.items()}
    thresholds = (error.threshold for sample in samples for error in sample.errors if error.threshold is not None)
    threshold = min(thresholds, default=1)

    def ratio(error: OutputError, kind: OutputKind) -> float:
        size = error.size
        if error.threshold is not None and threshold < 1:  # the other side's score is below that, by an unknown amount
            size = min(size, 2 * max(size - threshold, 0))
        scale = 1 if error.scale is None else max(error.scale, least["" if kind == "detections" else error.message])
        return size / scale if scale else math.inf if size else 0.0

    return [[(ratio(error, sample.kind), error) for error in sample.errors] for sample in samples]


def _check_means(ratios: list[list[tuple[float, OutputError]]]) -> str | None:
    """Describes the first kind of error whose root mean square over the samples is past its limit, if any."""
    groups = defaultdict(list)
    for ratio, error in (pair for of_sample in ratios for pair in of_sample):
        if error.mean_limit:
            groups[error.message, error.limit, error.mean_limit].append(ratio)
    for (message, limit, mean_limit), group in groups.items():
        mean, allowed = math.hypot(*group) / math.sqrt(len(group)), output_errors.allowed(limit, mean_limit, len(group))
        if mean > allowed:
            return f"{message.format(mean)} on average, and {allowed:.0%} is allowed"
    return None


def _check_limits(sample: _SampleDiff, ratios: list[tuple[float, OutputError]]) -> tuple[float, str | None]:
    """Returns the sample's worst error as a multiple of its limit, and a description of the first past its limit."""
    if sample.fault:
        return math.inf, sample.fault
    past = (error.message.format(ratio) for ratio, error in ratios if not ratio <= error.limit)
    return max((ratio / error.limit for ratio, error in ratios), default=0.0), next(past, None)


def _conclude(name: str, samples: list[_SampleDiff], rules: Rules) -> Agreement:
    """Returns the verdict on one output, from all its samples."""
    count = len(samples)
    ratios = _scaled_errors(samples)
    verdicts = [_check_limits(sample, errors) for sample, errors in zip(samples, ratios, strict=True)]
    judged = sum(not sample.blank for sample in samples)
    outside = sum(bool(message) for _, message in verdicts)
    within = 100 * (count - outside) / count if judged else None
    top1 = (
        100 * fmean(bool(sample.same_top) for sample in samples)
        if all(sample.same_top is not None for sample in samples)
        else None
    )

    reason = None
    excess, worst = max(((excess, at) for at, (excess, message) in enumerate(verdicts) if message), default=(0, 0))
    strays = 0 if rules.by_value or excess > 2 else STRAY_SHARE * judged
    if outside > (strays if rules.samples is None else count * (1 - rules.samples / 100) + 1e-9):
        where = f"in {outside:,} of {count:,} samples; in {samples[worst].name}, " if samples[worst].name else ""
        reason = f"{where}{verdicts[worst][1]}"
    elif rules.samples is None:
        reason = _check_means(ratios)
    ranked = rules.top1 is not None and top1 is not None
    if not reason and ranked and (top1 or 0) < (rules.top1 or 0) - 1e-9:
        reason = f"its top class is the same in only {top1:.4g}% of the samples"
    ok = False if reason else True if judged or ranked else None

    cosines = [sample.values.cosine for sample in samples if sample.values.cosine is not None]
    return Agreement(
        name=name,
        count=count,
        ok=ok,
        within_percent=within,
        top1_percent=top1,
        mean_cosine=fmean(cosines) if cosines else None,
        min_cosine=min(cosines, default=None),
        max_abs=max((sample.values.max_abs for sample in samples if sample.values.max_abs is not None), default=None),
        worst=_worst_samples(samples, [message for _, message in verdicts]),
        kind=Counter(sample.kind for sample in samples if not sample.blank or not judged).most_common(1)[0][0],
        reason=samples[0].blank if ok is None else reason,
    )


def _worst_samples(samples: list[_SampleDiff], faults: list[str | None]) -> list[WorstSample]:
    def worst_first(pair: tuple[_SampleDiff, str | None]) -> tuple[bool, bool, float, bool]:
        sample, fault = pair
        return not fault, not sample.values.nan, sample.values.cosine or 0, sample.same_top is not False

    return [
        WorstSample(
            name=sample.name,
            ok=not fault,
            cosine=sample.values.cosine,
            max_abs=sample.values.max_abs,
            top1_agrees=sample.same_top,
            note=f"{sample.values.nan} NaN or infinite" if sample.values.nan else sample.values.note,
        )
        for sample, fault in sorted(zip(samples, faults, strict=True), key=worst_first)[:WORST_SAMPLES]
    ]
