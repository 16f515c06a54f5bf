"""A graph from a file of either format, and a device's ceilings from theirs."""

import math
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Protocol

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import read_toml
from benchfleet_protocol.util.suggest import suggest

from ..graph.model import Graph, Part
from ..results.graphs import DevicePeaks
from . import composite
from .onnx_file import Beside


class GraphSource(Protocol):
    graph: Graph
    suffix: str

    def write(self, part: Part, name: str) -> bytes:
        """The part as a file of the same format."""

    def to_onnx(self, part: Part) -> Any: ...


def read(
    path: Path, dims: Mapping[str, int], shapes: Mapping[str, list[int]], beside: Beside | None = None
) -> GraphSource:
    """`beside` finds an ONNX model's weight files, where they may not be in its folder yet."""
    with path.open("rb") as file:
        is_json = file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    if not (is_json or composite.recognises(path)):
        from . import onnx_graph

        return onnx_graph.read(path, dims, shapes, beside)
    if dims or shapes:
        raise BadInput(f"{path} has fixed shapes, so --dim and --shape would have no effect")
    return composite.read(path)


def read_ceilings(path: Path) -> DevicePeaks:
    table, known = read_toml(path), [each.name for each in fields(DevicePeaks)][1:]
    for key in table.keys() - set(known):
        raise BadInput(f"{path}: unknown key {key}; {suggest(key, known)}")
    if "vector_gflops" in table:
        table.setdefault("matrix_gflops", table["vector_gflops"])
    table |= {
        key: {"float32": each} for key, each in table.items() if key.endswith("gflops") and not isinstance(each, dict)
    }
    try:
        found = serde.load(DevicePeaks, {**table, "source": f"the file {path}"})
    except serde.Malformed as error:
        raise BadInput(f"{path}: {error}") from None
    rates = found.vector_gflops, found.matrix_gflops
    figures = [
        found.bandwidth_gb_s,
        found.lanes,
        found.lanes_per_unit,
        *(rate for each in rates for rate in each.values()),
    ]
    if any("float32" not in each for each in rates) or min(figures) < 1e-6 or not 0 <= found.launch_us < math.inf:
        raise BadInput(f"{path}: every ceiling must be above 0, and a table of rates needs float32")
    for dtype in {dtype for each in rates for dtype in each} - set(composite.DTYPES):
        raise BadInput(f"{path}: there is no type {dtype}; {suggest(dtype, composite.DTYPES)}")
    return found
