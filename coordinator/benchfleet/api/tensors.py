"""A run's tensors as values that can be held against another run's."""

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

from ..analysis import ports
from ..analysis.diff_values import aligned
from ..analysis.matching import Links
from ..journal.readers import Tensors, settings_of
from ..results import Run


@dataclass(frozen=True)
class Match:
    """B's tensor for one of A's, with what makes it comparable. The scale is for whichever side is integers."""

    name: str
    transpose: list[int] | None = None
    scale: float | None = None
    zero_point: float = 0

    def turned(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.transpose is not None and sorted(self.transpose) != list(range(values.ndim)):
            raise BadInput(f"--map: the transpose for {self.name} must order its {values.ndim} dimensions")
        return values.transpose(self.transpose or range(values.ndim))


Matches = Mapping[str, Match]


def read_map(items: list[str]) -> dict[str, Match]:
    """Each item is `A=B`, where a name may be quoted, or a TOML file of `"A" = "B"` and `"A" = { name = "B", ... }`."""
    table: dict[str, Any] = {}
    for item in items:
        ways = [] if os.path.isfile(item) else splits(item, "=")
        table |= {ways[0][0]: unquoted(ways[0][1])} if ways else read_toml(Path(item))
    matches = {}
    for name, value in table.items():
        described = {"name": name, **value} if isinstance(value, dict) else {"name": value}
        for key in described.keys() - {each.name for each in fields(Match)}:
            raise BadInput(f"--map: {name} has the unknown key {key}; quote a name that has dots")
        try:
            matches[name] = serde.load(Match, described)
        except serde.Malformed as error:
            raise BadInput(f"--map: {name}: {error}") from None
    return matches


class Side:
    """A or B: a run that succeeded, and its journal."""

    def __init__(self, run: Run, journal: Journal) -> None:
        self.run, self.journal, self.settings = run, journal, settings_of(journal)
        self.inputs, self.layers, self.outputs = (Tensors(journal, (role,)) for role in ("input", "layer", "output"))
        self.tensors = Tensors(journal, ("layer", "output"))
        self.links = serde.load(Links, self.settings)
        self.has_samples = bool(journal.find("answers"))

    @property
    def has_real_inputs(self) -> bool:
        """Whether the inputs of its timing and its dump came from files."""
        described = (self.settings.get("inputs") or {}).values()
        return not described or any(isinstance(each, dict) and "file" in each for each in described)

    def real(self, name: str, values: NDArray[Any], match: Match) -> NDArray[Any]:
        """A quantised tensor as the values that it stands for."""
        scale, zero = (match.scale, match.zero_point) if match.scale else self.links.scales.get(name, (None, 0))
        if scale is None or values.dtype.kind not in "iu":
            return values
        return (values.astype(np.float32) - np.float32(zero)) * np.float32(scale)

    def read(self, match: Match, tensors: Mapping[str, NDArray[Any]] | None = None) -> NDArray[Any]:
        """As B: the tensor that a match names, in A's layout."""
        return match.turned(self.real(match.name, (self.tensors if tensors is None else tensors)[match.name], match))


def ports_of(tensors: Tensors) -> dict[str, ports.Port]:
    return {
        name: (described["dtype"], described["shape"]) for name in tensors for described in [tensors.describe(name)]
    }


def check_map(a: Mapping[str, object], b: Mapping[str, object], matches: Matches) -> None:
    for name, match in matches.items():
        for side, wanted, tensors in ("A", name, a), ("B", match.name, b):
            if wanted not in tensors:
                raise BadInput(f"--map: {side} has no tensor {wanted}; {suggest(wanted, tensors)}")


def check_inputs(a: Side, b: Side) -> None:
    """The hashes cover names and types too. Where they differ, the values may still be the same."""
    hashes = a.run.conditions.get("inputs_sha256"), b.run.conditions.get("inputs_sha256")
    if hashes[0] and hashes[0] == hashes[1]:
        return
    paired = ports.pair(ports_of(a.inputs), ports_of(b.inputs))
    whole = 0 < len(paired) == len(a.inputs) == len(b.inputs)
    if whole and all(_same_values(a.inputs[name], b.inputs[other]) for name, other in paired.items()):
        return
    what = "had different inputs" if all(hashes) else "may have had different inputs: an import does not tell its own"
    raise BadInput(
        f"the runs {what}, so their values cannot be compared\n"
        "Give both the same --input, shapes and seed; or pass --times for times alone, or --any-inputs."
    )


def _same_values(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """But for the layout, and for rounding to the narrower of two floats."""
    if (turned := aligned(b, a.shape)) is None:
        return False
    wide, narrow = sorted((a, turned[0]), key=lambda each: -each.itemsize)
    are_floats = "float" in a.dtype.name and "float" in b.dtype.name
    return np.array_equal(wide.astype(narrow.dtype) if are_floats else wide, narrow)
