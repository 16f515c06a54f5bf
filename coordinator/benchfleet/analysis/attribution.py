"""How much of B's error each layer causes itself, from one dump of B.

A layer is the nodes of A between tensors that B's dump has too. Run on B's values of its inputs, it inherits no error,
so what B's output of it differs by is its own. Its impact is the error of A's outputs with that one difference added.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from .diff_values import INFINITE, aligned, relative_error
from .output_kinds import Array
from .sample_error import SampleError, attention_mask

Values = dict[str, Any]
Dump = Callable[[str], Array | None]  # B's value for a tensor of A

ROUNDING = 1e-6  # an own error below this is float32's, and is passed over
NEGLIGIBLE = 0.01  # and so, at first, is one below this share of the outputs' error
UNDONE = 4  # an impact of this many times B's whole error was undone by later layers


class StepFailed(Exception):
    pass


class Step(Protocol):
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]

    def __call__(self, values: Mapping[str, Any]) -> Values: ...


@dataclass(frozen=True)
class Segment:
    """The steps, by number, that lead to `tensor` from the matched tensors or the model's inputs in `inputs`."""

    tensor: str
    steps: list[int]
    inputs: list[str]
    own_error: float = 0.0
    impact: float = 0.0


class Attribution:
    """Goes through the graph in order, and holds only the tensors that are still to be read."""

    def __init__(self, steps: Sequence[Step], outputs: list[str], inputs: Values, threads: int) -> None:
        self._steps, self._outputs, self._inputs, self._threads = steps, outputs, inputs, threads
        last_read = {name: at for at, step in enumerate(steps) for name in [*step.outputs, *step.inputs]}
        self._spent = [
            [name for name in {*step.inputs, *step.outputs} if last_read[name] == at and name not in outputs]
            for at, step in enumerate(steps)
        ]
        self.reference = self._finish(0, dict(inputs))
        with np.errstate(all="ignore"):
            self._error = SampleError(self.reference, attention_mask(inputs))
        self.types = {name: each.dtype for name, each in inputs.items()}  # and of each matched tensor, once it is met

    def segments(self, dump: Dump, error: float, progress: Callable[[float], None]) -> tuple[list[Segment], set[str]]:
        """In graph order, for a dump whose outputs have this `error`; and the tensors that B has rescaled.

        Each impact costs an inference, so tiny own errors are passed over while the others account for the error.
        """
        least = max(NEGLIGIBLE * min(error, 1), ROUNDING)
        found = self._sweep(dump, (), least, progress)
        if ignored := _rescaled(found, self._outputs, error):
            found = self._sweep(dump, ignored, least, progress)
        is_accounted = math.hypot(*(each.impact for each in found)) >= error / 2
        if not is_accounted and any(ROUNDING < each.own_error <= least for each in found):
            found = self._sweep(dump, ignored, ROUNDING, progress)
        return found, ignored

    def _sweep(
        self, dump: Dump, ignored: Collection[str], least: float, progress: Callable[[float], None]
    ) -> list[Segment]:
        found: list[tuple[Segment, Future[float] | None]] = []
        running: deque[Future[float]] = deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for at, segment, disturbed in self._own_errors(dump, ignored, least):
                impact = pool.submit(self._impact, at + 1, disturbed) if disturbed else None
                found.append((segment, impact))
                running.extend([impact] if impact else [])
                while len(running) > self._threads:  # each holds a set of tensors
                    running.popleft().result()
                    progress(1 - (1 - at / len(self._steps)) ** 2)
        return [replace(segment, impact=impact.result()) if impact else segment for segment, impact in found]

    def _own_errors(
        self, dump: Dump, ignored: Collection[str], least: float
    ) -> Iterator[tuple[int, Segment, Values | None]]:
        """Each segment after its last step, with A's tensors as an own error of over `least` leaves them."""
        a, b = dict(self._inputs), dict(self._inputs)
        since: dict[str, Segment] = {}  # for each unmatched tensor, what led to it
        spoilt: set[str] = set()  # those with a NaN or infinity that only B has, on which kernels may differ at will
        for at, step in enumerate(self._steps):
            a |= step(a)
            try:
                b |= step(b)
                is_blind = bool(spoilt.intersection(step.inputs))
            except StepFailed:  # such as an index that an earlier error put out of range
                b, is_blind = b | {name: a[name] for name in step.outputs}, True
            before = [since.get(name) or Segment(name, [], [name]) for name in step.inputs]
            steps = sorted({at, *(number for each in before for number in each.steps)})
            inputs = list(dict.fromkeys(name for each in before for name in each.inputs))
            for name in step.outputs:
                segment, own = Segment(name, steps, inputs), b[name]
                if (given := None if name in ignored else _like(dump(name), own)) is None:
                    since[name] = segment
                    spoilt.update([name] * is_blind)
                    continue
                b[name], error = given, 0.0 if is_blind else relative_error(own, given)
                if (is_blind or error == INFINITE) and _is_spoilt(a[name], given):
                    spoilt.add(name)
                disturbed = a | {name: _disturbed(a[name], own, given)} if error > least else None
                self.types[name] = own.dtype
                yield at, replace(segment, own_error=error), disturbed
            for name in self._spent[at]:
                del a[name], b[name]

    def _impact(self, start: int, values: Values) -> float:
        try:
            return self._error(self._finish(start, values))
        except StepFailed:
            return INFINITE

    def _finish(self, start: int, values: Values) -> Values:
        for at in range(start, len(self._steps)):
            values |= self._steps[at](values)
            for name in self._spent[at]:
                del values[name]
        return {name: values[name] for name in self._outputs if isinstance(values.get(name), np.ndarray)}


def _like(given: Array | None, own: Any) -> Array | None:
    """B's tensor in the layout and type of A's, if it can be the same quantity."""
    if given is None or not isinstance(own, np.ndarray) or (turned := aligned(given, own.shape)) is None:
        return None
    if (own.dtype.kind in "iubO") != (given.dtype.kind in "iubO"):
        return None
    return np.array(
        turned[0], own.dtype, order="C", copy=turned[0].dtype != own.dtype or not turned[0].flags.c_contiguous
    )


def _is_spoilt(reference: Array, given: Array) -> bool:
    return given.dtype.kind == "f" and np.isfinite(given).sum() < np.isfinite(reference).sum()


def _disturbed(reference: Array, own: Array, given: Array) -> Array:
    """An index or a mask cannot take an added difference, so B's is put in its place."""
    if reference.shape != own.shape:  # how many there are depends on the values
        return given
    with np.errstate(all="ignore"):
        if reference.dtype.kind in "iu" and reference.itemsize == 1:
            limits = np.iinfo(reference.dtype)
            return np.clip(reference.astype(np.int16) + given - own, limits.min, limits.max).astype(reference.dtype)
        moved = given if reference.dtype.kind != "f" else np.where(reference == own, given, reference + (given - own))
        return np.where(given == own, reference, moved)


def _rescaled(segments: Sequence[Segment], outputs: Collection[str], error: float) -> set[str]:
    """The tensors whose names stand for other values in B, which has an output error of `error`.

    SmoothQuant and equalisation scale a tensor and have the next layer undo it. Both then seem to do great harm.
    """
    origins: dict[str, str] = {}  # for each such tensor, the first of its chain
    for segment in segments:
        is_undone = 1e-3 < segment.impact > UNDONE * error
        inherited = next((origins[name] for name in segment.inputs if name in origins), None)
        if is_undone != bool(inherited):
            origins[segment.tensor] = inherited or segment.tensor
    never_undone = {origins[name] for name in outputs if name in origins}
    return {name for name, origin in origins.items() if origin not in never_undone}
