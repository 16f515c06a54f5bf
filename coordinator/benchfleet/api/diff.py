"""The difference between two runs: in values, fetched a tensor at a time, and in time per layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from benchfleet_protocol.errors import BadInput

from ..analysis import conditions, diff_times, diff_values, matching
from ..analysis.agreement import Rules
from ..results.diff import Diff, Tolerance, ValueDiff
from . import outputs
from .client import Client
from .importing import succeeded_run
from .tensors import Match, Matches, Side, check_inputs, check_map


def diff(
    client: Client,
    ids: tuple[str, str],
    matches: Matches,
    tolerances: Mapping[str, float],
    values: bool = True,
    any_inputs: bool = False,
) -> Diff:
    first, second = (succeeded_run(client, id) for id in ids)
    times = diff_times.compare(first.profile, second.profile) if first.profile and second.profile else []
    found = Diff(first.id, second.id, conditions.between(first, second), times)
    if not values:
        if not times:
            raise BadInput("times per layer need two runs that were made with --profile")
        return found

    a, b = (Side(run, client._result(run.id)) for run in (first, second))
    check_map(a.tensors, b.tensors, matches)
    rules, with_samples = outputs.rules_for(a, b, tolerances), outputs.have_samples(a, b)
    if not with_samples and tolerances.keys() & {"samples", "top1"}:
        raise BadInput("--top1 and --samples need two runs that were made with [data]")
    for side in (each for each in (a, b) if not each.tensors):
        raise BadInput(
            f"run {side.run.id[:8]} has no tensors; pass --times for times per layer, or use `benchfleet compare`"
        )
    judged = outputs.conclude(outputs.check(a, b, matches, rules, any_inputs), rules, with_samples)
    wrong, left = ([each.name for each in judged if each.ok is verdict] for verdict in (False, None))
    found = replace(
        found,
        first_diverging=next(iter(wrong), None),
        outputs_left=left,
        precision=rules.precision,
        tolerance=rules.tolerance,
        samples=judged if with_samples else [],
        outputs=judged,
        by_value=rules.by_value,
    )
    if with_samples and not (a.layers and b.layers):  # what generated inputs give says little beside real ones
        return found
    if with_samples and not any_inputs:
        check_inputs(a, b)
    return _with_values(found, a, b, matches, rules)


def _with_values(found: Diff, a: Side, b: Side, given: Matches, rules: Rules) -> Diff:
    named = matching.match(a.tensors, a.links, b.tensors, b.links)
    matches = {name: Match(other) for name, other in named.items()}
    matches |= {**outputs.match_outputs(dict(a.outputs), dict(b.outputs), given), **given}
    tolerance = rules.tolerance if rules.by_value else replace(rules.tolerance, rtol=diff_values.INFINITE)
    verdicts = {} if found.samples else {each.name: each.ok for each in found.outputs}
    compared = [replace(each, ok=verdicts.get(each.name, each.ok)) for each in _values(a, b, matches, tolerance)]
    if all(each.ok is None and each.note == diff_values.UNKNOWN_SCALE for each in compared):
        some = [", ".join(list(side.tensors)[-3:]) or "none" for side in (a, b)]
        raise BadInput(
            f"the runs have no tensor in common that can be compared (A has {some[0]}; B has {some[1]})\n"
            "Match them with --map A=B, or pass --times for times alone."
        )
    outside = next((each.name for each in compared if each.ok is False), None)
    jump = None if rules.by_value else diff_values.first_jump(compared)
    counts = rules.by_value or found.first_diverging or found.outputs_left
    used = {each.name_b or each.name for each in compared}
    return replace(
        found,
        first_diverging=((jump or outside) if counts else None) or found.first_diverging,
        first_jump=jump,
        first_changed=next((each.name for each in compared if each.max_abs or each.ok is False), None),
        values=compared,
        only_a=[name for name in a.tensors if name not in matches],
        only_b=[name for name in b.tensors if name not in used],
    )


def _values(a: Side, b: Side, matches: Matches, tolerance: Tolerance) -> Iterator[ValueDiff]:
    for name in a.tensors.in_graph_order():
        if match := matches.get(name):
            found = diff_values.compare(name, a.real(name, a.tensors[name], match), b.read(match), tolerance)
            yield replace(found, name_b=None if match.name == name else match.name)
