"""Reads a graph from an ONNX model or a composite kernel, and a device's peak rates from TOML."""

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
from .composite_descriptors import DTYPES
from .onnx_file import FindSibling


class GraphSource(Protocol):
    """A graph with the file that it was read from, so that its parts can be written and run."""

    graph: Graph
    suffix: str

    def write(self, part: Part, name: str) -> bytes:
        """Returns the part as a file of the same format."""

    def to_onnx(self, part: Part) -> Any: ...


def read(
    path: Path, dims: Mapping[str, int], shapes: Mapping[str, list[int]], find_sibling: FindSibling | None = None
) -> GraphSource:
    """Reads a graph of either format.

    `find_sibling` finds an ONNX model's weight files, where they may not be in its folder yet.
    """
    with path.open("rb") as file:
        is_json = file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    if not (is_json or composite.recognises(path)):
        from . import onnx_graph

        return onnx_graph.read(path, dims, shapes, find_sibling)
    if dims or shapes:
        raise BadInput(f"{path} has fixed shapes, so `dims` and `shapes` would have no effect", "no_effect")
    return composite.read(path)


def read_device_peaks(path: Path) -> DevicePeaks:
    """Reads a device's peak bandwidth and rates. A rate that is a bare number is for float32."""
    table = read_toml(path)
    keys = [field.name for field in fields(DevicePeaks) if field.name != "source"]
    if unknown := [key for key in table if key not in keys]:
        raise BadInput(f"{path}: unknown key {unknown[0]}; {suggest(unknown[0], keys)}", "unknown_name")
    if "vector_gflops" in table:
        table.setdefault("matrix_gflops", table["vector_gflops"])
    table |= {
        key: {"float32": rate} for key, rate in table.items() if key.endswith("gflops") and not isinstance(rate, dict)
    }
    try:
        peaks = serde.load(DevicePeaks, {**table, "source": f"the file {path}"})
    except serde.Malformed as error:
        raise BadInput(f"{path}: {error}", "invalid_value") from None
    tables = peaks.vector_gflops, peaks.matrix_gflops
    least = min(
        peaks.bandwidth_gb_s, peaks.lanes, peaks.lanes_per_unit, *(rate for rates in tables for rate in rates.values())
    )
    if any("float32" not in rates for rates in tables) or least < 1e-6 or not 0 <= peaks.launch_us < math.inf:
        raise BadInput(f"{path}: every ceiling must be above 0, and a table of rates needs float32", "invalid_value")
    if unknown := [dtype for rates in tables for dtype in rates if dtype not in DTYPES]:
        raise BadInput(f"{path}: there is no type {unknown[0]}; {suggest(unknown[0], DTYPES)}", "unknown_name")
    return peaks
