"""Attributes the error in dumps of B to the layers of A's model, which runs on this machine."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.errors import BadInput

from ..analysis import matching, tensor_pairing
from ..analysis.agreement import OutputCheck, Rules
from ..analysis.attribution import Attribution, Segment, StepFailed
from ..analysis.diff_values import INFINITE
from ..analysis.sample_error import Outputs, attention_mask
from ..formats import onnx_model, onnx_quantised, onnx_steps
from ..journal.readers import Tensors
from ..journal.tensors import numpy_type
from ..results.explanation import LayerError
from .outputs import match_outputs
from .reruns import Feed
from .tensors import Match, Matches, Side, check_map

MOST_THREADS = 8  # each holds a set of tensors
# A layer is named for its last product, and not for an activation.
_PRODUCTS = "Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention"
_ACTIVATIONS = "Relu", "Clip"


@dataclass(frozen=True)
class DumpAnalysis:
    """What one dump shows. The errors are of B's outputs against those of A's model."""

    segments: list[Segment]
    matches: dict[str, Match]
    rescaled: set[str]
    timed_error: float
    dumped_error: float | None  # None if the engine kept no outputs while it dumped
    right_when_dumped: bool


class Reference:
    """A's model, run a node at a time."""

    def __init__(self, path: Path) -> None:
        self.model = onnx_steps.Model(path)
        self._links = onnx_quantised.links(self.model.proto.graph)
        self._inputs = {name: onnx_model.tensor_spec(value) for name, value in self.model.inputs.items()}
        self.types: dict[str, np.dtype[Any]] = {}  # of the tensors that it has met

    def input_names(self, feed: Feed) -> dict[str, str]:
        """Returns the name in `feed` of each of the model's inputs."""
        declared = {name: (tensor.dtype, tensor.known_sizes()) for name, tensor in self._inputs.items()}
        paired = tensor_pairing.pair(declared, {name: (array.dtype.name, array.shape) for name, array in feed.items()})
        if missing := sorted(declared.keys() - paired.keys()):
            message = f"no input of B is A's {missing[0]}; run A with `collect.inputs=True`, or explain the models"
            raise BadInput(message, "not_comparable")
        return paired

    def examine(
        self, b: Side, feed: Feed, given: Matches, rules: Rules, progress: Callable[[float], None]
    ) -> DumpAnalysis:
        inputs = {
            name: feed[key].astype(numpy_type(self._inputs[name].dtype)) for name, key in self.input_names(feed).items()
        }
        threads = min(len(os.sched_getaffinity(0)), MOST_THREADS)
        try:
            attribution = Attribution(self.model.steps, self.model.outputs, inputs, threads)
        except StepFailed as error:
            raise BadInput(f"A's model cannot be run on this machine's CPU, at {error}", "unsupported") from None
        self.types, expected = attribution.types, attribution.reference
        matches = self._matches(b, expected, given)
        dumped = Tensors(b.journal, ("layer", "dump_output", "output"))

        def read(name: str, tensors: Tensors = dumped) -> NDArray[Any] | None:
            return b.read(matches[name], tensors) if name in matches and matches[name].name in tensors else None

        outputs_b = [{name: read(name, tensors) for name in expected} for tensors in (b.tensors, dumped)]
        checks = [self._check(expected, outputs, attention_mask(inputs), rules) for outputs in outputs_b]
        timed_error, dumped_error = (check.errors[""] for check in checks)
        segments, rescaled = attribution.segments(read, dumped_error, progress)
        if (
            not rescaled
            and all(segment.tensor in expected for segment in segments)
            and len(self.model.steps) > len(expected)
        ):
            raise BadInput(_unmatched(self.model, b), "not_comparable")
        is_known = bool(Tensors(b.journal, ("dump_output",)))
        is_right = is_known and all(output.ok for output in checks[1].conclude())
        return DumpAnalysis(segments, matches, rescaled, timed_error, dumped_error if is_known else None, is_right)

    def _matches(self, b: Side, expected: Outputs, given: Matches) -> dict[str, Match]:
        names = dict.fromkeys(name for step in self.model.steps for name in step.outputs)
        check_map(names, b.tensors, given)
        named = {name: Match(other) for name, other in matching.match(names, self._links, b.tensors, b.links).items()}
        return {**named, **match_outputs(expected, dict(b.outputs), given), **given}

    def _check(
        self, expected: Outputs, actual: Mapping[str, NDArray[Any] | None], mask: NDArray[Any] | None, rules: Rules
    ) -> OutputCheck:
        check = OutputCheck(replace(rules, samples=None, top1=None))
        scales = self._links.scales
        real = {
            name: (array - scales[name][1]) * scales[name][0] if name in scales else array
            for name, array in expected.items()
        }
        check.add("", real, {name: array for name, array in actual.items() if array is not None}, mask)
        return check

    def layers(self, analyses: Sequence[DumpAnalysis]) -> list[LayerError]:
        """Returns each layer's error over all the dumps: the greatest impact first, and of equal ones the earliest."""
        by_tensor = defaultdict(list)
        for analysis in analyses:
            for segment in analysis.segments:
                by_tensor[segment.tensor].append(segment)
        layers = []
        for tensor, segments in by_tensor.items():
            steps = [self.model.steps[index] for index in segments[0].steps]
            main = max(reversed(steps), key=lambda step: (step.type in _PRODUCTS, step.type not in _ACTIVATIONS))
            own_error = combined([segment.own_error for segment in segments])
            impact = combined([segment.impact for segment in segments])
            layers.append(LayerError(main.name, main.type, [step.name for step in steps], tensor, own_error, impact))
        return sorted(layers, key=lambda layer: -layer.impact)


def combined(errors: Sequence[float]) -> float:
    """Returns the root mean square of several samples' errors."""
    return INFINITE if INFINITE in errors else min(math.hypot(*errors) / math.sqrt(len(errors)), INFINITE)


def _unmatched(model: onnx_steps.Model, b: Side) -> str:
    some = ", ".join([name for step in model.steps for name in step.outputs][:2]), ", ".join(list(b.layers)[:2])
    return (
        f"no layer of B matches one of A (A has {some[0]}, ...; B has {some[1] or 'none'}, ...)\n"
        'Name the matches with `maps="A=B"`, or explain B against the very ONNX file that it was made from. '
        "`benchfleet compare A B --check-outputs` judges the outputs alone."
    )
