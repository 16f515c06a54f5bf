"""Finds how much of B's error each layer causes itself, from one dump of B.

A layer is the nodes of A between tensors that B's dump has too. Run on B's values of its inputs, a layer inherits no
error, so the difference from B's value of its output is the layer's own error. Its impact is the error of A's outputs
with that one difference added.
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
    """A node could not be run on the values that it was given."""


class Step(Protocol):
    """One node of a model. A call takes tensors by name, and returns the node's outputs."""

    name: str
    type: str
    inputs: list[str]
    outputs: list[str]

    def __call__(self, values: Mapping[str, Any]) -> Values: ...


@dataclass(frozen=True)
class Segment:
    """A layer: the steps, by number, that compute `tensor` from `inputs`, which are matched tensors or model inputs."""

    tensor: str
    steps: list[int]
    inputs: list[str]
    own_error: float = 0.0
    impact: float = 0.0


class Attribution:
    """Runs A step by step beside B's dump. It holds only the tensors that are still to be read."""

    def __init__(self, steps: Sequence[Step], outputs: list[str], inputs: Values, threads: int) -> None:
        self._steps = steps
        self._outputs = outputs
        self._inputs = inputs
        self._threads = threads
        last_read = {name: at for at, step in enumerate(steps) for name in [*step.outputs, *step.inputs]}
        self._last_read_by = [
            [name for name in {*step.inputs, *step.outputs} if last_read[name] == at and name not in outputs]
            for at, step in enumerate(steps)
        ]
        self.reference = self._finish(0, dict(inputs))
        with np.errstate(all="ignore"):
            self._error = SampleError(self.reference, attention_mask(inputs))
        # The type of each input, and of each matched tensor once it is met.
        self.types = {name: array.dtype for name, array in inputs.items()}

    def segments(self, dump: Dump, error: float, progress: Callable[[float], None]) -> tuple[list[Segment], set[str]]:
        """Returns the layers in graph order, and the tensors that B has rescaled.

        `error` is that of the dump's outputs. Each impact costs an inference, so tiny own errors are passed over as
        long as the others account for the error.
        """
        least = max(NEGLIGIBLE * min(error, 1), ROUNDING)
        layers = self._sweep(dump, (), least, progress)
        if ignored := _rescaled(layers, self._outputs, error):
            layers = self._sweep(dump, ignored, least, progress)
        is_accounted = math.hypot(*(layer.impact for layer in layers)) >= error / 2
        if not is_accounted and any(ROUNDING < layer.own_error <= least for layer in layers):
            layers = self._sweep(dump, ignored, ROUNDING, progress)
        return layers, ignored

    def _sweep(
        self, dump: Dump, ignored: Collection[str], least: float, progress: Callable[[float], None]
    ) -> list[Segment]:
        """Goes through the graph once, and finds the impact of each layer whose own error is over `least`."""
        layers: list[tuple[Segment, Future[float] | None]] = []
        running: deque[Future[float]] = deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for at, segment, disturbed in self._own_errors(dump, ignored, least):
                impact = pool.submit(self._impact, at + 1, disturbed) if disturbed else None
                layers.append((segment, impact))
                if impact:
                    running.append(impact)
                while len(running) > self._threads:  # each holds a set of tensors
                    running.popleft().result()
                    progress(1 - (1 - at / len(self._steps)) ** 2)
        return [replace(segment, impact=impact.result()) if impact else segment for segment, impact in layers]

    def _own_errors(
        self, dump: Dump, ignored: Collection[str], least: float
    ) -> Iterator[tuple[int, Segment, Values | None]]:
        """Yields the number of each layer's last step, the layer, and A's tensors with the layer's own error added.

        The tensors are None where that error is not over `least`.
        """
        a, b = dict(self._inputs), dict(self._inputs)
        unmatched: dict[str, Segment] = {}  # for each unmatched tensor, what led to it
        non_finite: set[str] = set()  # those with a NaN or infinity only in B, on which kernels may differ at will
        for at, step in enumerate(self._steps):
            a |= step(a)
            try:
                b |= step(b)
                is_unreliable = bool(non_finite.intersection(step.inputs))
            except StepFailed:  # such as an index that an earlier error put out of range
                b |= {name: a[name] for name in step.outputs}
                is_unreliable = True
            sources = [unmatched.get(name) or Segment(name, [], [name]) for name in step.inputs]
            steps = sorted({at, *(number for source in sources for number in source.steps)})
            inputs = list(dict.fromkeys(name for source in sources for name in source.inputs))
            for name in step.outputs:
                segment = Segment(name, steps, inputs)
                computed = b[name]
                if (dumped := None if name in ignored else _converted_like(dump(name), computed)) is None:
                    unmatched[name] = segment
                    if is_unreliable:
                        non_finite.add(name)
                    continue
                b[name] = dumped
                error = 0.0 if is_unreliable else relative_error(computed, dumped)
                if (is_unreliable or error == INFINITE) and _has_new_non_finite(a[name], dumped):
                    non_finite.add(name)
                disturbed = a | {name: _disturbed(a[name], computed, dumped)} if error > least else None
                self.types[name] = computed.dtype
                yield at, replace(segment, own_error=error), disturbed
            for name in self._last_read_by[at]:
                del a[name], b[name]

    def _impact(self, start: int, values: Values) -> float:
        try:
            return self._error(self._finish(start, values))
        except StepFailed:
            return INFINITE

    def _finish(self, start: int, values: Values) -> Values:
        """Runs the steps from `start` on, and returns the model's outputs."""
        for at in range(start, len(self._steps)):
            values |= self._steps[at](values)
            for name in self._last_read_by[at]:
                del values[name]
        return {name: values[name] for name in self._outputs if isinstance(values.get(name), np.ndarray)}


def _converted_like(dumped: Array | None, computed: Any) -> Array | None:
    """Returns B's tensor in the layout and type of A's, or None if it cannot be the same quantity."""
    if dumped is None or not isinstance(computed, np.ndarray) or (turned := aligned(dumped, computed.shape)) is None:
        return None
    if (computed.dtype.kind in "iubO") != (dumped.dtype.kind in "iubO"):
        return None
    return np.array(
        turned[0], computed.dtype, order="C", copy=turned[0].dtype != computed.dtype or not turned[0].flags.c_contiguous
    )


def _has_new_non_finite(reference: Array, dumped: Array) -> bool:
    return dumped.dtype.kind == "f" and np.isfinite(dumped).sum() < np.isfinite(reference).sum()


def _disturbed(reference: Array, computed: Array, dumped: Array) -> Array:
    """Returns A's tensor plus the layer's own error. An index or a mask cannot take that, so B's replaces it."""
    if reference.shape != computed.shape:  # how many there are depends on the values
        return dumped
    with np.errstate(all="ignore"):
        if reference.dtype.kind in "iu" and reference.itemsize == 1:
            limits = np.iinfo(reference.dtype)
            return np.clip(reference.astype(np.int16) + dumped - computed, limits.min, limits.max).astype(
                reference.dtype
            )
        moved = dumped
        if reference.dtype.kind == "f":
            moved = np.where(reference == computed, dumped, reference + (dumped - computed))
        return np.where(dumped == computed, reference, moved)


def _rescaled(segments: Sequence[Segment], outputs: Collection[str], error: float) -> set[str]:
    """Returns the tensors whose names stand for other values in B, which has an output error of `error`.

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
