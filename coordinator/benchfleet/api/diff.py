"""Compares two runs: their values, fetched a tensor at a time, and their times per layer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from benchfleet_protocol.errors import BadInput

from ..analysis import conditions, diff_times, diff_values, matching
from ..analysis.agreement import Rules
from ..results import Run
from ..results.diff import Diff, Tolerance, ValueDiff
from ..transport.connection import Connection
from . import arguments, jobs, outputs, token_check
from .arguments import Share
from .jobs import Waiter
from .tensors import Match, Matches, Side, check_inputs, check_map, load_side


def checked_tolerances(
    atol: float | None, rtol: float | None, cosine: float | None, samples: Share | None, top1: Share | None
) -> dict[str, float]:
    """Returns those that are given, as a spec's [tolerance] has them."""
    limits = ("atol", atol, 0, math.inf), ("rtol", rtol, 0, math.inf), ("cosine", cosine, -1, 1)
    shares = ("samples", samples), ("top1", top1)
    return {
        **{name: arguments.number_within(name, value, *span) for name, value, *span in limits if value is not None},
        **{name: arguments.percent(name, share) for name, share in shares if share is not None},
    }


def diff(
    connection: Connection,
    id_a: str,
    id_b: str,
    matches: Matches,
    tolerances: Mapping[str, float],
    only_times: bool = False,
    any_inputs: bool = False,
    waiter: Waiter | None = None,
) -> Diff:
    """Compares two runs. With a `waiter`, it runs what a check of generated tokens still needs."""
    if only_times and (tolerances or matches or any_inputs):
        message = "`times` leaves values out, so tolerances, `maps` and `any_inputs` would have no effect"
        raise BadInput(message, "no_effect")
    run_a, run_b = _succeeded_run(connection, id_a), _succeeded_run(connection, id_b)
    times = diff_times.compare(run_a.profile, run_b.profile) if run_a.profile and run_b.profile else []
    result = Diff(run_a.id, run_b.id, conditions.run_differences(run_a, run_b), times)
    if only_times:
        if not times:
            raise BadInput("times per layer need two runs that were made with `collect.profile`", "no_result")
        return result

    a, b = load_side(connection, run_a), load_side(connection, run_b)
    if token_check.generates(a, b):
        if tolerances or matches or any_inputs:
            message = "generated tokens are judged by their spec's tolerance.kl, so these settings would have no effect"
            raise BadInput(message, "no_effect")
        tokens = token_check.check(connection, waiter, a, b)
        left = ["tokens"] if tokens.ok is None else []
        return replace(
            result, generation=tokens, first_diverging="tokens" if tokens.ok is False else None, outputs_left=left
        )
    check_map(a.tensors, b.tensors, matches)
    rules, with_samples = outputs.rules_for(a, b, tolerances), outputs.have_samples(a, b)
    if not with_samples and tolerances.keys() & {"samples", "top1"}:
        raise BadInput("`top1` and `samples` need two runs that were made with [data]", "no_effect")
    for side in a, b:
        if not side.tensors:
            remedy = "pass `times=True` for times per layer, or use `benchfleet compare`"
            raise BadInput(f"run {side.run.id[:8]} has no tensors; {remedy}", "no_result")
    agreements = outputs.conclude(outputs.check(a, b, matches, rules, any_inputs), rules, with_samples)
    result = replace(
        result,
        first_diverging=next((output.name for output in agreements if output.ok is False), None),
        outputs_left=[output.name for output in agreements if output.ok is None],
        precision=rules.precision,
        tolerance=rules.tolerance,
        samples=agreements if with_samples else [],
        outputs=agreements,
        by_value=rules.by_value,
    )
    if with_samples and not (a.layers and b.layers):  # what generated inputs give says little beside real ones
        return result
    if with_samples and not any_inputs:
        check_inputs(a, b)
    return _with_values(result, a, b, matches, rules)


def _succeeded_run(connection: Connection, id: str) -> Run:
    if (run := jobs.get_single_run(connection, id)[1]).state != "succeeded":
        raise jobs.no_result(id)
    return run


def _with_values(result: Diff, a: Side, b: Side, given: Matches, rules: Rules) -> Diff:
    """Adds the difference in each tensor that both runs have, and where they first diverge."""
    by_name = matching.match(a.tensors, a.links, b.tensors, b.links)
    matches = {name: Match(name_b) for name, name_b in by_name.items()}
    matches |= {**outputs.match_outputs(dict(a.outputs), dict(b.outputs), given), **given}
    tolerance = rules.tolerance if rules.by_value else replace(rules.tolerance, rtol=diff_values.INFINITE)
    verdicts = {} if result.samples else {output.name: output.ok for output in result.outputs}
    values = [replace(value, ok=verdicts.get(value.name, value.ok)) for value in _values(a, b, matches, tolerance)]
    if all(value.ok is None and value.note == diff_values.UNKNOWN_SCALE for value in values):
        some_a, some_b = (", ".join(list(side.tensors)[-3:]) or "none" for side in (a, b))
        raise BadInput(
            f"the runs have no tensor in common that can be compared (A has {some_a}; B has {some_b})\n"
            'Match them with `maps="A=B"`, or pass `times=True` for times alone.',
            "not_comparable",
        )
    out_of_tolerance = next((value.name for value in values if value.ok is False), None)
    jump = None if rules.by_value else diff_values.first_jump(values)
    layers_count = rules.by_value or result.first_diverging or result.outputs_left
    used = {value.name_b or value.name for value in values}
    return replace(
        result,
        first_diverging=((jump or out_of_tolerance) if layers_count else None) or result.first_diverging,
        first_jump=jump,
        first_changed=next((value.name for value in values if value.max_abs or value.ok is False), None),
        values=values,
        only_a=[name for name in a.tensors if name not in matches],
        only_b=[name for name in b.tensors if name not in used],
    )


def _values(a: Side, b: Side, matches: Matches, tolerance: Tolerance) -> Iterator[ValueDiff]:
    for name in a.tensors.in_graph_order():
        if match := matches.get(name):
            value = diff_values.compare(name, a.dequantised(name, a.tensors[name], match), b.read(match), tolerance)
            yield replace(value, name_b=None if match.name == name else match.name)
