"""TI's execution provider for the C7x boards: where it works, its own time stamps and its DDR counters."""

from __future__ import annotations

import os
import platform
import re
from array import array
from typing import Any, Callable

import numpy as np

from ...faults import Fault
from ...recorder import Recorder

PROVIDER, COMPILER = "TIDLExecutionProvider", "TIDLCompilationProvider"
OLDEST = 1, 14
EMULATES = "on a PC, TI's build only emulates a C7x"
_STEPS = {"h2d": "copy_in", "compute": "proc", "d2h": "copy_out"}


def probe(version: str, providers: list[str]) -> dict[str, Any]:
    """Returns the `devices` that this build can use, with a `note` if it has TI's provider but no device for it."""
    if PROVIDER not in providers:
        return {"devices": {}}
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        raise Fault(f"TI's ONNX Runtime {version} is too old; the board needs SDK 9.1 or later")
    if COMPILER in providers and not _on_a_board():
        return {"devices": {}, "note": f"offers no tidl device: {EMULATES}"}
    return {"devices": {"tidl": {}}}


def _on_a_board() -> bool:
    return platform.machine() == "aarch64"


class Stamps:
    """TI's time stamps, which divide each call into copying in, computing on the C7x and copying out."""

    phases = tuple(_STEPS)

    def __init__(self, session: Any, step: Callable[[], object]) -> None:
        if not hasattr(session, "get_TI_benchmark_data"):
            raise Fault("this ONNX Runtime has TI's provider but not get_TI_benchmark_data; use the one from TI's SDK")
        step()
        self._read = session.get_TI_benchmark_data
        stamps = self._read()
        named = [key[: -len("_proc_start")] for key in stamps if re.fullmatch(r"ts:subgraph_.+_proc_start", key)]
        self.subgraphs = [
            subgraph for subgraph in named if stamps[f"{subgraph}_proc_end"] > stamps[f"{subgraph}_proc_start"]
        ]
        if not self.subgraphs:
            raise Fault(
                "TI's provider offloaded nothing, so the figures would be the Arm cores'; "
                "compile the artifacts for this model, with the tools of this board's SDK"
            )
        self._runs = array("q")
        self._traffic = {"read": array("q"), "write": array("q")}

    def read(self) -> list[int]:
        """Returns each phase's start within the call, and its duration in all subgraphs together."""
        stamps = self._read()
        self._runs.append(stamps["ts:run_end"] - stamps["ts:run_start"])
        row: list[int] = []
        for step in _STEPS.values():
            spans = [
                (stamps[f"{subgraph}_{step}_start"], stamps[f"{subgraph}_{step}_end"]) for subgraph in self.subgraphs
            ]
            row += min(spans)[0] - stamps["ts:run_start"], sum(end - start for start, end in spans)
        for direction, counts in self._traffic.items():
            moved = stamps.get(f"ddr:{direction}_end", 0) - stamps.get(f"ddr:{direction}_start", 0)
            if moved > 0:  # or the counter has wrapped, or there is none
                counts.append(moved)
        return row

    def record(self, recorder: Recorder) -> None:
        # The counters are fetched from another core before and after each call, outside TI's own stamps.
        recorder.conditions(subgraphs=len(self.subgraphs), ddr_counters=os.environ.get("TIDL_RT_DDR_STATS") != "0")
        recorder.metric("ti_latency_ms", float(np.median(self._runs)) / 1e6, "ms")
        if not _on_a_board():
            recorder.warning("emulated", f"These are no board's times: {EMULATES}.")
        for direction, counts in self._traffic.items():
            if counts:
                recorder.metric(f"ddr_{direction}_mb", float(np.median(counts)) / 1e6, "MB")
