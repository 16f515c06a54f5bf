"""Whether B's outputs agree with A's, over samples that come one at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from ..results.diff import Agreement, Tolerance, ValueDiff, WorstSample
from . import detections, diff_values, output_errors
from .output_errors import Error
from .output_kinds import Array, Kind, kind_of
from .sample_error import Outputs, SampleError, without_padding
from .samples import scores

WORST = 10
STRAY_SHARE = 0.02  # of the samples of a reduced precision may be past a limit, though not past twice that
UNMATCHED, EMPTY = "B has no match for it", "it is empty on both sides"


@dataclass(frozen=True)
class Rules:
    """`tolerance` alone decides if the user has `given` it. `samples` and `top1` are least percentages."""

    precision: str
    tolerance: Tolerance
    given: bool = False
    samples: float | None = None
    top1: float | None = None

    @property
    def by_value(self) -> bool:
        """Whether each value is held to the tolerance. With fewer bits, errors add up past any that is of use."""
        return self.given or self.precision in ("fp32", "tf32")


@dataclass(frozen=True, slots=True)
class _Sample:
    """What is kept of one output for one sample. `fault` is what is wrong with it beyond doubt."""

    name: str
    kind: Kind
    values: ValueDiff
    same_top: bool | None = None
    fault: str | None = None
    blank: str | None = None  # why there was nothing to compare
    errors: Sequence[Error] = ()


class OutputCheck:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._samples: dict[str, list[_Sample]] = defaultdict(list)
        self.errors: dict[str, float] = {}  # of each sample
        self.guessed: dict[str, str] = {}  # B's outputs that only their order pairs with A's, by A's names

    def add(self, sample: str, a: Outputs, b: Outputs, mask: Array | None = None) -> None:
        """`b` goes by A's names, and lacks what B has no match for. `mask` is the sample's attention mask."""
        b = {name: (diff_values.aligned(each, a[name].shape) or [each])[0] for name, each in b.items()}
        if not self._rules.given:
            a, b = without_padding(a, mask), without_padding(b, mask)
        with np.errstate(all="ignore"):
            self.errors[sample] = SampleError(a)(b)
            layout = None if self._rules.given else detections.find({name: a[name] for name in b})
            found = self._detections(sample, layout, a, b) if layout else {}
            if layout and found:
                first, second = detections.aligned(layout, a, b, output_errors.SHARES[self._rules.precision])
                a, b = {**a, **first}, {**b, **second}
            for name in a:
                self._samples[name].append(found.get(name) or self._output(sample, name, a, b))

    def _output(self, sample: str, name: str, a: Outputs, b: Outputs) -> _Sample:
        if name not in b:
            return _Sample(sample, "values", ValueDiff(name, None), blank=UNMATCHED)
        values, same_top = (
            diff_values.compare(name, a[name], b[name], self._rules.tolerance),
            _same_top(a[name], b[name]),
        )
        if values.ok is None or not (a[name].size or b[name].size):
            return _Sample(sample, "values", values, same_top, blank=values.note or EMPTY)
        if values.nan or a[name].shape != b[name].shape or a[name].dtype.kind in "Oc":
            return _Sample(sample, "values", values, same_top, _fault(values))

        first, second = _ordinary(a[name], b[name])
        kind = kind_of(name, first)
        if self._rules.given or (first.dtype.kind != "f" and values.cosine is None and kind != "class_map"):
            follows = not self._rules.given and _are_top_classes(name, a) and _are_top_classes(name, b)
            return _Sample(sample, kind, values, same_top, None if follows else _fault(values))
        fault = _fault(values) if self._rules.by_value and kind != "class_map" else None
        if kind != "class_map":
            first, second = first.astype(np.float64, copy=False), second.astype(np.float64, copy=False)
        errors = output_errors.errors(kind, first, second, output_errors.SHARES[self._rules.precision])
        negligible = self._rules.by_value and (values.max_abs or 0) <= self._rules.tolerance.atol
        return _Sample(sample, kind, values, same_top, fault, None, [] if negligible else list(errors))

    def _detections(self, sample: str, layout: detections.Layout, a: Outputs, b: Outputs) -> dict[str, _Sample]:
        """Empty where the outputs are better judged one by one."""
        rules, names = self._rules, layout.names
        values = {name: diff_values.compare(name, a[name], b[name], rules.tolerance) for name in names}
        if not detections.can_compare(layout, a, b):
            return {}
        errors = detections.errors(layout, a, b, output_errors.SHARES[rules.precision])
        is_dense = detections.is_dense(layout, a) and all(a[name].shape == b[name].shape for name in names)
        if is_dense and (rules.by_value or (not errors and rules.precision not in ("int8", "fp8"))):
            return {}
        blank = None if errors else "neither side detected anything, so it is as good as empty"
        return {name: _Sample(sample, "detections", values[name], None, None, blank, errors) for name in names}

    def worst_samples(self, count: int) -> list[str]:
        """Those with the largest errors; and if some sample is past a limit, at least one such."""
        worst = sorted(self.errors, key=lambda name: -self.errors[name])[:count]
        outside = [sample.name for output in self.conclude() for sample in output.worst if not sample.ok]
        return worst if not outside or set(outside) & set(worst) else [outside[0], *worst[:-1]]

    def conclude(self) -> list[Agreement]:
        """For each of A's outputs. One that is always empty does not count, if another had values."""
        found = [_conclude(name, samples, self._rules) for name, samples in self._samples.items()]
        found = [_with_guess(each, self.guessed.get(each.name)) for each in found]
        has_values = any(each.ok is not None and each.mean_cosine is not None for each in found)
        return [each for each in found if not (has_values and each.reason == EMPTY)]


def _with_guess(found: Agreement, other: str | None) -> Agreement:
    hint = f" (B's {other} was paired with it by their order; `diff` and `explain` take --map)"
    return replace(found, reason=f"{found.reason}{hint}") if other and found.ok is False else found


def _ordinary(a: Array, b: Array) -> tuple[Array, Array]:
    """Without the NaNs and masked values that both have."""
    if a.dtype.kind in "iub":
        return a, b
    a, b = a.astype(np.float64), b.astype(np.float64)
    odd = ~(np.abs(a) < diff_values.MASKED) & ~(np.abs(b) < diff_values.MASKED)
    a[odd] = b[odd] = a[~odd].min() if not odd.all() else 0
    return a, b


def _fault(values: ValueDiff) -> str | None:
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
    first, second = scores(a), scores(b)
    if first is None or second is None:
        return None
    return bool(first.argmax() == second.argmax() and not (np.isnan(first).any() or np.isnan(second).any()))


def _are_top_classes(name: str, outputs: Outputs) -> bool:
    """Whether it only ranks another output, which can tell a near tie from a fault."""
    indices = outputs[name]
    for other in outputs.values():
        rows = other.size // other.shape[-1] if other.ndim and other.size and other.dtype.kind == "f" else 0
        if rows and indices.size % rows == 0 and 0 <= indices.min() <= indices.max() < other.shape[-1]:
            ranked = other.reshape(rows, -1)
            chosen = np.take_along_axis(ranked, indices.reshape(rows, -1).astype(np.intp), 1)
            if np.array_equal(chosen, -np.sort(-ranked)[:, : chosen.shape[1]]):
                return True
    return False


def _ratios(samples: Sequence[_Sample]) -> list[list[tuple[float, Error]]]:
    """Each error over its scale. A sample whose values happen to be small is held to the others' scale."""
    scales = defaultdict(list)
    for sample in samples:
        for error in sample.errors:
            scales["" if sample.kind == "detections" else error.words].append(error.scale or 0)
    least = {words: median(each) / 2 if words else max(each) for words, each in scales.items()}
    threshold = min((each.threshold for own in samples for each in own.errors if each.threshold is not None), default=1)

    def ratio(error: Error, kind: Kind) -> float:
        size = error.size
        if error.threshold is not None and threshold < 1:  # the other side's score is below that, by an unknown amount
            size = min(size, 2 * max(size - threshold, 0))
        scale = 1 if error.scale is None else max(error.scale, least["" if kind == "detections" else error.words])
        return size / scale if scale else math.inf if size else 0.0

    return [[(ratio(error, sample.kind), error) for error in sample.errors] for sample in samples]


def _on_average(ratios: list[list[tuple[float, Error]]]) -> str | None:
    groups = defaultdict(list)
    for ratio, error in (each for own in ratios for each in own):
        if error.mean_limit:
            groups[error.words, error.limit, error.mean_limit].append(ratio)
    for (words, limit, mean_limit), own in groups.items():
        mean, allowed = math.hypot(*own) / math.sqrt(len(own)), output_errors.allowed(limit, mean_limit, len(own))
        if mean > allowed:
            return f"{words.format(mean)} on average, and {allowed:.0%} is allowed"
    return None


def _ingester(sample: _Sample, ratios: list[tuple[float, Error]]) -> tuple[float, str | None]:
    """How many times its limit the worst error is, and the first that is past its limit, in words."""
    if sample.fault:
        return math.inf, sample.fault
    past = (error.words.format(ratio) for ratio, error in ratios if not ratio <= error.limit)
    return max((ratio / error.limit for ratio, error in ratios), default=0.0), next(past, None)


def _conclude(name: str, samples: list[_Sample], rules: Rules) -> Agreement:
    ratios, count = _ratios(samples), len(samples)
    verdicts = [_ingester(sample, own) for sample, own in zip(samples, ratios, strict=True)]
    judged, outside = sum(not each.blank for each in samples), sum(bool(words) for _, words in verdicts)
    within = 100 * (count - outside) / count if judged else None
    top1 = (
        100 * fmean(bool(each.same_top) for each in samples)
        if all(each.same_top is not None for each in samples)
        else None
    )

    reason = None
    excess, worst = max(((excess, at) for at, (excess, words) in enumerate(verdicts) if words), default=(0, 0))
    strays = 0 if rules.by_value or excess > 2 else STRAY_SHARE * judged
    if outside > (strays if rules.samples is None else count * (1 - rules.samples / 100) + 1e-9):
        where = f"in {outside:,} of {count:,} samples; in {samples[worst].name}, " if samples[worst].name else ""
        reason = f"{where}{verdicts[worst][1]}"
    elif rules.samples is None:
        reason = _on_average(ratios)
    ranked = rules.top1 is not None and top1 is not None
    if not reason and ranked and (top1 or 0) < (rules.top1 or 0) - 1e-9:
        reason = f"its top class is the same in only {top1:.4g}% of the samples"
    ok = False if reason else True if judged or ranked else None

    cosines = [each.values.cosine for each in samples if each.values.cosine is not None]
    return Agreement(
        name,
        count,
        ok,
        within,
        top1,
        fmean(cosines) if cosines else None,
        min(cosines, default=None),
        max((each.values.max_abs for each in samples if each.values.max_abs is not None), default=None),
        _worst(samples, [words for _, words in verdicts]),
        Counter(each.kind for each in samples if not each.blank or not judged).most_common(1)[0][0],
        samples[0].blank if ok is None else reason,
    )


def _worst(samples: list[_Sample], faults: list[str | None]) -> list[WorstSample]:
    def log_cost(each: tuple[_Sample, str | None]) -> tuple[bool, bool, float, bool]:
        sample, fault = each
        return not fault, not sample.values.nan, sample.values.cosine or 0, sample.same_top is not False

    return [
        WorstSample(
            sample.name,
            not fault,
            sample.values.cosine,
            sample.values.max_abs,
            sample.same_top,
            f"{sample.values.nan} NaN or infinite" if sample.values.nan else sample.values.note,
        )
        for sample, fault in sorted(zip(samples, faults, strict=True), key=log_cost)[:WORST]
    ]
