"""Matches one run's tensors with another's, and makes their values comparable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.util.files import read_toml
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import splits, unquoted

from ..analysis import tensor_pairing
from ..analysis.diff_values import aligned
from ..analysis.matching import Links
from ..journal.readers import Tensors
from ..results import Run
from ..transport.connection import Connection
from .arguments import Maps, listed
from .journals import result_journal


@dataclass(frozen=True)
class Match:
    """B's tensor for one of A's, with what makes it comparable. The scale is for whichever side is integers."""

    name: str
    transpose: list[int] | None = None
    scale: float | None = None
    zero_point: float = 0

    def transposed(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.transpose is not None and sorted(self.transpose) != list(range(values.ndim)):
            raise BadInput(
                f"`maps`: the transpose for {self.name} must order its {values.ndim} dimensions", "invalid_value"
            )
        return values.transpose(self.transpose or range(values.ndim))


Matches = Mapping[str, Match]


def read_map(maps: Maps) -> dict[str, Match]:
    """Reads a dict of `"A": "B"` and `"A": {"name": "B", ...}`, TOML files of the same, or texts `A=B`."""
    table: dict[str, Any] = dict(maps) if isinstance(maps, Mapping) else {}
    for item in [] if isinstance(maps, Mapping) else map(str, listed(maps)):
        ways = [] if os.path.isfile(item) else splits(item, "=")
        table |= {ways[0][0]: unquoted(ways[0][1])} if ways else read_toml(Path(item))
    matches = {}
    for name, value in table.items():
        keys = {"name": name, **value} if isinstance(value, dict) else {"name": value}
        if unknown := sorted(keys.keys() - {field.name for field in fields(Match)}):
            raise BadInput(
                f"`maps`: {name} has the unknown key {unknown[0]}; quote a name that has dots", "unknown_name"
            )
        try:
            matches[name] = serde.load(Match, keys)
        except serde.Malformed as error:
            raise BadInput(f"`maps`: {name}: {error}", "invalid_value") from None
    return matches


class Side:
    """A or B: a run that succeeded, and its journal."""

    def __init__(self, run: Run, journal: Journal) -> None:
        self.run, self.journal, self.settings = run, journal, journal.attempt.settings
        self.inputs, self.layers, self.outputs = (Tensors(journal, (role,)) for role in ("input", "layer", "output"))
        self.tensors = Tensors(journal, ("layer", "output"))
        self.links = serde.load(Links, self.settings)
        self.has_samples = bool(journal.find("answers"))

    @property
    def has_real_inputs(self) -> bool:
        """Whether the inputs of its timing and its dump came from files."""
        inputs = (self.settings.get("inputs") or {}).values()
        return not inputs or any(isinstance(input, dict) and "file" in input for input in inputs)

    def dequantised(self, name: str, values: NDArray[Any], match: Match) -> NDArray[Any]:
        """Returns the real values that a quantised tensor stands for. Any other tensor is returned as it is."""
        scale, zero = (match.scale, match.zero_point) if match.scale else self.links.scales.get(name, (None, 0))
        if scale is None or values.dtype.kind not in "iu":
            return values
        return (values.astype(np.float32) - np.float32(zero)) * np.float32(scale)

    def read(self, match: Match, tensors: Mapping[str, NDArray[Any]] | None = None) -> NDArray[Any]:
        """Returns B's tensor that a match names, dequantised and in A's layout."""
        return match.transposed(
            self.dequantised(match.name, (self.tensors if tensors is None else tensors)[match.name], match)
        )


def load_side(connection: Connection, run: Run) -> Side:
    return Side(run, result_journal(connection, run.id))


def ports_of(tensors: Tensors) -> dict[str, tensor_pairing.TypeAndShape]:
    return {
        name: (described["dtype"], described["shape"]) for name in tensors for described in [tensors.describe(name)]
    }


def check_map(a: Mapping[str, object], b: Mapping[str, object], matches: Matches) -> None:
    for name, match in matches.items():
        for side, wanted, tensors in ("A", name, a), ("B", match.name, b):
            if wanted not in tensors:
                raise BadInput(f"`maps`: {side} has no tensor {wanted}; {suggest(wanted, tensors)}", "unknown_name")


def check_inputs(a: Side, b: Side) -> None:
    """Refuses runs whose inputs differ. Their hashes cover names and types too, so unequal ones do not settle it."""
    hashes = a.run.conditions.get("inputs_sha256"), b.run.conditions.get("inputs_sha256")
    if hashes[0] and hashes[0] == hashes[1]:
        return
    paired = tensor_pairing.pair(ports_of(a.inputs), ports_of(b.inputs))
    all_paired = 0 < len(paired) == len(a.inputs) == len(b.inputs)
    if all_paired and all(_same_values(a.inputs[name], b.inputs[other]) for name, other in paired.items()):
        return
    what = "had different inputs" if all(hashes) else "may have had different inputs: an import does not tell its own"
    raise BadInput(
        f"the runs {what}, so their values cannot be compared\n"
        "Give both the same `inputs`, shapes and seed; or pass `any_inputs=True`. "
        "For times alone, `diff` takes `times=True`.",
        "not_comparable",
    )


def _same_values(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Tells whether two arrays are equal, apart from their layout and from rounding to the narrower float type."""
    if (same_layout := aligned(b, a.shape)) is None:
        return False
    wide, narrow = sorted((a, same_layout[0]), key=lambda array: -array.itemsize)
    are_floats = "float" in a.dtype.name and "float" in b.dtype.name
    return np.array_equal(wide.astype(narrow.dtype) if are_floats else wide, narrow)
