"""TI's execution provider for the C7x boards: its own time stamps, its DDR counters and its layer traces."""

from __future__ import annotations

import glob
import os
import re
from array import array
from typing import Any, Callable

import numpy as np

from ..recorder import Fault, Recorder, Tensor

PROVIDER = "TIDLExecutionProvider"
TRACES = "/tmp/tidl_trace*"  # wherever the model and the process are
TRACE_LEVEL = "4"  # the first debug_level that writes floats too
_STEPS = {"h2d": "copy_in", "compute": "proc", "d2h": "copy_out"}


class Stamps:
    """Reads, after each call, how it divided into copying in, computing on the C7x and copying out."""

    phases = tuple(_STEPS)

    def __init__(self, session: Any, step: Callable[[], object]) -> None:
        if not hasattr(session, "get_TI_benchmark_data"):
            raise Fault("this ONNX Runtime has TI's provider but not get_TI_benchmark_data; use the one from TI's SDK")
        step()
        self._read = session.get_TI_benchmark_data
        stamps = self._read()
        named = [key[: -len("_proc_start")] for key in stamps if re.fullmatch(r"ts:subgraph_.+_proc_start", key)]
        self.subgraphs = [each for each in named if stamps[f"{each}_proc_end"] > stamps[f"{each}_proc_start"]]
        if not self.subgraphs:
            raise Fault(
                "TI's provider offloaded nothing, so the figures would be the Arm cores'; "
                "compile the artifacts for this model, with the tools of this board's SDK"
            )
        self._traffic = {"read": array("q"), "write": array("q")}

    def read(self) -> list[int]:
        """For each phase its start within the call, and its duration in all subgraphs together."""
        stamps = self._read()
        row: list[int] = []
        for step in _STEPS.values():
            spans = [(stamps[f"{each}_{step}_start"], stamps[f"{each}_{step}_end"]) for each in self.subgraphs]
            row += min(spans)[0] - stamps["ts:run_start"], sum(end - start for start, end in spans)
        for direction, counts in self._traffic.items():
            moved = stamps.get(f"ddr:{direction}_end", 0) - stamps.get(f"ddr:{direction}_start", 0)
            if moved > 0:  # or the counter has wrapped, or there is none
                counts.append(moved)
        return row

    def record(self, recorder: Recorder) -> None:
        recorder.conditions(subgraphs=len(self.subgraphs))
        for direction, counts in self._traffic.items():
            if counts:
                recorder.metric(f"ddr_{direction}_mb", float(np.median(counts)) / 1e6, "MB")


def _traces() -> dict[str, tuple[int, int]]:
    return {path: (os.stat(path).st_mtime_ns, os.stat(path).st_size) for path in glob.glob(TRACES)}


def dump(infer: Callable[[], object], wanted: dict[str, Any], recorder: Recorder) -> None:
    """Takes the files that `infer` writes or rewrites, and leaves those of earlier runs alone."""
    before = _traces()
    try:
        infer()
    finally:
        ours = sorted(path for path, state in _traces().items() if before.get(path) != state)
    try:
        _record(ours, wanted, recorder)
    finally:
        for path in ours:
            os.remove(path)


def _record(paths: list[str], wanted: dict[str, Any], recorder: Recorder) -> None:
    stems = dict.fromkeys(re.sub(r"(_float\.bin|\.y)$", "", path) for path in paths)
    pattern = r"tidl_trace(?:_subgraph_(.+?)_)?(\d+)((?:_\d+)+)_(\d+)x(\d+)"
    matches = [match for stem in stems if (match := re.fullmatch(pattern, os.path.basename(stem)))]
    if not matches:
        raise Fault("TI's provider wrote no layer traces to /tmp; check that it has room")
    found, unscaled = set(), 0
    for match in matches:
        subgraph, number, outer, width, height = match.groups()
        name = wanted["names"].get(f"{subgraph or ''}/{int(number)}", match[0])
        if name in found or not (wanted["chosen"] is None or name in wanted["chosen"]):
            name = match[0]
            if wanted["chosen"] is not None:
                continue
        found.add(name)
        sizes = [int(size) for size in outer.split("_")[1:]]
        shape = [sizes[0], *(size for size in sizes[1:-1] if size != 1), *sizes[1:][-1:], int(height), int(width)]
        stem = os.path.join(os.path.dirname(TRACES), match[0])
        path = f"{stem}_float.bin" if f"{stem}_float.bin" in paths else f"{stem}.y"
        data, count = np.fromfile(path, np.uint8).data, int(np.prod(shape))
        types = (
            {4 * count: "float32"} if path.endswith(".bin") else {count * size: f"uint{8 * size}" for size in (1, 2, 4)}
        )
        if len(data) not in types:
            raise Fault(f"the trace {path} does not have the size that its name gives; /tmp may be full", "lab")
        unscaled += path.endswith(".y")
        recorder.tensor("layer", name, Tensor(types[len(data)], shape, data), file=os.path.basename(path))
    recorder.missing_layers(sorted(set(wanted["chosen"] or []) - found), "they are fused away, or ran on the Arm cores")
    if unscaled:
        recorder.warning("scale_unknown", f"{unscaled} dumps hold the device's integers, of unknown sign and scale.")
