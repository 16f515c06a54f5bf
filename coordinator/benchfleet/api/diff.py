"""The difference between two runs: in values, fetched a tensor at a time, and in time per layer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol import typed
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.files import read_toml
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.words import suggest

from ..analysis import conditions, diff_times, diff_values
from ..analysis.conditions import Difference
from ..analysis.diff_times import TimeDiff
from ..analysis.diff_values import Tolerance, ValueDiff
from ..analysis.samples import Agreement
from ..formats.bodies import Tensors, settings_of
from ..results import Run
from .agreeing import Values, agreement
from .client import Client
from .exchange import one_run


@dataclass(frozen=True)
class Match:
    """B's tensor for one of A's, with what makes it comparable. The scale is for whichever side is integers."""

    name: str
    transpose: list[int] | None = None
    scale: float | None = None
    zero_point: float = 0


@dataclass(frozen=True)
class Diff:
    a: str
    b: str
    conditions: list[Difference]
    times: list[TimeDiff]
    first_diverging: str | None = None
    first_changed: str | None = None  # by any amount
    values: list[ValueDiff] = field(default_factory=list)
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    outputs_left: list[str] = field(default_factory=list)  # A's that were not compared
    precision: str | None = None
    tolerance: Tolerance | None = None
    samples: list[Agreement] = field(default_factory=list)  # by output, where both runs had [data]


def read_map(items: list[str]) -> dict[str, Match]:
    """Each item is `A=B`, or a TOML file of `"A" = "B"` and `"A" = { name = "B", ... }`."""
    table: dict[str, Any] = {}
    for item in items:
        name, equals, other = item.partition("=")
        table |= {name: other} if equals and not Path(item).is_file() else read_toml(Path(item))
    matches = {}
    for name, value in table.items():
        described = {"name": name, **value} if isinstance(value, dict) else {"name": value}
        for key in described.keys() - {each.name for each in fields(Match)}:
            raise BadInput(f"--map: {name} has the unknown key {key}; quote a name that has dots")
        try:
            matches[name] = typed.load(Match, described)
        except typed.Malformed as error:
            raise BadInput(f"--map: {name}: {error}") from None
    return matches


def diff(
    client: Client,
    ids: tuple[str, str],
    matches: Mapping[str, Match],
    tolerances: Mapping[str, float],
    values: bool = True,
    any_inputs: bool = False,
) -> Diff:
    (_, a, journal_a), (_, b, journal_b) = (one_run(client, id) for id in ids)
    apart = conditions.differences(conditions.of_run(a), conditions.of_run(b), same_unit=a.device == b.device)
    found = Diff(a.id, b.id, apart, diff_times.compare(a.profile, b.profile) if a.profile and b.profile else [])
    if not values:
        if not found.times:
            raise BadInput("times per layer need two runs that were made with --profile")
        return found
    (tolerance, shares), roles = _tolerance(a, b, tolerances), ("layer", "output")
    sides = _Side(journal_a, roles), _Side(journal_b, roles)
    found = replace(found, precision=diff_values.precision(a, b), tolerance=tolerance)
    _check_map(*sides, matches)
    if _have_samples(journal_a, journal_b):
        samples = _agreement(*sides, matches, tolerance, shares, any_inputs)
        wrong, left = ([each.name for each in samples if each.ok is verdict] for verdict in (False, None))
        found = replace(found, samples=samples, first_diverging=next(iter(wrong), None), outputs_left=left)
        # What generated inputs give says little beside real ones, unless layers were asked for.
        if not all(Tensors(journal, ("layer",)) for journal in (journal_a, journal_b)):
            return found
    elif tolerances.keys() & shares.keys():
        raise BadInput("--top1 and --samples need two runs that were made with [data]")
    for side in (run for run, each in zip((a, b), sides, strict=True) if not each.tensors):
        raise BadInput(
            f"run {side.id[:8]} has no tensors; pass --times for times per layer, or use `benchfleet compare`"
        )
    if not any_inputs:
        _check_inputs(a, b, journal_a, journal_b)
    compared = list(_values(*sides, matches, tolerance))
    judged = {each.name for each in compared if each.ok is not None}
    used = {each.name_b or each.name for each in compared}
    return replace(
        found,
        first_diverging=next((each.name for each in compared if each.ok is False), found.first_diverging),
        first_changed=next((each.name for each in compared if each.max_abs or each.ok is False), None),
        values=compared,
        only_a=[name for name in sides[0].tensors if name not in matches and name not in sides[1].tensors],
        only_b=[name for name in sides[1].tensors if name not in used],
        outputs_left=[name for name in Tensors(journal_a, ("output",)) if name not in judged],
    )


def _have_samples(a: Journal, b: Journal) -> bool:
    if bool(a.find("answers")) != bool(b.find("answers")):
        raise BadInput(f"only {'A' if a.find('answers') else 'B'} ran with [data]; give both the same, or pass --times")
    return bool(a.find("answers"))


def _agreement(
    a: "_Side",
    b: "_Side",
    matches: Mapping[str, Match],
    tolerance: Tolerance,
    shares: dict[str, float],
    any_inputs: bool,
) -> list[Agreement]:
    def pair(name: str, first: Values, second: Values) -> tuple[NDArray[Any], NDArray[Any]] | None:
        lone = len(first) == len(second) == 1
        match = matches.get(name, Match(next(iter(second)) if lone else name))
        if match.name not in second:
            return None
        other = b.scaled(match.name, second[match.name], match)
        if match.transpose:  # it is of the whole batch
            other = _transposed(name, other[None] if len(match.transpose) > other.ndim else other, match)
        return a.scaled(name, first[name], match), other

    return agreement(a.journal, b.journal, pair, tolerance, shares, any_inputs)


def _transposed(name: str, values: NDArray[Any], match: Match) -> NDArray[Any]:
    if match.transpose is not None and sorted(match.transpose) != list(range(values.ndim)):
        raise BadInput(f"--map: the transpose of {name} must order the {values.ndim} dimensions of {match.name}")
    return values.transpose(match.transpose or range(values.ndim))


def first_wrong_output(client: Client, a: Run, b: Run) -> str | None:
    """Every output of A must be in B. Where each has just one, its name does not matter."""
    journals = client._result(a.id), client._result(b.id)
    first, second = (_Side(journal, ("output",)) for journal in journals)
    tolerance, shares = _tolerance(a, b, {})
    if _have_samples(*journals):
        return next(
            (each.name for each in _agreement(first, second, {}, tolerance, shares, False) if not each.ok), None
        )
    _check_inputs(a, b, *journals)
    lone = len(first.tensors) == len(second.tensors) == 1
    for name in [] if lone else first.tensors.keys() - second.tensors.keys():
        raise BadInput(f"B has no output {name}")
    matches = {name: Match(other) for name in first.tensors for other in second.tensors} if lone else {}
    return next((each.name for each in _values(first, second, matches, tolerance) if not each.ok), None)


def _tolerance(a: Run, b: Run, given: Mapping[str, float]) -> tuple[Tolerance, dict[str, float]]:
    """That of a tensor, and the shares of the samples that must agree."""
    chosen = {**a.conditions.get("tolerance", {}), **b.conditions.get("tolerance", {}), **given}
    shares = {key: chosen.pop(key) for key in ("samples", "top1") if key in chosen}
    return replace(diff_values.DEFAULTS[diff_values.precision(a, b)], **chosen), shares


def _check_inputs(a: Run, b: Run, journal_a: Journal, journal_b: Journal) -> None:
    """The hashes cover names and types too. Where they differ, the values may still be the same."""
    hashes = a.conditions.get("inputs_sha256"), b.conditions.get("inputs_sha256")
    if hashes[0] and hashes[0] == hashes[1]:
        return
    first, second = (Tensors(journal, ("input",)) for journal in (journal_a, journal_b))
    others = list(first) if first.keys() == second.keys() else list(second)
    if first and len(first) == len(second):
        turned = (
            diff_values.aligned(second[other], first[name].shape) for name, other in zip(first, others, strict=True)
        )
        if all(each and np.array_equal(first[name], each[0]) for name, each in zip(first, turned, strict=True)):
            return
    what = "had different inputs" if all(hashes) else "may have had different inputs: an import does not tell its own"
    raise BadInput(
        f"the runs {what}, so their values cannot be compared\n"
        "Give both the same --input, shapes and seed; or pass --times for times alone, or --any-inputs."
    )


class _Side:
    def __init__(self, journal: Journal, roles: tuple[str, ...]) -> None:
        self.journal, self.tensors = journal, Tensors(journal, roles)
        self._scales = settings_of(journal).get("scales", {})

    def real(self, name: str, match: Match) -> NDArray[Any]:
        return self.scaled(name, self.tensors[name], match)

    def scaled(self, name: str, values: NDArray[Any], match: Match) -> NDArray[Any]:
        """A quantised tensor as the values that it stands for."""
        scale, zero = (match.scale, match.zero_point) if match.scale else self._scales.get(name, (None, 0))
        if scale is None or values.dtype.kind not in "iu":
            return values
        return (values.astype(np.float32) - np.float32(zero)) * np.float32(scale)


def _check_map(a: _Side, b: _Side, matches: Mapping[str, Match]) -> None:
    for name, match in matches.items():
        for side, wanted, tensors in ("A", name, a.tensors), ("B", match.name, b.tensors):
            if wanted not in tensors:
                raise BadInput(f"--map: {side} has no tensor {wanted}; {suggest(wanted, tensors)}")


def _values(a: _Side, b: _Side, matches: Mapping[str, Match], tolerance: Tolerance) -> Iterator[ValueDiff]:
    compared = False
    for name in a.tensors.in_graph_order():
        if (match := matches.get(name, Match(name))).name in b.tensors:
            other = _transposed(name, b.real(match.name, match), match)
            found = diff_values.compare(name, a.real(name, match), other, tolerance)
            compared |= found.ok is not None
            yield replace(found, name_b=None if match.name == name else match.name)
    if not compared:
        some = [", ".join(list(side.tensors)[-3:]) or "none" for side in (a, b)]
        raise BadInput(
            f"the runs have no tensor in common that can be compared (A has {some[0]}; B has {some[1]})\n"
            "Match them with --map A=B, or pass --times for times alone."
        )
