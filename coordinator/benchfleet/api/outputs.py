"""Checks one run's outputs against another's: for each sample, or else for the inputs that they were timed on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from benchfleet_protocol.errors import BadInput

from ..analysis import diff_values, tensor_pairing
from ..analysis.agreement import OutputCheck, Rules
from ..analysis.output_kinds import Array
from ..analysis.sample_error import Outputs, attention_mask
from ..journal.readers import read_answers
from ..results.diff import Agreement
from .tensors import Match, Matches, Side, check_inputs, ports_of


def rules_for(a: Side, b: Side, given: Mapping[str, float]) -> Rules:
    """Returns the tolerances to judge by. Those `given` win over B's spec, and that over A's."""
    tolerances = {**a.run.conditions.get("tolerance", {}), **b.run.conditions.get("tolerance", {}), **given}
    shares = [tolerances.pop(key, None) for key in ("samples", "top1")]
    precision = diff_values.precision(a.run, b.run)
    return Rules(precision, replace(diff_values.DEFAULTS[precision], **tolerances), bool(tolerances), *shares)


def have_samples(a: Side, b: Side) -> bool:
    if a.has_samples != b.has_samples:
        raise BadInput(
            f"only {'A' if a.has_samples else 'B'} ran with [data]; give both the same. "
            "For times alone, `diff` takes `times=True`",
            "not_comparable",
        )
    return a.has_samples


def match_outputs(first: Outputs, second: Outputs, matches: Matches) -> dict[str, Match]:
    """Returns B's output for each of A's that has one."""
    mapped = {name: match for name, match in matches.items() if name in first and match.name in second}
    taken = {match.name for match in mapped.values()}
    unmapped = [
        {name: (array.dtype.name, array.shape) for name, array in side.items() if name not in used}
        for side, used in ((first, mapped.keys()), (second, taken))
    ]
    return {name: Match(other) for name, other in tensor_pairing.pair(*unmapped).items()} | mapped


def paired(a: Side, b: Side, first: Outputs, second: Outputs, matches: Matches) -> tuple[Outputs, Outputs]:
    """Returns both sides' outputs as real values, under A's names."""
    first, second = dict(first), dict(second)
    matched = match_outputs(first, second, matches)
    real_a = {name: a.dequantised(name, values, matched.get(name, Match(name))) for name, values in first.items()}
    return real_a, {name: b.read(match, second) for name, match in matched.items()}


def check(a: Side, b: Side, matches: Matches, rules: Rules, any_inputs: bool = False) -> OutputCheck:
    for side in a, b:
        if any(warning.code == "speed_only" for warning in side.run.warnings):
            raise BadInput(
                f"run {side.run.id[:8]} had made-up int8 scales, so its outputs mean nothing\n"
                "Give it Q/DQ nodes or a calibration cache. For times per layer, `diff` takes `times=True`.",
                "not_comparable",
            )
    output_check = OutputCheck(rules)
    if have_samples(a, b):
        for sample, first, second, mask in _samples(a, b, any_inputs):
            output_check.add(sample, *paired(a, b, first, second, matches), mask)
    else:
        if not any_inputs:
            check_inputs(a, b)
        output_check.add("", *paired(a, b, a.outputs, b.outputs, matches), attention_mask(a.inputs or b.inputs))
    unmapped = {name: port for name, port in ports_of(a.outputs).items() if name not in matches}
    output_check.guessed = tensor_pairing.guessed(unmapped, tensor_pairing.pair(unmapped, ports_of(b.outputs)))
    return output_check


def conclude(output_check: OutputCheck, rules: Rules, with_samples: bool) -> list[Agreement]:
    outputs = output_check.conclude()
    if with_samples and rules.top1 is not None and all(output.top1_percent is None for output in outputs):
        raise BadInput(
            "tolerance.top1 cannot be checked: no output that both runs have is a score for each class", "unsupported"
        )
    return outputs


def _samples(a: Side, b: Side, any_inputs: bool) -> Iterator[tuple[str, Outputs, Outputs, Array | None]]:
    """Yields each sample's name, both sides' outputs as a batch of one, and its attention mask."""
    for first, second in zip_longest(read_answers(a.journal), read_answers(b.journal)):
        if not (first and second and first.name == second.name):
            names = [sample.name if sample else "no more" for sample in (first, second)]
            raise BadInput(f"the runs had different samples: A has {names[0]} where B has {names[1]}", "not_comparable")
        if first.inputs != second.inputs and not any_inputs:
            raise BadInput(
                f"the sample {first.name} had other values in B; if that is meant, pass `any_inputs=True`",
                "not_comparable",
            )
        mask = np.array(list(bits)) == "1" if (bits := first.attention_mask or second.attention_mask) else None
        yield first.name, _batched(a, first.outputs), _batched(b, second.outputs), mask


def _batched(side: Side, outputs: Outputs) -> Outputs:
    ranks = {name: len(side.outputs.describe(name)["shape"]) for name in outputs if name in side.outputs}
    return {name: array[None] if array.ndim < ranks.get(name, 0) else array for name, array in outputs.items()}
